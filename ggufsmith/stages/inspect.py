from dataclasses import dataclass
from typing import Any

import numpy as np

from ggufsmith.core.files import StrPath
from ggufsmith.core.model import Value
from ggufsmith.core.threads import use_threads
from ggufsmith.display import printable
from ggufsmith.source import open_source
from ggufsmith.stages.output import TensorInfo, bits_per_weight, tensor_infos, tensor_table, type_counts

_SHOWN_ITEMS = 64  # a longer array is given by its length and first items
_SHOWN_CHARACTERS = 100


@dataclass(frozen=True)
class Inspection:
    parameters: int
    bits_per_weight: float
    tensor_types: dict[str, int]
    metadata: dict[str, Any]
    tensors: list[TensorInfo]

    def __str__(self) -> str:
        keys = [f"{printable(key)} = {_shortened(repr(value))}" for key, value in self.metadata.items()]
        types = ", ".join(f"{count} {name}" for name, count in self.tensor_types.items())
        total = f"{self.parameters:,} weights, {self.bits_per_weight:.2f} bits each; tensors: {types or 'none'}"
        return "\n".join([*keys, "", tensor_table(self.tensors), "", total])


def inspect(model: StrPath, *, threads: int | None = None) -> Inspection:
    """The metadata and tensors of a GGUF file, or those that a checkpoint converts to."""
    with use_threads(threads):
        source = open_source(model).model
    return Inspection(
        source.parameters,
        bits_per_weight(source),
        type_counts(source),
        {key: _summary(value) for key, value in source.metadata.items()},
        tensor_infos(source),
    )


def _summary(value: Value) -> Any:
    if isinstance(value, list | np.ndarray) and len(value) > _SHOWN_ITEMS:
        return {"length": len(value), "first": _summary(value[:8])}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
