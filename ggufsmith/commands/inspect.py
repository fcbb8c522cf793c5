import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.core.model import Value
from ggufsmith.core.threads import use_threads
from ggufsmith.display import printable, table
from ggufsmith.pipeline.output import TensorInfo, bits_per_weight, tensor_infos, tensor_table, type_counts
from ggufsmith.quant.rounding.imatrix import Entry
from ggufsmith.quant.rounding.imatrix_files import is_imatrix, read_imatrix, to_model
from ggufsmith.source import AnyModel, open_source

_SHOWN_ITEMS = 64  # a longer array is given by its length and first items
_SHOWN_CHARACTERS = 100


@dataclass(frozen=True)
class Importance:
    """One tensor's entry in an imatrix. Its values are the mean squares of the tensor's inputs."""

    name: str
    tokens: int
    mean: float
    greatest: float
    entropy: float  # of the values' shares, where 1 means that all columns count alike
    dead_columns: int
    experts: int
    experts_seen: int
    least_expert_tokens: int

    @staticmethod
    def of(name: str, entry: Entry) -> "Importance":
        seen = entry.counts > 0
        values = entry.means[seen].astype(float) if seen.any() else np.zeros(1)
        shares = values[values > 0] / values.sum()
        entropy = float(shares @ -np.log(shares) / np.log(max(2, values.size)))
        spread = float(values.mean()), float(values.max()), entropy, int((values == 0).sum())
        coverage = len(seen), int(seen.sum()), int(entry.counts.min())
        return Importance(name, int(entry.counts.sum(dtype=float)), *spread, *coverage)

    def cells(self) -> list[str]:
        coverage = f"{self.experts_seen} of {self.experts}; least {self.least_expert_tokens} tokens"
        spread = [f"{self.mean:.4g}", f"{self.greatest:.4g}", f"{self.entropy:.3f}", str(self.dead_columns)]
        return [self.name, str(self.tokens), *spread, coverage if self.experts > 1 else ""]


@dataclass(frozen=True)
class Inspection:
    parameters: int
    bits_per_weight: float
    tensor_types: dict[str, int]
    metadata: dict[str, Any]
    tensors: list[TensorInfo]
    importance: list[Importance]  # empty unless the file is an imatrix

    def __str__(self) -> str:
        keys = [f"{printable(key)} = {_shortened(repr(value))}" for key, value in self.metadata.items()]
        if self.importance:
            header = ("Tensor", "Tokens", "Mean", "Greatest", "Entropy", "Dead columns", "Experts seen")
            return "\n".join([*keys, "", table(header, (entry.cells() for entry in self.importance))])
        types = ", ".join(f"{count} {name}" for name, count in self.tensor_types.items())
        total = f"{self.parameters:,} weights, {self.bits_per_weight:.2f} bits each; tensors: {types or 'none'}"
        return "\n".join([*keys, "", tensor_table(self.tensors), "", total])


def inspect(model: AnyModel, *, threads: int | None = None) -> Inspection:
    """The metadata and tensors that a model has or converts to. Of an imatrix, its statistics."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    imatrix = read_imatrix(path) if path and path.is_file() and is_imatrix(path) else None
    with use_threads(threads):
        source = to_model(imatrix) if imatrix else open_source(model).model
    return Inspection(
        source.parameters,
        bits_per_weight(source),
        type_counts(source),
        {key: _summary(value) for key, value in source.metadata.items()},
        tensor_infos(source),
        [Importance.of(*item) for item in imatrix.entries.items()] if imatrix else [],
    )


def _summary(value: Value) -> Any:
    if isinstance(value, list | np.ndarray) and len(value) > _SHOWN_ITEMS:
        return {"length": len(value), "first": _summary(value[:8])}
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _shortened(text: str) -> str:
    return text if len(text) <= _SHOWN_CHARACTERS else text[: _SHOWN_CHARACTERS - 3] + "..."
