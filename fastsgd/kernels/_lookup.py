"""Reading a few columns of a CSR matrix without passing over the rest."""

from fastsgd._compilation import Array, Kernel, Output
from fastsgd.kernels._rows import Rows


@Kernel
def look_up_columns(matrix: Rows, columns: Array, out: Output) -> None:
    """out[k, row] = matrix[row, columns[k]] where that is stored. Indices must be sorted."""
    data, indices, indptr = matrix
    for row in range(out.shape[1]):
        for k, column in enumerate(columns):
            low, high = indptr[row], indptr[row + 1]
            while low < high:
                middle = (low + high) // 2
                low, high = (middle + 1, high) if indices[middle] < column else (low, middle)
            if low < indptr[row + 1] and indices[low] == column:
                out[k, row] = data[low]
