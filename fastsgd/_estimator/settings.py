"""An estimator's parameters, checked and translated for the solvers."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
from joblib import cpu_count
from sklearn.base import is_classifier
from sklearn.utils import check_random_state

from fastsgd import schedules
from fastsgd._batch.options import AutomaticOptions
from fastsgd._jit.threads import MAX_THREADS
from fastsgd._objective.penalty import Penalty, Problem
from fastsgd._sgd.descent import Rule
from fastsgd._sgd.optimizers import OPTIMIZERS
from fastsgd._sgd.scheduled import ScheduledOptions
from fastsgd.losses import CLASSIFICATION_LOSSES, MULTINOMIAL, REGRESSION_LOSSES, Loss, get_loss

Constraint = tuple[Callable[[Any], bool], str]

_PASSIVE_AGGRESSIVE = {"pa1": 1, "pa2": 2}
_RATE_NAMES = ("auto", "constant", "invscaling", "optimal", "adaptive", *_PASSIVE_AGGRESSIVE)
_DEFAULT_ETA0 = 0.01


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
_NON_NEGATIVE = _number("a finite number of 0 or more", lambda value: 0 <= value < math.inf)
_FRACTION = _number("a number between 0 and 1", lambda value: 0 < value < 1)
_OWN_LOSS = (lambda value: isinstance(value, Loss), "a fastsgd.losses.Loss")
_SEVERAL = (
    lambda value: isinstance(value, Collection) and not isinstance(value, str),
    "a value or a name for each column",
)

CONSTRAINTS: dict[str, Constraint] = {
    "alpha": _NON_NEGATIVE,
    "average": _either(_BOOLEAN, _number("a count of rows", lambda value: value >= 0, Integral)),
    "batch_size": _either(_COUNT, _one_of("auto", None)),
    "class_weight": _either(
        (lambda value: isinstance(value, dict), "a dict"), _one_of("balanced", None)
    ),
    "early_stopping": _BOOLEAN,
    "epsilon": _NON_NEGATIVE,
    "eta0": _either(_number("a finite number above 0", lambda value: 0 < value < math.inf), _NONE),
    "fit_intercept": _BOOLEAN,
    "half_life": _either(_number("a number of rows, 1 or more", lambda value: value >= 1), _NONE),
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
    "power_t": _either(_NON_NEGATIVE, _NONE),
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
    "tol": _either(_NON_NEGATIVE, _NONE),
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


def refuse_column_options(estimator: Any, mode: str) -> None:
    is_set = {
        "standardize": estimator.standardize,
        "penalty_factor": estimator.penalty_factor is not None,
        "positive": not isinstance(estimator.positive, bool | np.bool_) or estimator.positive,
    }
    for name in filter(is_set.get, is_set):
        raise ValueError(
            f"{name} does not work with {mode}. Use fit or fit_stream with "
            f"learning_rate='auto' and without eta0 and power_t, or leave {name} out."
        )


def draw_seed(random_state: Any) -> int:
    if isinstance(random_state, Integral):
        return int(random_state)
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**32))
    return int(check_random_state(random_state).randint(2**32, dtype=np.int64))


@dataclass(frozen=True)
class Settings:
    problem: Problem
    options: AutomaticOptions | ScheduledOptions
    n_threads: int
    half_life: float | None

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
        check_parameter(owner, "loss", estimator.loss, _LOSS_CONSTRAINTS[classifier])
        for name in CONSTRAINTS.keys() & vars(estimator).keys():
            check_parameter(owner, name, getattr(estimator, name))
        seed = draw_seed(estimator.random_state) if seed is None else seed
        rate = estimator.learning_rate
        if rate == "auto" and (estimator.eta0 is not None or estimator.power_t is not None):
            rate = "optimal" if classifier else "invscaling"
        problem = _problem(estimator, automatic=rate == "auto")
        tol, patience = estimator.tol, int(estimator.n_iter_no_change)
        options: AutomaticOptions | ScheduledOptions
        if rate != "auto" and estimator.half_life is not None:
            raise ValueError(
                "half_life needs learning_rate='auto', without eta0 and power_t. "
                "Under a schedule, a constant rate is the way to forget."
            )
        if rate != "auto":
            refuse_column_options(estimator, "a schedule")
            options = _scheduled_options(estimator, problem, rate, classifier, seed)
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
        return cls(problem, options, min(n_threads, MAX_THREADS), estimator.half_life)


def _loss_of(estimator: Any) -> Loss:
    if estimator.loss == "multinomial":
        return MULTINOMIAL
    options = {name: getattr(estimator, name, None) for name in ("epsilon", "quantile", "power")}
    return get_loss(estimator.loss, **{k: v for k, v in options.items() if v is not None})


def _problem(estimator: Any, automatic: bool) -> Problem:
    if estimator.penalty == "elasticnet" and estimator.l1_ratio is None:
        raise ValueError("l1_ratio must be set when penalty is 'elasticnet'.")
    alpha = 0.0 if estimator.penalty is None else float(estimator.alpha)
    ratio = float({"l1": 1, "elasticnet": estimator.l1_ratio}.get(estimator.penalty, 0))
    # The perceptron loss is least for the zero model, which no one wants. Its margin is the fix.
    loss = (
        get_loss("hinge") if automatic and estimator.loss == "perceptron" else _loss_of(estimator)
    )
    return Problem(loss, Penalty(alpha * ratio, alpha * (1 - ratio)), bool(estimator.fit_intercept))


def _scheduled_options(
    estimator: Any, problem: Problem, rate: Any, classifier: bool, seed: int
) -> ScheduledOptions:
    name = rate if isinstance(rate, str) else None
    eta0 = _DEFAULT_ETA0 if estimator.eta0 is None else float(estimator.eta0)
    if name == "invscaling":
        power = (0.5 if classifier else 0.25) if estimator.power_t is None else estimator.power_t
        rate = schedules.InverseScaling(eta0, float(power))
    elif name == "optimal":
        if estimator.alpha == 0:
            raise ValueError("alpha must be > 0 since learning_rate is 'optimal', which uses it.")
        first = estimator.alpha**-0.25  # Bottou's guess at the size of a weight.
        rate = schedules.InverseTime(first, first * estimator.alpha)
    elif name is not None:
        rate = schedules.Constant(eta0)

    rule = Rule(
        batch_size=int(estimator.batch_size) if isinstance(estimator.batch_size, Integral) else 1,
        l1=problem.penalty.l1,
        l2=problem.penalty.l2,
        fit_intercept=problem.fit_intercept,
        optimizer=OPTIMIZERS.index(estimator.optimizer),
        momentum=float(estimator.momentum),
        passive_aggressive=_PASSIVE_AGGRESSIVE.get(name or "", 0),
    )
    needed = "hinge" if classifier else "epsilon_insensitive"
    if rule.passive_aggressive and estimator.loss != needed:
        raise ValueError(f"Learning rate {name!r} only works with loss {needed!r}.")
    return ScheduledOptions(
        tol=estimator.tol,
        patience=int(estimator.n_iter_no_change),
        schedule=rate,
        adaptive=name == "adaptive",
        rule=rule,
        full_batch=estimator.batch_size is None,
        average_after=int(estimator.average),
        shuffle=bool(estimator.shuffle),
        seed=seed,
    )
