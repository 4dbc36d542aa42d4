"""An estimator's parameters, checked and translated for the solvers."""

import inspect
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any

import numpy as np
from joblib import cpu_count
from sklearn.base import is_classifier
from sklearn.utils import check_random_state

from fastsgd import schedules
from fastsgd._batch.options import AutomaticOptions
from fastsgd._jit.threads import MAX_THREADS
from fastsgd._objective.penalty import EPSILON_SHARES, Auto, Penalty, Problem
from fastsgd._sgd.optimizers import OPTIMIZERS
from fastsgd._sgd.scheduled import ScheduledOptions
from fastsgd.losses import CLASSIFICATION_LOSSES, MULTINOMIAL, REGRESSION_LOSSES, Loss, get_loss

Constraint = tuple[Callable[[Any], bool], str]

_PASSIVE_AGGRESSIVE = {"pa1": 1, "pa2": 2}
_RATE_NAMES = ("auto", "constant", "invscaling", "optimal", "adaptive", *_PASSIVE_AGGRESSIVE)
_DEFAULT_ETA0 = 0.01
# scikit-learn's defaults, for which "auto" stands under a schedule.
_TEXTBOOK = {"alpha": 1e-4, "epsilon": 0.1}


def _number(wanted: str, holds: Callable[[Any], bool], kind: type = Real) -> Constraint:
    return lambda value: isinstance(value, kind) and holds(value), wanted


def _one_of(*options: str | None) -> Constraint:
    wanted = " or ".join(map(repr, options))
    return lambda value: isinstance(value, str | None) and value in options, wanted


def _either(*constraints: Constraint) -> Constraint:
    wanted = ", or ".join(wanted for _, wanted in constraints)
    return lambda value: any(holds(value) for holds, _ in constraints), wanted


_NONE = _one_of(None)
_BOOLEAN = (lambda value: isinstance(value, bool | np.bool_), "True or False")
_COUNT = _number("an integer of 1 or more", lambda value: value >= 1, Integral)
NON_NEGATIVE = _number("a finite number of 0 or more", lambda value: 0 <= value < math.inf)
_FRACTION = _number("a number between 0 and 1", lambda value: 0 < value < 1)
_OWN_LOSS = (lambda value: isinstance(value, Loss), "a fastsgd.losses.Loss")
_SEVERAL = (
    lambda value: isinstance(value, Collection) and not isinstance(value, str),
    "a value or a name for each column",
)

CONSTRAINTS: dict[str, Constraint] = {
    "alpha": _either(NON_NEGATIVE, _one_of("auto")),
    "average": _either(_BOOLEAN, _number("a count of rows", lambda value: value >= 0, Integral)),
    "batch_size": _either(_COUNT, _one_of("auto", None)),
    "class_weight": _either(
        (lambda value: isinstance(value, dict), "a dict"), _one_of("balanced", None)
    ),
    "early_stopping": _BOOLEAN,
    "epsilon": _either(NON_NEGATIVE, _one_of("auto")),
    "eta0": _either(_number("a finite number above 0", lambda value: 0 < value < math.inf), _NONE),
    "fit_intercept": _BOOLEAN,
    "half_life": _either(_number("a number of rows, 1 or more", lambda value: value >= 1), _NONE),
    "interactions": _either(
        (_SEVERAL[0], "a list of pairs of column names"), _one_of("pairs", None)
    ),
    "l1_ratio": _either(_number("a number from 0 to 1", lambda value: 0 <= value <= 1), _NONE),
    "learning_rate": _either(_one_of(*_RATE_NAMES), (callable, "a schedule")),
    "max_iter": _COUNT,
    "momentum": _number("a number from 0 up to 1", lambda value: 0 <= value < 1),
    "n_iter_no_change": _COUNT,
    "n_jobs": _either(
        _number("an integer other than 0", lambda value: value != 0, Integral), _NONE
    ),
    "optimizer": _one_of(*OPTIMIZERS),
    "penalty": _one_of("l2", "l1", "elasticnet", None),
    "penalty_factor": _either(_SEVERAL, _NONE),
    "positive": _either(_BOOLEAN, _SEVERAL),
    "power": _number("a finite number of 1 or more", lambda value: 1 <= value < math.inf),
    "power_t": _either(NON_NEGATIVE, _NONE),
    "quantile": _FRACTION,
    "random_state": _either(
        _number("an integer from 0 to 2**32 - 1", lambda value: 0 <= value < 2**32, Integral),
        (
            lambda value: isinstance(value, np.random.RandomState | np.random.Generator),
            "a generator",
        ),
        _NONE,
    ),
    "shuffle": _BOOLEAN,
    "standardize": _BOOLEAN,
    "tol": _either(NON_NEGATIVE, _NONE),
    "validation_fraction": _FRACTION,
    "verbose": _either(_BOOLEAN, _number("a level from 0", lambda value: value >= 0, Integral)),
    "warm_start": _BOOLEAN,
}
_LOSS_CONSTRAINTS = {
    True: _either(_one_of(*CLASSIFICATION_LOSSES, "multinomial"), _OWN_LOSS),
    False: _either(_one_of(*REGRESSION_LOSSES), _OWN_LOSS),
}


