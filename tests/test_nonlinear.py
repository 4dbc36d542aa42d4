import math
import pickle

import numba
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numba.core import event
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import curve_fit
from sklearn.linear_model import QuantileRegressor

from fastsgd import DivergenceError, minimize, schedules
from fastsgd.datasets import load_houses

START = [1.0, 1.0, 0.0]
OFFSET = np.zeros(1)


def decay(params, t, y, gradient):
    fall = math.exp(-params[1] * t)
    residual = params[0] * fall + params[2] - y
    gradient[0] += residual * fall
    gradient[1] -= residual * params[0] * t * fall
    gradient[2] += residual
    return residual**2 / 2


def centre(params, x, y, gradient):
    gradient[0] += params[0] - y - OFFSET[0]
    return (params[0] - y - OFFSET[0]) ** 2 / 2


def curve(t, a, b, c):
    return a * np.exp(-b * t) + c


def sample(n_rows, truth=(2.5, 1.3, 0.5)):
    t = np.linspace(0, 4, n_rows)
    return t, curve(t, *truth) + 0.1 * np.random.default_rng(0).normal(size=n_rows)


t, y = sample(500)


@pytest.mark.parametrize("n_rows", [20, 500, 50_000])
@pytest.mark.parametrize("truth", [(2.5, 1.3, 0.5), (8, 0.7, -5)])
def test_defaults_match_curve_fit(n_rows, truth):
    t, y = sample(n_rows, truth)
    best = np.mean((curve(t, *curve_fit(curve, t, y, truth)[0]) - y) ** 2) / 2
    result = minimize(decay, START, t, y, random_state=0)
    assert result.success
    assert result.fun <= 1.01 * best
    assert result.fun == pytest.approx(np.mean((curve(t, *result.x) - y) ** 2) / 2)
    assert len(result.history) == result.nit
    assert_array_equal(pickle.loads(pickle.dumps(result)).x, result.x)


@pytest.mark.parametrize(("height", "time"), [(1e6, 1), (1e-6, 1), (1, 1e4), (1e9, 1e-5)])
@pytest.mark.parametrize("start", [[1.0, 1.0, 0.0], [0.0, 0.0, 0.0]])
def test_parameters_of_any_size(height, time, start):
    best = curve_fit(curve, t, y, START)[0] * [height, 1 / time, height]
    result = minimize(decay, np.divide(start, [1, time, 1]), t * time, y * height, random_state=0)
    assert result.success
    assert_allclose(result.x, best, rtol=1e-3)


def line(params, x, y, gradient):
    """The absolute error if y[1] is set, else the squared."""
    residual = params[0] * x + params[1] - y[0]
    slope = np.sign(residual) if y[1] else residual
    gradient[0] += slope * x
    gradient[1] += slope
    return abs(residual) if y[1] else residual**2 / 2


@pytest.mark.parametrize("offset", [0, 1e6])
def test_the_line_through_raw_houses(offset):
    size, price = load_houses()
    data = size[:, 0] + offset, np.column_stack([price, 0 * price])
    result = minimize(line, [0.0, 0.0], *data, random_state=0)
    assert result.success
    assert_allclose(result.x, np.polyfit(data[0], price, 1), rtol=1e-3)
    # A small constant rate settles in the valley, far from its lowest point.
    stuck = minimize(
        line, [0.0, 0.0], *data, learning_rate="constant", eta0=1e-2 / data[0].max() ** 2
    )
    assert not stuck.success


def test_kinks_pass_the_check_and_the_test_of_success():
    size, price = load_houses()
    x, price = size[:, 0], price - price[3]  # The start is on that row's kink.
    result = minimize(line, [0.0, 0.0], x, np.column_stack([price, x > 0]), random_state=0)
    exact = QuantileRegressor(alpha=0).fit(size, price)
    assert result.fun == pytest.approx(np.abs(exact.predict(size) - price).mean(), rel=1e-5)
    assert result.success


def factorisation(factors, pair, rating, gradient):
    user, item = factors[pair[0]], factors[pair[1]]
    residual = user[0] * item[0] + user[1] * item[1] - rating
    for k in range(2):
        gradient[pair[0], k] += residual * item[k]
        gradient[pair[1], k] += residual * user[k]
    return residual**2 / 2


