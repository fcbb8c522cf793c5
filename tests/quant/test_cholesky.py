import numpy as np
import pytest

from ggufsmith.core.threads import use_threads
from ggufsmith.quant.rounding.algebra import HOST
from ggufsmith.quant.rounding.cholesky import Root
from ggufsmith.runtime.backends.torch import Torch


@pytest.fixture(autouse=True)
def short_sums(monkeypatch):
    monkeypatch.setattr("ggufsmith.quant.rounding.algebra._DEPTH", 1)


def gram(size):
    x = np.random.default_rng(size).standard_normal((2 * size, size), np.float32)
    return x.T @ x


@pytest.mark.parametrize("device", [HOST, Torch("cpu").algebra], ids=["host", "torch"])
@pytest.mark.parametrize("size", [1, 255, 256, 800])
def test_a_root_is_numpy_s(device, size):
    h = gram(size)
    expected = np.linalg.cholesky(h[::-1, ::-1].astype(float))[::-1, ::-1]
    root = Root.of(device.put(np.triu(h)), device)
    np.testing.assert_allclose(root.diagonal, expected.diagonal(), 1e-4)
    root.whiten(x := device.put(h[:7].copy()))
    np.testing.assert_allclose(device.get(x), expected[:7], atol=1e-3)
    np.testing.assert_allclose(device.get(root.invert()), np.linalg.inv(expected), atol=1e-5)


def test_threads_change_no_bit():
    def inverse(threads):
        with use_threads(threads):
            return Root.of(np.triu(gram(1100)), HOST).invert()

    assert np.array_equal(inverse(1), inverse(5))


@pytest.mark.parametrize("column", [0, 599])
def test_a_matrix_that_is_not_positive_has_no_root(column):
    h = np.triu(gram(600))
    h[column, column] = -1
    assert Root.of(h, HOST) is None
