"""Finds a folder's weight files, and lists the tensors in them."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from ggufsmith.convertor.weights.reshape import computed
from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_json, refuse_pointer
from ggufsmith.core.model import Bytes, Floats, Tensor, Type

# In the order that transformers looks for them.
STANDARD_NAMES = ("model.safetensors", "pytorch_model.bin")
OTHER_PATTERNS = ("*.safetensors", "*.bin", "*.pt", "*.pth")
_NOT_WEIGHTS = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state|adapter_|openvino_|\.).*")

# safetensors' names for element types, with the GGUF type whose rows are as long.
_CARRIERS = {
    "F32": Type.F32,
    "F16": Type.F16,
    "BF16": Type.BF16,
    "F64": Type.F64,
    "F8_E4M3": Type.I8,
    "F8_E5M2": Type.I8,
}
_TORCH_NAMES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "float64": "F64"}
_TORCH_NAMES |= {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "uint8": "U8"}


@dataclass(frozen=True)
class Stored:
    path: Path
    dtype: str
    shape: tuple[int, ...]
    tensor: Tensor | None  # None if its elements are not floats
    packed: Tensor | None = None  # its elements, if they are bytes


def weight_files(folder: Path) -> list[str]:
    """One copy of the weights. They may not all exist."""
    for name in STANDARD_NAMES:
        if (folder / name).exists():
            return [name]
        if (index := folder / f"{name}.index.json").exists():
            with blame(index, KeyError, AttributeError, TypeError):
                names = sorted(set(read_json(index)["weight_map"].values()))
                if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
                    raise InputError(f"{index}: the shard {outside[0]!r} is outside the checkpoint's folder")
            return names
    return loose_weights(folder) or [STANDARD_NAMES[0]]


def is_weights(name: str) -> bool:
    return not _NOT_WEIGHTS.fullmatch(name)


def loose_weights(folder: Path) -> list[str]:
    """The files of the first kind that the folder has, less a trainer's own."""
    for pattern in OTHER_PATTERNS:
        if names := sorted(path.name for path in folder.glob(pattern) if is_weights(path.name)):
            return names
    return []


def read_weights(path: Path) -> dict[str, Stored]:
    if not path.is_file():
        raise InputError(f"{path}: the file is missing")
    refuse_pointer(path)
    return _read_safetensors(path) if path.suffix == ".safetensors" else _read_pickle(path)


def _read_safetensors(path: Path) -> dict[str, Stored]:
    with (
        blame(f"{path}: truncated, or not a safetensors file", SafetensorError),
        blame(path, OSError),
        safe_open(path, "numpy"),  # validates the header against the file
        path.open("rb") as file,
    ):
        start = 8 + int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(start - 8))
    return listed_tensors(
        path, header, lambda first, end, shape, type: Tensor.from_file(shape, type, path, start + first)
    )


def listed_tensors(
    path: Path, header: dict[str, Any], open_as: Callable[[int, int, tuple[int, ...], Type], Tensor]
) -> dict[str, Stored]:
    """Those of a safetensors header. `open_as` takes a tensor's two offsets, its shape and its type."""
    return {
        name: _stored(path, entry["dtype"], tuple(entry["shape"]), partial(open_as, *entry["data_offsets"]))
        for name, entry in header.items()
        if name != "__metadata__"
    }


def _read_pickle(path: Path) -> dict[str, Stored]:
    """`weights_only` runs none of the file's code."""
    import zipfile

    try:
        import torch
    except ImportError:
        raise InputError(f"{path}: a PyTorch checkpoint needs torch: install ggufsmith[torch]") from None
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # torch's own message would advise loading it unsafely
        raise InputError(f"{path}: truncated, not a PyTorch checkpoint, or one that would run code") from error
    for wrapper in ("state_dict", "model", "module"):
        if isinstance(state, dict) and isinstance(state.get(wrapper), dict):
            state = state[wrapper]
    if not isinstance(state, dict) or not all(isinstance(v, torch.Tensor) for v in state.values()):
        raise InputError(f"{path}: holds something other than named tensors")

    def stored(value: "torch.Tensor") -> Stored:
        def read(rows: slice) -> Bytes:
            part = value.detach().reshape(-1, value.shape[-1] if value.ndim else 1)[rows]
            return torch.empty(part.shape, dtype=part.dtype).copy_(part).view(torch.uint8).numpy()

        name = str(value.dtype).removeprefix("torch.")
        return _stored(path, _TORCH_NAMES.get(name, name), tuple(value.shape), lambda s, type: Tensor(s, type, read))

    return {str(name): stored(value) for name, value in state.items()}


def _stored(
    path: Path, dtype: str, shape: tuple[int, ...], open_as: Callable[[tuple[int, ...], Type], Tensor]
) -> Stored:
    if dtype == "U8" and shape and 0 not in shape:
        return Stored(path, dtype, shape, None, open_as(shape, Type.I8))
    if dtype not in _CARRIERS or 0 in shape:
        return Stored(path, dtype, shape, None)
    raw = open_as(shape or (1,), _CARRIERS[dtype])
    if raw.type == Type.I8:
        return Stored(path, dtype, shape, computed(raw.shape, lambda rows: _EIGHT_BIT_FLOATS[dtype][raw.read(rows)]))
    if raw.type == Type.F64:
        return Stored(path, dtype, shape, computed(raw.shape, lambda rows: raw.read(rows).view(np.float64)))
    return Stored(path, dtype, shape, raw)


def _e4m3() -> Floats:
    exponent, mantissa = np.divmod(np.arange(128), 8)
    sizes = np.where(exponent, 8 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 10)
    sizes[-1] = np.nan
    return np.concatenate([sizes, -sizes]).astype(np.float32)


_EIGHT_BIT_FLOATS: dict[str, NDArray[Any]] = {
    "F8_E4M3": _e4m3(),
    "F8_E5M2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16),
}
