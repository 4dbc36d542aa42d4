"""Choosing ``alpha`` by cross-validation, on behalf of an estimator."""

import warnings
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import signature
from numbers import Integral
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn import config_context
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing, indexable
from tqdm.auto import tqdm

from fastsgd._auto.choice import chosen_problems
from fastsgd._batch.options import AutomaticOptions
from fastsgd._batch.path.folds import Fold
from fastsgd._batch.path.search import ScoredPath, Search
from fastsgd._design.blocks import Block
from fastsgd._design.dataset import Dataset
from fastsgd._design.sources import MemorySource
from fastsgd._estimator.column_options import ColumnOptions
from fastsgd._estimator.model import Model
from fastsgd._estimator.settings import Settings
from fastsgd._jit.compilation import Array
from fastsgd.losses import Loss

_WANTED_ALPHAS = "a count of 1 or more, or a list of finite numbers of 0 or more"


def read_alphas(owner: str, alphas: Any) -> int | Array:
    """Return a count, or the values from the largest down."""
    if isinstance(alphas, Integral) and int(alphas) >= 1:
        return int(alphas)
    values = np.asarray(alphas)
    is_list = values.ndim == 1 and values.size and values.dtype.kind in "iuf"
    if not (is_list and np.all(np.isfinite(values) & (values >= 0))):
        raise ValueError(
            f"The 'alphas' parameter of {owner} must be {_WANTED_ALPHAS}. Got {alphas!r}."
        )
    return np.sort(values.astype(np.float64))[::-1].copy()


def select_and_fit(
    model: Any,
    X: Any,
    y: Any,
    sample_weight: Any,
    split_metadata: dict[str, Any],
    *,
    alphas: int | Array,
    cv: Any,
    scoring: Any,
    verbose: int,
) -> tuple[ScoredPath, Array]:
    """Score a path, and fit ``model``, a plain estimator whose alpha is one, at the best.

    Returns the path, and the coefficients that all rows give at each alpha.
    """
    settings = Settings.for_fit(model)
    reader = model._reader(settings.n_threads)
    source = reader.source(X, y, sample_weight, in_place=True)
    block, targets = source.block, model._learn_targets(source)
    problem, options = settings.problem, settings.options
    problem_of = partial(ColumnOptions.of(settings, reader.encoding).applied, problem)
    model._model = Model(reader.encoding, getattr(targets, "classes", None))
    assert isinstance(options, AutomaticOptions)
    encoded = source.transformed(targets.encode, problem.loss)
    dataset = Dataset(encoded, targets.n_outputs, problem.fit_intercept)
    kinds = reader.encoding.groups, reader.encoding.is_level, is_classifier(model)
    losses = [own.loss for own in chosen_problems(dataset, problem, settings.auto, *kinds)]

    splitter = check_cv(cv, block.y, classifier=is_classifier(model) and block.y.ndim == 1)
    splits = list(splitter.split(X, block.y, **split_metadata))
    if not splits:
        raise ValueError("cv gave no splits. If it is a generator that was used up, pass a list.")
    folds = partial(_folds, model, block, dataset, problem.loss, splits)
    score = None if scoring is None else _Scorer(check_scoring(model, scoring), model, X, block)
    count = alphas if isinstance(alphas, int) else len(alphas)
    with tqdm(total=count * (len(splits) + 1), unit="fit", disable=not verbose) as bar:
        search = Search(dataset, problem_of, losses, options, model.max_iter, folds, score, bar)
        path = search.along_own_grid(alphas) if isinstance(alphas, int) else search.along(alphas)
    _check(path, model.tol)

    penalty = problem.penalty.times(float(path.alphas[path.best]))
    best = replace(settings, problem=problem._replace(penalty=penalty))
    # A barrier or SDCA gains little from a start, and ends nearer to a plain fit without one.
    start: tuple[Array, ...] = ()
    if not (problem.loss.is_piecewise or dataset.sparse):
        weights = dataset.to_caller([path.models[path.best]])
        start = weights[:, :-1], weights[:, -1]
    model._fit(source, targets, reader.encoding, best, {"X": X, "y": y}, *start)
    # Zeros that are never written take no memory.
    coefs = np.zeros((*path.models.shape[:2], dataset.n_features))
    coefs[..., dataset.kept(np.arange(dataset.n_features))] = path.models[..., :-1] + 0.0
    coefs[path.best] = model.coef_
    return path, coefs.reshape(len(coefs), *model.coef_.shape)


