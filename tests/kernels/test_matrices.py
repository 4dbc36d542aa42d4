import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from fastsgd._jit.matrices import as_matrix


@pytest.mark.bounds
@pytest.mark.parametrize("index_type", [np.int32, np.int64])
@given(
    lengths=st.lists(st.sampled_from([0, 1, 2, 15, 16, 17, 40, 600]), min_size=1, max_size=6),
    repeats=st.booleans(),
)
def test_unsorted_rows_become_canonical_in_a_copy(index_type, lengths, repeats):
    generator = np.random.default_rng(0)
    indices = np.concatenate([generator.choice(700, count, repeats) for count in lengths])
    data = generator.integers(1, 9, len(indices)).astype(float)
    X = sp.csr_array((data, indices, np.cumsum([0, *lengths])), shape=(len(lengths), 700))
    X.indices, X.indptr = indices.astype(index_type), X.indptr.astype(index_type)
    clean, expected = as_matrix(X), sp.csr_array(X.toarray())
    for part in ("data", "indices", "indptr"):
        assert_array_equal(getattr(clean, part), getattr(expected, part))
    assert_array_equal(X.indices, indices)
    assert_array_equal(np.diff(X.indptr), lengths)
