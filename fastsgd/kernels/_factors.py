"""Changes to a triangular factor that cost less than factoring again."""

import math

from fastsgd._compilation import Array, Kernel, Output


@Kernel
def drop_columns(upper: Output, columns: Array) -> None:
    """Delete columns of R, given in order, and make it triangular again by Givens rotations.

    The leading block then holds the factor of R' R without those rows and columns.
    """
    size = len(upper)
    for column in columns[::-1]:
        size -= 1
        for i in range(size + 1):
            for j in range(max(column, i - 1), size):
                upper[i, j] = upper[i, j + 1]
        for i in range(column, size):
            top, bottom = upper[i, i:size], upper[i + 1, i:size]
            length = math.hypot(top[0], bottom[0])
            cosine, sine = top[0] / length, bottom[0] / length
            for j in range(len(top)):
                top[j], bottom[j] = (
                    cosine * top[j] + sine * bottom[j],
                    cosine * bottom[j] - sine * top[j],
                )
            bottom[0] = 0.0
