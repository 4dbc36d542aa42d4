"""The warning that the default penalty holds a model back: when it comes, and what it says."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits
from sklearn.preprocessing import normalize, scale
from support import chunks, one_hot_table

from fastsgd import PenaltyWarning, SGDClassifier, SGDRegressor, SGDRegressorCV
from fastsgd._estimator import penalty_warning

pytestmark = pytest.mark.filterwarnings("error::fastsgd.PenaltyWarning")

X, NOISE = np.split(np.random.default_rng(0).normal(size=(2000, 41)), [40], axis=1)
MARKET, NOISE = 0.01 * X[:, :1], NOISE[:, 0]
STOCK = 1.2 * MARKET[:, 0] + 0.01 * NOISE


def only_warning(fit, *arguments):
    with pytest.warns(PenaltyWarning) as caught:
        fit(*arguments)
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


@pytest.mark.parametrize("cure", [{"standardize": True}, {"penalty": None}])
def test_names_a_small_column_and_the_cure(cure):
    frame = pd.DataFrame({"day": np.tile(list("abcd"), 500), "x": X[:, 1], "market": MARKET[:, 0]})
    message = only_warning(SGDRegressor().fit, frame, STOCK)
    assert "column 'market'" in message
    assert "{}={}".format(*next(iter(cure.items()))) in message
    assert SGDRegressor(**cure).fit(frame, STOCK).coef_[-1] == pytest.approx(1.2, abs=0.05)


@pytest.mark.parametrize("loss", ["quantile", "huber", "epsilon_insensitive"])
def test_names_a_target_in_large_units(loss):
    groups = X[:, :1] > 0
    prices = 2e5 + 5e4 * groups[:, 0] + 1e4 * NOISE
    message = only_warning(SGDRegressor(loss).fit, groups, prices)
    assert "target" in message
    assert "standardize" not in message


def test_names_a_target_of_tiny_rates():
    rates = 1e-4 * np.random.default_rng(0).poisson(np.exp(X[:, 0] / 2))
    assert "target" in only_warning(SGDRegressor("poisson").fit, X[:, :3], rates)


@pytest.mark.parametrize("loss", ["hinge", "log_loss", "multinomial"])
def test_warns_once_for_all_classes(loss):
    labels = np.digitize(STOCK, [-0.01, 0.01])
    assert "column 0" in only_warning(SGDClassifier(loss).fit, MARKET / 10, labels)


def test_many_columns_that_each_matter_little():
    assert "column" in only_warning(SGDRegressor().fit, X / 100, X.sum(axis=1) + NOISE)


def test_small_column_that_another_nearly_stands_in_for():
    table = np.column_stack([X[:, 0] + 0.3 * X[:, 1], 1e-4 * X[:, 0]])
    assert "column 1" in only_warning(SGDRegressor().fit, table, X[:, 0] + 0.3 * NOISE)


def test_sparse_rows_and_streams():
    padded = sp.hstack([sp.csr_array((2000, 500)), sp.csr_array(MARKET)], "csr")
    assert "column 500" in only_warning(SGDRegressor().fit, padded, STOCK)
    parts = chunks(MARKET, STOCK, size=500)
    assert "column 0" in only_warning(SGDRegressor().fit_stream, lambda: iter(parts))


def test_python_shows_it_once_over_many_fits():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for rows in (slice(1000), slice(1000, None)):
            SGDRegressor().fit(MARKET[rows], STOCK[rows])
    assert len({str(warning.message) for warning in caught}) == 1


def words():
    generator = np.random.default_rng(0)
    counts = normalize(sp.random(6000, 300, density=0.03, format="csr", random_state=generator))
    return counts, counts @ generator.normal(size=300) > 0


CANCER = load_breast_cancer(return_X_y=True)
QUIET = {
    "noise": (SGDRegressor(), MARKET, NOISE),
    "standardised": (SGDRegressor("huber"), X, X[:, 0] + NOISE),
    "no noise": (SGDRegressor(), X / 2, X[:, 0]),
    "separable": (SGDClassifier(), scale(CANCER[0]), CANCER[1]),
    "few rows": (SGDRegressor(), X[:50] / 100, NOISE[:50]),
    "unit rows": (SGDClassifier("log_loss"), *words()),
    "pixels": (SGDClassifier("log_loss"), *load_digits(return_X_y=True)),
    "raw table": (SGDRegressor(), *load_diabetes(return_X_y=True, scaled=False)),
    "rare levels": (SGDRegressor(), *one_hot_table(2000, 300)),
    "chosen alpha": (SGDRegressor(alpha=2e-4), MARKET, STOCK),
    "searched alpha": (SGDRegressorCV(alphas=[1e-4], standardize=False), MARKET, STOCK),
}


@pytest.mark.parametrize("case", QUIET)
def test_quiet_without_a_second_fit(case, monkeypatch):
    monkeypatch.setattr(penalty_warning, "_fitted", lambda *_: pytest.fail("It fitted again."))
    model, rows, targets = QUIET[case]
    assert model.fit(rows, targets).converged_
