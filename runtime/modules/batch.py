"""The record that crosses layers, and the places in it that a module's result goes to."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ggufsmith.core.model import Ints
from ggufsmith.runtime.backends.operations import Angles, Array, Backend
from ggufsmith.runtime.backends.sequences import Sequences
from ggufsmith.runtime.modules.rope import Rope


def cell(index: int) -> Ints:
    return np.array([index], np.int64)


@dataclass(frozen=True)
class Route:
    """The tokens of a batch that take one branch, and how strongly its result is added to each."""

    rows: Ints
    gains: Array
    index: Ints = field(default_factory=lambda: cell(0))  # of their matrix in a stack. A recorded pass changes it.

    def through(self, index: int) -> "Route":
        return replace(self, index=cell(index))


@dataclass(frozen=True)
class Sink:
    """The array that a branch adds its result to."""

    array: Array
    route: Route
    gain: float  # on the whole branch, which the route's gains include


@dataclass
class Batch:
    """Sequences, stacked into rows, on their way through a network."""

    ops: Backend
    sequences: Sequences
    x: Array  # the residual stream
    side: dict[str, Array] = field(default_factory=dict)  # values for later layers, which never change
    residual_scale: float = 1.0
    choices: dict[str, Ints] = field(default_factory=dict)  # by router. Batches that share it take the same experts.
    _angles: dict[Rope, Angles] = field(default_factory=dict)

    @cached_property
    def all_tokens(self) -> Route:
        return self._route(self.residual_scale)

    def residual(self) -> Sink:
        return Sink(self.x, self.all_tokens, self.residual_scale)

    def empty_sink(self) -> Sink:
        return Sink(self.ops.zeros_like(self.x), self._route(1.0), 1.0)

    def add(self, sink: Sink, y: Array) -> None:
        self.ops.add_rows(sink.array, y, sink.route.gains, sink.route.rows)

    def angles(self, rope: Rope) -> Angles:
        if rope not in self._angles:
            self._angles[rope] = rope.at(self.sequences.positions)
        return self._angles[rope]

    def rows(self, rows: slice) -> "Batch":
        """Some of its sequences, which share its memory."""
        return replace(self, x=self.x[rows], side={name: side[rows] for name, side in self.side.items()}, choices={})

    def seek(self, position: int) -> None:
        """Move a batch of one row, in place, so that a recorded pass follows."""
        self.sequences.segments[0, 1] = position
        for rope, angles in self._angles.items():
            moved = rope.at(cell(position))
            angles.cos[:] = moved.cos
            angles.sin[:] = moved.sin

    def _route(self, gain: float) -> Route:
        return Route(np.arange(len(self.x)), self.ops.put(np.full(len(self.x), gain, np.float32)))
