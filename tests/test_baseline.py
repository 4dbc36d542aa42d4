"""The benchmarks' yardsticks: the exact optimum, gradient descent, and the rules of the race."""

import math
import sys
import time
from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge

from benchmarks.oracles import Task
from benchmarks.race.entrants import ENTRANTS, Entrant
from benchmarks.race.heats import Run, run_peer, shortest_run
from benchmarks.race.scaling import Scaled
from benchmarks.support import baseline, generated
from benchmarks.support.figures import Figure, Target
from benchmarks.support.fitting import model_of
from benchmarks.support.objective import Problem
from benchmarks.support.optimum import excess, optimum

N_ROWS, ALPHA = 2000, 1e-4
PROBLEMS = {
    "squared": lambda: generated.correlated(N_ROWS, 8),
    "poisson": lambda: generated.correlated(N_ROWS, 8, "poisson"),
    "sparse": lambda: generated.one_hot(N_ROWS, 120, "log_loss", skew=3),
}
EXACT = {
    "squared": Ridge(ALPHA * N_ROWS),
    "poisson": PoissonRegressor(alpha=ALPHA, solver="newton-cholesky", tol=1e-10),
    "sparse": LogisticRegression(C=1 / (ALPHA * N_ROWS), solver="newton-cholesky", tol=1e-10),
}
forks = pytest.mark.skipif(sys.platform != "linux", reason="the race forks")


@pytest.mark.parametrize("name", PROBLEMS)
def test_optimum_agrees_with_an_exact_solver(name):
    problem = PROBLEMS[name]()
    assert abs(excess(problem, model_of(EXACT[name].fit(problem.X, problem.y)))) < 1e-8


def scores_of_three_classes():
    generator = np.random.default_rng(0)
    X = generator.standard_normal((400, 6))
    return X, X @ generator.standard_normal((6, 3)) + generator.gumbel(size=(400, 3))


@pytest.mark.parametrize(
    ("loss", "penalty"), [("hinge", "l2"), ("quantile", "l2"), ("log_loss", "l1")]
)
def test_optimum_with_kinks_agrees_with_an_interior_point_method(loss, penalty):
    X, scores = scores_of_three_classes()
    y = scores[:, 0] if loss == "quantile" else np.sign(scores[:, 0])
    strengths = {"l1": 0.0, "l2": 0.0} | {penalty: 0.01}
    found = optimum(Problem(X, y, loss, alpha=0.01, penalty=penalty, quantile=0.9))
    assert found.value == pytest.approx(Task(X, y, loss, quantile=0.9, **strengths).optimum, 2e-6)


def test_multinomial_optimum_agrees_with_an_exact_solver():
    X, scores = scores_of_three_classes()
    problem = Problem(X, scores.argmax(axis=1), "multinomial")
    exact = LogisticRegression(C=1 / (ALPHA * len(X)), solver="newton-cholesky", tol=1e-10)
    assert abs(excess(problem, model_of(exact.fit(X, problem.y)))) < 1e-8


@pytest.mark.parametrize("name", PROBLEMS)
def test_gradient_descent_reaches_the_optimum(name):
    problem = PROBLEMS[name]()
    model = baseline.descend(problem, baseline.best_step(problem, 1e-4), 1500)
    assert excess(problem, model) < 1e-4


@pytest.mark.parametrize("generate", [generated.well_conditioned, generated.correlated])
def test_no_fixed_step_is_faster_than_the_baseline(generate):
    problem = generate(N_ROWS, 8)
    step, n_steps = baseline.best_plan(problem, 1e-4)
    assert excess(problem, baseline.descend(problem, step, n_steps)) <= 1e-4
    for factor in (0.5, 0.9, 0.99, 1, 1.01, 1.1):
        assert excess(problem, baseline.descend(problem, factor * step, n_steps - 1)) > 1e-4


@pytest.mark.parametrize("name", ["squared", "sparse"])
def test_scaler_maps_models_back_to_raw_units(name):
    problem = replace(PROBLEMS[name](), n_raw_columns=3, loss="log_loss")
    scaled = Scaled(problem)
    model = np.random.default_rng(0).standard_normal(problem.X.shape[1] + 1)
    np.testing.assert_allclose(
        problem.margins(scaled.in_raw_units(model)), scaled.problem.margins(model), atol=1e-9
    )


@pytest.mark.parametrize("needed", [1, 3, 17, 500])
def test_search_overstates_a_time_by_a_tenth_at_most(needed):
    runs = shortest_run(lambda effort: Run(effort, needed / effort), target=1, cap=1000)
    assert needed <= min(run.seconds for run in runs if run.excess <= 1) <= 1.1 * needed


def test_search_stays_within_the_cap():
    runs = list(shortest_run(lambda effort: Run(effort, 1 / effort), target=0, cap=100))
    assert 50 < max(run.seconds for run in runs) <= 100


@forks
@pytest.mark.parametrize(
    ("peer", "name"),
    [
        ("lbfgs", "poisson"),
        ("saga", "squared"),
        ("liblinear-primal", "sparse"),
        ("newton-cholesky", "poisson"),
        ("normal-equations", "squared"),
    ],
)
def test_peers_are_given_the_same_objective(peer, name):
    assert run_peer(ENTRANTS[peer], PROBLEMS[name](), target=1e-3, cap=10).reached


@forks
def test_a_peer_that_hangs_gets_a_lower_bound():
    sleeper = Entrant("sleeper", "time", lambda problem, threads: lambda effort: time.sleep(60))
    result = run_peer(sleeper, PROBLEMS["squared"](), target=1e-3, cap=0.1)
    assert (result.seconds, result.reached) == (0.1, False)


@forks
def test_a_missing_peer_is_skipped_with_the_reason():
    result = run_peer(replace(ENTRANTS["saga"], module="absent"), PROBLEMS["squared"](), 1e-3, 1)
    assert math.isnan(result.seconds)
    assert "No module named 'absent'" in result.note


def test_a_lower_bound_cannot_miss_a_target():
    assert Target(10).verdict(Figure(12, is_lower_bound=True)) == "met"
    assert Target(10).verdict(Figure(8, is_lower_bound=True)) == "undecided"
    assert Target(10).verdict(Figure(8)) == "MISSED"
