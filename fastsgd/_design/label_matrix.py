"""Multi-label targets."""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.sparse as sp

from fastsgd._jit.compilation import Array


class LabelMatrix(sp.csr_array):
    """Canonical CSR of booleans, with an entry for each label that a row has, and no other.

    Like other targets it has a length, and ``y[rows]`` is one of its kind.
    """

    def __len__(self) -> int:
        return self.shape[0]

    @cached_property
    def _by_label(self) -> Any:
        return self.tocsc()

    def rows_with(self, label: int) -> Array:
        """Return the numbers of the rows that have a label, in order."""
        starts = self._by_label.indptr
        return self._by_label.indices[starts[label] : starts[label + 1]]

    def signs(self, label: int) -> Array:
        """Return 1 for each row that has a label, and -1 for the others."""
        signs = np.full(len(self), -1.0)
        signs[self.rows_with(label)] = 1.0
        return signs
