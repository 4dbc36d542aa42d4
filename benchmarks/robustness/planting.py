"""Large problems whose optimum is known by construction. It shares no code with fastsgd.

A model is optimal if the slopes G of the losses at its margins, and a subgradient T of the
penalty, satisfy ``X' S G + T = 0`` and, for the intercept, ``1' S G = 0``. S holds the rows'
shares of the weight. As in Nesterov's lasso problems, the data is made to meet these conditions:

1. A short run of L-BFGS gives a model that suits the data.
2. If the loss has kinks, the rows nearest to them, about one for each weight, are put on them.
3. Some rows are scaled a little, or their slopes on a kink changed, until the conditions hold
   for the intercept and along the model's own coefficients. Those are only a few equations.
4. What is left is orthogonal to the coefficients, so a few rows kept empty until now can
   cancel it without a change to their margins.

All of it happens on columns of unit size. `Units` then makes them raw and collinear.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp
from scipy.optimize import Bounds, brentq, minimize

from ..oracles import CLASSIFICATION, LOG_LINK, Array, Task, ramps_of, slopes_of

_ROUGH_ITERATIONS = 60
_KINK_WIDTH = 0.2  # of the smoothed kink in the short run, where noise and margins are near one
_JACOBIAN_ENTRIES = 40_000  # Limits how many rows step 3 may move.
_RESIDUAL = 1e-11  # allowed in the conditions, on columns of unit size


class NotPlantedError(Exception):
    """The conditions could not be met by small changes. Draw another table."""


@dataclass(frozen=True)
class Units:
    """The raw table is ``X @ mixing + offsets``. `inverse` maps coefficients to it."""

    mixing: Any
    inverse: Any
    offsets: Array

    @property
    def sizes(self) -> Array:
        return self.mixing.diagonal()[:, None]

    def raw(self, X: Any) -> Any:
        if not sp.issparse(X):
            return np.add(X @ self.mixing, self.offsets, order="C")
        ones = sp.csr_array(np.ones((X.shape[0], 1)))
        raw = sp.csr_array(X @ self.mixing + ones @ sp.csr_array(self.offsets[None]))
        raw.sum_duplicates()
        return raw


@dataclass(frozen=True)
class Planted:
    """A task with a column of y for each output or class, and its optimum."""

    task: Task
    coef: Array  # (n_features, n_outputs)
    intercept: Array
    slopes: Array  # of the losses at the optimum
    factors: Array | None = None  # zero for a column without a penalty, and else one

    def objective(self, coef: Array, intercept: Array) -> float:
        """Return the sum of the outputs' objectives."""
        losses = self.task.losses(self.task.X @ coef + intercept)
        penalised = coef if self.factors is None else coef[self.factors > 0]
        return float((self.task.shares @ losses).sum() + self.task.penalty(penalised.ravel()))

    def excess(self, model: Any) -> float:
        reached = self.objective(np.atleast_2d(model.coef_).T, model.intercept_)
        return reached / self.objective(self.coef, self.intercept) - 1


def plant(task: Task, units: Units, generator: np.random.Generator) -> Planted:
    """Return the task, slightly changed and in raw units, with its optimum. y must be 2-D."""
    spare = _spare_rows(task, generator)
    task = replace(task, X=_scaled(task.X, np.where(spare, 0.0, 1.0)))
    coef, intercept = _rough_model(task, units)
    coef, pull = _with_penalty_gradient(task, units, coef, intercept)
    if _has_kinks(task):
        task, intercept, slopes, room = _put_on_kinks(task, coef, intercept, spare)
        task, slopes = _balance_kinked(task, coef, intercept, pull, slopes, room, generator)
    else:
        task, slopes = _balance_smooth(task, coef, intercept, pull, generator)
    task = _fill_spare_rows(task, spare, slopes, pull)
    _verify(task, coef, intercept, slopes, pull)
    raw_coef = units.inverse @ coef
    return Planted(
        replace(task, X=units.raw(task.X)), raw_coef, intercept - units.offsets @ raw_coef, slopes
    )


