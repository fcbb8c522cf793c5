"""The codebooks of the IQ1, IQ2 and IQ3 types, whose entries are points with 4 or 8 coordinates."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from gguf import quants

from ggufsmith.core.model import Ints, Type

GROUP = 8  # weights whose signs are stored together


class Signs(IntEnum):
    """What a group adds to its points. `points.pxd` has the same names."""

    FREE = 0  # a sign for each weight
    EVEN = 1  # seven signs; the eighth makes the count of negative ones even
    GROUP_SHIFT = 2  # the points have signs of their own, and the group is moved by +1 or -1
    SUB_SHIFT = 3  # the same, with one shift for a whole sub-block


@dataclass(frozen=True)
class Lattice:
    """A point's pattern is its coordinates as indices into `levels`, packed into at most 16 bits."""

    type: Type
    signs: Signs

    @cached_property
    def _points(self) -> Ints:
        table = getattr(quants, self.type.name)
        table.init_grid()
        return np.asarray(table.grid[0, 0] * (8 if self.signs >= Signs.GROUP_SHIFT else 1), np.int64)

    @cached_property
    def levels(self) -> list[int]:
        return sorted(set(self._points.ravel().tolist()))

    @cached_property
    def digits(self) -> Ints:
        """(points, coordinates) indices into `levels`."""
        return np.searchsorted(self.levels, self._points)

    @property
    def dimensions(self) -> int:
        return int(self._points.shape[1])

    @cached_property
    def point_table(self) -> bytes:
        """Each entry's coordinates, as magnitudes or as heights above the lowest."""
        return (self._points - min(0, self.levels[0])).astype(np.uint8).tobytes()

    @cached_property
    def entry_table(self) -> bytes:
        """The entry that has each pattern."""
        table = np.zeros(1 << 16, np.uint32)
        table[self.digits @ (1 << 16 // self.dimensions * np.arange(self.dimensions))] = np.arange(len(self.digits))
        return table.tobytes()
