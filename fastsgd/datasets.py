"""A small real table to try things on."""

import numpy as np

from fastsgd._jit.compilation import Array

__all__ = ["load_houses"]

# fmt: off
_PRICES = [
    212000, 230000, 339000, 289000, 160000, 85000, 85000, 145000, 164000, 123500,
    180000, 159500, 156000, 146500, 101500, 109800, 182000, 110000, 125000, 80000,
]
_SIZES = [
    4148, 2501, 4374, 2398, 2536, 2368, 1264, 1572, 2375, 1161,
    1542, 1464, 2240, 1269, 924, 768, 1320, 1845, 1274, 1905,
]
# fmt: on


def load_houses() -> tuple[Array, Array]:
    """Return the size and price of 20 houses sold in 2008 in a small midwestern town.

    This is the Houses table of the R package Stat2Data, which accompanies *STAT2*
    by Cannon et al. It was collected from zillow.com in June 2008.

    Returns
    -------
    X : ndarray of shape (20, 1)
        Size in square feet.
    y : ndarray of shape (20,)
        Selling price in dollars.
    """
    return np.array(_SIZES, np.float64)[:, None], np.array(_PRICES, np.float64)
