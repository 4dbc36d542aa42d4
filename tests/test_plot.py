import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import OptimizeResult

from fastsgd import (
    DivergenceError,
    SGDClassifierCV,
    SGDRegressor,
    SGDRegressorCV,
    lr_range_test,
    plot,
    schedules,
)
from fastsgd.datasets import load_houses

plt = pytest.importorskip("matplotlib.pyplot")
X, y = ((values - values.mean()) / values.std() for values in load_houses())


@pytest.fixture(autouse=True)
def _no_windows():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def model():
    return SGDRegressor(learning_rate="constant", max_iter=6, tol=None).fit(X, y)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_loss_curves(model):
    history, given = model.history_, plt.subplot()
    result = OptimizeResult(history=history[:3])
    assert plot.loss_curves({"a": model, "b": result}, ax=given) is given
    assert legend(given) == ["a", "b"]
    assert_array_equal(given.lines[0].get_data(), [np.arange(1, 7), history["objective"]])
    (line,) = plot.loss_curves(result, by="seconds").lines
    assert_array_equal(line.get_xdata(), history["seconds"][:3])
    assert legend(plot.loss_curves([model, history])) == ["fit 1", "fit 2"]


def test_range_test_marks():
    result = lr_range_test(SGDRegressor(), X, y, random_state=0)
    curve, *marks = plot.range_test(result).lines
    assert_array_equal(curve.get_data(), [result.rates, result.losses])
    expected = [result.suggestion, result.steepest, result.diverges_at]
    assert [mark.get_xdata()[0] for mark in marks] == expected


@pytest.mark.parametrize("schedule", [schedules.Constant(0.1), schedules.Cosine(0.1, 30)])
def test_schedule(schedule):
    ax = plot.schedule(schedule, 40, label="mine")
    assert_allclose(ax.lines[0].get_ydata(), schedule(np.arange(40)))
    assert legend(ax) == ["mine"]


def test_fitted_line_takes_its_labels_from_a_frame(model):
    frame, price = pd.DataFrame({"size": X[:, 0]}), pd.Series(y, name="price")
    ax = plot.fitted_line(model.fit(frame, price), frame, price)
    along, heights = ax.lines[0].get_data()
    assert_allclose(heights, along * model.coef_ + model.intercept_)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("size", "price")


def test_paths_have_a_point_for_each_update_and_reach_the_optimum():
    ax = plot.loss_surface(X, y, epochs=60, random_state=0)
    assert legend(ax) == ["full batch", "batches of 5", "per sample"]
    assert [len(line.get_xdata()) for line in ax.lines] == [61, 241, 1201]
    assert_allclose(ax.lines[0].get_xydata()[-1], np.polyfit(X[:, 0], y, 1), atol=0.01)


def test_paths_lie_on_the_3d_surface():
    ax = plot.loss_surface(X, y, kind="3d", batch_sizes=[4], limits=[(-1, 2), (-1, 1)])
    slopes, intercepts, heights = ax.lines[0].get_data_3d()
    assert_allclose(heights, np.mean((X * slopes + intercepts - y[:, None]) ** 2, axis=0) / 2)
    assert ax.get_xlim() == (-1, 2)


def test_a_path_that_blows_up():
    with pytest.raises(DivergenceError):
        plot.loss_surface(X, y, learning_rate=3.0, batch_sizes=[None])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda: plot.loss_curves(SGDRegressor()), "has no history"),
        (lambda: plot.loss_curves([], by="step"), "'epoch' or 'seconds'"),
        (lambda: plot.range_test(0.1), "lr_range_test"),
        (lambda: plot.schedule("constant", 10), "function of the step"),
        (lambda: plot.fitted_line(SGDRegressor(), np.hstack([X, X]), y), "one column"),
        (lambda: plot.loss_surface(np.hstack([X, X]), y), "one column"),
        (lambda: plot.loss_surface(X, y, start=(0, 0, 0)), "two parameters"),
        (lambda: plot.loss_surface(X, y, batch_sizes=5), "list of integers"),
        (lambda: plot.loss_surface(X, y, limits=(0, 1)), "limits must be"),
        (lambda: plot.loss_surface(X, y, kind="3d", ax=plt.subplot()), "projection"),
    ],
)
def test_bad_input_is_named(draw, message):
    with pytest.raises((TypeError, ValueError), match=message):
        draw()


def test_without_matplotlib_only_drawing_fails():
    code = "import sys; sys.modules['matplotlib'] = None\n"
    code += "from fastsgd import *\nplot.schedule(abs, 3)"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "pip install matplotlib" in run.stderr.splitlines()[-1]


def test_path_shows_coefficients_and_loss():
    frame = pd.DataFrame({"size": X[:, 0], "other": np.arange(len(y)) % 3})
    model = SGDRegressorCV(alphas=6).fit(frame, y)
    ax = plot.path(model)
    assert legend(ax) == ["size", "other", f"chosen: {model.alpha_:.2g}"]
    assert_array_equal(ax.lines[0].get_data(), [model.alphas_, model.coef_path_[:, 0]])
    ax = plot.path(model, show="score")
    assert_allclose(ax.lines[0].get_ydata(), -model.cv_scores_.mean(axis=1))
    assert (ax.get_ylabel(), ax.get_xscale()) == ("held-out loss", "log")


def test_path_names_classes_and_keeps_the_sign_of_a_scorer():
    labels = np.array(["a", "b", "c"])[y.argsort().argsort() * 3 // len(y)]
    model = SGDClassifierCV("log_loss", alphas=3, cv=2, scoring="accuracy").fit(X, labels)
    assert sorted(legend(plot.path(model))[:3]) == [f"column 0 ({name})" for name in "abc"]
    drawn = plot.path(model, show="score").lines[0].get_ydata()
    assert_allclose(drawn, model.cv_scores_.mean(axis=1))


def test_path_needs_a_search(model):
    with pytest.raises(ValueError, match="SGDRegressorCV"):
        plot.path(model)


def test_names_stay_text():
    name = r"_cost in $ per $\nounit"
    X = pd.DataFrame({name: np.arange(30.0)})
    y = pd.Series(np.sin(X[name]), name=name)
    model = SGDRegressorCV(alphas=[1, 0.1], cv=2).fit(X, y)
    line, coefficients = plot.fitted_line(model, X, y), plot.path(model)
    for ax in (line, coefficients):
        ax.figure.canvas.draw()  # As a formula, the name would raise here.
    assert line.get_xlabel() == coefficients.get_legend().get_texts()[0].get_text() == name
