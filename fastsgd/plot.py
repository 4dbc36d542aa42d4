"""Pictures of descent. They need matplotlib: ``pip install matplotlib``.

Each function draws on ``ax``, or on a new figure, and returns the axes.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse as sp
from sklearn.base import is_classifier

from fastsgd._estimator.settings import CONSTRAINTS, NON_NEGATIVE, check_parameter, draw_seed
from fastsgd._input.frames import column_names
from fastsgd._input.inputs import read_numbers
from fastsgd._input.reader import read_features
from fastsgd._jit.compilation import Array
from fastsgd._sgd.epochs import span_of
from fastsgd._sgd.examples import ExampleDescent, Examples
from fastsgd.nonlinear import check_finite, check_growth, read_examples, reference_loss
from fastsgd.range_test import RangeTestResult
from fastsgd.schedules import Constant, Schedule, rates_between

__all__ = ["fitted_line", "loss_curves", "loss_surface", "path", "range_test", "schedule"]

_GRID, _SURFACE_ROWS, _PATH_POINTS = 80, 4000, 2000
_MOST_CURVES, _MOST_LABELS = 100, 8
_AS_TEXT = {"parse_math": False, "usetex": False}  # A name such as "$ in, $ out" is no formula.


def loss_curves(fits: Any, *, by: str = "epoch", ax: Any = None) -> Any:
    """Draw the objective of one or more fits, on a log scale if it is positive.

    Parameters
    ----------
    fits : fit, sequence of fits, or dict from label to fit
        A fit is a fitted estimator, a result of `fastsgd.minimize`, or the history of either.
    by : {"epoch", "seconds"}, default="epoch"
        What goes along the horizontal axis.
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    matplotlib.axes.Axes
    """
    if by not in ("epoch", "seconds"):
        raise ValueError(f"by must be 'epoch' or 'seconds'; got {by!r}.")
    if isinstance(fits, list | tuple):
        fits = {f"fit {k + 1}": fit for k, fit in enumerate(fits)}
    elif not isinstance(fits, Mapping) or hasattr(fits, "history"):  # A result is a dict too.
        fits = {None: fits}
    histories = {label: _history_of(fit) for label, fit in fits.items()}
    ax = _axes(ax)
    for label, history in histories.items():
        along = history["seconds"] if by == "seconds" else np.arange(1, len(history) + 1)
        name = None if label is None else str(label)
        ax.plot(along, history["objective"], marker="." if len(along) < 30 else "", label=name)
    positive = all(history["objective"].min() > 0 for history in histories.values())
    ax.set(xlabel=by, ylabel="objective", yscale="log" if positive else "linear")
    if by == "epoch":
        ax.locator_params(axis="x", integer=True)
    if any(label is not None for label in histories):
        _legend_as_text(ax)
    return ax


def path(model: Any, *, show: str = "coefficients", ax: Any = None) -> Any:
    """Draw the coefficients or the held-out score against alpha, and mark the chosen one.

    Parameters
    ----------
    model : SGDRegressorCV or SGDClassifierCV
        Fitted.
    show : {"coefficients", "score"}, default="coefficients"
        Of the coefficients, the 100 that get largest are drawn, and the first 8 named.
        The score is the mean over the folds, in a band of one standard error. With
        ``scoring=None`` it is drawn as the loss.
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    matplotlib.axes.Axes
    """
    if show not in ("coefficients", "score"):
        raise ValueError(f"show must be 'coefficients' or 'score'; got {show!r}.")
    if not hasattr(model, "coef_path_"):
        raise ValueError(
            f"{type(model).__name__} has no path. Pass a fitted SGDRegressorCV or "
            "SGDClassifierCV; for a pipeline, its last step."
        )
    ax = _axes(ax)
    (_draw_scores if show == "score" else _draw_coefficients)(model, ax)
    ax.axvline(model.alpha_, color="black", linestyle=":", label=f"chosen: {model.alpha_:.2g}")
    ax.set(xlabel="alpha", xscale="log")
    _legend_as_text(ax)
    return ax


def _draw_scores(model: Any, ax: Any) -> None:
    scores = model.cv_scores_[:, ~np.isnan(model.cv_scores_).all(axis=0)]
    scores, name = (-scores, "loss") if model.scoring is None else (scores, "score")
    mean, error = scores.mean(axis=1), scores.std(axis=1) / max(scores.shape[1] - 1, 1) ** 0.5
    ax.plot(model.alphas_, mean, marker=".")
    ax.fill_between(model.alphas_, mean - error, mean + error, alpha=0.2)
    ax.set(ylabel=f"held-out {name}")


def _draw_coefficients(model: Any, ax: Any) -> None:
    curves, width = model.coef_path_.reshape(len(model.alphas_), -1), model.coef_path_.shape[-1]
    names = getattr(model, "coef_names_", None)
    for rank, k in enumerate(np.argsort(-np.abs(curves).max(axis=0))[:_MOST_CURVES]):
        output, column = divmod(k, width)
        label = f"column {column}" if names is None else str(names[column])
        if curves.shape[1] > width:
            label += f" ({model.classes_[output] if is_classifier(model) else output})"
        style = {"label": label} if rank < _MOST_LABELS else {"color": "0.8", "zorder": 1}
        ax.plot(model.alphas_, curves[:, k], **style)
    ax.set(ylabel="coefficient")


def range_test(result: RangeTestResult, *, ax: Any = None) -> Any:
    """Draw the objective against the rate, and mark the three rates that the test found.

    Parameters
    ----------
    result : RangeTestResult
        From `fastsgd.lr_range_test`.
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    matplotlib.axes.Axes
    """
    if not isinstance(result, RangeTestResult):
        raise TypeError(f"result must come from fastsgd.lr_range_test; got {result!r}.")
    ax = _axes(ax)
    ax.plot(result.rates, result.losses, marker=".")
    for label, rate, colour, style in (
        ("suggestion", result.suggestion, "C2", "-"),
        ("steepest", result.steepest, "C1", "--"),
        ("diverges", result.diverges_at, "C3", ":"),
    ):
        if np.isfinite(rate):
            ax.axvline(rate, color=colour, linestyle=style, label=f"{label}: {rate:.2g}")
    ax.set(xlabel="learning rate", ylabel="objective", xscale="log")
    # The last point can be astronomical, and would flatten all the others.
    low, fall = result.losses.min(), result.losses[0] - result.losses.min()
    if fall > 0:
        ax.set_ylim(low - 0.1 * fall, low + 1.6 * fall)
    ax.legend()
    return ax


def schedule(schedule: Schedule, steps: int, *, label: str | None = None, ax: Any = None) -> Any:
    """Draw a schedule's rate against the step.

    Parameters
    ----------
    schedule : callable
        From `fastsgd.schedules`, or any function from steps to rates.
    steps : int
        How many steps to show, from step 0.
    label : str, default=None
        For the legend, when several share the axes.
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    matplotlib.axes.Axes
    """
    check_parameter("plot.schedule", "schedule", schedule, (callable, "a function of the step"))
    check_parameter("plot.schedule", "steps", steps, CONSTRAINTS["max_iter"])
    rates = np.broadcast_to(rates_between(schedule, 0, steps), steps)
    ax = _axes(ax)
    ax.plot(np.arange(steps), rates, label=label)
    ax.set(xlabel="step", ylabel="learning rate")
    if label is not None:
        ax.legend()
    return ax


def fitted_line(estimator: Any, X: Any, y: Any, *, ax: Any = None) -> Any:
    """Draw the data, and a regressor's predictions over it.

    Parameters
    ----------
    estimator : fitted regressor
        A pipeline works too.
    X : array, data frame or sparse matrix of shape (n_samples, 1)
    y : array of shape (n_samples,)
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    matplotlib.axes.Axes
    """
    features, targets = read_features(X), read_numbers(y, "y")
    if is_classifier(estimator) or features.shape != (targets.size, 1):
        raise ValueError(
            "fitted_line draws a regressor on one column of X, with one target for each row; "
            f"got {type(estimator).__name__}, X of shape {features.shape} and y of {targets.shape}."
        )
    x = (features.toarray() if sp.issparse(features) else features)[:, 0]
    order, predictions = np.argsort(x), estimator.predict(X)
    ax = _axes(ax)
    ax.scatter(x, targets, s=16, alpha=0.7, label="data")
    ax.plot(x[order], predictions[order], color="C3", label="fit")
    ax.set_xlabel(str((column_names(X) or ["x"])[0]), **_AS_TEXT)
    ax.set_ylabel(str(getattr(y, "name", None) or "y"), **_AS_TEXT)
    ax.legend()
    return ax


def loss_surface(
    X: Any,
    y: Any,
    *,
    example_loss: Callable[..., float] | None = None,
    start: Sequence[float] = (0.0, 0.0),
    learning_rate: float | Schedule = 0.1,
    batch_sizes: Sequence[int | None] = (None, 5, 1),
    epochs: int = 20,
    limits: Any = None,
    kind: str = "contour",
    random_state: Any = None,
    ax: Any = None,
) -> Any:
    """Draw the mean loss of a two-parameter model, and the paths of plain SGD on it.

    Parameters
    ----------
    X, y : array
        As in `fastsgd.minimize`. The surface uses a sample of 4,000 rows at most.
    example_loss : callable, default=None
        As in `fastsgd.minimize`. None is ``(slope * x + intercept - y)^2 / 2``, for one column.
    start : pair of float, default=(0, 0)
        Where the paths begin.
    learning_rate : float or callable, default=0.1
        A constant rate or a schedule. The default suits a standardised column.
    batch_sizes : sequence of int or None, default=(None, 5, 1)
        One path for each; None is the full batch.
    epochs : int, default=20
        The length of every path.
    limits : ((low, high), (low, high)), default=None
        The range of each parameter. None fits the paths.
    kind : {"contour", "3d"}, default="contour"
        For "3d", ``ax`` must have that projection.
    random_state : int, RandomState, Generator or None, default=None
    ax : matplotlib.axes.Axes, default=None

    Returns
    -------
    matplotlib.axes.Axes
    """
    first, X, y = read_examples(start, X, y)
    _check_surface(first, learning_rate, batch_sizes, epochs, kind, ax)
    names = "params[0]", "params[1]"
    if example_loss is None:
        if not X.size == y.size == len(y):
            raise ValueError(
                f"A line needs one column in X and in y; got shapes {X.shape} and {y.shape}. "
                "Pick a column, or give an example_loss of two parameters."
            )
        example_loss, names, X, y = _line_loss, ("slope", "intercept"), X.ravel(), y.ravel()
    rates = learning_rate if callable(learning_rate) else Constant(learning_rate)
    generator = np.random.default_rng(draw_seed(random_state))
    reader = Examples(example_loss, first, X, y)
    rows = np.sort(generator.choice(len(y), min(len(y), _SURFACE_ROWS), replace=False))
    reference, paths = reference_loss(reader, first, rows), {}
    for size in batch_sizes:
        label = {None: "full batch", 1: "per sample"}.get(size, f"batches of {size}")
        descent = ExampleDescent(reader, first, int(size or len(y)))
        paths[label] = _trace(descent, len(y), rates, epochs, generator)
        if limits is None:  # With limits, a path that runs off the picture is worth seeing.
            check_growth(reader.mean_loss(descent.params, rows), reference)

    def heights(points: Array) -> Array:
        return np.apply_along_axis(reader.mean_loss, -1, points, rows)

    window = _window(limits, np.vstack([first, *paths.values()]))
    grid = np.meshgrid(*(np.linspace(low, high, _GRID) for low, high in window))
    surface = np.ma.masked_invalid(heights(np.stack(grid, axis=-1)))
    ax = _axes(ax, "3d" if kind == "3d" else None)
    if kind == "3d":
        ax.plot_surface(*grid, surface, cmap="bone", alpha=0.45, linewidth=0)
        ax.set_zlabel("loss")
        ax.set_box_aspect(None, zoom=0.88)  # Or that label falls off the figure.
    else:
        # Levels at quantiles show the floor of a valley as well as its walls.
        levels = np.unique(np.quantile(surface.compressed(), np.linspace(0, 1, 16) ** 2))
        ax.contour(*grid, surface, levels=levels, colors="0.65", linewidths=0.7)
    for k, (label, path) in enumerate(paths.items()):
        track = np.column_stack([path, heights(path)]) if kind == "3d" else path
        width = 2 if len(path) <= epochs + 1 else 0.9
        # The noisiest path comes last by default, and must not hide the others.
        ax.plot(*track.T, "-o", markevery=[-1], linewidth=width, zorder=20 - k, label=label)
    ax.set(xlabel=names[0], ylabel=names[1], xlim=window[0], ylim=window[1])
    if paths:
        ax.legend()
    return ax


def _line_loss(params: Array, x: float, y: float, gradient: Array) -> float:
    residual = params[0] * x + params[1] - y
    gradient[0] += residual * x
    gradient[1] += residual
    return residual**2 / 2


def _check_surface(
    start: Array, learning_rate: Any, batch_sizes: Any, epochs: Any, kind: Any, ax: Any
) -> None:
    owner = "plot.loss_surface"
    if start.shape != (2,):
        raise ValueError(f"A surface needs a model of two parameters; start has {start.size}.")
    if kind not in ("contour", "3d"):
        raise ValueError(f"kind must be 'contour' or '3d'; got {kind!r}.")
    if ax is not None and (ax.name == "3d") != (kind == "3d"):
        raise ValueError("kind='3d' and axes made with projection='3d' must go together.")
    if np.ndim(batch_sizes) != 1 or "auto" in list(batch_sizes):
        raise ValueError(f"batch_sizes must be a list of integers or None; got {batch_sizes!r}.")
    for size in batch_sizes:
        check_parameter(owner, "batch_size", size)
    check_parameter(owner, "epochs", epochs, CONSTRAINTS["max_iter"])
    if not callable(learning_rate):
        check_parameter(owner, "learning_rate", learning_rate, NON_NEGATIVE)


def _trace(
    descent: ExampleDescent, n_rows: int, rates: Schedule, epochs: int, generator: Any
) -> Array:
    """Return the parameters after every update, or after every few on a long path."""
    size = descent.batch_size
    stride = size * (epochs * n_rows // size // _PATH_POINTS + 1)
    path = [descent.params.copy()]
    for _ in range(epochs):
        for rows in np.split(generator.permutation(n_rows), range(stride, n_rows, stride)):
            loss = descent.advance(span_of(rows), len(rows), partial(rates_between, rates))
            check_finite(loss, descent.params)
            path.append(descent.params.copy())
    return np.array(path)


def _window(limits: Any, points: Array) -> Array:
    if limits is None:
        low, high = points.min(axis=0), points.max(axis=0)
        margin = 0.4 * (high - low).max() or 1.0
        return np.column_stack([low - margin, high + margin])
    window = read_numbers(limits, "limits")
    if window.shape != (2, 2) or np.any(window[:, 0] >= window[:, 1]):
        raise ValueError(f"limits must be ((low, high), (low, high)); got {limits!r}.")
    return window


def _legend_as_text(ax: Any) -> None:
    """Name every labelled line, also one whose label starts with an underscore."""
    lines = [line for line in ax.lines if not re.fullmatch(r"_child\d+", line.get_label())]
    legend = ax.legend(lines, ["?"] * len(lines))
    for text, line in zip(legend.get_texts(), lines, strict=True):
        text.set(text=line.get_label(), **_AS_TEXT)


def _history_of(fit: Any) -> Array:
    history = getattr(fit, "history_", getattr(fit, "history", fit))
    if not (isinstance(history, np.ndarray) and "objective" in (history.dtype.names or ())):
        raise ValueError(
            f"{type(fit).__name__} has no history. Pass a fitted fastsgd estimator or a result of "
            "minimize; for a pipeline, its last step."
        )
    return history


def _axes(ax: Any, projection: str | None = None) -> Any:
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError("fastsgd.plot needs matplotlib: pip install matplotlib") from error
    return plt.figure(layout="constrained").add_subplot(projection=projection)
