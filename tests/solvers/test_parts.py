"""The parts that the automatic solvers are made of, against NumPy and finite differences."""

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from benchmarks.oracles import Task
from fastsgd._batch.newton.preconditioners.cholesky import PartialCholesky
from fastsgd._batch.newton.preconditioners.coupled import coupled_block
from fastsgd._batch.newton.preconditioners.roots import root_of
from fastsgd._batch.newton.preconditioners.sampling import Sampling
from fastsgd._batch.newton.proximal_kernels import drop_columns
from fastsgd._design.design import DenseDesign, SparseDesign
from fastsgd._design.sources import StreamSource
from fastsgd._design.table import Table
from fastsgd._jit.matrices import as_matrix
from fastsgd._objective.datafit import Barrier, Multinomial
from fastsgd._objective.objective import CurvatureMoments
from fastsgd._objective.passes import Job, run
from fastsgd._objective.penalty import Penalty
from fastsgd._objective.requests import Margins, Snapshot
from fastsgd.losses import CLASSIFICATION_LOSSES, MULTINOMIAL, REGRESSION_LOSSES, get_loss

RAMPS = [
    name for name in sorted({*REGRESSION_LOSSES, *CLASSIFICATION_LOSSES}) if get_loss(name).ramps
]
seeds = st.integers(0, 10**6)


def table_of(y, design=None):
    return Table(design or DenseDesign(np.zeros((len(y), 1)), np.zeros(1)), y, np.empty(0), 0, 1)