def check_parameter(
    owner: str, name: str, value: Any, constraint: Constraint | None = None
) -> None:
    holds, wanted = constraint or CONSTRAINTS[name]
    if not holds(value):
        raise ValueError(f"The {name!r} parameter of {owner} must be {wanted}. Got {value!r}.")


@cache  # Checking them all would be a tenth of a small fit.
def _valid_defaults(kind: type) -> dict[str, Any]:
    defaults = {name: own.default for name, own in inspect.signature(kind).parameters.items()}
    return {k: v for k, v in defaults.items() if k in CONSTRAINTS and CONSTRAINTS[k][0](v)}


def draw_seed(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**32))
    return int(check_random_state(random_state).randint(2**32, dtype=np.int64))


def parameters_of(estimator: Any) -> dict[str, Any]:
    """Unlike ``get_params``, it includes those that a subclass does not name."""
    return {
        name: getattr(estimator, name)
        for name in ("loss", *CONSTRAINTS)
        if hasattr(estimator, name)
    }


@dataclass(frozen=True)
class Settings:
    problem: Problem  # with one strength for all columns
    auto: Auto
    column_options: dict[str, Any]  # those that are in use, as they were given
    options: AutomaticOptions | ScheduledOptions
    n_threads: int
    half_life: float | None

    def refuse_column_options(self, mode: str) -> None:
        for name in self.column_options:
            raise ValueError(
                f"{name} does not work with {mode}. Use fit or fit_stream with "
                f"learning_rate='auto' and without eta0 and power_t, or leave {name} out."
            )

    @classmethod
    def for_fit(cls, estimator: Any) -> "Settings":
        settings = cls.of(estimator)
        if settings.half_life is not None:
            raise ValueError(
                "half_life works in partial_fit only. Fit with half_life=None, perhaps with a "
                "sample_weight that favours recent rows, and set it before partial_fit."
            )
        return settings

    @classmethod
    def of(cls, estimator: Any, seed: int | None = None) -> "Settings":
        """Read an estimator's parameters. Without ``seed``, one is drawn from ``random_state``."""
        owner, classifier = type(estimator).__name__, is_classifier(estimator)
        parameters = parameters_of(estimator)
        defaults, of_loss = _valid_defaults(estimator.__class__), _LOSS_CONSTRAINTS[classifier]
        for name, value in parameters.items():
            if name not in defaults or value is not defaults[name]:
                check_parameter(owner, name, value, CONSTRAINTS.get(name, of_loss))
        seed = draw_seed(estimator.random_state) if seed is None else seed
        rate = estimator.learning_rate
        if rate == "auto" and (estimator.eta0 is not None or estimator.power_t is not None):
            rate = "optimal" if classifier else "invscaling"
        left_open = {name for name in _TEXTBOOK if isinstance(parameters[name], str)}
        parameters |= {name: _TEXTBOOK[name] for name in left_open}
        auto = Auto()
        if rate == "auto":
            has_epsilon = not classifier and parameters["loss"] in EPSILON_SHARES
            has_alpha = parameters["penalty"] is not None
            auto = Auto("alpha" in left_open and has_alpha, "epsilon" in left_open and has_epsilon)
        problem = stated_problem(
            parameters | ({"alpha": 1.0} if auto.alpha else {}), rate == "auto"
        )
        tol, patience = estimator.tol, int(estimator.n_iter_no_change)
        options: AutomaticOptions | ScheduledOptions
        if rate != "auto" and estimator.half_life is not None:
            raise ValueError(
                "half_life needs learning_rate='auto', without eta0 and power_t. "
                "Under a schedule, a constant rate is the way to forget."
            )
        if rate != "auto":
            options = _scheduled_options(
                estimator, problem, parameters["alpha"], rate, classifier, seed
            )
        elif estimator.optimizer != "sgd":
            raise ValueError(
                f"optimizer={estimator.optimizer!r} needs a schedule, but learning_rate is 'auto'. "
                "Set, for example, learning_rate='constant' and eta0=0.01."
            )
        else:
            seed = seed if estimator.shuffle else 0
            options = AutomaticOptions(tol, patience, estimator.batch_size, estimator.shuffle, seed)
        n_jobs = int(estimator.n_jobs or 1)
        n_threads = n_jobs if n_jobs > 0 else max(cpu_count() + 1 + n_jobs, 1)
        threads = min(n_threads, MAX_THREADS)
        settings = cls(
            problem, auto, _column_options(parameters), options, threads, estimator.half_life
        )
        if rate != "auto":
            settings.refuse_column_options("a schedule")
        return settings


