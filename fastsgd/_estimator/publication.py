"""The fitted attributes: set when solvers end, or built from an online learner when read."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self
from zlib import crc32

import numpy as np
import scipy.sparse as sp
from sklearn.utils.validation import check_is_fitted

from fastsgd._estimator.history import FIELDS, History
from fastsgd._estimator.loop import Solver, models_of
from fastsgd._jit.compilation import Array
from fastsgd._online.learner import Learner


def checksum(values: Any, start: int = 0) -> int:
    if type(values) is not np.ndarray and sp.issparse(values):
        values = values.tocsr()
        return checksum(values.data, checksum(values.indices, checksum(values.indptr, start)))
    return crc32(np.ascontiguousarray(values), start)  # type: ignore[arg-type]


def fingerprint(coef: Any, intercept: Any) -> int:
    """Return a checksum of the public model, to notice when the caller has changed it."""
    if type(coef) is np.ndarray and type(intercept) is np.ndarray:
        return crc32(coef.tobytes(), crc32(intercept.tobytes()))
    return fingerprint(coef.toarray() if sp.issparse(coef) else np.array(coef), np.array(intercept))


class PublishedModel:
    """While there is a ``_learner``, an attribute that is in ``vars`` was read or set since."""

    def _coef_shaped(self, coefs: Array) -> Array:
        return coefs

    @cached_property
    def coef_(self) -> Any:
        learner = self._learner_for("coef_")
        return self._issued(learner, self._coef_shaped(learner.coef()))

    @cached_property
    def intercept_(self) -> Array:
        return self._learner_for("intercept_").intercept()

    @cached_property
    def history_(self) -> Array:
        penalty, (loss, seconds) = self._learner_for("history_").penalty(), vars(self)["_last_call"]
        return np.array([(loss + penalty, math.nan, seconds)], FIELDS)

    def sparsify(self) -> Self:
        """Store ``coef_`` as a CSR matrix, which saves memory when most of it is zero.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        if self._coef_is_learners():
            learner = self._learner_for("coef_")
            self.coef_ = self._issued(learner, learner.sparse_coef())
        else:
            self.coef_ = sp.csr_matrix(self.coef_)
        return self

    def densify(self) -> Self:
        """Store ``coef_`` as an array again.

        Returns
        -------
        self
        """
        check_is_fitted(self)
        if sp.issparse(vars(self).get("coef_")):
            if self._coef_is_learners():
                del self.coef_
            else:
                self.coef_ = self._coef_shaped(self.coef_.toarray())
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return "_learner" in self.__dict__ or "coef_" in self.__dict__

    def _learner_for(self, name: str) -> Learner:
        if "_learner" not in self.__dict__:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return self.__dict__["_learner"]

    @staticmethod
    def _issued(learner: Learner, coef: Any) -> Any:
        learner.issued = checksum(coef)
        return coef

    def _coef_is_learners(self) -> bool:
        fields = self.__dict__
        return "_learner" in fields and (
            "coef_" not in fields or checksum(fields["coef_"]) == fields["_learner"].issued
        )

    def _model_is_learners(self) -> bool:
        """Whether there is a learner, and the caller has not changed its model."""
        fields = self.__dict__
        return self._coef_is_learners() and (
            "intercept_" not in fields
            or checksum(fields["intercept_"]) == checksum(fields["_learner"].intercept())
        )

    def _parameters(self, models: Array) -> dict[str, Array]:
        coefs = np.add(models[:, :-1], 0.0, order="C")  # No negative zeros: sparsify drops them.
        return {"coef_": self._coef_shaped(coefs), "intercept_": models[:, -1] + 0.0}

    def _publish(
        self,
        solvers: Sequence[Solver],
        history: History,
        origin: dict[str, Any],
        rows_before: float,
    ) -> None:
        """``origin`` is the seed and the objective, which a later `partial_fit` needs."""
        states = [solver.conclude() for solver in solvers]
        parameters, epochs = self._parameters(models_of(solvers)), history.as_array()
        self._replace_fields(
            ("_learner", "_last_call"),
            **parameters,
            history_=epochs,
            n_iter_=len(epochs),
            solver_=solvers[0].name,
            converged_=all(solver.converged for solver in solvers),
            t_=1.0 + rows_before + len(epochs) * solvers[0].n_rows,
            _resume={**origin, "states": states, "published": fingerprint(*parameters.values())},
        )

    def _publish_learner(
        self, learner: Learner, n_rows: int, loss: float, seconds: float, **others: Any
    ) -> None:
        t, built = self.__dict__.get("t_", 1.0) + n_rows, ("coef_", "intercept_", "history_")
        self._replace_fields(built, _learner=learner, _last_call=(loss, seconds), t_=t, **others)

    def _replace_fields(self, dropped: Sequence[str], **new: Any) -> None:
        """Change them all at once, so that Ctrl-C cannot come between."""
        fields = self.__dict__ | new
        for name in dropped:
            fields.pop(name, None)
        self.__dict__ = fields
