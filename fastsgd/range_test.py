"""The learning-rate range test: a sweep of rising rates, then short fits to choose one."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.extmath import row_norms

from fastsgd._design.blocks import Block
from fastsgd._design.sources import MemorySource
from fastsgd._estimator.base import BaseSGD
from fastsgd._estimator.settings import CONSTRAINTS, Settings, check_parameter, draw_seed
from fastsgd._input.frames import is_dask
from fastsgd._jit.compilation import Array
from fastsgd._jit.matrices import entries_per_row
from fastsgd._sgd.blow_up import BLOW_UP
from fastsgd._sgd.epochs import run_epoch, span_of, summed_losses
from fastsgd._sgd.scheduled import Descent, ScheduledOptions, data_of, row_loss
from fastsgd.losses import get_loss

__all__ = ["RangeTestResult", "lr_range_test"]

# The sweep: the rise from one rate to the next, the rows at each rate, and the most rates.
_RISE, _STAGE_ROWS, _MAX_STAGES = 10**0.2, 128, 200
_UNMOVED = 1e-3  # It starts at a rate that changes the objective by less than this share,
_DIVERGED = 4.0  # and ends at this many times the first objective.
_DIVERGENCE_PRECISION = 1.05  # Near the limit, the shuffle alone decides within about this factor.
# A large table is sampled thinly, so that the test costs less than two of its epochs.
# A smaller one can afford a sample that also steadies heavy tails.
_LARGE_TABLE, _THIN_ROWS, _AMPLE_ROWS, _AMPLE_ENTRIES = 1 << 19, 1 << 12, 1 << 16, 1 << 21
_FEWEST_BATCHES, _MAX_REPEATS, _MAX_OCTAVES = 8, 32, 60
_HEAVY_SHARE = 32  # At most one update in this many is given to the largest rows.
# Near the best is within both shares: of its objective, and of its gain on the zero model.
_SLACK, _GAIN_FORGONE = 0.03, 0.1


@dataclass(frozen=True, eq=False)
class RangeTestResult:
    """What `lr_range_test` found.

    Attributes
    ----------
    rates : ndarray
        The rates of the sweep, rising geometrically.
    losses : ndarray
        The objective on fixed rows after the updates at each rate. All are finite.
    steepest : float
        The rate at which the objective fell fastest against ``log(rate)``.
    diverges_at : float
        The lowest rate at which the sweep or a short fit blew up; infinity if none did.
    suggestion : float
        The ``eta0`` to use with ``learning_rate="constant"``.
    """

    rates: Array
    losses: Array
    steepest: float
    diverges_at: float
    suggestion: float


def lr_range_test(
    estimator: Any,
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    epochs: int = 5,
    random_state: Any = None,
) -> RangeTestResult:
    """Find a constant learning rate for an estimator on X as given.

    One descent runs at the rates ``rates[0] * 10^(k / 5)`` until it diverges
    (Smith, 2017). Then short fits from zero try rates below that point, and the
    lowest whose objective is within 3% of the best is suggested.

    Parameters
    ----------
    estimator : SGDRegressor or SGDClassifier
        Its loss, penalty, batch size, optimizer and averaging are used, and its
        schedule is not. It is neither fitted nor changed.
    X : array, data frame or sparse matrix of shape (n_samples, n_features)
    y : array of shape (n_samples,) or (n_samples, n_outputs)
    sample_weight : array of shape (n_samples,), default=None
    epochs : int, default=5
        The length of the fit that the rate should suit.
    random_state : int, RandomState, Generator or None, default=None
        None takes a copy of the estimator's.

    Returns
    -------
    RangeTestResult
        With ``rates``, ``losses``, ``steepest``, ``diverges_at`` and ``suggestion``.

    Raises
    ------
    ValueError
        For bad input, or if no rate lowers the objective.
    """
    if not isinstance(estimator, BaseSGD):
        raise TypeError(
            f"lr_range_test needs a fastsgd.SGDRegressor or SGDClassifier; got {estimator!r}. "
            "For a pipeline, pass its last step and the transformed X."
        )
    if is_dask(X):
        raise TypeError("lr_range_test takes rows in memory. Give it a computed sample of X and y.")
    check_parameter("lr_range_test", "epochs", epochs, CONSTRAINTS["max_iter"])
    if random_state is None:
        random_state = copy.deepcopy(estimator.random_state)
    check_parameter("lr_range_test", "random_state", random_state)
    with np.errstate(all="ignore"):  # Diverging is part of the test.
        bench = _Bench(estimator, X, y, sample_weight, draw_seed(random_state))
        rates, losses, diverges_at = _sweep(bench)
        # Without divergence, the sweep went far beyond the rates that did anything.
        top = diverges_at if diverges_at < math.inf else 100 * rates[np.argmin(losses)]
        suggestion = _lowest_good_rate(bench, top, int(epochs))
        if diverges_at < math.inf:
            diverges_at = _divergence(bench, suggestion, diverges_at, int(epochs))
    falls = np.convolve(-np.gradient(losses), [1, 2, 1])[1:-1]
    steepest = float(rates[np.argmax(falls[: np.argmin(losses) + 1])])
    return RangeTestResult(rates, losses, steepest, diverges_at, suggestion)


class _Bench:
    """Trains the estimator's models on chosen rows, and scores them on fixed ones.

    A few very large rows can set the limit on the rate, and a sample would miss
    them. So they are found first, and are in every short epoch and every score.
    """

    def __init__(self, estimator: Any, X: Any, y: Any, sample_weight: Any, seed: int) -> None:
        estimator = copy.copy(estimator)
        if estimator.learning_rate not in ("pa1", "pa2"):  # These are update rules too.
            estimator.learning_rate = "constant"
        settings = Settings.of(estimator, seed)
        assert isinstance(settings.options, ScheduledOptions)
        self._problem, options = settings.problem, settings.options
        self._generator, self._shuffle = np.random.default_rng(seed), options.shuffle

        block = estimator._reader(1).source(X, y, sample_weight).block
        targets = estimator._learn_targets(MemorySource(block))
        loss = self._problem.loss
        self._block = block = targets.encode(block, loss)
        self.n_rows, weights = len(block.y), block.weights
        if block.is_weightless:
            raise ValueError("class_weight leaves no row with a positive weight. Raise it.")

        self._batch_size = size = min(options.batch_size or self.n_rows, self.n_rows)
        self._options = options._replace(batch_size=size)
        self._data = data_of(block, 1 / weights.mean() if len(weights) else 1.0)
        self.stage_rows = min(max(_STAGE_ROWS // size, 1) * size, self.n_rows)
        ample = min(int(_AMPLE_ENTRIES / max(entries_per_row(block.X), 1)), _AMPLE_ROWS)
        self.budget = max(ample, _THIN_ROWS) if self.n_rows < _LARGE_TABLE else _THIN_ROWS
        self.epoch_rows = min(max(self.budget // size, _FEWEST_BATCHES) * size, self.n_rows)
        self._find_heavy_rows(block, weights)
        self._scored = self._fix_rows(weights)
        self._shape = targets.n_outputs, block.X.shape[1]
        # The perceptron loss is least for the zero model, so it cannot rank rates.
        judge = get_loss("hinge") if estimator.loss == "perceptron" else loss
        self._judge = row_loss(judge, targets.n_outputs)
        self.first_score = self.score(self.start())
        if not math.isfinite(self.first_score):
            raise ValueError("The loss of the zero model is not finite. Scale y down.")

    def _find_heavy_rows(self, block: Block, weights: Array) -> None:
        sizes = row_norms(block.X, squared=True)
        if not np.isfinite(sizes.max()):
            block.refuse_non_finite()
            raise ValueError("X holds values whose squares overflow. Standardise its columns.")
        if len(weights):
            sizes = (sizes + self._problem.fit_intercept) * (weights * self._data[3])
        self.largest_size = float(sizes.max()) + self._problem.fit_intercept or 1.0
        heavy = np.flatnonzero(sizes > 4 * sizes.mean(dtype=np.float64))
        count = max(self.epoch_rows // self._batch_size // _HEAVY_SHARE, 1)
        if len(heavy) > count:
            heavy = heavy[np.argpartition(sizes[heavy], -count)[-count:]]
        self._heavy = heavy

    def _fix_rows(self, weights: Array) -> Block:
        """Copy the rows to score, weighted so that they stand for the whole table."""
        pool = np.flatnonzero(weights) if len(weights) else None
        n_pool = self.n_rows if pool is None else len(pool)
        rows = self._generator.choice(n_pool, min(n_pool, self.budget), replace=False)
        rows = np.setdiff1d(rows if pool is None else pool[rows], self._heavy)
        stands_for = (n_pool - len(self._heavy)) / max(len(rows), 1)
        shares = np.repeat([stands_for, 1.0], [len(rows), len(self._heavy)])
        rows = np.concatenate([rows, self._heavy])
        shares = shares * weights[rows] if len(weights) else shares
        return replace(self._block.subset(rows), weights=shares / shares.sum())

    def draw(self, count: int) -> Array:
        """Return random rows."""
        return self._generator.choice(self.n_rows, count, replace=False)

    def draw_epoch(self) -> Array:
        """Return the order of a short epoch, which on a small table is a whole one."""
        rows = self.draw(self.epoch_rows)
        if self.epoch_rows < self.n_rows:
            rows[self._generator.choice(len(rows), len(self._heavy), replace=False)] = self._heavy
        return rows if self._shuffle else np.sort(rows)

    def start(self) -> Descent:
        state = self._options.blank_state(self._problem, self._shape, self.n_rows)
        return Descent(np.zeros(self._shape), np.zeros(self._shape[0]), state)

    def train(self, run: Descent, rows: Array, rate: float) -> bool:
        """Descend in place, and return whether that stayed finite."""
        visit = span_of(rows), len(rows), lambda *_: np.array([rate])
        epoch = self._options.epoch(self._problem, self._data, len(run.coef), *visit)
        return run_epoch(epoch, run.coef, run.intercept, run.state) is not None

    def fit(self, orders: Sequence[Array], rate: float) -> float:
        """Return the objective after an epoch in each order, from zero."""
        run = self.start()
        return self.score(run) if all(self.train(run, rows, rate) for rows in orders) else math.inf

    def score(self, run: Descent) -> float:
        """Return the objective, summed over the outputs; infinity after a blow-up."""
        (coef, intercept), rows = run.model(has_l1=False), np.arange(len(self._scored.y))
        total = summed_losses(data_of(self._scored), self._judge, rows, coef, intercept).sum()
        total += self._problem.penalty.value(coef)
        return float(total) if math.isfinite(total) else math.inf


def _sweep(bench: _Bench) -> tuple[Array, Array, float]:
    """Return the rates, the objective after each, and the rate that diverged."""
    first = bench.first_score
    # The scale of the rate depends on the loss, the optimizer and the units, so feel for it.
    rate, rows = 0.01 / bench.largest_size, bench.draw(bench.stage_rows)
    for _ in range(_MAX_STAGES):
        if abs(bench.fit([rows], rate) - first) <= _UNMOVED * abs(first):
            break
        rate /= 10

    run, rates, losses = bench.start(), [rate / _RISE], [first]
    for _ in range(_MAX_STAGES):
        is_finite = bench.train(run, bench.draw(bench.stage_rows), rate)
        loss = bench.score(run) if is_finite else math.inf
        if loss < math.inf:
            rates.append(rate)
            losses.append(loss)
        if loss - first > (_DIVERGED - 1) * max(abs(first), first - min(losses)):
            break
        rate *= _RISE
    else:
        rate = math.inf
    if len(rates) < 3:
        raise _nothing_to_learn()
    return np.array(rates[1:]), np.array(losses[1:]), rate


class _Trials:
    """Short fits at the rates ``top * 2^octave``, each scored by its median fit."""

    def __init__(self, bench: _Bench, top: float, epochs: int) -> None:
        repeats = min(max(bench.budget // bench.epoch_rows, 1), _MAX_REPEATS)
        self._fits = [[bench.draw_epoch() for _ in range(epochs)] for _ in range(repeats)]
        self._bench, self._top, self._scores = bench, top, dict[float, float]()

    def score(self, octave: float) -> float:
        if octave not in self._scores:
            ends = sorted(self._bench.fit(orders, self._top * 2**octave) for orders in self._fits)
            self._scores[octave] = ends[len(ends) // 2]
        return self._scores[octave]

    def is_near_best(self, octave: float) -> bool:
        score, first = self.score(octave), self._bench.first_score
        best = min(self._scores.values())
        slack = min(_SLACK * abs(best), _GAIN_FORGONE * (first - best))
        return best < first and score <= best + slack

    def near_best(self) -> list[float]:
        """Return the octaves tried so far that are near the best, lowest first."""
        return sorted(filter(self.is_near_best, self._scores))


def _lowest_good_rate(bench: _Bench, top: float, epochs: int) -> float:
    """Return the lowest rate whose short fits end near the best.

    The bottom of the valley is flat and noisy, so the best rate itself changes
    with the seed. Its low edge does not, and is the safe side for a longer fit.
    """
    trials = _Trials(bench, top, epochs)
    _walk_below_the_valley(trials, bench.first_score)
    if not trials.near_best():
        raise _nothing_to_learn()
    for octave in range(0, _MAX_OCTAVES, 2):  # A noisy sweep can stop below the best rate.
        if not trials.is_near_best(octave) or trials.score(octave + 2) >= trials.score(octave):
            break
    for step in (1, 0.5, 0.25):
        edge, *others = trials.near_best()
        trials.score(edge - step)
        if not others:  # A narrow valley: its bottom may lie on either side.
            trials.score(edge + step)
    return float(top * 2 ** trials.near_best()[0])


def _walk_below_the_valley(trials: _Trials, first_score: float) -> None:
    """Quarter the rate until the fits get worse twice in a row for being too slow."""
    previous, n_rises = math.inf, 0
    for octave in range(0, -_MAX_OCTAVES, -2):
        score = trials.score(octave)
        is_too_slow = previous < score < first_score and not trials.is_near_best(octave)
        previous, n_rises = score, n_rises + 1 if is_too_slow else 0
        if n_rises == 2:
            return


def _divergence(bench: _Bench, safe: float, top: float, epochs: int) -> float:
    """Return the lowest rate, up to ``top``, at which a fit blows up.

    The sweep stays only briefly at each rate, so it passes that one before the loss shows it.
    """
    n_orders = min(epochs, max(bench.budget // bench.epoch_rows, 1))
    orders, limit = [bench.draw_epoch() for _ in range(n_orders)], BLOW_UP * abs(bench.first_score)
    while top > _DIVERGENCE_PRECISION * safe:
        rate = max(top / 2, math.sqrt(safe * top))
        safe, top = (safe, rate) if bench.fit(orders, rate) > limit else (rate, top)
    return top


def _nothing_to_learn() -> ValueError:
    return ValueError(
        "No learning rate lowered the objective below that of the zero model, so there is none to "
        "suggest. Check that y depends on X, lower alpha, or standardise the columns of X."
    )
