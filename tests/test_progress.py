"""The progress bar, and scikit-learn's callbacks."""

from importlib.util import find_spec
from inspect import signature

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import get_scorer

from fastsgd import SGDRegressor

X = np.random.default_rng(0).normal(size=(200, 3))
y = X @ [1.0, -2.0, 0.5] + np.random.default_rng(1).normal(size=200)

if find_spec("sklearn.callback"):
    from sklearn.callback import FitCallback, ScoringMonitor
else:
    FitCallback = object

needs_callbacks = pytest.mark.skipif(
    not find_spec("sklearn.callback"), reason="this scikit-learn has no callbacks"
)


def regressor(**options):
    defaults = {"learning_rate": "constant", "eta0": 0.004, "max_iter": 4, "tol": None}
    return SGDRegressor(random_state=0, **defaults | options)


class Recorder(FitCallback):
    """Keeps the coefficients after each epoch, and asks to stop after ``limit`` of them."""

    def __init__(self, limit=None):
        self.limit, self.coefs, self.events = limit, [], []

    def setup(self, estimator, context):
        self.events.append("setup")

    def teardown(self, estimator, context):
        self.events.append("teardown")

    def on_fit_task_begin(self, estimator, context):
        self.events.append(context.task_name)

    def on_fit_task_end(self, estimator, context, *, fitted_estimator=None):
        if context.task_name == "epoch":
            self.coefs.append(fitted_estimator.coef_)
        return len(self.coefs) == self.limit


def test_the_bar_shows_epochs_objective_and_rate(capsys):
    model = regressor(verbose=1).fit(X, y)
    last_drawn = capsys.readouterr().err.split("\r")[-1]
    assert "4/4" in last_drawn
    assert f"objective={model.history_['objective'][-1]:.6g}" in last_drawn
    assert "rate=0.004" in last_drawn


def test_quiet_by_default_and_the_bar_changes_nothing(capsys):
    quiet = regressor().fit(X, y)
    assert capsys.readouterr() == ("", "")
    assert_array_equal(regressor(verbose=1).fit(X, y).coef_, quiet.coef_)


def test_history_has_a_row_for_each_epoch():
    history = regressor().fit(X, y).history_
    assert history.dtype.names == ("objective", "learning_rate", "seconds")
    assert_array_equal(history["learning_rate"], [0.004] * 4)
    assert np.all(np.diff(history["seconds"]) > 0)
    assert history["objective"][-1] < history["objective"][0] / 2


@needs_callbacks
def test_a_callback_sees_the_model_after_each_epoch():
    recorder = Recorder()
    regressor().set_callbacks(recorder).fit(X, y)
    assert recorder.events == ["setup", "fit", *["epoch"] * 4, "teardown"]
    assert_allclose(recorder.coefs, [regressor(max_iter=k).fit(X, y).coef_ for k in (1, 2, 3, 4)])


@needs_callbacks
def test_a_callback_stops_the_fit_without_a_warning():
    model = regressor(max_iter=100, tol=1e-4).set_callbacks(Recorder(limit=2)).fit(X, y)
    assert model.n_iter_ == 2
    assert not model.converged_


@needs_callbacks
@pytest.mark.parametrize("routing", [False, True])
def test_a_callback_that_takes_no_weights_works_in_a_weighted_fit(routing):
    recorder, weights = Recorder(), np.linspace(0, 2, 200)
    with sklearn.config_context(enable_metadata_routing=routing):
        regressor().set_callbacks(recorder).fit(X, y, sample_weight=weights)
    assert_allclose(recorder.coefs[-1], regressor().fit(X, y, sample_weight=weights).coef_)


@needs_callbacks
def test_weights_are_routed_to_a_callback_that_requests_them():
    weights = np.linspace(0, 2, 200)
    with sklearn.config_context(enable_metadata_routing=True):
        scorer = get_scorer("r2").set_score_request(sample_weight=True)
        is_new = "scoring_train" in signature(ScoringMonitor).parameters  # scikit-learn 1.10
        monitor = ScoringMonitor(**{"scoring_train" if is_new else "scoring": scorer})
        model = regressor().set_callbacks(monitor).fit(X, y, sample_weight=weights)
    scores = [
        row["score"] for row in getattr(monitor.get_logs(), "train_scores" if is_new else "data")
    ]
    assert max(scores) == pytest.approx(model.score(X, y, weights), 1e-12)


@needs_callbacks
def test_callbacks_are_torn_down_after_an_error():
    recorder = Recorder()
    with pytest.raises(ValueError, match="diverged"):
        regressor(eta0=50.0).set_callbacks(recorder).fit(X, y)
    assert recorder.events[-1] == "teardown"
