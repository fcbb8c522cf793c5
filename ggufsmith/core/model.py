"""The value that flows through every stage: GGUF metadata and named, lazy tensors."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.threads import slices

__all__ = ["Bytes", "Floats", "Ints", "Model", "Tensor", "Type", "Value"]

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Ints = NDArray[np.integer[Any]]

# A plain int is GGUF's u32 and a plain float its f32; other widths are NumPy scalars.
Value = str | bool | int | float | np.generic | NDArray[Any] | list[str]
Kind = TypeVar("Kind")

SLICE_WEIGHTS = 1 << 20  # one task's share of a tensor


def row_bytes(type: Type, columns: int) -> int:
    block, size = GGML_QUANT_SIZES[type]
    return columns // block * size


def layer_of(name: str) -> int:
    """-1 outside the layers."""
    match = re.match(r"blk\.(\d{1,9})\.", name)
    return int(match[1]) if match else -1


@dataclass(frozen=True)
class Tensor:
    """A stack of rows. `read` returns a slice of them as a (rows, row bytes) array."""

    shape: tuple[int, ...]  # NumPy order: the row length comes last
    type: Type
    read: Callable[[slice], Bytes]

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.rows * row_bytes(self.type, self.columns)

    @property
    def matrices(self) -> int:
        """How many matrices are stacked here: the number of experts, or 1."""
        return math.prod(self.shape[:-2])

    def matrix(self, index: int) -> "Tensor":
        return self.select_rows(index * self.shape[-2], self.shape[-2])

    def select_rows(self, first: int, count: int) -> "Tensor":
        return Tensor(
            (count, self.columns), self.type, lambda rows: self.read(slice(first + rows.start, first + rows.stop))
        )

    def read_all(self) -> Bytes:
        return self.read(slice(0, self.rows))

    @property
    def slice_rows(self) -> int:
        """How many rows suit one task: a whole number of the kernels' tiles."""
        return max(1, SLICE_WEIGHTS // self.columns // 64) * 64

    def row_slices(self) -> list[slice]:
        return slices(self.rows, self.slice_rows)

    @staticmethod
    def from_bytes(shape: tuple[int, ...], type: Type, data: Bytes) -> "Tensor":
        return Tensor(shape, type, data.reshape(math.prod(shape[:-1]), -1).__getitem__)

    @staticmethod
    def from_floats(values: NDArray[np.floating[Any]]) -> "Tensor":
        return Tensor.from_bytes(values.shape, Type.F32, np.ascontiguousarray(values, np.float32).view(np.uint8))

    @staticmethod
    def from_file(shape: tuple[int, ...], type: Type, path: Path, offset: int) -> "Tensor":
        """Rows are copied out on demand, not mapped, so resident memory follows the slice in hand."""
        stride = row_bytes(type, shape[-1])

        def read(rows: slice) -> Bytes:
            data = np.empty((rows.stop - rows.start, stride), np.uint8)
            with blame(path, OSError), path.open("rb") as file:
                file.seek(offset + rows.start * stride)
                if file.readinto(data.data) != data.nbytes:
                    raise InputError(f"{path}: the file is truncated")
            return data

        return Tensor(shape, type, read)


@dataclass(frozen=True)
class Model:
    metadata: Mapping[str, Value]
    tensors: Mapping[str, Tensor]
    source: str = "model"  # what error messages call it
    files: tuple[Path, ...] = ()  # what it is read from
    is_streamed: bool = False  # its weights come from the hub each time that they are read

    @property
    def architecture(self) -> str:
        return self.get("general.architecture", str)

    @property
    def parameters(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def get(self, key: str, kind: type[Kind], default: Kind | None = None) -> Kind:
        """A key's value, checked to be of this kind. A leading dot stands for the architecture."""
        if key.startswith("."):
            key = self.architecture + key
        value = self.metadata.get(key, default)
        if value is None:
            raise InputError(f"{self.source}: the key {key} is missing")
        if type(value) is not kind:
            raise InputError(f"{self.source}: the key {key} is {type(value).__name__}, not {kind.__name__}")
        return value

    def first_number(self, key: str, default: int) -> int:
        """A count that is given once, or for each layer. The key follows the architecture's name."""
        value = self.metadata.get(self.architecture + key)
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu" and value.size:
            return int(value[0])
        return self.get(key, int, default)