def _has_kinks(task: Task) -> bool:
    return any(curvature == 0 for _, _, curvature, _, _ in ramps_of(task))


def _scaled(X: Any, factors: Array) -> Any:
    return sp.diags_array(factors) @ X if sp.issparse(X) else X * factors[:, None]


def _spare_rows(task: Task, generator: np.random.Generator) -> Array:
    """Mark rows whose slopes will span the outputs: a low and a high target of each."""
    spare = np.zeros(len(task.y), bool)
    heavy = np.flatnonzero(task.shares >= np.median(task.shares))
    for column in task.y.T:
        order = heavy[np.lexsort([generator.random(len(heavy)), column[heavy]])]
        spare[order[[0, -1]]] = True
    return spare


def _rough_model(task: Task, units: Units) -> tuple[Array, Array]:
    """Minimise roughly, with smoothed kinks and the L1 term split in two bounded parts."""
    X, shares, (d, k) = task.X, task.shares[:, None], (task.X.shape[1], task.y.shape[1])
    l1, l2 = task.l1 / units.sizes, task.l2 / units.sizes**2
    squares = task.shares @ X.power(2) if sp.issparse(X) else np.einsum("ij,ij->j", X, X) / len(X)
    step = 1 / np.sqrt(squares[:, None] + 10 * l2 + 1e-3 * squares.mean())
    signs = np.array([1, -1] if task.l1 else [1])[:, None, None]

    def unpack(point: Array) -> tuple[Array, Array, Array]:
        parts = point[k:].reshape(-1, d, k) * step
        return parts, (signs * parts).sum(axis=0), point[:k] * task.fit_intercept

    def value_and_gradient(point: Array) -> tuple[float, Array]:
        parts, coef, intercept = unpack(point)
        margins = X @ coef + intercept
        slopes = shares * slopes_of(task, margins, _KINK_WIDTH)
        value = (shares * _smoothed_losses(task, margins)).sum()
        value += (l1 * parts).sum() + (l2 * coef**2).sum() / 2
        gradient = (signs * ((slopes.T @ X).T + l2 * coef) + l1) * step
        return value, np.append(slopes.sum(axis=0) * task.fit_intercept, gradient)

    start = np.zeros(k + len(signs) * d * k)
    if task.loss in LOG_LINK:
        start[:k] = np.log(task.shares @ task.y)
    lowest = np.where((np.arange(len(start)) >= k) & (task.l1 > 0), 0, -np.inf)
    result = minimize(
        value_and_gradient,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=Bounds(lowest) if task.l1 else None,
        options={"maxiter": _ROUGH_ITERATIONS, "maxcor": 5, "ftol": 1e-7},
    )
    return unpack(result.x)[1:]


def _smoothed_losses(task: Task, margins: Array) -> Array:
    if not _has_kinks(task):
        return task.losses(margins)
    total = np.zeros_like(margins)
    for a, b, _, low, high in ramps_of(task):
        distance, middle = a * margins - b, (low + high) / 2
        slope = np.clip(middle + distance / _KINK_WIDTH, low, high)
        total += slope * distance - _KINK_WIDTH * (slope - middle) ** 2 / 2
    return total


def _with_penalty_gradient(
    task: Task, units: Units, coef: Array, intercept: Array
) -> tuple[Array, Array]:
    """Return the coefficients and the subgradient T, as near to opposing the loss as it may."""
    slopes = task.shares[:, None] * slopes_of(task, task.X @ coef + intercept, _KINK_WIDTH)
    raw, wanted = units.inverse @ coef, -units.mixing.T @ (slopes.T @ task.X).T
    signs = np.where(raw == 0, np.clip(wanted / (task.l1 or 1), -0.999, 0.999), np.sign(raw))
    if task.loss == "multinomial":
        raw, signs = _least_penalised_shift(task, raw, signs, 1e-2 / units.sizes)
    return units.mixing @ raw, units.inverse.T @ (task.l2 * raw + task.l1 * signs)