def _column_options(parameters: dict[str, Any]) -> dict[str, Any]:
    given = {name: parameters[name] for name in ("standardize", "penalty_factor", "positive")}
    return {name: value for name, value in given.items() if isinstance(value, Collection) or value}


def stated_problem(parameters: dict[str, Any], automatic: bool) -> Problem:
    kind, name = parameters["penalty"], parameters["loss"]
    if kind == "elasticnet" and parameters["l1_ratio"] is None:
        raise ValueError("l1_ratio must be set when penalty is 'elasticnet'.")
    alpha = 0.0 if kind is None else float(parameters["alpha"])
    ratio = float({"l1": 1, "elasticnet": parameters["l1_ratio"]}.get(kind, 0))
    # The perceptron loss is least for the zero model, which no one wants. Its margin is the fix.
    name = "hinge" if automatic and name == "perceptron" else name
    options = {
        key: parameters[key] for key in ("epsilon", "quantile", "power") if key in parameters
    }
    loss = MULTINOMIAL if name == "multinomial" else get_loss(name, **options)
    return Problem(
        loss, Penalty(alpha * ratio, alpha * (1 - ratio)), bool(parameters["fit_intercept"])
    )


def _scheduled_options(
    estimator: Any, problem: Problem, alpha: float, rate: Any, classifier: bool, seed: int
) -> ScheduledOptions:
    name = rate if isinstance(rate, str) else None
    eta0 = _DEFAULT_ETA0 if estimator.eta0 is None else float(estimator.eta0)
    if name == "invscaling":
        power = (0.5 if classifier else 0.25) if estimator.power_t is None else estimator.power_t
        rate = schedules.InverseScaling(eta0, float(power))
    elif name == "optimal":
        if alpha == 0:
            raise ValueError("alpha must be > 0 since learning_rate is 'optimal', which uses it.")
        first = alpha**-0.25  # Bottou's guess at the size of a weight.
        rate = schedules.InverseTime(first, first * alpha)
    elif name is not None:
        rate = schedules.Constant(eta0)

    size = 1 if estimator.batch_size == "auto" else estimator.batch_size
    passive_aggressive = _PASSIVE_AGGRESSIVE.get(name or "", 0)
    needed = "hinge" if classifier else "epsilon_insensitive"
    if passive_aggressive and estimator.loss != needed:
        raise ValueError(f"Learning rate {name!r} only works with loss {needed!r}.")
    return ScheduledOptions(
        tol=estimator.tol,
        patience=int(estimator.n_iter_no_change),
        schedule=rate,
        adaptive=name == "adaptive",
        batch_size=None if size is None else int(size),
        optimizer=OPTIMIZERS.index(estimator.optimizer),
        momentum=float(estimator.momentum),
        passive_aggressive=passive_aggressive,
        average_after=int(estimator.average),
        shuffle=bool(estimator.shuffle),
        seed=seed,
    )
