"""RMS norm and layer norm."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.runtime.backends.operations import Array
from ggufsmith.runtime.modules.batch import Batch, cell
from ggufsmith.runtime.modules.module import Module, Small


@dataclass(frozen=True)
class Norm(Module):
    """Rows wider than `size` are normalised head by head."""

    size: int
    epsilon: float
    weight: Small | None = None
    bias: Small | None = None  # (1, width)
    centres: bool = False
    gain: float = 1.0

    def __call__(self, batch: Batch, x: Array) -> Array:
        y = batch.ops.normalise(x, self._weights, self.epsilon, self.centres)
        return batch.ops.add_bias(y, self.bias.values, cell(0)) if self.bias else y

    @cached_property
    def _weights(self) -> Floats:
        return np.full(self.size, self.gain, np.float32) * (self.weight.values if self.weight else 1)


def normed(norm: Norm | None, batch: Batch, x: Array) -> Array:
    return norm(batch, x) if norm else x
