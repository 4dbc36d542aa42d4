"""The second moments of some columns of a CSR matrix."""

from fastsgd._compilation import Array, Kernel, Output
from fastsgd.kernels._rows import Rows, stored


@Kernel
def add_outer_products(
    X: Rows, rows: Array, weights: Array, places: Array, kept: Output, lower: Output, sums: Output
) -> None:
    """Add weight * x x' to the lower triangle ``lower``, and weight * x to ``sums``.

    ``places`` maps the columns, in order, to those of the result, or to -1. ``kept`` is scratch.
    """
    data, indices, _ = X
    for k in range(len(rows)):
        count = 0
        for entry in stored(X, rows[k]):
            kept[count] = entry
            count += places[indices[entry]] >= 0
        for a in range(count):
            place, weighted = places[indices[kept[a]]], weights[k] * data[kept[a]]
            sums[place] += weighted
            for b in range(a + 1):
                lower[place, places[indices[kept[b]]]] += weighted * data[kept[b]]
