"""Linear classification by stochastic gradient descent."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Self

import numpy as np
import scipy.sparse as sp
from scipy.special import expit, log_expit, softmax
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from fastsgd._design.blocks import Block
from fastsgd._design.sources import Source
from fastsgd._estimator.base import BaseSGD
from fastsgd._input.frames import is_dask
from fastsgd._input.targets import Labels, LabelWeights, MultiLabels
from fastsgd._jit.compilation import Array
from fastsgd.losses import Loss
from fastsgd.schedules import Schedule


def _has_probabilities(classifier: "SGDClassifier") -> bool:
    if classifier.loss not in ("log_loss", "multinomial", "modified_huber"):
        raise AttributeError(
            f"probability estimates are not available for loss={classifier.loss!r}"
        )
    return True


class SGDClassifier(ClassifierMixin, BaseSGD):
    """A linear classifier fitted by stochastic gradient descent, with no scaling or tuning.

    For two classes, with ``y`` read as -1 and 1, it minimises

    ``sum(s * loss(y, X @ coef + intercept)) / sum(s)
    + sum(l1_ * |coef|) + sum(l2_ * coef^2) / 2``

    With more, it does so for each class against the rest. A ``y`` with several
    columns of zeros and ones, dense or sparse, is multi-label: each column has a
    model of its own. Parameters and attributes not listed here are those of
    `SGDRegressor`.

    Parameters
    ----------
    loss : str or fastsgd.losses.Loss, default="hinge"
        Also "log_loss", "modified_huber", "squared_hinge", "perceptron",
        "squared_error", "huber", "epsilon_insensitive" and
        "squared_epsilon_insensitive". "multinomial" fits all classes as one model,
        with the loss ``log(sum(exp(margins))) - margins[class]``. Under "auto",
        "perceptron" fits the hinge loss, because its own optimum is the zero model.
    class_weight : dict, "balanced" or None, default=None
        Multiplies the weight ``s`` of each row by that of its class. "balanced"
        gives all classes the same total weight.
    eta0, power_t : float, default=None
        The first rate of a named schedule (0.01) and the exponent of
        "invscaling" (0.5). Giving either with "auto" selects "optimal".

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
    intercept_ : ndarray of shape (1,) or (n_classes,)

    Examples
    --------
    >>> model = SGDClassifier().fit([[1e4], [2e4], [8e4], [9e4]], ["low", "low", "high", "high"])
    >>> model.predict([[7e4]]).tolist()
    ['high']
    """

    _read_targets = staticmethod(Labels.read)

    def __init__(
        self,
        loss: str | Loss = "hinge",
        *,
        penalty: str | None = "l2",
        alpha: float | str = "auto",
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        max_iter: int = 1000,
        tol: float | None = 1e-4,
        shuffle: bool = True,
        verbose: int = 0,
        epsilon: float | str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        learning_rate: str | Schedule = "auto",
        eta0: float | None = None,
        power_t: float | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        class_weight: dict[Any, float] | str | None = None,
        warm_start: bool = False,
        average: bool | int = False,
        batch_size: int | str | None = "auto",
        optimizer: str = "sgd",
        momentum: float = 0.9,
        half_life: float | None = None,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: Any = False,
        interactions: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def partial_fit(self, X: Any, y: Any, classes: Any = None, sample_weight: Any = None) -> Self:
        """Learn from one more chunk of rows, in one pass. See `SGDRegressor.partial_fit`.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,), or matrix of shape (n_samples, n_labels)
        classes : array, list or set, default=None
            Every label that will ever come. The first call needs it, unless ``y`` is a matrix.
        sample_weight : array of shape (n_samples,), default=None

        Returns
        -------
        self
        """
        self._learn_chunk(X, y, sample_weight, classes)
        return self

    def decision_function(self, X: Any) -> Any:
        """Return the margins ``X @ coef_.T + intercept_``.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, a positive margin means ``classes_[1]``.
        """
        return self._from_margins(X, _scores)

    def predict(self, X: Any) -> Any:
        """Return the class with the highest margin.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,)
            After a multi-label fit, a matrix with 1 where the margin is positive, which
            is sparse if ``y`` was. A lazy Dask array if X is a Dask collection.
        """
        if self._label_matrix == "sparse" and not is_dask(X):
            return self._from_margins(X, _sparse_label_matrix)
        return self._from_margins(X, self._predictor(self._model.classes, self._model.encoding))

    @available_if(_has_probabilities)
    def predict_proba(self, X: Any) -> Any:
        """Return each class's probability against the rest, scaled to sum to one.

        That is ``1 / (1 + exp(-margin))`` for "log_loss", and
        ``(clip(margin, -1, 1) + 1) / 2`` for "modified_huber". Under "multinomial"
        the probabilities are ``exp(margin) / sum(exp(margins))``. After a multi-label fit
        they are those of each label, and are not scaled.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        function = _label_probabilities if self._label_matrix else _probabilities
        return self._from_margins(X, partial(function, self.loss))

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Any) -> Any:
        """Return ``log(predict_proba(X))``.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
        """
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy, ``sum(s * (prediction == y)) / sum(s)``.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        float
        """
        if any(map(is_dask, (X, y, sample_weight))):
            return self._score_on_dask(X, y, sample_weight)
        return super().score(X, Labels.read(y), sample_weight)

    @property
    def _label_matrix(self) -> str | None:
        return self._model.encoding and self._model.encoding.label_matrix

    def _checked(self, targets: MultiLabels) -> MultiLabels:
        if self.loss == "multinomial":
            raise ValueError(
                'loss="multinomial" takes one class for each row, but y is a matrix of labels. '
                'Use loss="log_loss", or pass the class numbers, y.argmax(axis=1).'
            )
        if self.class_weight is not None:
            raise ValueError(
                "class_weight takes one class for each row, but y is a matrix of labels. "
                "Use sample_weight, or OneVsRestClassifier(SGDClassifier(class_weight=...))."
            )
        return targets

    def _learn_targets(self, source: Source) -> Labels | MultiLabels:
        counted = source.total(LabelWeights.of)
        if isinstance(counted, MultiLabels):
            return self._checked(counted)
        counted.check_are_classes()
        labels = sorted(counted.weights)
        totals = np.array([counted.weights[label] for label in labels])
        return Labels.weighted(np.array(labels, counted.dtype), self.class_weight, totals)

    def _known_targets(self) -> Labels | MultiLabels:
        return (
            MultiLabels(len(self.classes_)) if self._label_matrix else Labels(self.classes_, None)
        )

    def _chunk_targets(self, block: Block, classes: Any) -> Labels | MultiLabels:
        if self._label_matrix:
            return self._checked(MultiLabels(len(self.classes_)) + LabelWeights.of(block))
        if block.y.ndim == 2:
            if self._model.classes is not None:
                raise ValueError("y is a matrix, but earlier rows had one class each. Use fit.")
            return self._checked(LabelWeights.of(block))
        if isinstance(classes, Iterable) and not hasattr(classes, "__array__"):
            classes = list(classes)  # NumPy takes a set, or the keys of a dict, for one object.
        known = self._model.classes
        if known is None:
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit.")
            known = np.unique(classes)
        elif classes is not None and not np.array_equal(known, np.unique(classes)):
            raise ValueError(
                f"`classes={classes!r}` is not the same as on last call to partial_fit, "
                f"was: {known!r}"
            )
        targets = Labels.weighted(known, self.class_weight)
        if unknown := set(block.y.tolist()) - set(known.tolist()):
            raise ValueError(
                f"y holds the label {unknown.pop()!r}, which is not in classes. "
                "Pass every label as classes in the first call to partial_fit."
            )
        return targets

    def _predictor(self, classes: Any, encoding: Any) -> Callable[[Array], Array]:
        return _label_matrix if encoding and encoding.label_matrix else partial(_labels, classes)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = self.loss != "multinomial" and self.class_weight is None
        return tags


def _scores(margins: Array) -> Array:
    return margins[:, 0] if margins.shape[1] == 1 else margins


def _for_each_class(margins: Array) -> Array:
    return np.hstack([-margins, margins]) if margins.shape[1] == 1 else margins


def _labels(classes: Array, margins: Array) -> Array:
    return classes[_for_each_class(margins).argmax(axis=1)]


def _label_matrix(margins: Array) -> Array:
    return (margins > 0).astype(int)


def _sparse_label_matrix(margins: Array) -> Any:
    return sp.csr_matrix(margins > 0, dtype=int)


def _label_probabilities(loss: Any, margins: Array) -> Array:
    return (np.clip(margins, -1, 1) + 1) / 2 if loss == "modified_huber" else expit(margins)


def _probabilities(loss: Any, margins: Array) -> Array:
    if loss == "multinomial" and margins.shape[1] > 1:
        return softmax(margins, axis=1)
    margins = _for_each_class(margins)
    if loss != "modified_huber":
        return softmax(log_expit(margins), axis=1)
    odds = np.clip(margins, -1, 1) + 1
    odds[~odds.any(axis=1)] = 1.0
    return odds / odds.sum(axis=1, keepdims=True)