def test_active_entries_of_a_matrix():
    generator = np.random.default_rng(0)
    pairs, truth = generator.integers(100, size=(4000, 2)), generator.normal(size=(100, 2))
    ratings = np.vecdot(*truth[pairs.T]) + generator.normal(0, 0.1, 4000)
    given = factorisation, generator.normal(0, 0.1, (100, 2)), pairs, ratings
    result = minimize(*given, active=pairs, random_state=0)
    assert result.success
    assert result.x.shape == (100, 2)
    assert result.fun < 0.1**2 / 2
    for optimizer in ("sgd", "adagrad"):  # These leave a parameter without a gradient at rest.
        options = {"learning_rate": "constant", "optimizer": optimizer, "batch_size": 7}
        few, every = (
            minimize(*given, active=active, max_iter=2, random_state=0, **options).x
            for active in (pairs, np.tile(np.arange(100), (4000, 1)))
        )
        assert_allclose(few, every, rtol=1e-10)


def test_a_network_that_allocates_learns_exclusive_or():
    def network(params, x, y, gradient):
        hidden = np.empty(8)
        output = 0.0
        for k in range(8):
            hidden[k] = math.tanh(params[k] * x[0] + params[8 + k] * x[1] + params[16 + k])
            output += params[24 + k] * hidden[k]
        slope = -y[0] / (1 + math.exp(y[0] * output))
        for k in range(8):
            inner = slope * params[24 + k] * (1 - hidden[k] ** 2)
            gradient[k] += inner * x[0]
            gradient[8 + k] += inner * x[1]
            gradient[16 + k] += inner
            gradient[24 + k] += slope * hidden[k]
        return math.log1p(math.exp(-y[0] * output))

    generator = np.random.default_rng(0)
    X = pd.DataFrame(generator.normal(size=(1000, 2)))
    labels = np.sign(X[[0]].mul(X[1], axis=0))
    result = minimize(network, generator.normal(size=32), X, labels, max_iter=100, random_state=0)
    assert result.fun < 0.1  # A linear model cannot beat log(2).


@pytest.mark.parametrize("batch_size", [1, 7, 300, None])
def test_equals_the_loop_in_python_wherever_slices_are_cut(batch_size):
    schedule, size = schedules.InverseTime(0.1, 0.01), batch_size or 500
    params, losses = np.array(START), []
    for step, rows in enumerate(np.split(np.arange(500), range(size, 500, size)) * 2):
        gradient = np.zeros(3)
        losses += [decay(params, t[row], y[row], gradient) for row in rows]
        params -= schedule(step) * gradient / len(rows)
    options = {"batch_size": batch_size, "max_iter": 2, "tol": None, "shuffle": False}
    result = minimize(decay, START, t, y, learning_rate=schedule, **options)
    assert_allclose(result.x, params)
    assert_allclose(result.history["objective"], np.reshape(losses, (2, 500)).mean(axis=1))


@pytest.mark.parametrize("n_rows", [501, 5003])
def test_each_epoch_visits_every_row_once_in_a_new_order(n_rows):
    # At a rate of one the parameter becomes the last target, so the loss sees the order too.
    values, options = np.arange(n_rows), {"learning_rate": "constant", "max_iter": 6, "tol": None}
    jumps = minimize(centre, [0.0], values, values, eta0=1.0, random_state=0, **options)
    assert_allclose(jumps.history["objective"], values.var(), rtol=0.2)
    assert len(set(jumps.history["objective"])) == 6
    still = minimize(centre, [0.0], values, values, eta0=1e-300, **options)
    assert_allclose(still.history["objective"], np.mean(values**2) / 2, rtol=1e-12)


def test_invscaling_by_name():
    options = {"eta0": 0.2, "power_t": 0.5, "max_iter": 1, "tol": None}
    result = minimize(decay, START, t, y, learning_rate="invscaling", **options)
    assert result.history["learning_rate"] == pytest.approx([0.2 / 500**0.5])


def test_the_seed_decides_and_the_start_is_kept():
    start = np.array(START)
    a, b, c = (minimize(decay, start, t, y, max_iter=3, random_state=s).x for s in (0, 0, 1))
    assert_array_equal(a, b)
    assert not np.array_equal(a, c)
    assert_array_equal(start, START)


