"""An estimator's fields as plain data with a format version, and back."""

import inspect
from dataclasses import replace
from typing import Any
from zlib import crc32

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier

from fastsgd._estimator.model import Model, checksum
from fastsgd._estimator.settings import stated_problem
from fastsgd._input.encoding import Encoding
from fastsgd._online.migration import learner_from_format_1, learner_from_format_2
from fastsgd._online.summary import FitSummary
from fastsgd._online.trainer import OnlineLearner
from fastsgd._sgd.learner import ScheduledLearner

# Raise it, and add a migration, whenever the meaning of a pickled attribute changes.
FORMAT_VERSION = 3

_LEARNERS: dict[str, Any] = {
    "fitted": FitSummary,
    "online": OnlineLearner,
    "scheduled": ScheduledLearner,
}
_KINDS = {learner: kind for kind, learner in _LEARNERS.items()}
_PLAIN = "classes", "seed", "n_rows_seen", "intercept_is_fitted", "seconds"
# Before format 3, the model was spread over these attributes.
_OLD_FIELDS = (
    *("coef_", "intercept_", "classes_", "n_features_in_", "feature_names_in_", "history_"),
    *("n_iter_", "t_", "solver_", "converged_", "_resume", "_learner", "_last_call"),
    *("_coding", "_X_columns", "_y_columns", "_learnt"),
)


def saved_fields(fields: dict[str, Any]) -> dict[str, Any]:
    fields = {**fields, "_format_version": FORMAT_VERSION}
    fields.pop("_partial_fit", None)
    if "_model" in fields:
        fields["_model"] = _saved(fields["_model"])
    return fields


def restored_fields(estimator: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """Parameters that are newer than the pickle get their defaults."""
    fields = dict(fields)
    version = fields.pop("_format_version")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"This model was saved in format {version} by a newer fastsgd; this one reads "
            f"formats up to {FORMAT_VERSION}. Upgrade fastsgd to load it."
        )
    # A subclass may not name all parameters itself.
    ours = next(cls for cls in type(estimator).__mro__ if cls.__module__.startswith("fastsgd."))
    for name, parameter in inspect.signature(ours).parameters.items():
        fields.setdefault(name, parameter.default)
    if "_model" in fields:
        fields["_model"] = _restored(fields["_model"])
    elif version < 3 and fields.keys() & _OLD_FIELDS:
        model = _from_old_fields(fields, version, is_classifier(ours()))
        fields = {name: fields[name] for name in fields.keys() - _OLD_FIELDS} | {"_model": model}
    return fields


def _saved(model: Model) -> dict[str, Any]:
    """A learner's weights are not stored a second time, unless the caller has changed them."""
    is_learners = model.coef_is_learners
    return {name: getattr(model, name) for name in _PLAIN} | {
        "encoding": model.encoding and model.encoding.saved(),
        "learner": model.learner and [_KINDS[type(model.learner)], model.learner.saved()],
        "history": None if isinstance(model.learner, OnlineLearner) else model.history,
        "coef": None if is_learners else model.coef,
        "intercept": None if model.weights_are_learners else model.intercept,
        "sparsified": is_learners and sp.issparse(model.known_coef),
    }


def _restored(saved: dict[str, Any]) -> Model:
    model = Model(
        encoding=saved["encoding"] and Encoding.restored(saved["encoding"]),
        learner=saved["learner"] and _LEARNERS[saved["learner"][0]].restored(saved["learner"][1]),
        known_history=saved["history"],
        known_coef=saved["coef"],
        known_intercept=saved["intercept"],
        **{name: saved[name] for name in _PLAIN},
    )
    return model.sparsified() if saved["sparsified"] else model


def _from_old_fields(fields: dict[str, Any], version: int, classifies: bool) -> Model:
    model = Model(
        encoding=Encoding.from_format_2(fields) if "n_features_in_" in fields else None,
        classes=fields.get("classes_"),
        seed=fields.get("_resume", {}).get("seed"),
        n_rows_seen=fields.get("t_", 1.0) - 1,
        intercept_is_fitted=fields["fit_intercept"],
        seconds=fields.get("_last_call", (0.0, 0.0))[1],
        known_history=fields.get("history_"),
        known_coef=fields.get("coef_"),
        known_intercept=fields.get("intercept_"),
    )
    if "_resume" not in fields:
        return model
    problem = stated_problem({"alpha": fields.get("alpha_")} | fields, False)
    if "_learner" in fields:
        model.learner = learner_from_format_2(fields, problem)
        return model.sparsified() if fields["_learner"].get("sparsified") else model
    coef = model.coef.toarray() if sp.issparse(model.coef) else np.asarray(model.coef)
    weights = np.column_stack([np.atleast_2d(coef), model.intercept])
    states = fields["_resume"]["states"]
    if states[0]["kind"] == "scheduled":
        known = problem.penalty, problem.epsilon, fields["converged_"]
        model.learner = ScheduledLearner.from_format_2(states, bool(fields["average"]), *known)
    elif version == 1:
        model.learner = learner_from_format_1(fields, problem, classifies, weights)
    else:
        model.learner = learner_from_format_2(fields, problem)
    published = crc32(coef.tobytes(), crc32(np.asarray(model.intercept).tobytes()))
    if isinstance(model.learner, FitSummary) or published != fields["_resume"]["published"]:
        return model
    return replace(
        model, coef_checksum=checksum(model.coef), intercept_checksum=checksum(model.intercept)
    )
