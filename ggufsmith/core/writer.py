"""Writes a GGUF file. Every offset is known up front, so slices may arrive in any order."""

import shutil
import struct
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.gguf_format import MAGIC, SCALARS, VERSION, ValueType, alignment_of, padded
from ggufsmith.core.model import Bytes, Model, Value, row_bytes
from ggufsmith.core.progress import progress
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


def _layout(model: Model) -> tuple[bytes, dict[str, int], int]:
    """The header, each tensor's place in the file, and the size of the file."""
    alignment = alignment_of(model)
    parts = [MAGIC, struct.pack("<IQQ", VERSION, len(model.tensors), len(model.metadata))]
    parts += [_strings([key]) + _value(value) for key, value in model.metadata.items()]
    offsets, end = {}, 0
    for name, tensor in model.tensors.items():
        count = len(tensor.shape)
        parts += [_strings([name]), struct.pack(f"<I{count}QIQ", count, *tensor.shape[::-1], tensor.type, end)]
        offsets[name] = end
        end += padded(tensor.nbytes, alignment)
    header = b"".join(parts)
    start = padded(len(header), alignment)
    return header, {name: start + offset for name, offset in offsets.items()}, start + end


def file_size(model: Model) -> int:
    return _layout(model)[2]


def check_space(folder: Path, size: int) -> None:
    free = shutil.disk_usage(folder).free
    if size > free:
        raise InputError(f"{folder}: the output needs {size:,} bytes, and the disk has {free:,} free")


class Writer:
    """A file being written. Tensors that nobody `put` are read from the model when it is finished."""

    def __init__(self, model: Model, file: BinaryIO, offsets: dict[str, int]) -> None:
        self.model = model
        self._file = file
        self._offsets = offsets
        self._lock = threading.Lock()
        self._given: set[str] = set()

    def put(self, name: str, first_row: int, data: Bytes) -> None:
        """Store rows of a tensor. Whoever puts some of a tensor's rows must put them all."""
        tensor = self.model.tensors[name]
        with self._lock:
            self._given.add(name)
            self._file.seek(self._offsets[name] + first_row * row_bytes(tensor.type, tensor.columns))
            self._file.write(np.ascontiguousarray(data).data)

    def finish(self, label: str) -> None:
        rest = {name: tensor for name, tensor in self.model.tensors.items() if name not in self._given}
        with progress(label, sum(tensor.size for tensor in rest.values())) as advance:

            def copy(task: tuple[str, slice]) -> None:
                name, rows = task
                self.put(name, rows.start, rest[name].read(rows))
                advance((rows.stop - rows.start) * rest[name].columns)

            parallel_map(copy, [(name, rows) for name, tensor in rest.items() for rows in tensor.row_slices()])


@contextmanager
def writing(model: Model, path: Path, label: str = "write") -> Iterator[Writer]:
    """Write `model` to `path`, which callers stage. The block may supply some of the tensors."""
    header, offsets, size = _layout(model)
    check_space(path.parent, size)
    with path.open("wb") as file:
        file.write(header)
        file.truncate(size)
        writer = Writer(model, file, offsets)
        yield writer
        writer.finish(label)


def write_gguf(model: Model, path: Path, label: str = "write") -> None:
    with writing(model, path, label):
        pass
