"""Conversion to floats that keeps a missing value missing."""

from typing import Any

import numpy as np
from sklearn.utils import check_array

from fastsgd._jit.compilation import Array

_NAT_AS_FLOAT = float(np.iinfo(np.int64).min)


def as_floats(values: Any, name: str, ensure_2d: bool = False) -> Array:
    """Return a float32 or float64 array, in which NaT and nulls are NaN."""
    floats = check_array(
        values,
        dtype=[np.float64, np.float32],
        ensure_2d=ensure_2d,
        ensure_all_finite=False,
        input_name=name,
    )
    if floats.min() <= _NAT_AS_FLOAT and np.asarray(values).dtype.kind in "mMO":
        return np.where(floats == _NAT_AS_FLOAT, np.nan, floats)
    return floats
