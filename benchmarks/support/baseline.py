"""Full-batch gradient descent at its best: BLAS, standardised columns, the best fixed step."""

import numpy as np
from scipy.sparse.linalg import eigsh

from benchmarks.support.objective import Array, Problem, Standardised
from benchmarks.support.optimum import optimum

_TRIAL_STEPS = 10  # The first steps are the longest, and overshoot if any does.


def descend(problem: Problem, step: float, n_steps: int) -> Array:
    """Return the model after ``n_steps`` steps from the best constant one."""
    space = Standardised(problem)
    point = space.start
    for _ in range(n_steps):
        point = point - step * space.gradient(point)
    return space.model(point)


def best_step(problem: Problem, excess: float) -> float:
    """Return the fixed step that reaches ``excess`` soonest. Finding it is never timed."""
    if problem.loss == "squared_error" and not problem.is_sparse:
        return best_plan(problem, excess)[0]
    # The spectrum is out of reach, or changes on the way. No stable step is 5% longer than this.
    space = Standardised(problem)
    start = np.random.default_rng(0).standard_normal(len(space.start))
    step = 1.9 / eigsh(space.hessian(space.start), k=1, tol=1e-2, v0=start)[0][0]
    if problem.loss == "poisson":  # Its curvature has no bound, and grows as the model learns.
        step = min(step, 1.9 / np.linalg.eigvalsh(optimum(problem).hessian)[-1])
    while not _descends(space, step):
        step *= 0.8
    return step


def _descends(space: Standardised, step: float) -> bool:
    point, value = space.start, space.value(space.start)
    for _ in range(_TRIAL_STEPS):
        point, last = point - step * space.gradient(point), value
        if not (value := space.value(point)) <= last:
            return False
    return True


def best_plan(problem: Problem, excess: float) -> tuple[float, int]:
    """Return the best step on dense X, and how many it takes; exactly so for the squared loss.

    Along an eigenvector of the Hessian, each step multiplies the error by 1 - step * eigenvalue.
    """
    best = optimum(problem)
    eigenvalues, vectors = np.linalg.eigh(best.hessian)
    errors = vectors.T @ (Standardised(problem).start - best.point)
    shares = eigenvalues * errors**2 / (2 * best.value)
    steps = 2 / eigenvalues[-1] * (1 - np.geomspace(1e-6, 0.9, 400))
    factors = (1 - np.outer(steps, eigenvalues)) ** 2
    too_few, enough = 0, 1 << 40
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if np.min(factors**middle @ shares) <= excess:
            enough = middle
        else:
            too_few = middle
    return float(steps[np.argmin(factors**enough @ shares)]), enough
