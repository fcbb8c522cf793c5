"""GPTQ's dense algebra, on torch's device."""

from ggufsmith.core.model import Floats
from ggufsmith.quant.rounding.algebra import Held
from ggufsmith.runtime.backends.torch import Torch


class TorchAlgebra:
    """An `Algebra`."""

    def __init__(self, backend: Torch) -> None:
        self._torch = backend.torch
        self.put = backend.put
        self.get = backend.get

    def invert_root(self, h: Floats) -> bool:
        root, failed = self._torch.linalg.cholesky_ex(self.put(h))
        if not failed:
            identity = self._torch.eye(len(h), device=root.device)
            h[:] = self.get(self._torch.linalg.solve_triangular(root, identity, upper=False))
        return not failed

    def times_upper(self, x: Floats, upper: Held, transposed: bool) -> None:
        x[:] = self.get(self.put(x) @ (upper.T if transposed else upper))

    def subtract_product(self, x: Held, a: Floats, b: Held, first: int) -> None:
        x[:, first:] -= self.put(a[:, : len(b)]) @ b[:, first:]
