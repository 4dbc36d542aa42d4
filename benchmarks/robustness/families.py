"""Seeded tables of every size class, each family meant for one of the solver's methods."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.sparse as sp

from ..oracles import CLASSIFICATION, LOG_LINK, Array, Task
from .blemishes import BLEMISHES
from .planting import NotPlantedError, Planted, Units, plant

_REGRESSION = (
    *("squared_error",) * 3,
    *LOG_LINK,
    "huber",
    "quantile",
    "absolute_error",
    "epsilon_insensitive",
    "squared_epsilon_insensitive",
)
LOSSES = (*_REGRESSION, *CLASSIFICATION, "hinge", "log_loss", "multinomial")
_SMOOTH = "squared_error", "log_loss", *LOG_LINK
_DRAWS = 30


@dataclass(frozen=True)
class Table:
    """Columns near unit size. The first `n_raw` will get units, offsets and collinear partners."""

    X: Any
    kind: str
    n_raw: int = 0


@dataclass(frozen=True)
class Problem:
    family: str
    kind: str
    planted: Planted
    chunk_rows: int | None  # for fit_stream; None is for fit


class Draw:
    """The random choices of one problem."""

    def __init__(self, generator: np.random.Generator, size: float, smallest: bool) -> None:
        self.generator, self._size, self._smallest = generator, size, smallest

    def chance(self, probability: float) -> bool:
        return self.generator.random() < probability

    def pick(self, *options: Any) -> Any:
        return options[self.generator.integers(len(options))]

    def count(self, low: float, high: float) -> int:
        """Log-uniform, with a tenth of the draws at each end."""
        share = np.clip(self.generator.uniform(-0.125, 1.125), 0, 0 if self._smallest else 1)
        return max(10, round(self._size * low * (high / low) ** share))

    def dense(self, n: int, d: int) -> Table:
        n, generator = max(n, 40), self.generator
        X = generator.standard_normal((n, d))
        if self.chance(0.5):
            X += generator.normal(size=(n, 4)) @ generator.normal(size=(4, d)) / 2
        if self.chance(0.25):
            X *= generator.lognormal(-0.25, 0.5, (n, 1))
        if self.chance(0.25):
            X[:, : d // 4] = X[:, : d // 4] > 1.5
        return Table(X, "dense", d if self.chance(0.75) else 0)

    def embeddings(self, n: int, d: int) -> Table:
        X = self.dense(n, d).X / np.sqrt(np.arange(1, d + 1))
        return Table(X / np.linalg.norm(X, axis=1, keepdims=True), "embeddings")

    def text(self, n: int, d: int) -> Table:
        """Words with Zipf's frequencies, as counts or as rows of unit length."""
        n = max(n, 40)
        lengths = 1 + self.generator.poisson(self.pick(8, 15, 25), n)
        words = (d + 1) ** self.generator.random(lengths.sum()) - 1
        columns = self.generator.permutation(d)[words.astype(int)]
        X = _counts(np.repeat(np.arange(n), lengths), columns, (n, d))
        if self.chance(0.25):
            return Table(X, "counts")
        X = X @ sp.diags_array(1 + np.log((n + 1) / (1 + (X > 0).sum(axis=0))))
        return Table(sp.diags_array(X.power(2).sum(axis=1) ** -0.5) @ X, "tf-idf")

    def one_hot(self, n: int, d: int) -> Table:
        n, n_fields = max(n, 40), self.pick(2, 3, 5)
        levels = (d // n_fields * self.generator.random((n, n_fields)) ** 2).astype(int)
        columns = levels + d // n_fields * np.arange(n_fields)
        return Table(_counts(np.repeat(np.arange(n), n_fields), columns.ravel(), (n, d)), "one-hot")

    def sparse(self, n: int, d: int, raw_chance: float) -> Table:
        n_raw = min(self.pick(2, 4, 8), d // 3) if self.chance(raw_chance) else 0
        table = self.pick(self.text, self.text, self.one_hot)(n, d - n_raw)
        if not n_raw:
            return table
        numbers = sp.csr_array(self.generator.normal(size=(table.X.shape[0], n_raw)))
        return Table(sp.hstack([numbers, table.X], "csr"), f"{table.kind}+raw", n_raw)


def _counts(rows: Array, columns: Array, shape: tuple[int, int]) -> Any:
    return sp.csr_array((np.ones(len(rows)), (rows, columns)), shape)


def _small(draw: Draw) -> Table:
    d = draw.count(10, 200)
    n = draw.pick(d // 2, d + 5, draw.count(500, 20_000), draw.count(500, 20_000))
    return draw.dense(n, d) if draw.chance(0.7) else draw.sparse(n, d, raw_chance=0.7)


def _tall(draw: Draw) -> Table:
    n = draw.count(60_000, 300_000)
    return draw.dense(n, draw.count(20, 40) if n > 150_000 else draw.count(40, 100))


def _wide(draw: Draw) -> Table:
    if draw.chance(0.5):
        return draw.sparse(draw.count(3000, 40_000), draw.count(2000, 20_000), raw_chance=1)
    if draw.chance(0.15):
        return draw.dense(draw.count(100, 300), draw.count(5000, 20_000))
    d = draw.count(600, 2500)
    return draw.dense(draw.pick(d * 2 // 3, d + 50, draw.count(2500, 3500)), d)


def _short_rows(draw: Draw) -> Table:
    if draw.chance(0.15):
        return draw.embeddings(draw.count(5000, 10_000), draw.count(256, 512))
    return draw.sparse(draw.count(8000, 60_000), draw.count(1500, 20_000), raw_chance=0)


def _any_shape(draw: Draw) -> Table:
    if draw.chance(0.4):
        return draw.sparse(draw.count(2000, 40_000), draw.count(200, 20_000), raw_chance=0.7)
    if draw.chance(0.5):
        return draw.dense(draw.count(100, 1000), draw.count(100, 3000))
    return draw.dense(draw.count(1000, 50_000), draw.count(10, 100))


FAMILIES: dict[str, Callable[[Draw], Table]] = {
    "small": _small,  # for exact Newton steps
    "tall": _tall,  # for SVRG
    "wide": _wide,  # for Newton-CG
    "short rows": _short_rows,  # for SDCA
    "l1": _any_shape,  # for proximal Newton
}


def family_of(seed: int) -> str:
    return list(FAMILIES)[seed % len(FAMILIES)]


def generated_problem(
    seed: int, size: float = 1.0, smallest: bool = False, clean: bool = False
) -> Problem:
    """Return a problem of the seed's family.

    `size` is a factor on the rows and the columns. `smallest` takes the low end of their ranges.
    `clean` leaves out sentinels and unpenalised columns.
    """
    family = family_of(seed)
    cycle, turn = divmod(seed // len(FAMILIES), len(LOSSES))
    # SVRG takes only smooth losses, so tall tables have them in seven cycles of eight.
    loss = _SMOOTH[turn % len(_SMOOTH)] if family == "tall" and cycle % 8 else LOSSES[turn]
    for attempt in range(_DRAWS):
        draw = Draw(np.random.default_rng([seed, attempt]), size, smallest)
        table = FAMILIES[family](draw)
        task, units = _task(draw, table, family, loss)
        with suppress(NotPlantedError), np.errstate(all="ignore"):
            planted = plant(task, units, draw.generator)
            streamed = family != "short rows" and draw.chance(0.15)
            chunk_rows = len(task.y) // draw.pick(2, 3, 7) + 1 if streamed else None
            problem = Problem(family, table.kind, planted, chunk_rows)
            return problem if clean else _blemished(problem, draw)
    raise NotPlantedError(f"No optimum could be planted in {_DRAWS} tables of seed {seed}.")


def _blemished(problem: Problem, draw: Draw) -> Problem:
    """Give three problems in five one of the blemishes that they allow."""
    names = draw.generator.permutation(list(BLEMISHES)) if draw.chance(0.6) else []
    for name in names:
        if planted := BLEMISHES[name](problem.planted, draw.generator):
            return replace(problem, kind=f"{name}, {problem.kind}", planted=planted)
    return problem


def _task(draw: Draw, table: Table, family: str, loss: str) -> tuple[Task, Units]:
    generator, (n, d) = draw.generator, table.X.shape
    order = generator.permutation(d) if sp.issparse(table.X) else np.arange(d)
    X = sp.csr_array(table.X[:, order]) if sp.issparse(table.X) else table.X
    fit_intercept = draw.chance(0.9)
    raw = generator.permutation(np.flatnonzero(order < table.n_raw))
    with_offsets, is_lasso_on_words = (
        fit_intercept and draw.chance(0.6),
        family == "l1" and sp.issparse(X),
    )
    units, paired = _units(draw, d, raw, with_offsets, 6.5 if is_lasso_on_words else 5)

    several = loss == "multinomial" or draw.chance(0.2)
    n_outputs = draw.pick(3, 4, 5) if several and n > 300 else 3 if loss == "multinomial" else 1
    y = _targets(draw, _signal(draw, X, n_outputs, paired), loss)
    weights = None
    if draw.chance(0.3):
        weights = generator.lognormal(0, 1, n) * (generator.random(n) < 0.9)
        weights *= 10 ** generator.uniform(-6, 6)

    alpha = 1e-4 if draw.chance(0.6) else 10 ** generator.uniform(-4.5, -2)
    if family in ("small", "tall") and n > 20 * d and loss in _REGRESSION and draw.chance(0.25):
        alpha = 0.0 if table.kind == "dense" else alpha
    l1_ratio = draw.pick(0.15, 0.5, 1, 1) if family == "l1" else 0
    if l1_ratio and not sp.issparse(X) and draw.chance(0.7):
        alpha = 10 ** generator.uniform(-3, -1.3)  # Enough to zero many dense columns.
    penalty = alpha * l1_ratio, alpha * (1 - l1_ratio)
    quantile, power = generator.uniform(0.05, 0.95), generator.uniform(1.2, 1.8)
    return Task(X, y, loss, *penalty, weights, fit_intercept, 0.1, quantile, power), units


def _units(
    draw: Draw, d: int, raw: Array, with_offsets: bool, digits: float
) -> tuple[Units, Array]:
    """Return units for the raw columns, and the ends among pairs like start and end times.

    An end is its start plus a duration that is 100 to 10^digits times smaller.
    """
    generator, sizes, offsets = draw.generator, np.ones(d), np.zeros(d)
    sizes[raw] = 10 ** generator.uniform(-2, draw.pick(1, 4), len(raw))
    n_pairs = min(draw.pick(0, 1, 1, 3, 30), len(raw) // 2)
    starts, ends = raw[:n_pairs], raw[n_pairs : 2 * n_pairs]
    sizes[ends] = 10 ** generator.uniform(1, 3, n_pairs)
    sizes[starts] = sizes[ends] * 10 ** generator.uniform(2, digits, n_pairs)
    if with_offsets:
        offsets[raw] = sizes[raw] * 10 ** generator.uniform(-1, 2, len(raw))
        offsets[ends] = offsets[starts]

    def with_pairs(diagonal: Array, shared: Array) -> Any:
        return sp.csr_array(
            sp.diags_array(diagonal) + sp.csr_array((shared, (starts, ends)), (d, d))
        )

    mixing, inverse = with_pairs(sizes, sizes[starts]), with_pairs(1 / sizes, -1 / sizes[ends])
    return Units(mixing, inverse, offsets), ends


def _signal(draw: Draw, X: Any, n_outputs: int, durations: Array) -> Array:
    """Return margins of unit spread. Where there are pairs, their differences carry half."""
    generator, d = draw.generator, X.shape[1]
    coef = generator.normal(size=(d, n_outputs))
    coef[generator.random(d) > draw.pick(1, max(0.1, 10 / d))] *= 0.01
    signal = _standardised(X @ coef)
    if len(durations):
        coef = generator.normal(size=(len(durations), n_outputs))
        signal = _standardised(signal + _standardised(X[:, durations] @ coef))
    return signal


def _standardised(columns: Array) -> Array:
    return (columns - columns.mean(axis=0)) / (columns.std(axis=0) + 1e-12)


def _targets(draw: Draw, signal: Array, loss: str) -> Array:
    """Return a column for each output. Classes are columns of -1 and 1."""
    generator, (n, k) = draw.generator, signal.shape
    noise = generator.standard_t(draw.pick(3, 30), (n, k)) * draw.pick(0.3, 0.6, 1)
    if loss in CLASSIFICATION:
        scores = signal + noise + generator.normal(0, 0.4, k)
        labels = scores.argmax(axis=1) if k > 1 else (scores[:, 0] > 0).astype(int)
        labels[:12] = np.arange(12) % max(k, 2)  # No class is absent.
        return np.where(labels[:, None] == (np.arange(k) if k > 1 else 1), 1.0, -1.0)
    if loss in LOG_LINK:
        means = np.exp(np.clip(signal / 2, -3, 3) + generator.uniform(-0.5, 1.5))
        amounts = generator.gamma(4, 1 / 4, (n, k))
        if loss == "gamma":
            return means * amounts
        return generator.poisson(means) * (amounts if loss == "tweedie" else 1.0)
    return signal + noise + draw.pick(0, 2)
