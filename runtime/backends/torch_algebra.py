"""The dense algebra of tuning, on torch's device."""

from typing import TYPE_CHECKING

from ggufsmith.core.model import Floats
from ggufsmith.quant.rounding.algebra import Held

if TYPE_CHECKING:
    from ggufsmith.runtime.backends.torch import Torch


class TorchAlgebra:
    """An `Algebra`."""

    tile = 1 << 30  # a whole matrix

    def __init__(self, backend: "Torch") -> None:
        self._torch = backend.torch
        self._device = backend.device
        self.each = backend.each
        self.put = backend.put
        self.get = backend.get

    def zeros(self, rows: int, columns: int) -> Held:
        return self._torch.zeros(rows, columns, device=self._device)

    def take_columns(self, x: Held, columns: Held) -> Held:
        return x.index_select(1, columns)

    def dots(self, a: Held, b: Held) -> Floats:
        return self.get((a * b).sum(1))

    def inverse_root(self, h: Held) -> Held | None:
        root, failed = self._torch.linalg.cholesky_ex(h.flip(0, 1))
        if failed:
            return None
        identity = self._torch.eye(len(h), device=self._device)
        return self._torch.linalg.solve_triangular(root, identity, upper=False).flip(0, 1)
