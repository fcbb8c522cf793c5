"""Reads a GGUF file's header. Tensors stay on disk until they are asked for."""

import mmap
import struct
from pathlib import Path

import numpy as np
from gguf import GGML_QUANT_SIZES

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import refuse_pointer
from ggufsmith.core.gguf_format import MAGIC, MAX_DIMENSIONS, SCALARS, VERSION, ValueType, alignment_of, padded
from ggufsmith.core.model import Model, Tensor, Type, Value

_LENGTH = struct.Struct("<Q")


class _Header:
    """A cursor that never takes more than the file holds, whatever sizes the file claims."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.at = len(MAGIC)

    def require(self, size: int) -> None:
        if self.at + size > len(self.data):
            raise ValueError("the header is truncated")

    def take(self, size: int) -> bytes:
        self.require(size)
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def strings(self, count: int) -> list[str]:
        self.require(8 * count)
        data = self.data
        at = self.at
        last = len(self.data) - 8
        strings = []
        for _ in range(count):
            if at > last:
                raise ValueError("the header is truncated")
            start = at + 8
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > last + 8:
                raise ValueError("the header is truncated")
            strings.append(data[start:at].decode("utf-8", "surrogateescape"))
        self.at = at
        return strings

    def entry(self) -> tuple[str, Value]:
        (key,) = self.strings(1)
        kind = self.number(4)
        is_array = kind == ValueType.ARRAY
        kind, count = (self.number(4), self.number(8)) if is_array else (kind, 1)
        if kind == ValueType.STRING:
            strings = self.strings(count)
            return key, strings if is_array else strings[0]
        if kind not in SCALARS:
            raise ValueError(f"the key {key!r} has the unknown value type {kind}")
        values = np.frombuffer(self.take(count * SCALARS[kind].itemsize), SCALARS[kind])
        if is_array:
            return key, values
        return key, values.item() if kind in (ValueType.UINT32, ValueType.FLOAT32, ValueType.BOOL) else values[0]

    def tensor_info(self) -> tuple[str, tuple[int, ...], Type, int]:
        (name,) = self.strings(1)
        dimensions = self.number(4)
        if not 1 <= dimensions <= MAX_DIMENSIONS:
            raise ValueError(f"the tensor {name!r} has {dimensions} dimensions")
        shape = tuple(reversed([self.number(8) for _ in range(dimensions)]))
        type_id = self.number(4)
        if type_id not in GGML_QUANT_SIZES:
            raise ValueError(f"the tensor {name!r} has the unknown type {type_id}")
        if 0 in shape or shape[-1] % GGML_QUANT_SIZES[Type(type_id)][0]:
            raise ValueError(f"the tensor {name!r} cannot have the shape {shape} as {Type(type_id).name}")
        return name, shape, Type(type_id), self.number(8)


def read_gguf(path: Path) -> Model:
    """One file, which may be only a shard of a model."""
    refuse_pointer(path)
    with blame(path, OSError, ValueError), path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise ValueError("not a GGUF file (a checkpoint is given by its folder)")
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = _Header(data)
            file_size = len(data)
            if (version := header.number(4)) not in (2, VERSION):
                raise ValueError(f"GGUF version {version} is not supported")
            tensor_count = header.number(8)
            key_count = header.number(8)
            header.require(32 * tensor_count + 13 * key_count)
            metadata = dict(header.entry() for _ in range(key_count))
            infos = [header.tensor_info() for _ in range(tensor_count)]

    tensors: dict[str, Tensor] = {}
    model = Model(metadata, tensors, str(path), (path,))
    alignment = alignment_of(model)
    expected = 0
    start = padded(header.at, alignment)
    for name, shape, type, offset in infos:
        tensors[name] = Tensor.from_file(shape, type, path, start + offset)
        if offset != expected:
            raise InputError(f"{path}: the tensor {name} is at offset {offset}, and llama.cpp requires {expected}")
        expected += padded(tensors[name].nbytes, alignment)
        if start + offset + tensors[name].nbytes > file_size:
            raise InputError(f"{path}: the file is truncated: it ends before the tensor {name} does")
    if len(metadata) != key_count or len(tensors) != tensor_count:
        raise InputError(f"{path}: a key or tensor name occurs twice")
    return model
