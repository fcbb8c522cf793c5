"""An imatrix on disk: llama.cpp's GGUF form, and the older `.dat` form that forks read."""

import math
import struct
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import refuse_pointer
from ggufsmith.core.gguf_format import MAGIC
from ggufsmith.core.model import Model, Tensor, Type, Value
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import write_gguf
from ggufsmith.quant.rounding.imatrix import Entry, Imatrix, file_name

_SUMS = ".in_sum2"
_COUNTS = ".counts"
_DAT_CHUNK = 512  # the older form does not say how long its chunks were
_LONGEST_NAME = 4096


def is_imatrix(path: Path) -> bool:
    """Whether a file claims to be one."""
    if _is_gguf(path):
        return str(read_gguf(path).metadata.get("general.type")) == "imatrix"
    return path.suffix.lower() in (".dat", ".imatrix")


def read_imatrix(path: Path) -> Imatrix:
    imatrix = _from_model(read_gguf(path)) if _is_gguf(path) else _read_dat(path)
    for name, entry in imatrix.entries.items():
        with np.errstate(all="ignore"):
            if not all(((v >= 0) & np.isfinite(v)).all() for v in (entry.sums, entry.counts, entry.means)):
                raise InputError(f"{path}: the entry for {name} holds NaN, infinite or negative values")
    return imatrix


def write_imatrix(imatrix: Imatrix, path: Path, dat: bool = False) -> None:
    """To a name that the caller has staged."""
    if dat:
        path.write_bytes(_dat_bytes(imatrix))
    else:
        write_gguf(to_model(imatrix), path)


def to_model(imatrix: Imatrix) -> Model:
    tensors = {}
    for name, entry in sorted(imatrix.entries.items()):
        tensors[name + _SUMS] = Tensor.from_floats(entry.sums)
        tensors[name + _COUNTS] = Tensor.from_floats(entry.counts[:, None])
    metadata: dict[str, Value] = {
        "general.type": "imatrix",
        "imatrix.datasets": list(map(file_name, imatrix.datasets)),
        "imatrix.chunk_count": imatrix.chunk_count,
        "imatrix.chunk_size": imatrix.chunk_size,
    }
    return Model(metadata, tensors)


def _is_gguf(path: Path) -> bool:
    refuse_pointer(path)
    with blame(path, OSError), path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _from_model(model: Model) -> Imatrix:
    entries = {}
    for name in (name.removesuffix(_SUMS) for name in model.tensors if name.endswith(_SUMS)):
        sums = model.tensors[name + _SUMS]
        counts = model.tensors.get(name + _COUNTS)
        if counts is None or counts.size != sums.rows or {sums.type, counts.type} != {Type.F32}:
            raise InputError(f"{model.source}: the sums and counts of {name} do not match")
        entries[name] = Entry(sums.read_all().view(np.float32), counts.read_all().view(np.float32).ravel())
    if not entries:
        raise InputError(f"{model.source}: not an imatrix file")
    sizes = model.get("imatrix.chunk_count", int), model.get("imatrix.chunk_size", int)
    return Imatrix(entries, model.get("imatrix.datasets", list, []), *sizes, model.source)


def _read_dat(path: Path) -> Imatrix:
    """Each entry holds mean squares times a count of chunks."""
    with blame(path, OSError), blame(f"{path}: not an imatrix file", ValueError), path.open("rb") as file:
        size = path.stat().st_size

        def take(count: int, most: int = size) -> bytes:
            if count > min(most, size - file.tell()):
                raise ValueError("it is truncated, or of another format")
            return file.read(count)

        def number() -> int:
            return int.from_bytes(take(4), "little")

        def text() -> str:
            return take(number(), _LONGEST_NAME).decode(errors="replace")

        entries = {}
        most_calls = 0
        for _ in range(number()):
            name = text()
            calls = max(1, number())
            values = np.frombuffer(take(4 * number()), "<f4")
            if not (name and values.size) or name in entries:
                raise ValueError("an entry is empty, or occurs twice")
            with np.errstate(all="ignore"):
                entries[name] = Entry(values[None] * np.float32(_DAT_CHUNK), np.full(1, calls * _DAT_CHUNK, np.float32))
            most_calls = max(most_calls, calls)
        if not entries:
            raise ValueError("it has no entries")
        chunks = number() if file.tell() < size else most_calls
        return Imatrix(entries, [text()] if file.tell() < size else [], chunks, _DAT_CHUNK, str(path))


def _dat_bytes(imatrix: Imatrix) -> bytes:
    def text(value: str) -> bytes:
        return struct.pack("<I", len(data := value.encode(errors="replace"))) + data

    parts = [struct.pack("<I", len(imatrix.entries))]
    for name, entry in sorted(imatrix.entries.items()):
        calls = min(max(1, math.ceil(float(entry.counts.max()) / _DAT_CHUNK)), 1 << 30)
        parts += [text(name), struct.pack("<II", calls, entry.sums.size), (entry.means * calls).tobytes()]
    dataset = ", ".join(map(file_name, imatrix.datasets))[: _LONGEST_NAME // 4]
    return b"".join([*parts, struct.pack("<I", imatrix.chunk_count), text(dataset)])
