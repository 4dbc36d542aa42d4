"""An estimator's fields as plain data with a format version, and back."""

import inspect
from typing import Any

import scipy.sparse as sp

from fastsgd._estimator.migration import from_format_1
from fastsgd._online.select import restored, saved

# Raise it, and add a migration, whenever the meaning of a pickled attribute changes.
FORMAT_VERSION = 2


def plain_fields(estimator: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """A learner's model is not stored a second time, unless the caller has changed it."""
    fields = {**fields, "_format_version": FORMAT_VERSION}
    fields.pop("_kept_settings", None)
    if "_learner" in fields:
        fields["_learner"] = saved(fields["_learner"])
        fields.pop("history_", None)
        if estimator._coef_is_learners():
            fields["_learner"]["sparsified"] = sp.issparse(fields.pop("coef_", None))
        if estimator._model_is_learners():
            fields.pop("intercept_", None)
    return fields


def live_fields(estimator: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Parameters that are newer than the pickle get their defaults."""
    fields = dict(fields)
    version = fields.pop("_format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version} by a newer fastsgd; this one reads "
            f"formats up to {FORMAT_VERSION}. Upgrade fastsgd to load it."
        )
    if version == 1:
        fields = from_format_1(fields)
    for cls in type(estimator).__mro__:  # A subclass may not name all parameters itself.
        if cls.__module__.startswith("fastsgd.") and "__init__" in vars(cls):
            for name, parameter in inspect.signature(cls).parameters.items():
                if parameter.default is not parameter.empty:
                    fields.setdefault(name, parameter.default)
    if state := fields.get("_learner"):
        learner = fields["_learner"] = restored(state)
        if state.get("sparsified"):
            fields["coef_"] = estimator._issued(learner, learner.sparse_coef())
    return fields
