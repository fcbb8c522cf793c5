"""What every module has: parts, matrices, and what generation keeps for it."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from ggufsmith.core.model import Floats, Tensor
from ggufsmith.quant.tensors import floats_of

if TYPE_CHECKING:
    from ggufsmith.runtime.modules.linear import Linear

Kind = TypeVar("Kind", bound="Module")


@dataclass(frozen=True)
class Footprint:
    """How many numbers generation keeps."""

    cached: int = 0  # for each position
    repeated: int = 0  # for each position: those that our cache holds twice, and llama.cpp's once
    window: int = 0  # of positions that matter; 0 for all
    state: int = 0  # whatever the context


@dataclass(frozen=True)
class Module:
    """Its fields list its parts in the order in which it uses them."""

    @property
    def footprint(self) -> Footprint:
        """Without its parts'."""
        return Footprint()

    def parts(self) -> Iterator["Module"]:
        for field in fields(self):
            value = getattr(self, field.name)
            yield from (part for part in (value if isinstance(value, tuple) else [value]) if isinstance(part, Module))

    def all_of(self, kind: type[Kind]) -> Iterator[Kind]:
        if isinstance(self, kind):
            yield self
        for part in self.parts():
            yield from part.all_of(kind)

    def matrices(self) -> Iterator[tuple["Linear", int]]:
        """Each by its index in its stack, in the order of use."""
        for part in self.parts():
            yield from part.matrices()


@dataclass(frozen=True)
class Small:
    """A tensor that is used whole, in F32, and read when it is first needed."""

    tensor: Tensor

    @cached_property
    def values(self) -> Floats:
        return floats_of(self.tensor)
