import numpy as np
import pytest

from fastsgd._jit.compilation import Kernel


@Kernel
def shifted_sum(values, shift, pair):
    return values.sum() + shift + pair[0]


def test_a_float_is_not_cast_to_the_integer_of_an_earlier_call():
    values = np.zeros(2)
    assert shifted_sum(values, 1, (1, 0)) == 2
    assert shifted_sum(values, 0.5, (1, 0)) == 1.5
    assert shifted_sum(values, 1, (0.5, 0)) == 1.5
    values.flags.writeable = False
    assert shifted_sum(values, 1, (1, 0)) == 2
    assert len(shifted_sum._variants) == 3
    with pytest.raises(TypeError, match="contiguous"):
        shifted_sum(np.zeros(4)[::2], 1, (1, 0))
