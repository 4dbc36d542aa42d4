"""Stochastic gradient descent that needs no scaling and no tuning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fastsgd.exceptions import DivergenceError

if TYPE_CHECKING:
    from fastsgd import datasets, kernels, losses, plot, schedules
    from fastsgd.classifier import SGDClassifier
    from fastsgd.cross_validation import SGDClassifierCV, SGDRegressorCV
    from fastsgd.nonlinear import minimize
    from fastsgd.range_test import lr_range_test
    from fastsgd.regressor import SGDRegressor

__version__ = "0.3.0"
__all__ = [
    "DivergenceError",
    "SGDClassifier",
    "SGDClassifierCV",
    "SGDRegressor",
    "SGDRegressorCV",
    "datasets",
    "kernels",
    "losses",
    "lr_range_test",
    "minimize",
    "plot",
    "schedules",
]

# Loaded on first use, so that the kernels can be imported without scikit-learn.
_MODULES = ("datasets", "kernels", "losses", "plot", "schedules")
_HOMES = {
    "SGDClassifier": "classifier",
    "SGDClassifierCV": "cross_validation",
    "SGDRegressor": "regressor",
    "SGDRegressorCV": "cross_validation",
    "lr_range_test": "range_test",
    "minimize": "nonlinear",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return import_module(f"fastsgd.{name}")
    if name in _HOMES:
        return getattr(import_module(f"fastsgd.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fastsgd' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_MODULES})
