"""The planted optima of the generated problems, against solvers that know nothing of them."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.optimize import Bounds, minimize
from scipy.special import softmax

from benchmarks.oracles import Task
from benchmarks.robustness import FAMILIES, attempt_generated, blemishes, generated_problem
from benchmarks.robustness.blemishes import BLEMISHES
from benchmarks.robustness.families import LOSSES

SMALL = {"size": 0.01, "smallest": True}


def seeds_of(loss):
    first = len(FAMILIES) * LOSSES.index(loss)
    return range(first, first + len(FAMILIES))


@pytest.mark.parametrize("loss", sorted(set(LOSSES) - {"multinomial"}))
def test_the_interior_point_solver_finds_the_planted_optimum(loss):
    for seed in seeds_of(loss):
        planted = generated_problem(seed, **SMALL, clean=True).planted
        outputs = [replace(planted.task, y=y) for y in planted.task.y.T]
        coef, intercept = zip(*map(Task.solve, outputs), strict=True)
        solved = SimpleNamespace(coef_=np.array(coef), intercept_=np.array(intercept))
        assert planted.excess(solved) == pytest.approx(0, abs=1e-8)
        optimum = sum(output.optimum for output in outputs)
        assert planted.objective(planted.coef, planted.intercept) == pytest.approx(optimum, 1e-8)


@pytest.mark.parametrize("blemish", BLEMISHES)
def test_a_blemish_keeps_the_optimum(blemish, monkeypatch):
    monkeypatch.setattr(blemishes, "_sentinel", lambda _: -1e7)  # The oracle can handle that.
    n_checked = 0
    for seed in [*seeds_of("hinge"), *seeds_of("log_loss"), *seeds_of("quantile")]:
        clean = generated_problem(seed, **SMALL, clean=True).planted
        if planted := BLEMISHES[blemish](clean, np.random.default_rng(seed)):
            task, factors = planted.task, 1.0 if planted.factors is None else planted.factors
            task = replace(task, l1=task.l1 * factors, l2=task.l2 * factors)
            optimum = sum(replace(task, y=y).optimum for y in task.y.T)
            found = planted.objective(planted.coef, planted.intercept)
            assert found == pytest.approx(optimum, 1e-5)
            n_checked += 1
    assert n_checked >= 5


def descend_softmax(task, coef, intercept):
    """Return the least objective that L-BFGS-B finds from this start, on scaled columns."""
    X, k = task.dense, len(intercept)
    mean = X.mean(axis=0) * task.fit_intercept
    scale = np.abs(X - mean).max(axis=0)[:, None] + 0.1

    def value_and_gradient(point):
        up, down = point[k:].reshape(2, -1, k) / scale
        margins = (X - mean) @ (up - down) + point[:k] * task.fit_intercept
        slopes = task.shares[:, None] * (softmax(margins, axis=1) - (task.y > 0))
        gradient = (X - mean).T @ slopes + task.l2 * (up - down)
        value = (task.shares @ task.losses(margins)).sum() + task.l1 * (up + down).sum()
        parts = np.array([task.l1 + gradient, task.l1 - gradient]) / scale
        value += task.l2 * np.sum((up - down) ** 2) / 2
        return value, np.append(slopes.sum(axis=0) * task.fit_intercept, parts)

    start = np.append(intercept + mean @ coef, np.maximum([coef * scale, -coef * scale], 0))
    bounds = Bounds(np.where(np.arange(len(start)) < k, -np.inf, 0))
    options = {"ftol": 0, "gtol": 0, "maxiter": 300}
    return minimize(value_and_gradient, start, jac=True, bounds=bounds, options=options).fun


@pytest.mark.parametrize("seed", seeds_of("multinomial"))
def test_nothing_descends_from_a_planted_multinomial_optimum(seed):
    planted = generated_problem(seed, **SMALL, clean=True).planted
    coef, intercept = planted.coef, planted.intercept
    optimum = planted.objective(coef, intercept)
    assert descend_softmax(planted.task, coef, intercept) == pytest.approx(optimum, 1e-9)
    nearby = 0.99 * coef, 0.99 * intercept
    assert (
        optimum <= descend_softmax(planted.task, *nearby) * (1 + 1e-9) < planted.objective(*nearby)
    )


def test_a_fit_is_judged_against_the_planted_optimum():
    outcome = attempt_generated(0, **SMALL)
    assert outcome.is_fine
    assert outcome.excess > -1e-9
