"""What the commands that write a model have in common."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.files import staged
from ggufsmith.core.model import Model
from ggufsmith.core.writer import file_size, write_gguf
from ggufsmith.display import printable, size_text, table


@dataclass(frozen=True)
class ModelFile:
    path: Path | None  # None after a dry run
    preset: str
    bytes: int
    bits_per_weight: float
    tensor_types: dict[str, int]  # how many tensors have each type

    @staticmethod
    def describe(model: Model, path: Path | None, preset: str) -> "ModelFile":
        return ModelFile(path, preset, file_size(model), bits_per_weight(model), type_counts(model))

    def __str__(self) -> str:
        size = f"{size_text(self.bytes)} ({self.bytes} bytes), {self.bits_per_weight:.2f} bits per weight"
        return f"{printable(str(self.path or 'Planned'))}: {self.preset}, {size}"


@dataclass(frozen=True)
class TensorInfo:
    name: str
    type: str
    shape: tuple[int, ...]  # as llama.cpp prints it: the row length first
    bytes: int


def tensor_infos(model: Model) -> list[TensorInfo]:
    return [TensorInfo(name, t.type.name, t.shape[::-1], t.nbytes) for name, t in model.tensors.items()]


def tensor_table(tensors: list[TensorInfo]) -> str:
    rows = [(t.name, t.type, " x ".join(map(str, t.shape)), size_text(t.bytes)) for t in tensors]
    return table(("Tensor", "Type", "Shape", "Size"), rows)


def bits_per_weight(model: Model) -> float:
    """Of the tensors alone, as llama.cpp counts."""
    return 8 * sum(tensor.nbytes for tensor in model.tensors.values()) / max(1, model.parameters)


def type_counts(model: Model) -> dict[str, int]:
    return dict(Counter(tensor.type.name for tensor in model.tensors.values()).most_common())


def save(model: Model, path: Path, label: str) -> None:
    with staged(path) as scratch:
        write_gguf(model, scratch, label)
