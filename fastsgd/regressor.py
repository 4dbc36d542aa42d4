"""Linear regression by stochastic gradient descent."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from fastsgd._design.blocks import Block
from fastsgd._design.sources import Source
from fastsgd._estimator.base import BaseSGD
from fastsgd._input.frames import is_dask
from fastsgd._input.targets import Values
from fastsgd._jit.compilation import Array
from fastsgd.losses import Loss, get_loss
from fastsgd.schedules import Schedule


class SGDRegressor(RegressorMixin, BaseSGD):
    """A linear model fitted by stochastic gradient descent, with no scaling or tuning.

    It minimises, in the units of the data,

    ``sum(s * loss(y, X @ coef + intercept)) / sum(s)
    + sum(l1_ * |coef|) + sum(l2_ * coef^2) / 2``

    Parameters
    ----------
    loss : str or fastsgd.losses.Loss, default="squared_error"
        Also "huber", "epsilon_insensitive", "squared_epsilon_insensitive",
        "absolute_error", "quantile", and with a log link "poisson", "gamma" and
        "tweedie". `fastsgd.losses.get_loss` gives the formulas.
    penalty : {"l2", "l1", "elasticnet", None}, default="l2"
        "l2" sets ``l1_ratio`` to 0, "l1" to 1, and None sets ``alpha`` to 0.
    alpha : float or "auto", default="auto"
        A number gives ``l1_ = alpha * l1_ratio`` and ``l2_ = alpha * (1 - l1_ratio)``.
        "auto" chooses a strength for each column from the data, so that predictions
        do not depend on any unit. Under a schedule it is 1e-4.
    l1_ratio : float, default=0.15
        The share of L1 in "elasticnet".
    fit_intercept : bool, default=True
        If False the intercept stays where it starts, at zero.
    max_iter : int, default=1000
        The most epochs.
    tol : float or None, default=1e-4
        Without a schedule, the most that the objective may exceed its optimum, relative
        to itself or to its gain over a constant model, whichever is smaller. With
        a schedule, the relative fall of the objective that counts as progress.
        None runs ``max_iter`` epochs.
    shuffle : bool, default=True
        Whether each epoch takes the rows in a new order. Without a schedule,
        `fit` always samples rows; False fixes the seed.
    verbose : int, default=0
        1 or more shows a progress bar.
    epsilon : float or "auto", default="auto"
        The threshold of the Huber and epsilon-insensitive losses, in units of y.
        "auto" is a share of the residuals' robust spread. Under a schedule it is 0.1.
    random_state : int, RandomState, Generator or None, default=None
        The same seed and ``n_jobs`` give the same bits.
    learning_rate : str or callable, default="auto"
        "auto" scales, preconditions and picks its steps, and converges to the
        optimum. Anything else is textbook SGD on X as given: "constant",
        "invscaling", "optimal", "adaptive", "pa1", "pa2", or a function from
        step numbers to rates such as those in `fastsgd.schedules`.
    eta0, power_t : float, default=None
        The first rate of a named schedule (0.01) and the exponent of
        "invscaling" (0.25). Giving either with "auto" selects "invscaling".
    early_stopping : bool, default=False
        Whether to hold out rows, and stop when the score on them stops rising.
    validation_fraction : float, default=0.1
        The share of rows held out.
    n_iter_no_change : int, default=5
        Epochs without progress before a schedule or ``early_stopping`` stops.
    warm_start : bool, default=False
        Whether `fit` starts from the last ``coef_``.
    average : bool or int, default=False
        With a schedule, return the mean of the iterates, from this many rows on.
    batch_size : int, "auto" or None, default="auto"
        Rows per update. With a schedule "auto" is 1, and None is all rows.
    optimizer : {"sgd", "momentum", "nesterov", "adagrad", "adam"}, default="sgd"
        The update rule. All but "sgd" need a schedule.
    momentum : float, default=0.9
        The decay of the velocity, or of Adam's first moment.
    n_jobs : int, default=None
        Threads on one model. None is 1 and -1 is all.
    quantile : float, default=0.5
        The quantile that the "quantile" loss fits.
    power : float, default=1.5
        The variance power of the "tweedie" loss, 1 or more.
    standardize : bool, default=False
        Whether a stated ``alpha`` acts on ``coef * std(column)``, so that units do
        not matter. ``coef_`` stays in the units of X.
    penalty_factor : array of shape (n_features,) or dict, default=None
        Multiplies each column's penalty; 0 leaves it unpenalised. A dict goes by
        the names of a frame's columns, and gives 1 to those it leaves out.
    positive : bool, boolean mask, list of names or dict, default=False
        The columns whose coefficients may not be negative.
    interactions : list of pairs of column names, "pairs" or None, default=None
        For frames. Two categorical columns give a coefficient for each pair of levels
        seen; a number and a categorical column, a slope for each level; two numbers,
        one for their product. "pairs" takes all pairs of categorical columns. With
        them, the model may have up to 10 million coefficients.
    half_life : float, default=None
        For `partial_fit` without a schedule: a row's weight halves with every
        ``half_life`` rows that follow, so that the model tracks a relation that
        changes. It is 1 or more, and the rows of a chunk are taken in order.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,) or (n_outputs, n_features)
    intercept_ : ndarray of shape (n_outputs,)
    l1_, l2_ : ndarray
        The strengths of the penalty. They broadcast against ``coef_``.
    epsilon_ : float or ndarray of shape (n_outputs,)
        Only for a loss that has a threshold.
    converged_ : bool
        Whether the fit met ``tol``.
    history_ : structured ndarray of shape (n_iter_,)
        The "objective", "learning_rate" and "seconds" so far of each epoch, and
        its "validation_score" under ``early_stopping``.
    solver_ : str
        The method that ran. Its values may change between releases.
    n_iter_ : int
        Epochs run by the last call.
    t_ : float
        One more than the rows seen, over all epochs.
    n_features_in_ : int
    coef_names_ : ndarray of str
        Only for frames: the name of each entry of ``coef_``, such as "carrier_AA".
    feature_names_in_ : ndarray of str
        Only for frames whose column names are all strings.

    Examples
    --------
    >>> from fastsgd.datasets import load_houses
    >>> size, price = load_houses()
    >>> SGDRegressor().fit(size, price).coef_.round(1)
    array([48.2])
    """

    _read_targets = staticmethod(Values.read)

    def __init__(
        self,
        loss: str | Loss = "squared_error",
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
        random_state: Any = None,
        learning_rate: str | Schedule = "auto",
        eta0: float | None = None,
        power_t: float | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        n_iter_no_change: int = 5,
        warm_start: bool = False,
        average: bool | int = False,
        batch_size: int | str | None = "auto",
        optimizer: str = "sgd",
        momentum: float = 0.9,
        n_jobs: int | None = None,
        quantile: float = 0.5,
        power: float = 1.5,
        half_life: float | None = None,
        standardize: bool = False,
        penalty_factor: Any = None,
        positive: Any = False,
        interactions: Any = None,
    ) -> None:
        self._keep_parameters(locals())

    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn from one more chunk of rows, in one pass.

        Under "auto" this is an online method that learns the scales as rows
        arrive. With a schedule it is one epoch, and the step count carries on.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,) or (n_samples, n_outputs)
        sample_weight : array of shape (n_samples,), default=None
            In the same unit for all chunks. If all are zero, nothing changes.

        Returns
        -------
        self
            If an error is raised instead, the estimator is as it was.
        """
        self._learn_chunk(X, y, sample_weight, None)
        return self

    def predict(self, X: Any) -> Any:
        """Return ``X @ coef_.T + intercept_``, or its exponential under a log link.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_outputs)
            A lazy Dask array if X is a Dask collection.
        """
        return self._from_margins(X, self._predictor(None, None))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return ``R^2 = 1 - sum(s * (y - prediction)^2) / sum(s * (y - mean(y))^2)``.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`. Several outputs are averaged.

        Returns
        -------
        float
        """
        if any(map(is_dask, (X, y, sample_weight))):
            return self._score_on_dask(X, y, sample_weight)
        return super().score(X, y, sample_weight)

    def _learn_targets(self, source: Source) -> Values:
        return source.total(Values.of)

    def _known_targets(self) -> Values:
        return Values(np.asarray(self.intercept_).size)

    def _chunk_targets(self, block: Block, classes: None) -> Values:
        return self._known_targets() if self.__sklearn_is_fitted__() else Values.of(block)

    def _predictor(self, classes: None, encoding: Any) -> Callable[[Array], Array]:
        return partial(_means, get_loss(self.loss).link == "log")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        positive_losses = ("poisson", "gamma", "tweedie")
        tags.target_tags.positive_only = isinstance(self.loss, str) and self.loss in positive_losses
        return tags


def _means(log_link: bool, margins: Array) -> Array:
    means = np.exp(margins) if log_link else margins
    return means[:, 0] if means.shape[1] == 1 else means
