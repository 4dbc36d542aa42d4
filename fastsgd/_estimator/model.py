"""All that fitting leaves. A call makes a new model, so one that fails changes nothing."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self
from zlib import crc32

import numpy as np
import scipy.sparse as sp

from fastsgd._estimator.history import one_epoch
from fastsgd._input.encoding import Encoding
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import Matrix
from fastsgd._objective.penalty import Penalty


class Learner(Protocol):
    """What a method remembers of the rows: enough for `partial_fit` to go on."""

    name: str
    converged: bool
    epsilon: Any  # None if the loss has none
    rate: float  # of the last call

    @property
    def penalty(self) -> Penalty:
        """Its strengths broadcast against the coefficients."""

    def objective(self) -> float:
        """Return the mean loss seen in the last call, plus the penalty."""

    def coef(self) -> Array:
        """Return a new array with a row for each output."""

    def sparse_coef(self) -> Matrix: ...

    def intercept(self) -> Array: ...

    def products(self, X: Matrix) -> Array:
        """Return X @ coef.T."""

    def undo(self) -> None:
        """Be usable again after a failed call to learn from here."""

    def saved(self) -> dict[str, Any]:
        """Return plain data for a pickle. Its keys are part of the format."""


@dataclass(eq=False, slots=True)
class Model:
    """The learner's weights are built when they are first read, since that costs their width.

    The caller may then edit them in place, which a checksum reveals.
    """

    encoding: Any = None  # an `Encoding`, unless the weights were set by hand before any fit
    classes: Array | None = None
    learner: Any = None  # a `Learner`, or the summary of a fit, which has no weights of its own
    seed: int | None = None
    n_rows_seen: float = 0.0
    intercept_is_fitted: bool = False
    seconds: float = 0.0  # of the last call to `partial_fit`
    known_history: Array | None = None
    known_coef: Any = None
    known_intercept: Any = None
    coef_checksum: int | None = None  # from when it was built; None if it is not the learner's
    intercept_checksum: int | None = None

    @property
    def is_fitted(self) -> bool:
        return self.learner is not None or self.known_coef is not None

    @property
    def coef(self) -> Any:
        if self.known_coef is None and self.learner is not None:
            self.known_coef = self.shaped(self.learner.coef())
            self.coef_checksum = checksum(self.known_coef)
        return self.known_coef

    @property
    def intercept(self) -> Any:
        if self.known_intercept is None and self.learner is not None:
            self.known_intercept = self.learner.intercept()
            self.intercept_checksum = checksum(self.known_intercept)
        return self.known_intercept

    @property
    def history(self) -> Array | None:
        if self.known_history is None and self.learner is not None:
            self.known_history = one_epoch(
                self.learner.objective(), self.learner.rate, self.seconds
            )
        return self.known_history

    @property
    def coef_is_learners(self) -> bool:
        return self.learner is not None and _is_unchanged(self.known_coef, self.coef_checksum)

    @property
    def weights_are_learners(self) -> bool:
        return self.coef_is_learners and _is_unchanged(
            self.known_intercept, self.intercept_checksum
        )

    def shaped(self, coefs: Array) -> Array:
        """A regressor with one output has a vector."""
        return coefs[0] if self.classes is None and len(coefs) == 1 else coefs

    def with_weights(self, weights: Array) -> Self:
        """``weights`` has a row for each output, which ends in its intercept."""
        coefs = np.add(weights[:, :-1], 0.0, order="C")  # No negative zeros: sparsify drops them.
        return replace(
            self,
            known_coef=self.shaped(coefs),
            known_intercept=weights[:, -1] + 0.0,
            coef_checksum=None,
            intercept_checksum=None,
        )

    def as_start(self, encoding: Encoding, fit_intercept: bool) -> tuple[Any, Any]:
        """Return the coefficients and intercepts from which a fit with this encoding goes on."""
        coef = self.coef.toarray() if sp.issparse(self.coef) else self.coef
        coef = encoding.carried_over(coef, self.encoding) if self.encoding else coef
        return coef, None if self.intercept_is_fitted and not fit_intercept else self.intercept

    def sparsified(self) -> Self:
        if not self.coef_is_learners:
            return replace(self, known_coef=sp.csr_matrix(self.coef))
        coef = self.learner.sparse_coef()
        return replace(self, known_coef=coef, coef_checksum=checksum(coef))

    def densified(self) -> Self:
        if not sp.issparse(self.known_coef):
            return self
        coef = None if self.coef_is_learners else self.shaped(self.known_coef.toarray())
        return replace(self, known_coef=coef)


def checksum(values: Any, start: int = 0) -> int:
    if type(values) is not np.ndarray and sp.issparse(values):
        values = values.tocsr()
        return checksum(values.data, checksum(values.indices, checksum(values.indptr, start)))
    return crc32(np.ascontiguousarray(values), start)  # type: ignore[arg-type]


def _is_unchanged(values: Any, known_checksum: int | None) -> bool:
    return values is None or (known_checksum is not None and checksum(values) == known_checksum)
