import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fastsgd._sgd.shuffle import Shuffle
from fastsgd.kernels import sgd_epoch, shuffled_order


@pytest.mark.parametrize("shape", [(1, 1), (1000, 3), (300_001, 4), (70_003, 100)])
def test_every_row_once_however_the_order_is_cut(shape):
    n = shape[0]
    order = shuffled_order(*shape, random_state=0)
    assert_array_equal(np.sort(order), np.arange(n))
    shuffle, cuts = Shuffle(*shape, np.random.default_rng(0)), [0, n // 7, n // 2, n - 1, n]
    assert_array_equal(np.concatenate([*map(shuffle.rows, cuts, cuts[1:])]), order)


def test_each_epoch_gets_a_new_order():
    generator = np.random.default_rng(0)
    first, second = (shuffled_order(300_000, 4, generator) for _ in range(2))
    assert np.mean(first == second) < 0.01


def test_as_good_as_a_uniform_shuffle_on_rows_sorted_by_the_target():
    generator = np.random.default_rng(0)
    X = generator.normal(size=(300_000, 4))
    y = X.sum(axis=1) + generator.normal(size=len(X))
    X, y = X[np.argsort(y)], np.sort(y)
    design = np.column_stack([X, np.ones(len(y))])
    least = np.linalg.lstsq(design, y)[1][0]

    def excess(order):
        model = np.zeros(5)
        sgd_epoch(X, y, model[:-1], model[-1:], order, 1e-3)
        return np.sum((design @ model - y) ** 2) / least - 1

    ours = np.mean([excess(shuffled_order(*X.shape, seed)) for seed in range(12)])
    uniform = np.mean([excess(generator.permutation(len(y))) for _ in range(12)])
    assert ours < 3 * uniform < excess(np.arange(len(y))) / 20
