"""Who races on which problems, and with which settings."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.race import peers, vowpal_wabbit
from benchmarks.support.objective import Problem

_LIBLINEAR_ENTRIES = 10**8  # It copies X at 16 bytes an entry.
_HESSIAN_WIDTH = 10**4  # Beyond it, one factorisation outlasts any race.


@dataclass(frozen=True)
class Entrant:
    name: str
    module: str
    prepare: Callable[..., peers.Fit]  # From the problem, the threads and a setting.
    kinds: tuple[str, ...] = ("squared_error", "log_loss")  # Losses, "l1" or "stream".
    settings: tuple[dict[str, Any], ...] = ({},)  # The best one counts; the others cost nothing.
    stochastic: bool = True
    scaled: bool = True
    stops_itself: bool = False
    suits: Callable[[Problem], bool] = lambda problem: True

    def enters(self, problem: Problem) -> bool:
        kind = "l1" if problem.penalty == "l1" else problem.loss
        return ("stream" if problem.chunk_rows else kind) in self.kinds and self.suits(problem)


def _either(option: str, *values: Any) -> tuple[dict[str, Any], ...]:
    return tuple({option: value} for value in values)


def _is_dense(problem: Problem) -> bool:
    return not problem.is_sparse


def _is_narrow(problem: Problem) -> bool:
    return problem.X.shape[1] <= _HESSIAN_WIDTH


def _fits_liblinear(problem: Problem) -> bool:
    return problem.X.size <= _LIBLINEAR_ENTRIES


_SQUARED = ("squared_error",)
_USUAL = *_SQUARED, "log_loss"
_SMOOTH = *_USUAL, "poisson"
_SGD = *_USUAL, "hinge", "l1", "stream"
_RAW: dict[str, Any] = {"stochastic": False, "scaled": False}

ENTRANTS = {
    "gd": Entrant("Gradient descent", "numpy", peers.gradient_descent, _SMOOTH, **_RAW),
    "sgd": Entrant(
        "scikit-learn SGD, tuned",
        "sklearn",
        peers.tuned_sgd,
        _SGD,
        _either("step", 0.25, 0.03, None),
    ),
    "normal-equations": Entrant(
        "NumPy normal equations", "scipy", peers.normal_equations, _SQUARED, suits=_is_dense, **_RAW
    ),
    "sgd-defaults": Entrant(
        "scikit-learn SGD, defaults", "sklearn", peers.default_sgd, _SGD, stops_itself=True, **_RAW
    ),
    "lbfgs": Entrant(
        "scikit-learn L-BFGS",
        "sklearn",
        partial(peers.glm, solver="lbfgs"),
        (*_SMOOTH, "multinomial"),
        stochastic=False,
    ),
    "newton-cholesky": Entrant(
        "scikit-learn newton-cholesky",
        "sklearn",
        partial(peers.glm, solver="newton-cholesky"),
        (*_SMOOTH, "multinomial"),
        suits=_is_narrow,
        **_RAW,
    ),
    "saga": Entrant("scikit-learn SAGA", "sklearn", peers.saga, (*_USUAL, "l1", "multinomial")),
    "ridge": Entrant(
        "scikit-learn Ridge", "sklearn", peers.ridge, _SQUARED, suits=_is_dense, **_RAW
    ),
    "liblinear-dual": Entrant(
        "liblinear, dual",
        "sklearn",
        partial(peers.liblinear, dual=True),
        (*_USUAL, "hinge"),
        suits=_fits_liblinear,
    ),
    "liblinear-primal": Entrant(
        "liblinear, primal",
        "sklearn",
        partial(peers.liblinear, dual=False),
        (*_USUAL, "l1"),
        stochastic=False,
        suits=_fits_liblinear,
    ),
    "ridge-cg": Entrant(
        "scikit-learn Ridge (CG)",
        "sklearn",
        peers.ridge,
        _SQUARED,
        stochastic=False,
        suits=lambda problem: problem.is_sparse,
    ),
    "rehline": Entrant(
        "ReHLine",
        "rehline",
        peers.rehline,
        ("hinge", "quantile"),
        _either("intercept_scaling", 3.0, 10.0),
    ),
    "skglm": Entrant("skglm", "skglm", peers.skglm, ("l1",), stochastic=False),
    "cyanure": Entrant(
        "cyanure", "cyanure", peers.cyanure, (*_USUAL, "l1"), _either("solver", "auto", "svrg")
    ),
    "snapml": Entrant("Snap ML", "snapml", peers.snap_ml, _USUAL, _either("dual", True, False)),
    "glum": Entrant("glum", "glum", peers.glum, (*_SQUARED, "poisson"), **_RAW),
    "vw": Entrant("Vowpal Wabbit", "vowpalwabbit", vowpal_wabbit.prepare, _SMOOTH),
    "online": Entrant("fastsgd partial_fit", "fastsgd", peers.online_fastsgd, ("stream",), **_RAW),
}
