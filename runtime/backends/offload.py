"""A back end whose arrays stay on the host, and which sends only products and attention to a device."""

from dataclasses import dataclass
from typing import Any

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats, Tensor
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.operations import Array, Backend, Precision, Product

_OF_DEVICE = frozenset({"algebra", "each", "free_memory", "least_batch", "lowered_precision", "moments"})


@dataclass(frozen=True)
class Offload:
    device: Backend

    def __getattr__(self, operation: str) -> Any:
        return getattr(self.device if operation in _OF_DEVICE else cpu, operation)

    def pack(self, tensor: Tensor, precision: Precision = Precision.EXACT) -> Product:
        held = self.device.pack(tensor, precision)
        return lambda x: self._fetch(held(self.device.put(x)))

    def attend(self, q: Floats, k: Floats, v: Floats, *how: Any) -> Floats:
        return self._fetch(self.device.attend(self.device.put(q), self.device.put(k), self.device.put(v), *how))

    def _fetch(self, x: Array) -> Floats:
        """Into memory that can spill to disk."""
        out = new_floats(*x.shape)
        out[:] = self.device.get(x)
        return out
