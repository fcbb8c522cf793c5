"""Matrices, and how a module asks for their products.

A module's forward pass is a generator. It yields a `Site` wherever it needs products, and is sent the results.
Whoever drives it decides where the weights come from, and may study the inputs on the way.
"""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, TypeVar

from ggufsmith.core.model import Tensor
from ggufsmith.runtime.backends.operations import Array
from ggufsmith.runtime.modules.batch import Batch, Route, Sink
from ggufsmith.runtime.modules.module import Module, Small

Role = Literal[
    "mixer",  # in attention, or in what takes its place
    "neurons",  # a feed-forward branch's first matrices, whose rows each pass a gate of their own
    "down",
    "router",
    "output",
    "embedding",  # also gives the logits
    "slice",  # of a tensor that is never quantized
]


@dataclass(frozen=True)
class Linear(Module):
    name: str  # of its weight
    weight: Tensor  # (rows, columns), or a stack of those
    bias: Small | None  # (matrices, rows)
    role: Role
    stacked_by: Literal["expert", "head"] | None = None
    active: int = 1  # how many of its matrices a token meets
    is_transposed: bool = False  # it takes gradients back

    @property
    def active_weights(self) -> int:
        return self.active * self.weight.size // self.weight.matrices

    @property
    def is_wide(self) -> bool:
        """Whether its inputs are far longer than its outputs."""
        return self.weight.columns >= 2 * self.weight.shape[-2]

    def matrices(self) -> Iterator[tuple["Linear", int]]:
        return ((self, index) for index in range(self.weight.matrices))

    def biased(self, batch: Batch, y: Array, route: Route) -> Array:
        return batch.ops.add_bias(y, self.bias.values, route.index) if self.bias else y


@dataclass(frozen=True)
class Site:
    """One input, and the matrices that multiply it."""

    linears: tuple[Linear, ...]
    inputs: Array  # (tokens, columns)
    route: Route
    is_last: bool = False  # its one result is added to a sink
    writes_residual: bool = False  # and that sink is the residual stream
    is_shown_only: bool = False  # nothing waits for its products

    @property
    def index(self) -> int:
        return int(self.route.index[0])

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(linear.name for linear in self.linears)


@dataclass(frozen=True)
class Fork:
    """Branches that are offered all at once. They may run side by side, if their last sites are answered in order."""

    branches: Iterable["Steps[None]"]


Result = TypeVar("Result")
Steps = Generator[Site | Fork, list[Array], Result]


def project(batch: Batch, h: Array, route: Route, *linears: Linear) -> Steps[list[Array]]:
    outputs = yield Site(linears, h, route)
    return [linear.biased(batch, y, route) for linear, y in zip(linears, outputs, strict=True)]


def write(batch: Batch, h: Array, sink: Sink, linear: Linear) -> Steps[None]:
    """A branch's last product, added to its sink."""
    (y,) = yield Site((linear,), h, sink.route, is_last=True, writes_residual=sink.array is batch.x)
    batch.add(sink, linear.biased(batch, y, sink.route))