@pytest.mark.bounds
@given(seeds, st.integers(1, 40), st.integers(1, 60), st.integers(1, 11), st.booleans())
def test_a_design_acts_like_its_matrix(seed, n, d, count, sparse):
    generator = np.random.default_rng(seed)
    X, centre = (
        generator.normal(size=(n, d)) * (generator.random((n, d)) < 0.1),
        generator.normal(size=d),
    )
    design = SparseDesign(as_matrix(sp.csr_array(X))) if sparse else DenseDesign(X, centre)
    rows = generator.integers(n, size=n + 3)
    A = np.c_[X - centre * (not sparse), np.ones(n)][rows]
    vectors, factors = generator.normal(size=(count, d + 1)), generator.random((count, len(rows)))
    columns, gram = np.unique(generator.integers(d + 1, size=count)), (A.T * factors[0]) @ A
    sums = design.column_sums(count, count // 2)
    sums.add(rows, factors)
    for found, expected in (
        (design.take(rows, columns), A[:, columns]),
        (design.multiplier(vectors)(rows), vectors @ A.T),
        (sums.total(), np.r_[factors[: count // 2] @ A, factors[count // 2 :] @ A**2]),
        (design.gram_product(rows, factors[0], vectors[0]), gram @ vectors[0]),
        (design.lengths(rows, vectors[0]), A**2 @ vectors[0]),
        (design.gram(rows, factors[0], columns, True), gram[columns]),
        (design.gram(rows, factors[0], columns, False), gram[np.ix_(columns, columns)]),
    ):
        assert_allclose(found, expected, atol=1e-10)


@pytest.mark.bounds
@pytest.mark.parametrize("n_numbers", [0, 3, 11, 35])
@pytest.mark.parametrize("n_columns", [5, 32, 33, 150])
def test_numbers_beside_levels_give_the_same_products(n_numbers, n_columns):
    generator, n = np.random.default_rng(n_columns), 103
    levels = [np.eye(size)[generator.integers(size, size=n)] for size in (2, 40, 310)]
    X = np.hstack([levels[0], generator.normal(size=(n, n_numbers)), *levels[1:]])
    X[50, :5] = 0.0  # One row is shorter than its neighbours.
    design, A = SparseDesign(as_matrix(sp.csr_array(X))), np.c_[X, np.ones(n)]
    assert design.is_binary == (n_numbers == 0)
    weights, vector = generator.random(n), generator.normal(size=A.shape[1])
    rows, gram = np.arange(n), (A.T * weights) @ A
    assert_allclose(design.multiplier(vector[None])(slice(0, n))[0], A @ vector, atol=1e-10)
    assert_allclose(design.gram_product(slice(0, n), weights, vector), gram @ vector, atol=1e-10)
    assert_allclose(design.lengths(rows, np.full(A.shape[1], 2.0)), 2 * np.sum(A**2, axis=1))
    for columns in (np.arange(n_columns), np.r_[4 : n_columns + 1, X.shape[1]]):
        assert_allclose(design.gram(rows, weights, columns, True), gram[columns], atol=1e-10)
        among = gram[np.ix_(columns, columns)]
        assert_allclose(design.gram(rows, weights, columns, False), among, atol=1e-10)


@pytest.mark.parametrize(
    ("sparse", "pair_rows"), [(False, np.inf), (True, np.inf), (False, 1e12), (False, 300)]
)
def test_each_way_to_the_multinomial_hessian(sparse, pair_rows):
    generator, n, d = np.random.default_rng(0), 2000, 120 if sparse else 3
    X = np.eye(d)[generator.integers(d, size=n)] * generator.normal(size=(n, 1))
    X[0], A = 1.0, np.ones((n, d + 1))
    A[:, :d], p = X, generator.dirichlet(np.ones(4), n)
    design = SparseDesign(as_matrix(sp.csr_array(X))) if sparse else DenseDesign(X, np.zeros(d))
    bends = (np.eye(4) * p[:, None] - p[:, None] * p[..., None]) / n
    hessian = np.block([[A.T * bends[:, k, m] @ A for m in range(4)] for k in range(4)])
    snapshot = Snapshot(Multinomial(None, 0, 1 / n), np.zeros((4, d + 1)), curvatures=p.T / n)
    moments = CurvatureMoments(*[hessian.diagonal().reshape(4, -1)] * 2)
    given = Sampling(np.inf, n, True, (0,)), pair_rows, np.arange(len(hessian))
    block = coupled_block(snapshot, moments, *given, table_of(np.zeros(n), design))
    assert_allclose(block, hessian, atol=0.02 if pair_rows < n else 1e-12)


@pytest.mark.parametrize("name", RAMPS)
@pytest.mark.parametrize("height", [0.2, 1e-3, 1e-12])
def test_a_barrier_is_smooth_and_its_gap_bounds_what_it_hides(name, height):
    barrier = Barrier(get_loss(name), 0, 1.0, height)
    for y in (-1.0, 1.0):
        for z in (-3.1, -1.03, -0.97, 0.3, 0.95, 1.2, 4.0):
            table = table_of(np.array([y]))
            low, here, high = (
                barrier.terms(table, slice(0, 1), np.array([[z + h]])) for h in (-1e-6, 0, 1e-6)
            )
            assert here.totals[0] == pytest.approx(
                Task(None, table.y, name).losses(np.array([z]))[0]
            )
            assert_allclose(here.slopes, (high.totals[1] - low.totals[1]) / 2e-6, 1e-5, 1e-6)
            assert_allclose(here.curvatures, (high.slopes - low.slopes) / 2e-6, 1e-5, 1e-6)
            assert 0 <= here.totals[3] <= height * len(barrier.loss.ramps) * (1 + 1e-6)


@given(seeds, st.sampled_from([1.0, 8.0]))
def test_multinomial_derivatives(seed, size):
    generator = np.random.default_rng(seed)
    table, datafit = table_of(generator.integers(4, size=6)), Multinomial(MULTINOMIAL, 0, 1 / 6)
    margins, changes = size * generator.normal(size=(4, 6)), generator.normal(size=(4, 6))
    low, here, high = (
        datafit.terms(table, slice(0, 6), margins + h * changes) for h in (-1e-6, 0, 1e-6)
    )
    assert here.totals[0] == pytest.approx(
        np.mean(np.logaddexp.reduce(margins) - margins[table.y, range(6)])
    )
    assert np.vdot(here.slopes, changes) == pytest.approx(
        (high.totals[0] - low.totals[0]) / 2e-6, abs=1e-8
    )
    assert_allclose(
        datafit.times(here.curvatures, changes), (high.slopes - low.slopes) / 2e-6, atol=1e-8
    )
    units = np.eye(4)[:, :, None] * np.ones(6)
    assert_allclose(
        datafit.diagonal(here.curvatures),
        np.einsum("kkm->km", datafit.times(here.curvatures, units)),
        atol=1e-15,
    )


def root_for(A, ridge):
    def remeasure(basis):
        yield from ()
        return (basis @ A.T) @ (A @ basis.T)

    task = root_of(A.T @ A, ridge, np.sum(A**2, axis=0), np.zeros(len(ridge)), remeasure)
    return run(None, [task])[0]


@pytest.mark.parametrize("nearness", [1.0, 1e-7, 0.0])
def test_a_root_solves_least_squares_however_collinear(nearness):
    generator = np.random.default_rng(0)
    A, y = generator.normal(size=(50, 6)), generator.normal(size=50)
    A[:, 4] = A[:, 1] + nearness * A[:, 4]
    root = root_for(A, np.zeros(6))
    move, expected = root.to_move(root.whiten(y @ A)), np.linalg.lstsq(A, y, rcond=1e-12)[0]
    assert root.nearly_singular == (nearness < 1)
    assert_allclose(A @ move, A @ expected, atol=1e-6)
    assert_allclose(move[[1, 4]], expected[[1, 4]], rtol=1e-5)
    assert_allclose(
        root.matrix().T @ root.matrix(), (A * root.scale).T @ (A * root.scale), atol=1e-12
    )


@given(seeds, st.integers(0, 7))
def test_the_decrement_bound_of_a_partial_factor_holds_and_is_tight_for_a_full_one(seed, n_large):
    generator = np.random.default_rng(seed)
    A = np.c_[generator.normal(size=(5, 7)) * 10 ** generator.uniform(-1, 2, 7), np.ones(5)]
    ridge, gram, head = np.append(np.full(7, 0.01), 0), A.T @ A, np.arange(7 - n_large, 8)
    penalty = Penalty(np.zeros(8), ridge, np.zeros(8, bool), np.ones(8, bool))
    moments = CurvatureMoments(gram[-1:], gram.diagonal()[None])
    factor = PartialCholesky(moments, penalty, head, root_for(A[:, head], ridge[head]), gram[head])
    gradient = generator.normal(size=8)
    ratio = factor.solve_and_bound(gradient[None])[1] / (
        gradient @ np.linalg.solve(gram + np.diag(ridge), gradient)
    )
    assert 1 - 1e-6 <= ratio <= (1 + 1e-6 if n_large == 7 else np.inf)


@pytest.mark.bounds
@pytest.mark.parametrize("gone", [[0], [6], [1, 2, 5]])
def test_dropping_columns_from_a_factor(gone):
    upper = np.triu(np.random.default_rng(0).normal(size=(7, 7)))
    kept, size = np.delete(upper, gone, axis=1), 7 - len(gone)
    drop_columns(upper, 7, np.array(gone))
    assert_allclose(upper[:size, :size].T @ upper[:size, :size], kept.T @ kept, atol=1e-12)
    assert not np.tril(upper[:size, :size], -1).any()


def test_tasks_share_passes_and_drop_out():
    X, n_reads = np.arange(6.0).reshape(3, 2), []

    def task(n_requests):
        for _ in range(n_requests):
            request = Margins(np.array([[1.0, n_requests, 0.5]]), 3)
            yield request
        return request.margins[0], (yield Job(lambda table: len(table.y)))

    source = StreamSource(
        lambda: n_reads.append(1) or [table_of(np.zeros(3), DenseDesign(X, np.zeros(2)))]
    )
    for k, (margins, count) in enumerate(run(source, map(task, range(1, 6))), 1):
        assert_allclose(margins, X @ [1, k] + 0.5)
        assert count == 3
    assert len(n_reads) == 6
