"""The facts of the GGUF container that reading and writing share."""

import numpy as np
from gguf import GGUFValueType as ValueType

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model

__all__ = ["MAGIC", "MAX_DIMENSIONS", "SCALARS", "VERSION", "ValueType", "alignment_of", "padded"]

MAGIC = b"GGUF"
VERSION = 3
MAX_DIMENSIONS = 4
MAX_ALIGNMENT = 1 << 21

SCALARS: dict[int, np.dtype[np.generic]] = {
    ValueType.UINT8: np.dtype("<u1"),
    ValueType.INT8: np.dtype("<i1"),
    ValueType.UINT16: np.dtype("<u2"),
    ValueType.INT16: np.dtype("<i2"),
    ValueType.UINT32: np.dtype("<u4"),
    ValueType.INT32: np.dtype("<i4"),
    ValueType.UINT64: np.dtype("<u8"),
    ValueType.INT64: np.dtype("<i8"),
    ValueType.FLOAT32: np.dtype("<f4"),
    ValueType.FLOAT64: np.dtype("<f8"),
    ValueType.BOOL: np.dtype("?"),
}


def alignment_of(model: Model) -> int:
    alignment = model.get("general.alignment", int, 32)
    if alignment.bit_count() != 1 or alignment > MAX_ALIGNMENT:
        raise InputError(f"{model.source}: general.alignment is {alignment}, not a power of two up to {MAX_ALIGNMENT}")
    return alignment


def padded(size: int, alignment: int) -> int:
    return size + -size % alignment
