import gc

import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

# Numba's compiler makes millions of objects. Collecting less often saves a seventh of a cold run.
gc.set_threshold(100_000, 20, 100)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _one_blas_thread():
    """On small matrices, BLAS threads only wait for each other."""
    with threadpool_limits(1):
        yield
