"""The Hessian of the multinomial loss, which couples the classes."""

from itertools import combinations

import numpy as np
import scipy.sparse as sp

from fastsgd._batch.newton.preconditioners.base import inverse_or_zero
from fastsgd._batch.newton.preconditioners.sampling import Sampling, drawn
from fastsgd._design.design import Design, SparseDesign
from fastsgd._design.table import Table
from fastsgd._jit.compilation import Array
from fastsgd._objective.datafit import Multinomial
from fastsgd._objective.objective import CurvatureMoments
from fastsgd._objective.requests import Snapshot

_SPARSE_DENSITY = 0.02  # Below it, SciPy's sparse product beats BLAS on rows made dense.


def coupled_block(
    snapshot: Snapshot,
    moments: CurvatureMoments,
    sampling: Sampling,
    pair_rows: float,
    coordinates: Array,
    table: Table,
) -> Array:
    """Return the multinomial Hessian among some coordinates of the flattened model, in order.

    If ``pair_rows`` is finite, they are all that are free, and each pair of classes gets so many.
    """
    datafit, design, generator = snapshot.datafit, table.design, table.generator(*sampling.seeds)
    assert isinstance(datafit, Multinomial)
    block, second = np.zeros((len(coordinates),) * 2), moments.second.sum(axis=0)
    is_short = np.zeros(design.n_rows, bool)  # A few long rows would fill a sparse product.
    if isinstance(design, SparseDesign):
        is_short = np.diff(design.X.indptr) < _SPARSE_DENSITY * design.width
    for rows, curvatures, share in sampling.offered(table, snapshot, generator):
        weights = datafit.diagonal(curvatures).sum(axis=0)
        places, boosts = sampling.thinned(table, rows, weights, share, second, generator)
        rows, curvatures = rows[places], curvatures[:, places] * boosts
        if pair_rows < np.inf and len(rows):
            size = pair_rows * max(share, weights.sum() / second[-1])
            _add_pairs(table, rows, datafit.coupling(curvatures), moments, size, generator, block)
            continue
        for add, own in (_add_sparse_coupled, is_short[rows]), (_add_coupled, ~is_short[rows]):
            if own.any():
                add(design, datafit, rows[own], curvatures[:, own], coordinates, block)
    return block


def _add_coupled(
    design: Design,
    datafit: Multinomial,
    rows: Array,
    curvatures: Array,
    coordinates: Array,
    block: Array,
) -> None:
    classes, columns = np.divmod(coordinates, design.width)
    distinct, places = np.unique(columns, return_inverse=True)
    starts = np.searchsorted(classes, np.arange(len(curvatures) + 1))
    for span, part in design.dense_parts(rows, distinct):
        part = part[:, places]
        coupled = part * datafit.coupling(curvatures[:, span]).T[:, classes]
        products = -(coupled.T @ coupled)
        for k, weights in enumerate(datafit.diagonal(curvatures[:, span])):
            own = slice(starts[k], starts[k + 1])
            products[own, own] = (part[:, own].T * weights) @ part[:, own]
        block += products


def _add_sparse_coupled(
    design: Design,
    datafit: Multinomial,
    rows: Array,
    curvatures: Array,
    coordinates: Array,
    block: Array,
) -> None:
    classes, columns = np.divmod(coordinates, design.width)
    whole = sp.hstack([design.X[rows], sp.csr_array(np.ones((len(rows), 1)))], "csr")
    part = whole[:, columns].tocoo()
    for factors, sign in (
        (datafit.coupling(curvatures), -1),
        (datafit.diagonal(curvatures) ** 0.5, 1),
    ):
        values = part.data * factors[classes[part.col], part.row]
        scaled = sp.csr_array((values, part.coords), part.shape)
        pairs = (scaled.T @ scaled).tocoo()
        counts = (classes[pairs.row] == classes[pairs.col]) == (sign > 0)
        block[pairs.coords] += sign * counts * pairs.data


def _add_pairs(
    table: Table,
    rows: Array,
    coupling: Array,
    moments: CurvatureMoments,
    size: float,
    generator: np.random.Generator,
    block: Array,
) -> None:
    """Add a sample of sum(p_k * p_l * outer((e_k - e_l) x)) over the pairs of classes k < l.

    Most rows are in doubt between few classes, so each pair needs few of them.
    """
    n_classes, columns = len(coupling), np.arange(len(block) // len(coupling))
    by_class = block.reshape(n_classes, len(columns), n_classes, len(columns))
    metrics = inverse_or_zero(moments.second / moments.total) / len(columns)
    lengths = 1 + np.array([table.lengths(rows, metric) for metric in metrics])
    for k, other in combinations(range(n_classes), 2):
        weights = coupling[k] * coupling[other]
        if weights.any():
            kept, boosts = drawn(weights * (lengths[k] + lengths[other]), size, generator)
            gram = table.design.gram(rows[kept], weights[kept] * boosts, columns, False)
            by_class[k, :, k] += gram
            by_class[other, :, other] += gram
            by_class[k, :, other] -= gram
            by_class[other, :, k] -= gram
