"""One call of `partial_fit`: check the chunk, carry on from the last call, and publish."""

import math
import time
import warnings
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning

from fastsgd._batch.options import AutomaticOptions
from fastsgd._design.blocks import Block
from fastsgd._estimator.blas import one_blas_thread
from fastsgd._estimator.history import History
from fastsgd._estimator.loop import run_epoch
from fastsgd._estimator.resumption import (
    describe_objective,
    resumed_learner,
    resumed_solvers,
    share_kept,
)
from fastsgd._estimator.settings import Settings
from fastsgd._estimator.single_rows import KeptSettings, row_learner_for
from fastsgd._estimator.transaction import Rollback, transaction
from fastsgd._input.columns import survey_for_partial_fit
from fastsgd._input.inputs import is_dask
from fastsgd._jit.compilation import Array
from fastsgd._online.baseline import compare_with_constant
from fastsgd._online.learner import LARGEST_VALUE, Learner, Overflow, online_rule
from fastsgd._online.newton.learner import Newton
from fastsgd._online.terms import ROWS
from fastsgd._online.whitened.learner import WhitenedSGD
from fastsgd._sgd.shuffle import Shuffle

MAX_COEFFICIENTS = 1 << 32  # Columns times outputs. As an array, coef_ then takes 34 GB.


def partial_fit(estimator: Any, X: Any, y: Any, sample_weight: Any, classes: Any) -> None:
    learner = estimator.__dict__.get("_learner")
    try:
        _learn(estimator, X, y, sample_weight, classes)
    except BaseException:
        if learner is not None and estimator.__dict__.get("_learner") is learner:
            learner.undo()
        raise


def _learn(estimator: Any, X: Any, y: Any, sample_weight: Any, classes: Any) -> None:
    fields = estimator.__dict__
    kept = fields.get("_kept_settings")
    if kept is not None and kept.are_current(fields):
        short_cut = kept.row_learner if sample_weight is None else None
        # Both set no attribute before their last step, so they need no transaction.
        if not (short_cut and short_cut.learn(estimator, X, y, classes)):
            _learn_chunk(estimator, X, y, sample_weight, classes, kept.settings)
        return
    with transaction(estimator):
        if estimator.early_stopping:
            raise ValueError("early_stopping should be False with partial_fit.")
        kept = KeptSettings(estimator, fields.get("_resume", {}).get("seed"))
        if not _learn_chunk(estimator, X, y, sample_weight, classes, kept.settings):
            raise Rollback
        kept.row_learner = row_learner_for(estimator, kept.settings)
        estimator._kept_settings = kept


@np.errstate(all="ignore")
def _learn_chunk(
    estimator: Any, X: Any, y: Any, sample_weight: Any, classes: Any, settings: Settings
) -> bool:
    """Make one pass. Return whether any row had a weight."""
    if is_dask(X):
        raise TypeError("partial_fit takes rows in memory. Give Dask data to fit.")
    is_first = not estimator.__sklearn_is_fitted__()
    survey = survey_for_partial_fit(estimator, X, is_first)
    block = estimator._read(X, y, sample_weight, settings.n_threads, is_first, survey=survey)
    targets = estimator._chunk_targets(block, classes)
    _check_size(block.X.shape[1], targets.n_outputs)
    encoded = targets.encode(block, settings.problem.loss)
    if encoded.is_weightless:
        block.refuse_non_finite()
        return False
    objective = describe_objective(settings.problem, targets)
    origin = {"seed": settings.options.seed, "objective": objective}
    with History(1, estimator.verbose) as history:
        if isinstance(settings.options, AutomaticOptions):
            _learn_online(estimator, encoded, targets.n_outputs, settings, origin)
            if estimator.verbose:
                history.add(estimator.history_["objective"][0], math.nan)
        else:
            solvers = resumed_solvers(estimator, block, targets, settings)
            run_epoch(solvers, history, None)
            estimator._publish(solvers, history, origin, vars(estimator).get("t_", 1.0) - 1)
    return True


def _check_size(n_features: int, n_outputs: int) -> None:
    if n_features * n_outputs > MAX_COEFFICIENTS:
        raise ValueError(
            f"{n_features:,} columns for each of {n_outputs:,} classes or outputs are more than "
            f"the limit of 2**{MAX_COEFFICIENTS.bit_length() - 1} coefficients. "
            "Hash into fewer columns, or use fewer classes."
        )


def _learn_online(
    estimator: Any, block: Block, n_outputs: int, settings: Settings, origin: dict[str, Any]
) -> None:
    started, problem, n_rows = time.perf_counter(), settings.problem, len(block.y)
    block = replace(block, y=np.ascontiguousarray(block.y, np.float64).reshape(n_rows, -1))
    if (
        not np.abs(block.y[block.weights > 0] if len(block.weights) else block.y).max()
        < LARGEST_VALUE
    ):
        raise _overflow()
    rule = online_rule(problem, settings.half_life, is_classifier(estimator), n_outputs)
    share = share_kept(vars(estimator).get("_resume", {}).get("objective"), origin["objective"])
    learner, baseline = resumed_learner(estimator, block, n_outputs, rule, problem, share)
    order = _order_of_rows(block, learner, settings)
    with one_blas_thread() if isinstance(learner, WhitenedSGD) else nullcontext():
        try:
            learner, loss_sum = learner.learn(block, order, problem.loss.compiled)
        except Overflow:
            block.refuse_non_finite()
            raise _overflow() from None
        loss = loss_sum / (block.weights.sum() if len(block.weights) else n_rows)
        ratio, baseline = compare_with_constant(learner, block, order, problem.loss, loss, baseline)
    if ratio is not None:
        warnings.warn(
            f"On the rows just seen, the model's loss is {ratio:.3g} times that of a constant. "
            "Look for extreme values in X and y. If the relation has changed, set half_life; "
            "if the rows are sorted, shuffle them or use fit_stream.",
            ConvergenceWarning,
            stacklevel=7,
        )
    estimator._publish_learner(
        learner,
        n_rows,
        loss,
        time.perf_counter() - started,
        n_iter_=1,
        converged_=False,
        solver_=learner.name,
        _resume={**origin, "baseline": baseline},
    )


def _order_of_rows(block: Block, learner: Learner, settings: Settings) -> Array:
    (n_rows, n_features), options = block.X.shape, settings.options
    # Under a half-life the order is time. Recursive least squares ends the same in any order.
    in_order = settings.half_life or (isinstance(learner, Newton) and learner.rule.quadratic)
    if n_rows == 1 or in_order or not options.shuffle:
        return np.arange(n_rows)
    generator = block.generator(options.seed, int(learner.stats[ROWS]))
    return Shuffle(n_rows, n_features, generator).rows(0, n_rows)


def _overflow() -> ValueError:
    return ValueError(
        "These rows overflow the model, which is left as it was. Rescale X and y "
        f"so that their values stay below {LARGEST_VALUE:g}, or drop the rows."
    )
