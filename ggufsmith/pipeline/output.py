"""What the commands that write a file have in common."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypeVar

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.model import Model
from ggufsmith.core.shards import ShardLimit, sharded
from ggufsmith.core.staging import check_output, publish, workspace
from ggufsmith.core.writer import Writer, file_size
from ggufsmith.display import printable, size_text, table
from ggufsmith.quant.planning.presets import preset_name
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.quant.rounding.imatrix_files import write_imatrix

Text = TypeVar("Text", bound=StrPath)

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d{1,30}(?:\.\d{0,30})?|\.\d{1,30}) *([kmgt]i?)?b?", str(size).strip().lower())
    if not match:
        raise InputError(f"cannot read the size {size!r}: write it like 4.2GB, 700MiB or 123456")
    return int(Decimal(match[1]) * _UNITS[match[2] or ""])


def listed(one_or_more: Text | Sequence[Text]) -> list[Text]:
    return [one_or_more] if isinstance(one_or_more, str | os.PathLike) else list(one_or_more)


@dataclass(frozen=True)
class ModelFile:
    path: Path | None  # the first shard, if there are several; None after a dry run
    preset: str
    bytes: int
    bits_per_weight: float
    tensor_types: dict[str, int]  # how many tensors have each type
    files: list[Path]

    @staticmethod
    def describe(model: Model, files: list[Path]) -> "ModelFile":
        size = sum(path.stat().st_size for path in files) or file_size(model)
        first = files[0] if files else None
        return ModelFile(first, preset_name(model), size, bits_per_weight(model), type_counts(model), files)

    def __str__(self) -> str:
        size = f"{size_text(self.bytes)} ({self.bytes} bytes), {self.bits_per_weight:.2f} bits per weight"
        shards = f", in {len(self.files)} shards" if len(self.files) > 1 else ""
        return f"{printable(str(self.path or 'Planned'))}: {self.preset}, {size}{shards}"


@dataclass(frozen=True)
class Output:
    path: Path
    limit: ShardLimit

    @staticmethod
    def of(path: StrPath, max_size: int | str | None = None, max_tensors: int | None = None) -> "Output":
        limit = ShardLimit(None if max_size is None else parse_size(max_size), max_tensors)
        if not limit.allows(1, 1):
            raise InputError("a limit on shards must be at least 1")
        return Output(Path(path), limit)

    def check(self, model: Model, inputs: Sequence[Path]) -> None:
        for path in sharded(model, self.path, self.limit):
            check_output(path, inputs)

    def save(self, model: Model, inputs: Sequence[Path], label: str) -> ModelFile:
        self.check(model, inputs)
        with workspace(self.path) as folder:
            unfinished_files = Writer(sharded(model, folder / self.path.name, self.limit)).write(label)
            return ModelFile.describe(model, publish(unfinished_files, self.path.parent))


@dataclass(frozen=True)
class ImatrixFile:
    path: Path
    entries: int
    chunks: int
    tokens: int

    def __str__(self) -> str:
        return f"{printable(str(self.path))}: {self.entries} tensors, from {self.chunks} chunks ({self.tokens} tokens)"


@dataclass(frozen=True)
class ImatrixOutput:
    path: Path
    dat: bool

    @staticmethod
    def of(path: StrPath, format: str | None, inputs: Iterable[Path]) -> "ImatrixOutput":
        format = (format or ("dat" if Path(path).suffix.lower() == ".dat" else "gguf")).lower()
        if format not in ("gguf", "dat"):
            raise InputError(f"an imatrix is written as gguf or dat, not {format!r}")
        check_output(Path(path), inputs)
        return ImatrixOutput(Path(path), format == "dat")

    def save(self, imatrix: Imatrix) -> ImatrixFile:
        with workspace(self.path) as folder:
            return self.write(imatrix, folder / ".draft")

    def write(self, imatrix: Imatrix, unfinished: Path) -> ImatrixFile:
        write_imatrix(imatrix, unfinished, self.dat)
        unfinished.replace(self.path)
        chunks = imatrix.chunk_count
        return ImatrixFile(self.path, len(imatrix.entries), chunks, chunks * imatrix.chunk_size)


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
