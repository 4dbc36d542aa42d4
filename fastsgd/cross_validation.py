"""Estimators that choose ``alpha`` by cross-validation."""

from typing import Any, ClassVar, NoReturn, Self

import numpy as np
import scipy.sparse as sp
from sklearn import get_config
from sklearn.utils.metadata_routing import (
    UNUSED,
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)

from fastsgd._estimator.base import BaseSGD
from fastsgd._estimator.selection import read_alphas, select_and_fit
from fastsgd._estimator.settings import CONSTRAINTS, check_parameter
from fastsgd._input.frames import is_dask
from fastsgd._jit.blas import one_blas_thread
from fastsgd.classifier import SGDClassifier
from fastsgd.losses import Loss
from fastsgd.regressor import SGDRegressor

_OF_THE_SEARCH = "alphas", "cv", "scoring", "verbose"


class _CrossValidated(BaseSGD):
    """It trains a plain estimator, takes over what that learnt, and inherits how it predicts."""

    _plain: Any
    # The splitter asks for the groups, not this estimator.
    __metadata_request__fit: ClassVar = {"groups": UNUSED}

    def fit(  # type: ignore[override]
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """Score every alpha on every fold, and fit all rows at the best mean score.

        Parameters
        ----------
        X : array, data frame or sparse matrix of shape (n_samples, n_features)
        y : array of shape (n_samples,)
            Targets. The regressor also takes (n_samples, n_outputs).
        sample_weight : array of shape (n_samples,), default=None
            Weights the training and the scoring alike.
        groups : array of shape (n_samples,), default=None
            For a splitter that needs them, such as ``GroupKFold``.
        **params
            Other metadata for the splitter, if scikit-learn's metadata routing is on.

        Returns
        -------
        self
            If an error is raised instead, the estimator is as it was.
        """
        parameters = self._checked_parameters(X)
        search = {name: parameters.pop(name) for name in _OF_THE_SEARCH}
        metadata = self._split_metadata(sample_weight, groups, params)
        model = self._plain(alpha=1.0, **parameters)
        if hasattr(self, "_skl_callbacks"):
            model._skl_callbacks = self._skl_callbacks
        with np.errstate(all="ignore"), one_blas_thread():
            path, coefs = select_and_fit(model, X, y, sample_weight, metadata, **search)
        self._model, self.alpha_ = model._model, float(path.alphas[path.best])
        self.alphas_, self.cv_scores_, self.coef_path_ = path.alphas, path.scores, coefs
        return self

    def get_metadata_routing(self) -> MetadataRouter:
        """Return how metadata is routed: from `fit` to the splitter, as in ``LassoCV``."""
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        if not hasattr(self.cv, "split"):
            return router
        to_split = MethodMapping().add(caller="fit", callee="split")
        return router.add(splitter=self.cv, method_mapping=to_split)

    def _split_metadata(self, weights: Any, groups: Any, others: dict[str, Any]) -> dict[str, Any]:
        if not get_config()["enable_metadata_routing"]:
            if others:
                raise ValueError(
                    f"fit got {', '.join(others)}, which needs metadata routing. Turn that on "
                    "with sklearn.set_config(enable_metadata_routing=True)."
                )
            return {"groups": groups}
        given = others if groups is None else others | {"groups": groups}
        if get_routing_for_object(self.cv).consumes("split", ["sample_weight"]):
            given = given | {"sample_weight": weights}
        routed: Any = process_routing(self, "fit", **given)
        return dict(routed.splitter.split) if hasattr(self.cv, "split") else {}

    def _checked_parameters(self, X: Any) -> dict[str, Any]:
        owner, parameters = type(self).__name__, self.get_params(deep=False)
        if is_dask(X):
            raise ValueError(
                f"{owner} needs the rows in memory. Choose alpha on a sample, "
                f"then fit {self._plain.__name__} on the Dask collection."
            )
        if parameters["penalty"] is None:
            raise ValueError(
                f"With penalty=None there is no alpha to choose. Use {self._plain.__name__}."
            )
        if parameters["standardize"] is None:
            parameters["standardize"] = not sp.issparse(X)
        for name in CONSTRAINTS.keys() & parameters.keys():
            check_parameter(owner, name, parameters[name])
        return parameters | {"alphas": read_alphas(owner, parameters["alphas"])}

    @property
    def _needs_all_rows(self) -> NoReturn:
        raise AttributeError(
            f"{type(self).__name__} has only fit. To learn from chunks, "
            f"pass its alpha_ to {self._plain.__name__}."
        )

    partial_fit: Any = _needs_all_rows
    fit_stream: Any = _needs_all_rows


class SGDRegressorCV(_CrossValidated, SGDRegressor):
    """`SGDRegressor` with the ``alpha`` that has the best mean score on held-out rows.

    Each score is that of a plain fit on the fold's training rows. Parameters and
    attributes not listed here are those of `SGDRegressor`.

    Parameters
    ----------
    alphas : int or array, default=20
        The values, or how many. A count gives a geometric grid in the units of the
        data, from a nearly constant model to a nearly unpenalised one.
    cv : int, splitter or iterable of (training, held-out) row numbers, default=5
        As in scikit-learn. An integer means ``KFold``, which does not shuffle.
    scoring : str or callable, default=None
        A scikit-learn scorer. None is ``-sum(s * loss) / sum(s)`` on the held-out
        rows, summed over the outputs.
    standardize : bool, default=None
        None is True, except for a sparse matrix.
    epsilon : float or "auto", default="auto"
        "auto" is chosen once, from all rows, so that all folds and alphas have the same loss.
    verbose : int, default=0
        1 or more shows a progress bar.

    Attributes
    ----------
    alpha_ : float
        Of several with the same mean score, the largest. Held-out rows whose margin lies
        far outside those of the fold's training rows have no say in this choice.
    alphas_ : ndarray of shape (n_alphas,)
        From the largest to the smallest.
    cv_scores_ : ndarray of shape (n_alphas, n_folds)
        Higher is better. A fold that cannot be scored holds NaN, and does not count.
    coef_path_ : ndarray of shape (n_alphas, *coef_.shape)
        The coefficients that all rows give at each alpha.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> model = SGDRegressorCV(penalty="l1").fit(*load_diabetes(return_X_y=True))
    >>> model.cv_scores_.shape
    (20, 5)
    """

    _plain = SGDRegressor

    def __init__(
        self,
        loss: str | Loss = "squared_error",
        *,
        alphas: Any = 20,
        cv: Any = 5,
        scoring: Any = None,
        penalty: str = "l2",
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        standardize: bool | None = None,
        penalty_factor: Any = None,
        positive: Any = False,
        interactions: Any = None,
        epsilon: float | str = "auto",
        quantile: float = 0.5,
        power: float = 1.5,
        max_iter: int = 1000,
        tol: float | None = 1e-4,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._keep_parameters(locals())


class SGDClassifierCV(_CrossValidated, SGDClassifier):
    """`SGDClassifier` with the ``alpha`` that has the best mean score on held-out rows.

    All classes get the same alpha. Parameters and attributes not listed here are
    those of `SGDClassifier` and `SGDRegressorCV`.

    Parameters
    ----------
    cv : int, splitter or iterable of (training, held-out) row numbers, default=5
        An integer means ``StratifiedKFold``.
    class_weight : dict, "balanced" or None, default=None
        Also weights the held-out loss, but not a scorer. "balanced" goes by the
        training rows of each fold.
    """

    _plain = SGDClassifier

    def __init__(
        self,
        loss: str | Loss = "hinge",
        *,
        alphas: Any = 20,
        cv: Any = 5,
        scoring: Any = None,
        penalty: str = "l2",
        l1_ratio: float | None = 0.15,
        fit_intercept: bool = True,
        standardize: bool | None = None,
        penalty_factor: Any = None,
        positive: Any = False,
        interactions: Any = None,
        class_weight: dict[Any, float] | str | None = None,
        epsilon: float | str = "auto",
        max_iter: int = 1000,
        tol: float | None = 1e-4,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self._keep_parameters(locals())
