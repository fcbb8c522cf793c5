"""Hands an architecture its keys and tensors, and keeps the account of them."""

from dataclasses import dataclass, field, replace
from typing import Literal, NoReturn

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Kind, Model, Tensor
from ggufsmith.runtime.modules.embedding import Table
from ggufsmith.runtime.modules.linear import Linear, Role
from ggufsmith.runtime.modules.module import Small
from ggufsmith.runtime.modules.norm import Norm

Presence = Literal["never", "optional", "required"]


@dataclass(frozen=True)
class Loader:
    """Keys are named without the architecture, and a block's tensors without `blk.N.`."""

    model: Model
    length: int  # of the longest sequence
    index: int | None = None  # of the block
    layer_norms: bool = False  # else RMS norms
    _bound: set[str] = field(default_factory=set)

    @property
    def prefix(self) -> str:
        return "" if self.index is None else f"blk.{self.index}."

    @property
    def layer(self) -> int:
        assert self.index is not None
        return self.index

    @property
    def width(self) -> int:
        return self.size("embedding_length")

    @property
    def n_vocab(self) -> int:
        return len(self.model.get("tokenizer.ggml.tokens", list))

    @property
    def epsilon(self) -> float:
        return self.get(f"attention.layer_norm{'' if self.layer_norms else '_rms'}_epsilon", float)

    @property
    def is_pooled(self) -> bool:
        return bool(self.get("pooling_type", int, 0))

    @property
    def is_causal(self) -> bool:
        return self.get("attention.causal", bool, True)

    def block(self, index: int | None) -> "Loader":
        return replace(self, index=index)

    def refuse(self, cause: str) -> NoReturn:
        raise InputError(f"{self.model.source}: {cause}")

    def get(self, key: str, kind: type[Kind], default: Kind | None = None) -> Kind:
        return self.model.get("." + key, kind, default)

    def size(self, key: str, default: int | None = None) -> int:
        return self._positive(key, self.get(key, int, default))

    def layer_size(self, key: str, default: int | None = None) -> int:
        """One that may be given for each layer."""
        listed = self.listed(key)
        return self.size(key, default) if listed is None else self._positive(key, listed)

    def listed(self, key: str) -> int | None:
        """This layer's entry, if the key is a list."""
        value = self.model.metadata.get(f"{self.model.architecture}.{key}")
        if not isinstance(value, np.ndarray):
            return None
        if value.dtype.kind not in "biu" or len(value) != self.size("block_count"):
            self.refuse(f"the key {self.model.architecture}.{key} is not a whole number for each layer")
        return int(value[self.index or 0])

    def has(self, name: str) -> bool:
        return self.prefix + name in self.model.tensors

    def tensor(self, name: str, *shape: int) -> Tensor:
        name = self.prefix + name
        if (tensor := self.model.tensors.get(name)) is None:
            self.refuse(f"the tensor {name} is missing")
        if _squeezed(tensor.shape) != _squeezed(shape):
            self.refuse(f"the tensor {name} has the shape {tensor.shape}, not {shape}")
        self._bound.add(name)
        return replace(tensor, shape=shape)

    def small(self, name: str, *shape: int) -> Small:
        return Small(self.tensor(name, *shape))

    def optional(self, name: str, *shape: int) -> Small | None:
        return self.small(name, *shape) if self.has(name) else None

    def table(self, name: str, rows: int, columns: int, scale: float = 1.0) -> Table:
        return Table(f"{self.prefix}{name}.weight", self.tensor(f"{name}.weight", rows, columns), scale)

    def norm(self, name: str, size: int | None = None) -> Norm:
        size = size or self.width
        weight = self.small(f"{name}.weight", size)
        bias = self.small(f"{name}.bias", 1, size) if self.layer_norms else None
        return Norm(size, self.epsilon, weight, bias, self.layer_norms)

    def linear(self, name: str, *shape: int, role: Role = "mixer", bias: Presence = "never") -> Linear:
        """A shape of three is a stack by head, unless the caller says otherwise."""
        weight = self.tensor(f"{name}.weight", *shape)
        has_bias = bias == "required" or (bias == "optional" and self.has(f"{name}.bias"))
        biases = self.small(f"{name}.bias", weight.matrices, shape[-2]) if has_bias else None
        stacked_by: Literal["head"] | None = "head" if len(shape) > 2 else None
        return Linear(f"{self.prefix}{name}.weight", weight, biases, role, stacked_by, weight.matrices)

    def finish(self) -> None:
        self.size("context_length")
        for name in self.model.tensors:
            if name not in self._bound:
                self.refuse(f"cannot run {self.model.architecture} with the tensor {name}")

    def _positive(self, key: str, value: int) -> int:
        if value < 1:
            self.refuse(f"the key {self.model.architecture}.{key} is {value}")
        return value


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Leading ones are free."""
    return _squeezed(shape[1:]) if len(shape) > 1 and shape[0] == 1 else shape
