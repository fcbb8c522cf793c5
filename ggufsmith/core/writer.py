"""Writes a GGUF file. Every offset is known up front, so slices may arrive in any order."""

import hashlib
import struct
from collections.abc import Container, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ggufsmith.core.gguf_format import MAGIC, SCALARS, VERSION, ValueType, alignment_of, padded
from ggufsmith.core.model import Bytes, Model, Value, row_bytes
from ggufsmith.core.progress import progress
from ggufsmith.core.staging import check_space
from ggufsmith.core.threads import parallel_map

_VALUE_TYPES = {dtype: kind for kind, dtype in SCALARS.items()}
_PLAIN_TYPES: dict[type, str] = {int: "<u4", float: "<f4"}


def _strings(strings: Iterable[str]) -> bytes:
    encoded = [string.encode("utf-8", "surrogateescape") for string in strings]
    return b"".join([len(data).to_bytes(8, "little") + data for data in encoded])


def _value(value: Value) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", ValueType.STRING) + _strings([value])
    if isinstance(value, list):
        return struct.pack("<IIQ", ValueType.ARRAY, ValueType.STRING, len(value)) + _strings(value)
    array = np.asarray(value, _PLAIN_TYPES.get(type(value)))
    kind = _VALUE_TYPES[array.dtype]
    prefix = struct.pack("<IIQ", ValueType.ARRAY, kind, array.size) if array.ndim else struct.pack("<I", kind)
    return prefix + array.tobytes()


class Layout(NamedTuple):
    header: bytes
    offsets: dict[str, int]  # of each tensor in the file
    size: int


def layout(model: Model) -> Layout:
    alignment = alignment_of(model)
    parts = [MAGIC, struct.pack("<IQQ", VERSION, len(model.tensors), len(model.metadata))]
    parts += [_strings([key]) + _value(value) for key, value in model.metadata.items()]
    offsets = {}
    end = 0
    for name, tensor in model.tensors.items():
        count = len(tensor.shape)
        parts += [_strings([name]), struct.pack(f"<I{count}QIQ", count, *tensor.shape[::-1], tensor.type, end)]
        offsets[name] = end
        end += padded(tensor.nbytes, alignment)
    header = b"".join(parts)
    start = padded(len(header), alignment)
    return Layout(header, {name: start + offset for name, offset in offsets.items()}, start + end)


def keys_sha256(metadata: Mapping[str, Value]) -> str:
    """Of the keys as they are stored, in any order."""
    return hashlib.sha256(layout(Model(dict(sorted(metadata.items())), {})).header).hexdigest()


def file_size(model: Model) -> int:
    return layout(model).size


class Writer:
    """The files of one model: a single one, or its shards."""

    def __init__(self, files: Mapping[Path, Model]) -> None:
        self._files = {path: layout(model) for path, model in files.items()}
        self._tensors = {name: tensor for model in files.values() for name, tensor in model.tensors.items()}
        self._places = {name: (path, at) for path, file in self._files.items() for name, at in file.offsets.items()}
        self.paths = list(files)
        self.size = sum(file.size for file in self._files.values())

    def create(self) -> None:
        """The headers, and room for the tensors."""
        check_space(self.paths[0].parent, self.size)
        for path, (header, _, size) in self._files.items():
            path.unlink(missing_ok=True)
            with path.open("xb") as file:
                file.write(header)
                file.truncate(size)

    def put(self, name: str, first_row: int, data: Bytes) -> None:
        """Store rows of a tensor, from any thread."""
        tensor = self._tensors[name]
        (path, offset) = self._places[name]
        with path.open("r+b") as file:
            file.seek(offset + first_row * row_bytes(tensor.type, tensor.columns))
            file.write(np.ascontiguousarray(data).data)

    def fill(self, label: str, skip: Container[str] = ()) -> None:
        """Read the tensors from the model, and store them."""
        rest = {name: tensor for name, tensor in self._tensors.items() if name not in skip}
        with progress(label, sum(tensor.size for tensor in rest.values())) as advance:

            def copy(task: tuple[str, slice]) -> None:
                name, rows = task
                self.put(name, rows.start, rest[name].read(rows))
                advance((rows.stop - rows.start) * rest[name].columns)

            parallel_map(copy, [(name, rows) for name, tensor in rest.items() for rows in tensor.row_slices()])

    def write(self, label: str = "write") -> list[Path]:
        self.create()
        self.fill(label)
        return self.paths


def write_gguf(model: Model, path: Path) -> None:
    """To a name that the caller has staged."""
    Writer({path: model}).write()
