"""The tensors of a safetensors checkpoint, and the account of what became of each."""

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_json
from ggufsmith.core.model import Bytes, Tensor, Type, row_bytes

log = logging.getLogger(__name__)

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_TYPES = {"F32": Type.F32, "F16": Type.F16, "BF16": Type.BF16}


@dataclass(frozen=True)
class _Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int


def weight_files(folder: Path) -> list[str]:
    """The files that transformers would load. Other copies of the weights are left alone."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    with blame(folder / INDEX, KeyError, AttributeError, TypeError):
        names = sorted(set(read_json(folder / INDEX)["weight_map"].values()))
        for name in names:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise InputError(f"{folder / INDEX}: the shard {name!r} is outside the checkpoint's folder")
    return names


def _read_shard(path: Path) -> dict[str, _Stored]:
    if not path.is_file():
        raise InputError(f"{path}: the file is missing (weights are read from safetensors files)")
    with (
        blame(f"{path}: truncated, or not a safetensors file", SafetensorError),
        blame(path, OSError),
        safe_open(path, "numpy"),  # validates the header against the file
        path.open("rb") as file,
    ):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return {
        name: _Stored(path, entry["dtype"], tuple(entry["shape"]), 8 + length + entry["data_offsets"][0])
        for name, entry in header.items()
        if name != "__metadata__"
    }


class Checkpoint:
    """Hands out tensors by name, without the base model's prefix, and remembers which are left."""

    def __init__(self, folder: Path, source: str, prefix: str) -> None:
        self.source = source
        self.files = [folder / name for name in weight_files(folder)]
        self._left: dict[str, _Stored] = {}
        for path in self.files:
            for name, stored in _read_shard(path).items():
                if self._left.setdefault(name.removeprefix(prefix), stored) is not stored:
                    raise InputError(f"{path}: the tensor {name} is stored twice")

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def first_of(self, *names: str) -> str:
        """The spelling that this checkpoint uses for a tensor."""
        return next((name for name in names if name in self), names[0])

    def take(self, name: str, *shape: int) -> Tensor:
        stored = self._pop(name, shape)
        return Tensor.from_file(shape, _TYPES[stored.dtype], stored.path, stored.offset)

    def take_transposed(self, name: str, rows: int, columns: int) -> Tensor:
        """A matrix that is stored as (columns, rows)."""
        stored = self._pop(name, (columns, rows))
        type = _TYPES[stored.dtype]

        def read(part: slice) -> Bytes:
            with blame(stored.path, OSError, ValueError):
                mapped = np.memmap(stored.path, f"u{row_bytes(type, 1)}", "r", stored.offset, (columns, rows))
            # Two copies: the first is compact enough that transposing it stays in cache.
            return np.ascontiguousarray(np.array(mapped[:, part]).T).view(np.uint8)

        return Tensor((rows, columns), type, read)

    def settle(self, dropped: Mapping[str, str]) -> None:
        """Every tensor that nobody took must match a pattern that says why it is dropped."""
        for name, stored in self._left.items():
            reason = next((why for pattern, why in dropped.items() if re.fullmatch(pattern, name)), None)
            if reason is None:
                raise InputError(f"{stored.path}: the tensor {name} has no place in this architecture")
            log.debug("dropped %s: %s", name, reason)

    def _pop(self, name: str, shape: tuple[int, ...]) -> _Stored:
        if (stored := self._left.pop(name, None)) is None:
            raise InputError(f"{self.source}: the tensor {name} is missing")
        if stored.dtype not in _TYPES:
            raise InputError(f"{stored.path}: the tensor {name} is {stored.dtype}, not F32, F16 or BF16")
        if stored.shape != shape:
            raise InputError(f"{stored.path}: the tensor {name} is {stored.shape}, and the config implies {shape}")
        return stored