def _least_penalised_shift(task: Task, coef: Array, signs: Array, step: Array) -> tuple[Any, Any]:
    """Softmax ignores a shift of all classes, so each row of T must sum to zero. Bisect for it."""
    if not task.l1:
        return coef - coef.mean(axis=1, keepdims=True), signs
    point = coef + step * signs  # Soft thresholding by the step gives back both parts.
    low, high = point.min(axis=1, keepdims=True), point.max(axis=1, keepdims=True)
    for _ in range(55):
        shift = (low + high) / 2
        inside = np.clip(point - shift, -step, step)
        coef, signs = point - shift - inside, inside / step
        above = (task.l2 * coef + task.l1 * signs).sum(axis=1, keepdims=True) > 0
        low, high = np.where(above, shift, low), np.where(above, high, shift)
    return coef, signs


def _kink_distances(task: Task, margins: Array) -> Array:
    """Return how far each margin lies above the nearest kink."""
    distances = np.array([margins - b / a for a, b, *_ in ramps_of(task)])
    return np.take_along_axis(distances, np.abs(distances).argmin(axis=0)[None], 0)[0]


def _put_on_kinks(
    task: Task, coef: Array, intercept: Array, spare: Array
) -> tuple[Task, Array, Array, Array]:
    """Return the task, the intercept, the slopes, and how far each slope may move either way."""
    products = task.X @ coef
    n_kinks = np.clip(np.count_nonzero(coef, axis=0) + 4, 0, len(products) // 2)
    ranked = np.sort(np.abs(_kink_distances(task, products + intercept)), axis=0)
    widths = np.minimum(2 * ranked[n_kinks, np.arange(len(n_kinks))], _KINK_WIDTH) + 1e-9
    if task.fit_intercept:
        intercept = np.array([_best_intercept(task, products, k, w) for k, w in enumerate(widths)])
    margins = products + intercept
    distances, smoothed = _kink_distances(task, margins), slopes_of(task, margins, widths)
    near = np.abs(distances) < widths / 2
    if task.loss in CLASSIFICATION:  # A label cannot move, so the row is scaled, for one class.
        changes = -distances / products
        near &= (np.abs(changes) < 0.5) & ~spare[:, None]
        near &= near.cumsum(axis=1) == 1
        task = replace(task, X=_scaled(task.X, 1 + np.where(near, changes, 0).sum(axis=1)))
        margins = task.X @ coef + intercept
    else:
        task = replace(task, y=task.y + near * distances)
    below, above = _slope_range(task, margins)
    slopes = np.clip(smoothed, below, above)
    return task, intercept, slopes, np.minimum(slopes - below, above - slopes)


def _best_intercept(task: Task, products: Array, output: int, width: float) -> float:
    single, shares = replace(task, y=task.y[:, output]), task.shares
    reach = np.abs(products).max() + np.abs(single.y).max() + 1
    return brentq(
        lambda b: shares @ slopes_of(single, products[:, output] + b, width), -reach, reach
    )


def _slope_range(task: Task, margins: Array) -> tuple[Array, Array]:
    """Return the slopes just below and just above each margin."""
    return tuple(slopes_of(task, margins + shift, 1e-15) for shift in (-1e-11, 1e-11))


def _balance_smooth(
    task: Task, coef: Array, intercept: Array, pull: Array, generator: np.random.Generator
) -> tuple[Task, Array]:
    products = task.X @ coef

    def moved(rows: Any, moves: Array) -> tuple[Array, Array]:
        scaled = products[rows] * (1 + moves / 2)
        return scaled, slopes_of(replace(task, y=task.y[rows]), scaled + intercept)

    moves = _balancing_moves(task, moved, coef.T @ pull, generator)
    return replace(task, X=_scaled(task.X, 1 + moves[:, 0] / 2)), moved(slice(None), moves)[1]


def _balance_kinked(
    task: Task,
    coef: Array,
    intercept: Array,
    pull: Array,
    slopes: Array,
    room: Array,
    generator: np.random.Generator,
) -> tuple[Task, Array]:
    """Rows on a kink change their slope. The others are scaled, and stay on their side."""
    products, labelled = task.X @ coef, task.loss in CLASSIFICATION
    reach = np.where(room.any(axis=1), 0.0, 0.5)[:, None]
    if labelled:
        free = np.abs(_kink_distances(task, products + intercept) / products)
        reach = np.fmin(reach, 0.9 * free.min(axis=1, keepdims=True))
    room = room * generator.choice([-1, 1], room.shape)

    def moved(rows: Any, moves: Array) -> tuple[Array, Array]:
        return products[rows] * (1 + reach[rows] * moves), slopes[rows] + room[rows] * moves

    moves = _balancing_moves(task, moved, coef.T @ pull, generator, first=room.any(axis=1))
    y = task.y if labelled else task.y + products * reach * moves
    X = _scaled(task.X, 1 + (reach * moves)[:, 0])
    return replace(task, X=X, y=y), slopes + room * moves


def _balancing_moves(
    task: Task, moved: Any, coef_pull: Array, generator: np.random.Generator, first: Any = False
) -> Array:
    """Return a move within -1 to 1 for each row, by Gauss-Newton steps of least norm.

    ``moved(rows, moves)`` gives the rows' products with the coefficients, and their slopes.
    """
    (n, k), shares = task.y.shape, task.shares[:, None]

    def factors(rows: Any, moves: Array) -> tuple[Array, Array]:
        products, slopes = moved(rows, moves)
        ones = np.full(len(products), float(task.fit_intercept))
        return np.column_stack([products, ones]), shares[rows] * slopes

    def terms(angles: Array) -> Array:
        left, right = factors(rows, np.tanh(angles)[:, None])
        return (left[:, :, None] * right[:, None]).reshape(len(rows), -1)

    rows = np.argsort(generator.random(n) - first)[: _JACOBIAN_ENTRIES // k**2]
    moves, angles = np.zeros((n, 1)), np.zeros(len(rows))
    left, right = factors(slice(None), moves)
    others = (left.T @ right + np.vstack([coef_pull, np.zeros(k)])).ravel() - terms(angles).sum(0)
    for _ in range(25):
        error = others + terms(angles).sum(axis=0)
        if not _RESIDUAL / 1000 < np.abs(error).max() < np.inf:
            break
        jacobian = (terms(angles + 1e-5) - terms(angles - 1e-5)) / 2e-5
        angles -= np.clip(np.linalg.lstsq(jacobian.T, error, rcond=1e-8)[0], -0.5, 0.5)
    if not np.abs(error).max() < _RESIDUAL:
        raise NotPlantedError("Scaling rows cannot balance the slopes.")
    moves[rows, 0] = np.tanh(angles)
    return moves


def _fill_spare_rows(task: Task, spare: Array, slopes: Array, pull: Array) -> Task:
    weighted = task.shares[:, None] * slopes
    residual = weighted.T @ task.X + pull.T
    residual[np.abs(residual) < _RESIDUAL / 1e4] = 0  # Keeps unused columns empty.
    rows = -np.linalg.pinv(weighted[spare].T, rcond=1e-10) @ residual
    if sp.issparse(task.X):
        places = sp.eye_array(len(spare), format="csc")[:, spare]
        return replace(task, X=sp.csr_array(task.X + places @ sp.csr_array(rows)))
    task.X[spare] = rows
    return task


def _verify(task: Task, coef: Array, intercept: Array, slopes: Array, pull: Array) -> None:
    """Check the optimality conditions on the finished table."""
    margins, weighted = task.X @ coef + intercept, task.shares[:, None] * slopes
    below, above = _slope_range(task, margins)
    errors = (
        task.shares @ np.abs(np.clip(slopes, below, above) - slopes),
        weighted.T @ task.X + pull.T,
        weighted.sum(axis=0) * task.fit_intercept,
    )
    if not all(np.abs(error).max() < _RESIDUAL for error in errors):
        raise NotPlantedError("The finished table misses the optimality conditions.")
