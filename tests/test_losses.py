import pickle

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from support import assert_optimal, parameters_of, plain_table, raw_table

from benchmarks.oracles import Task
from fastsgd import SGDClassifier, SGDRegressor
from fastsgd._jit.user_code import SHRINKING_STEPS, contradicting_slope
from fastsgd._objective import loss_kernels as passes
from fastsgd._sgd import descent
from fastsgd.losses import CLASSIFICATION_LOSSES, REGRESSION_LOSSES, Loss, _jitted, get_loss

NAMES = sorted({*REGRESSION_LOSSES, *CLASSIFICATION_LOSSES})
PIECEWISE = [name for name in NAMES if get_loss(name).is_piecewise]
MARGINS = [-3.1, -1.03, -0.97, 0.3, 0.95, 1.00002, 1.2, 4.0]


def targets_of(name):
    return {"sign": [-1.0, 1.0], "positive": [0.5, np.e]}.get(get_loss(name).targets, [0, 1, np.e])


def terms(name, y, z, width):
    term = get_loss(name).value
    return np.array(_jitted(term.formula)(float(y), float(z), term.parameter, width))


@pytest.mark.parametrize("name", NAMES)
def test_values_and_derivatives(name):
    loss = get_loss(name)
    for y in targets_of(name):
        expected = Task(None, np.array([float(y)]), name).losses(np.array(MARGINS))
        assert_allclose([loss.value(y, z) for z in MARGINS], expected, rtol=1e-9, atol=1e-14)
        for z in MARGINS:
            change = (terms(name, y, z + 1e-6, 0.0) - terms(name, y, z - 1e-6, 0.0)) / 2e-6
            assert_allclose([loss.derivative(y, z), terms(name, y, z, 0.0)[2]], change[:2], 0, 1e-6)


@pytest.mark.parametrize("name", PIECEWISE)
def test_smoothed_terms(name):
    for y in targets_of(name):
        for z in MARGINS:
            envelope = minimize_scalar(
                lambda p, y=y, z=z: terms(name, y, p, 0.0)[0] + (z - p) ** 2 / 0.74, tol=1e-13
            )
            assert terms(name, y, z, 0.37)[0] == pytest.approx(envelope.fun, abs=1e-9)
            for width in (0.37, 1e-3):
                change = terms(name, y, z + 1e-7, width) - terms(name, y, z - 1e-7, width)
                assert_allclose(terms(name, y, z, width)[1:], change[:2] / 2e-7, 1e-5, 1e-6)


@pytest.mark.parametrize(("loss", "target"), [("poisson", -1), ("gamma", 0), ("tweedie", -0.5)])
def test_invalid_targets_are_refused(loss, target):
    with pytest.raises(ValueError, match=f"needs every target .* holds {target}"):
        SGDRegressor(loss).fit([[1], [2]], [3, target])


def pinball(y, z):
    return max(0.8 * (y - z), 0.2 * (z - y))


def pinball_slope(y, z):
    return -0.8 if y > z else 0.2


def test_own_loss_with_a_kink_reaches_the_optimum_and_pickles():
    X, y = raw_table()
    model = SGDRegressor(Loss(pinball, pinball_slope), alpha=1e-4, random_state=0).fit(X, y)
    assert_optimal(Task(X, y, "quantile", quantile=0.8), model)
    assert_allclose(pickle.loads(pickle.dumps(model)).partial_fit(X, y).coef_, model.coef_, 0.5)


def test_own_loss_in_a_classifier():
    X, y = raw_table(loss="log_loss")
    loss = Loss(lambda y, z: np.logaddexp(0, -y * z), lambda y, z: -y / (1 + np.exp(y * z)))
    assert_optimal(
        Task(X, y, "log_loss"), SGDClassifier(loss, alpha=1e-4, random_state=0).fit(X, y)
    )


def test_a_new_loss_follows_its_built_in_twin_and_compiles_no_kernel():
    X, y = plain_table()

    def fit(loss):
        SGDRegressor(loss).fit(X, y)
        options = {"learning_rate": "constant", "tol": None, "max_iter": 3, "random_state": 0}
        return parameters_of(SGDRegressor(loss, **options).fit(X, y))

    kernels = descent.descend, passes.gradient_pass
    built_in, compiled = fit("squared_error"), [len(kernel._variants) for kernel in kernels]
    assert_allclose(fit(Loss(lambda y, z: (z - y) ** 2 / 2, lambda y, z: z - y)), built_in, 1e-12)
    assert [len(kernel._variants) for kernel in kernels] == compiled


def test_a_loss_that_cannot_compile_says_so():
    with pytest.raises(ValueError, match="could not compile"):
        SGDRegressor(Loss(lambda y, z: object(), lambda y, z: z)).fit(*plain_table())


LEVEL = 0.9
EVERY_WAY = [("fit", {}), ("partial_fit", {}), ("fit", {"eta0": 0.01, "tol": None, "max_iter": 5})]


def test_a_changed_global_is_seen_and_a_copy_compiles_nothing(monkeypatch):
    loss = Loss(lambda y, z: (z - y - LEVEL) ** 2 / 2, lambda y, z: z - y - LEVEL)
    copy = cloudpickle.loads(cloudpickle.dumps(loss))  # as in a message of Dask
    assert copy.value is not loss.value
    assert copy.compiled == loss.compiled
    model, data = SGDRegressor(loss, alpha=1e-4, tol=1e-10), plain_table()
    before = model.fit(*data).intercept_
    monkeypatch.setitem(globals(), "LEVEL", 2.9)
    assert model.fit(*data).intercept_ == pytest.approx(before + 2, abs=1e-3)


def fussy(y, z):
    if y == 7:
        raise ValueError("no sevens", y)
    return (z - y) ** 2 / 2


@pytest.mark.parametrize(("method", "options"), EVERY_WAY)
def test_an_exception_in_an_own_loss_ends_the_fit(method, options):
    X, y = plain_table()
    model = SGDRegressor(Loss(fussy, lambda y, z: z - y), **options)
    with pytest.raises(ValueError, match="no sevens"):
        getattr(model, method)(X, np.append(y[:-1], 7))
    assert not hasattr(model, "coef_")


@pytest.mark.parametrize(("method", "options"), EVERY_WAY)
@pytest.mark.parametrize(
    "loss",
    [
        Loss(lambda y, z: (z - y) ** 2, lambda y, z: z - y),
        Loss(pinball, lambda y, z: -0.8 if y > z else 0.8),
    ],
)
def test_a_wrong_derivative_is_refused(loss, method, options):
    with pytest.raises(ValueError, match="not that of its value"):
        getattr(SGDRegressor(loss, **options), method)(*plain_table())


@pytest.mark.parametrize("name", NAMES)
def test_finite_differences_accept_true_slopes_even_at_kinks(name):
    loss = get_loss(name)
    for y in np.outer(targets_of(name), [1] if loss.targets == "sign" else [1e-9, 1, 1e9]).flat:
        for z in (*MARGINS, 0.0, 1.0, y, y + 0.1, y * 1.001):
            steps = (abs(z) or 1) * SHRINKING_STEPS
            values = np.array([loss.value(y, at) for at in (z, *(z - steps), *(z + steps))])
            assert contradicting_slope(loss.derivative(y, z), values, steps) is None, (y, z)
