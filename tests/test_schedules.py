"""Each schedule against its published formula, written out one step at a time."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from fastsgd import SGDRegressor, kernels, minimize, schedules


def warm_restarts(t, length, growth):
    """Loshchilov and Hutter (2017), equation 5, between 0.001 and 0.05."""
    while t >= length:
        t, length = t - length, length * growth
    return 0.001 + 0.5 * (0.05 - 0.001) * (1 + np.cos(np.pi * t / length))


def triangular(t):
    """Smith (2017), section 3.1."""
    cycle = np.floor(1 + t / (2 * 7))
    return 0.01 + (0.05 - 0.01) * max(0, 1 - abs(t / 7 - 2 * cycle + 1))


def one_cycle(t):
    if t < 15:
        return 0.002 + (0.05 - 0.002) * np.sin(np.pi / 2 * t / 15) ** 2
    return 5e-6 + (0.05 - 5e-6) * np.cos(np.pi / 2 * min(t - 15, 35) / 35) ** 2


CASES = {
    "constant": (schedules.Constant(0.05), lambda t: 0.05),
    "inverse scaling": (schedules.InverseScaling(0.05, 0.6), lambda t: 0.05 / (t + 1) ** 0.6),
    "inverse time": (schedules.InverseTime(0.05, 0.1), lambda t: 0.5 / (10 + t)),
    "step": (schedules.StepDecay(0.05, 11, 0.5), lambda t: 0.05 / 2 ** np.floor(t / 11)),
    "exponential": (
        schedules.Exponential(0.05, 20, 0.5),
        lambda t: 0.05 * np.exp(-np.log(2) * t / 20),
    ),
    "linear": (schedules.Linear(0.05, 40, 0.01), lambda t: max(0.05 - 0.001 * t, 0.01)),
    "cosine": (
        schedules.Cosine(0.05, 40, 0.001),
        lambda t: warm_restarts(t, 40, 1) if t < 40 else 0.001,
    ),
    "restarts": (schedules.Cosine(0.05, 9, 0.001, True), lambda t: warm_restarts(t, 9, 1)),
    "growing restarts": (
        schedules.Cosine(0.05, 5, 0.001, True, 3),
        lambda t: warm_restarts(t, 5, 3),
    ),
    "cyclic": (schedules.Cyclic(0.01, 0.05, 7), triangular),
    "one cycle": (schedules.OneCycle(0.05, 50), one_cycle),
    "warm-up": (
        schedules.WarmUp(schedules.InverseTime(0.05, 0.1), 8),
        lambda t: 0.5 / (10 + t) * ((t + 1) / 8 if t < 8 else 1),
    ),
    "chain": (
        schedules.Chain([schedules.Linear(0, 10, 0.05), schedules.InverseTime(0.05, 0.1)], [25]),
        lambda t: min(0.005 * t, 0.05) if t < 25 else 0.5 / (t - 15),
    ),
}
every_schedule = pytest.mark.parametrize(("schedule", "formula"), CASES.values(), ids=CASES)

X = np.random.default_rng(0).normal(size=(60, 1))
y = 2 * X[:, 0] + 1 + np.random.default_rng(1).normal(size=60)
IN_ORDER = {"shuffle": False, "tol": None}


def descend(formula, epochs, batch_size=1):
    """Return the slope and intercept after textbook SGD on the rows in order."""
    design, model = np.column_stack([X, np.ones(60)]), np.zeros(2)
    for step, rows in enumerate(np.tile(np.arange(60).reshape(-1, batch_size), (epochs, 1))):
        model -= formula(step) * (design[rows] @ model - y[rows]) @ design[rows] / batch_size
    return model


def line(params, x, y, gradient):
    residual = params[0] * x[0] + params[1] - y
    gradient[0] += residual * x[0]
    gradient[1] += residual
    return residual**2 / 2


def test_every_public_schedule_has_a_case():
    assert {type(schedule).__name__ for schedule, _ in CASES.values()} == set(schedules.__all__)


@every_schedule
def test_formula_for_arrays_single_steps_and_after_pickling(schedule, formula):
    expected = [formula(t) for t in range(250)]
    assert_allclose(schedule(np.arange(250)), expected, rtol=1e-10)
    assert_allclose([schedule(t) for t in range(250)], expected, rtol=1e-10)
    assert_allclose(pickle.loads(pickle.dumps(schedule))(np.arange(250)), expected, rtol=1e-10)


@every_schedule
def test_in_an_estimator(schedule, formula):
    model = SGDRegressor(learning_rate=schedule, penalty=None, max_iter=2, **IN_ORDER).fit(X, y)
    assert_allclose([*model.coef_, *model.intercept_], descend(formula, 2))
    assert_allclose(model.history_["learning_rate"], [formula(59), formula(119)])


@every_schedule
def test_in_a_kernel(schedule, formula):
    coef, intercept = np.zeros(1), np.zeros(1)
    kernels.sgd_epoch(X, y, coef, intercept, np.arange(60), schedule)
    assert_allclose([*coef, *intercept], descend(formula, 1))


@every_schedule
def test_in_minimize_a_step_is_one_batch(schedule, formula):
    options = {"learning_rate": schedule, "batch_size": 3, "max_iter": 4}
    assert_allclose(minimize(line, [0, 0], X, y, **options, **IN_ORDER).x, descend(formula, 4, 3))


@every_schedule
def test_continues_across_partial_fit_and_pickling(schedule, formula):
    model = SGDRegressor(learning_rate=schedule, penalty=None, **IN_ORDER)
    for rows in np.split(np.arange(60), [7, 31]):
        model = pickle.loads(pickle.dumps(model.partial_fit(X[rows], y[rows])))
    assert_allclose([*model.coef_, *model.intercept_], descend(formula, 1))


def test_a_function_of_one_step_is_a_schedule():
    def rate(t):
        return 0.05 if t < 20 else 0.1 / math.sqrt(t)

    model = SGDRegressor(learning_rate=rate, penalty=None, max_iter=1, **IN_ORDER).fit(X, y)
    assert_allclose([*model.coef_, *model.intercept_], descend(rate, 1))


def test_adaptive_divides_by_five_at_each_plateau_in_estimators_and_minimize():
    options = {"learning_rate": "adaptive", "eta0": 0.1, "shuffle": False}
    rates = SGDRegressor(penalty=None, **options).fit(X, y).history_["learning_rate"]
    levels, lengths = np.unique(rates, return_counts=True)
    assert_allclose(levels[::-1], 0.1 / 5.0 ** np.arange(9))
    assert lengths.min() >= 5
    assert_array_equal(minimize(line, [0, 0], X, y, **options).history["learning_rate"], rates)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (schedules.Constant, [-1], "eta0"),
        (schedules.InverseTime, [0.1, math.nan], "decay"),
        (schedules.StepDecay, [0.1, 0], "steps above zero"),
        (schedules.Cosine, [0.1, 5, 0, True, 0.5], "growth"),
        (schedules.OneCycle, [0.1, 5, 1], "rise"),
        (schedules.Chain, [[abs, abs], [3, 4]], "boundaries"),
    ],
)
def test_bad_settings_are_named(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(*arguments)


def test_a_negative_rate_is_refused():
    with pytest.raises(ValueError, match="not negative"):
        SGDRegressor(learning_rate=lambda t: 0.01 - 0.001 * t).fit(X, y)
