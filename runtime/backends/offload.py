"""A back end whose arrays stay on the host, and which sends only products and attention to a device."""

from dataclasses import dataclass
from typing import Any

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats, Tensor
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.operations import Array, Backend, Product


@dataclass(frozen=True)
class Offload:
    device: Backend

    def __getattr__(self, operation: str) -> Any:
        return getattr(cpu, operation)

    def pack(self, tensor: Tensor, exact: bool = True) -> Product:
        return _Product(self, self.device.pack(tensor, exact))

    def attend(self, q: Floats, k: Floats, v: Floats, *how: Any) -> Floats:
        return self.fetch(self.device.attend(self.device.put(q), self.device.put(k), self.device.put(v), *how))

    def fetch(self, x: Array) -> Floats:
        """Into memory that can spill to disk."""
        out = new_floats(*x.shape)
        out[:] = self.device.get(x)
        return out


@dataclass(frozen=True)
class _Product:
    backend: Offload
    held: Product

    def __call__(self, x: Floats) -> Floats:
        return self.backend.fetch(self.held(self.backend.device.put(x)))

    def add_product(self, x: Floats, out: Floats, rows: int) -> None:
        self.held.add_product(x, out, rows)
