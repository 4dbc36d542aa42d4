"""Full and partial Cholesky factors of the Hessian, and one for each class."""

import numpy as np

from fastsgd._batch import tuning
from fastsgd._batch.newton.preconditioners.base import (
    Preconditioner,
    inverse_or_zero,
    least_curvature,
)
from fastsgd._batch.newton.preconditioners.roots import Root
from fastsgd._jit.compilation import Array
from fastsgd._objective.objective import CurvatureMoments
from fastsgd._objective.penalty import Penalty


class Cholesky(Preconditioner):
    """A full matrix for all free coordinates, from all rows or from a sample."""

    def __init__(
        self,
        moments: CurvatureMoments,
        penalty: Penalty,
        coordinates: Array,
        root: Root,
        exact: bool,
    ) -> None:
        super().__init__(moments, penalty)
        self.coordinates, self.root, self.exact, self.sampled = coordinates, root, exact, not exact
        self.n_entries, self.is_precise = len(coordinates) ** 2, exact and not root.nearly_singular

    def as_estimate(self) -> "Cholesky":
        """Return the same factor, for a Hessian of other rows or at another model."""
        return Cholesky(self.moments, self._penalty, self.coordinates, self.root, False)

    def solve(self, gradient: Array) -> Array:
        return self.solve_and_bound(gradient)[0]

    def solve_and_bound(self, gradient: Array) -> tuple[Array, float]:
        """For a sample the bound is an estimate, and as a rule too high."""
        whitened = self.root.whiten(gradient.ravel()[self.coordinates])
        move = np.zeros(gradient.size)
        move[self.coordinates] = self.root.to_move(whitened)
        return move.reshape(gradient.shape), float(whitened @ whitened)


class PartialCholesky(Preconditioner):
    """Some columns of H exactly, and the diagonal of their Schur complement (Gondzio, 2012).

    With the intercept as its only column, this is Jacobi's preconditioner on centred columns.
    """

    def __init__(
        self, moments: CurvatureMoments, penalty: Penalty, head: Array, root: Root, columns: Array
    ) -> None:
        super().__init__(moments, penalty)
        self._head, self._root, self._coupling = head, root, root.whiten(columns)
        self._in_tail = penalty.free.copy()
        self._in_tail[head] = False
        explained = np.einsum("hj,hj->j", self._coupling, self._coupling)
        schur = CurvatureMoments.unexplained(moments.second[0], explained) + penalty.l2
        self._inverse_schur = inverse_or_zero(schur) * self._in_tail
        self.n_entries = 2 * columns.size

    def solve(self, gradient: Array) -> Array:
        return self._solved(gradient)[0]

    def solve_and_bound(self, gradient: Array) -> tuple[Array, float]:
        """The head is exact, and its Schur complement is at least the penalty."""
        move, whitened, rest = self._solved(gradient)
        inverse = inverse_or_zero(least_curvature(self.moments, self._penalty)[0]) * self._in_tail
        return move, float(whitened @ whitened + (rest * inverse) @ rest)

    def _solved(self, gradient: Array) -> tuple[Array, Array, Array]:
        """Also return the whitened head of the gradient, and what that leaves of its tail."""
        whitened = self._root.whiten(gradient[0, self._head])
        rest = gradient[0] - whitened @ self._coupling
        move = rest * self._inverse_schur
        move[self._head] = self._root.to_move(whitened - self._coupling @ move)
        return move[None], whitened, rest


class AllClasses(Preconditioner):
    """For the multinomial loss: one block for all classes, or one for each as if it were alone.

    Moving all classes alike changes no probability, so such moves are projected out.
    """

    def __init__(
        self, moments: CurvatureMoments, penalty: Penalty, blocks: list[Preconditioner]
    ) -> None:
        super().__init__(moments, penalty)
        self._blocks, self.n_entries = blocks, sum(block.n_entries for block in blocks)
        self.outlasts_a_step, self._diagonal = isinstance(blocks[0], Cholesky), moments.second

    def carries_over(self, moments: CurvatureMoments) -> bool:
        self.moments, self.is_stale, l2 = moments, True, self._penalty.l2
        return tuning.mostly_agree(self._diagonal + l2, moments.second + l2)

    def solve(self, gradient: Array) -> Array:
        parts = np.split(gradient - gradient.mean(axis=0), len(self._blocks))
        move = np.concatenate(
            [block.solve(part) for block, part in zip(self._blocks, parts, strict=True)]
        )
        return move - move.mean(axis=0)
