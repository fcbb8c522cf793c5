"""Rotary position embedding."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Ints
from ggufsmith.runtime.backends.operations import Angles
from ggufsmith.runtime.modules.module import Module


@dataclass(frozen=True)
class Rope(Module):
    frequencies: tuple[float, ...]  # of each pair, in radians for each position
    gain: float
    head_size: int
    halves: bool  # feature j turns with j + pairs; else 2j with 2j + 1

    def at(self, positions: Ints) -> Angles:
        angles = np.outer(positions, self._frequencies)
        cos = (self.gain * np.cos(angles)).astype(np.float32)
        sin = (self.gain * np.sin(angles)).astype(np.float32)
        return Angles(cos, sin, self.head_size, self.halves)

    @cached_property
    def _frequencies(self) -> NDArray[np.float64]:
        return np.array(self.frequencies)
