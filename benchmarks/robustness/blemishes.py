"""Sentinel values and unpenalised columns, added to a planted problem so that its optimum is known.

Each function returns None if the problem does not allow what it adds.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..oracles import CLASSIFICATION, LOG_LINK, Array
from .planting import Planted

_SURE_MARGIN = 25.0  # Every classification loss is below 1e-10 there.


def with_harmless_sentinel(planted: Planted, generator: np.random.Generator) -> Planted | None:
    """Add a row that one huge cell puts far on its own side. It has no loss and no slope."""
    task, value = planted.task, _sentinel(generator)
    if task.loss not in CLASSIFICATION:
        return None
    strengths = np.abs(planted.coef).max(axis=1) * _spreads(task.X)
    for column in generator.permutation(np.argsort(-strengths)[:20]):
        row = _dense_row(task.X, generator.integers(len(task.y)))
        row[column] = value
        margins = row @ planted.coef + planted.intercept
        is_own = margins == margins.max() if len(margins) > 1 else margins > 0
        y = np.where(is_own, 1.0, -1.0)
        is_sure = not replace(task, y=y[None]).losses(margins[None] / 4).any()
        if is_sure and is_own.sum() <= 1:
            return _with_row(planted, row, y)
    return None


def with_blocking_sentinel(planted: Planted, generator: np.random.Generator) -> Planted | None:
    """Add a useful column, and a row whose huge cell in it keeps its weights at about zero.

    The weights that fit this row are the optimum, but for a gain of about margin / sentinel.
    """
    task, value = planted.task, _sentinel(generator)
    source = int(np.argmax(task.y.min(axis=1) + (task.loss in CLASSIFICATION) * task.shares))
    row, y, slopes = _dense_row(task.X, source), task.y[source], planted.slopes
    signal = slopes @ y if task.loss in CLASSIFICATION else slopes[:, 0]
    column = generator.normal(size=len(signal)) + np.sign(value) * signal / (signal.std() or 1.0)
    wanted = np.log(y) if task.loss in LOG_LINK else y
    if task.loss in CLASSIFICATION:
        wanted = y * (_SURE_MARGIN if task.loss in ("log_loss", "multinomial") else 1.001)
        if not np.all((task.shares * column) @ slopes * y * value > 0):  # The row must block all.
            return None
    weights = (wanted - row @ planted.coef - planted.intercept) / value
    if not np.isfinite(weights).all():
        return None
    return _with_row(_with_columns(planted, [column], [weights], 1.0), np.append(row, value), y)


def with_unpenalised_column(planted: Planted, generator: np.random.Generator) -> Planted | None:
    """Move a part of a column into a new one, rare or not and perhaps doubled, with no penalty.

    That part is orthogonal to the slopes, so no gradient changes, and neither does a margin.
    """
    task = planted.task
    weighted = task.shares[:, None] * planted.slopes
    rows = np.flatnonzero(weighted.any(axis=1))
    rows = generator.permutation(rows)[: generator.choice([10, 30, 100, len(rows)])]
    values = 1 + generator.normal(size=len(rows))
    values -= weighted[rows] @ np.linalg.lstsq(weighted[rows], values, rcond=1e-12)[0]
    effects = np.abs(planted.coef).max(axis=1)
    source = np.argmax(effects * (_spreads(task.X) * effects < 10))  # not one of a large pair
    if not effects[source] or np.abs(values).max() < 0.1:
        return None
    column, unit = np.zeros(len(task.y)), np.zeros((1, task.X.shape[1]))
    column[rows], unit[0, source] = values, 1 / effects[source]
    part = sp.csr_array(column[:, None]) @ sp.csr_array(unit)
    planted = replace(planted, task=replace(task, X=task.X - part))
    copies = generator.choice([1, 1, 2])
    weights = planted.coef[source] / effects[source] / copies
    return _with_columns(planted, [column] * copies, [weights] * copies, 0.0)


BLEMISHES = {
    "harmless sentinel": with_harmless_sentinel,
    "blocking sentinel": with_blocking_sentinel,
    "unpenalised column": with_unpenalised_column,
}


def _sentinel(generator: np.random.Generator) -> float:
    return generator.choice([-1, 1]) * (10.0 ** generator.integers(6, 16) - 1)


def _spreads(X: Any) -> Array:
    return np.sqrt(np.maximum((X * X).mean(axis=0) - X.mean(axis=0) ** 2, 0.0))


def _dense_row(X: Any, row: int) -> Array:
    return X[[row]].toarray()[0] if sp.issparse(X) else X[row].copy()


def _with_row(planted: Planted, row: Array, y: Array) -> Planted:
    """The row has no loss at the optimum, so the penalty shrinks as the others' shares do."""
    task = planted.task
    kept = len(task.y) / (len(task.y) + 1)
    X = sp.vstack([task.X, row[None]], "csr") if sp.issparse(task.X) else np.vstack([task.X, row])
    weights = None if task.weights is None else np.append(task.weights, task.weights.mean())
    task = replace(task, X=X, y=np.vstack([task.y, y]), weights=weights)
    return replace(planted, task=replace(task, l1=task.l1 * kept, l2=task.l2 * kept))


def _with_columns(
    planted: Planted, columns: list[Array], coef: list[Array], factor: float
) -> Planted:
    X, added = planted.task.X, np.column_stack(columns)
    factors = np.append(np.ones(X.shape[1]), [factor] * len(columns))
    X = sp.hstack([X, sp.csr_array(added)], "csr") if sp.issparse(X) else np.hstack([X, added])
    return replace(
        planted,
        task=replace(planted.task, X=X),
        coef=np.vstack([planted.coef, *coef]),
        factors=None if factor == 1 else factors,
    )