def test_stopping_short_is_no_success(capsys):
    result = minimize(decay, START, t, y, max_iter=2, verbose=1)
    assert not result.success
    assert "max_iter" in result.message
    assert "2/2" in capsys.readouterr().err


def test_a_perfect_start_is_not_mistaken_for_divergence():
    assert minimize(decay, [2.5, 1.3, 0.5], t, curve(t, 2.5, 1.3, 0.5), random_state=0).success


@pytest.mark.parametrize(("eta0", "symptom"), [(10.0, "no longer finite"), (2.05, "grew to")])
def test_divergence(eta0, symptom):
    with pytest.raises(DivergenceError, match=symptom):
        minimize(centre, [0.0], t, y, learning_rate="constant", eta0=eta0, max_iter=1)


def test_one_compilation_serves_every_setting_and_the_jitted_function():
    minimize(decay, START, t, y, max_iter=1)
    with event.install_recorder("numba:compile") as compilations:
        minimize(decay, START, t[::2], y[::2].astype("f4"), optimizer="nesterov", max_iter=1)
        minimize(numba.njit(decay), START, t, y, learning_rate=lambda step: 0.01, max_iter=1)
    assert not compilations.buffer


def test_a_changed_global_is_seen(monkeypatch):
    monkeypatch.setitem(globals(), "OFFSET", np.zeros(1))
    assert minimize(centre, [0.0], t, y).x[0] == pytest.approx(y.mean(), abs=0.01)
    OFFSET[0] = 3.0
    assert minimize(centre, [0.0], t, y).x[0] == pytest.approx(y.mean() + 3, abs=0.01)


def test_a_redefined_function_and_a_changed_closure_are_seen():
    def closure(level):
        return lambda params, x, y, gradient: level

    redefined = [eval(f"lambda params, x, y, gradient: {level}") for level in (3.0, 4.0)]
    functions = closure(1.0), closure(2.0), *redefined
    assert [minimize(f, [0.0], t, y, max_iter=1).fun for f in functions] == [1, 2, 3, 4]


def mistyped(params, t, y, gradient):
    fall = math.exp(-params[1] * t)
    residual = params[0] * fall - y
    gradient[0] += residual * fall
    gradient[1] -= residual * params[0] * fall
    return residual**2 / 2


def overwrites(params, x, y, gradient):
    gradient[0] = params[0] - y
    return (params[0] - y) ** 2 / 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"example_loss": "squared_error"}, "plain or @njit function"),
        ({"example_loss": lambda params, x, y: 0.0}, "could not compile"),
        ({"example_loss": lambda params, x, y, gradient: x[0]}, "x is a number"),
        ({"example_loss": lambda params, x, y, gradient: None}, "returned None"),
        ({"example_loss": overwrites}, "overwrites gradient"),
        ({"params": [1.0, 1.0]}, "index out of range"),
        ({"params": 1.0}, "array of starting values"),
        ({"example_loss": mistyped}, r"adds .* to gradient\[1\]"),
        ({"example_loss": mistyped, "params": [0.0, 0.0, 0.0]}, "not that of its loss"),
        ({"active": np.tile([0, 1], (500, 1))}, "active does not list"),
        ({"active": np.where(t[:, None] == t[77], 0, [0, 1, 2])}, "active does not list"),
        ({"active": np.full((500, 1), 3)}, "out of range"),
        ({"active": np.zeros((500, 1))}, "must hold integers"),
        ({"params": [1.0, np.nan, 0.0]}, "params contains NaN"),
        ({"params": [1.0, -1e4, 0.0]}, "at the starting params"),
        ({"X": t[1:]}, "same number of rows"),
        ({"X": t[:0], "y": y[:0]}, "at least one"),
        ({"X": sp.csr_array(t[:, None])}, "dense rows"),
        ({"y": np.where(t > 1, np.inf, y)}, "y contains infinity"),
        ({"y": None}, "y is None"),
        ({"learning_rate": 0.1}, "'constant' with eta0"),
        ({"optimizer": "lbfgs"}, "'optimizer'"),
        ({"batch_size": 0}, "'batch_size'"),
        ({"max_iter": 0}, "'max_iter'"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        minimize(**{"example_loss": decay, "params": START, "X": t, "y": y} | changes)