def _folds(
    model: Any, block: Block, dataset: Dataset, loss: Loss, splits: list[Any], which: slice
) -> Iterator[Fold]:
    """Each fold is weighted as a fit on its training rows alone would weight it."""
    numbers = np.arange(dataset.n_rows)
    given = block.weights if len(block.weights) else np.ones(len(numbers))
    weights = dataset.table.shares(numbers, 1.0)
    for k, (training, held_out) in list(enumerate(splits))[which]:
        counts = np.bincount(numbers[training], minlength=len(numbers))
        if getattr(model, "class_weight", None) == "balanced":
            rows = MemorySource(replace(block, weights=counts * given))
            weights = model._learn_targets(rows).encode(block, loss).weights
        if not counts @ weights:
            raise ValueError(
                f"The training rows of fold {k} have no weight. Choose other folds, "
                "for example with cv=KFold(shuffle=True)."
            )
        held_out = numbers[held_out]
        yield Fold(dataset.reweighted(counts * weights), held_out[given[held_out] > 0], weights)


class _Scorer:
    """A scikit-learn scorer, which gets held-out rows as the caller holds them."""

    def __init__(self, scorer: Any, model: Any, X: Any, block: Block) -> None:
        self._scorer, self._model, self._block = scorer, model, block
        self._X = block.X if sp.issparse(X) else indexable(X)[0]
        # Whatever `make_scorer` makes has the parameter, even if its metric has not.
        metric = getattr(scorer, "_score_func", scorer)
        self._takes_weights = "sample_weight" in signature(metric).parameters

    def __call__(self, fold: Fold, models: Array) -> Array:
        rows, block = fold.held_out, self._block
        if not len(rows):
            return np.full(len(models), np.nan)
        weights = block.weights[rows] if len(block.weights) else None
        try:
            return self._scores(fold, models, rows, weights)
        except ValueError:
            if not len(stand_ins := self._rows_of_absent_classes(rows)):
                raise
        # A metric of probabilities wants to see every class. Rows without weight can show them.
        if not self._takes_weights:
            return np.full(len(models), np.nan)
        weights = np.append(np.ones(len(rows)) if weights is None else weights, 0.0 * stand_ins)
        return self._scores(fold, models, np.append(rows, stand_ins), weights)

    def _rows_of_absent_classes(self, rows: Array) -> Array:
        if not is_classifier(self._model) or self._block.y.ndim > 1:
            return rows[:0]
        classes, firsts = np.unique(self._block.y, return_index=True)
        return firsts[~np.isin(classes, self._block.y[rows])]

    def _scores(self, fold: Fold, models: Array, rows: Array, weights: Array | None) -> Array:
        X, y = _safe_indexing(self._X, rows), self._block.y[rows]
        metadata = {"sample_weight": weights} if weights is not None and self._takes_weights else {}
        candidate, scores = copy(self._model), np.empty(len(models))
        with config_context(enable_metadata_routing=False):  # The weights need no request.
            for k, own in enumerate(models):
                candidate._model = self._model._model.with_weights(fold.training.to_caller([own]))
                scores[k] = self._scorer(candidate, X, y, **metadata)
        return scores


def _check(path: ScoredPath, tol: float | None) -> None:
    if np.isnan(path.scores).all():
        raise ValueError(
            "No fold could be scored. Check that the held-out rows have weight, "
            "and that scoring is defined on so few of them."
        )
    if not (path.converged or tol is None):
        warnings.warn(
            "Some fits along the path stopped short of tol, so their scores may be off. "
            "Raise max_iter or tol, or leave out the smallest alphas.",
            ConvergenceWarning,
            stacklevel=4,
        )
