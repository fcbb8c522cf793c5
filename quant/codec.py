"""Rows of one type to rows of another."""

from typing import TYPE_CHECKING, Any

import ml_dtypes
import numpy as np
from gguf import GGML_QUANT_SIZES

from ggufsmith.core.cpu import load_kernels
from ggufsmith.core.model import Bytes, Floats, Type, row_bytes
from ggufsmith.quant.formats import FORMATS, Field
from ggufsmith.quant.search import search_for

if TYPE_CHECKING:
    from ggufsmith.quant import _kernels as kernels
else:
    kernels = load_kernels("quant")

FLOAT_TYPES: dict[Type, np.dtype[Any]] = {
    Type.F32: np.dtype(np.float32),
    Type.F16: np.dtype(np.float16),
    Type.BF16: np.dtype(ml_dtypes.bfloat16),
}
SUPPORTED = frozenset(FLOAT_TYPES) | frozenset(FORMATS)

_IMPORTANCE_FLOOR = 1e-7  # of the greatest: a column that calibration never lit is still rounded with care
_LARGEST = 1e10  # no block type reaches this far, and the search's sums stay finite below it


def columns_of(data: Bytes, type: Type) -> int:
    block, size = GGML_QUANT_SIZES[type]
    if data.shape[1] % size:
        raise ValueError(f"rows of {data.shape[1]} bytes are not whole {type.name} blocks")
    return int(data.shape[1] // size * block)


def decode(data: Bytes, type: Type) -> Floats:
    """(rows, row bytes) to (rows, columns)."""
    if type in FLOAT_TYPES:
        return data.view(FLOAT_TYPES[type]).astype(np.float32, copy=False)
    out = np.empty((len(data), columns_of(data, type)), np.float32)
    kernels.decode(FORMATS[type], data, out)
    return out


def encode(values: Floats, type: Type, importance: Floats | None = None) -> Bytes:
    """(rows, columns) to (rows, row bytes). `importance` weighs each column's squared error."""
    return recode(np.ascontiguousarray(values, np.float32).view(np.uint8), Type.F32, type, importance)


def recode(data: Bytes, source: Type, target: Type, importance: Floats | None = None) -> Bytes:
    """Finite rows of one type as another. Raises OverflowError if the target cannot hold them."""
    if source == target:
        return data
    if target in FLOAT_TYPES:
        with np.errstate(over="ignore"):
            out, peak = decode(data, source).astype(FLOAT_TYPES[target], copy=False).view(np.uint8), 0.0
    elif source not in FLOAT_TYPES:
        return encode(decode(data, source), target, importance)
    else:
        columns = columns_of(data, source)
        if columns % FORMATS[target].block:
            raise ValueError(f"rows of {columns} weights are not whole {target.name} blocks")
        out = np.empty((len(data), row_bytes(target, columns)), np.uint8)
        peak = kernels.encode(search_for(target), source, data, _normalised(importance, columns), out)
    if peak > _LARGEST or not all_finite(out, target):
        raise OverflowError(f"its values are too large for {target.name}")
    return out


def _normalised(importance: Floats | None, columns: int) -> Floats:
    if importance is not None and importance.shape != (columns,):
        raise ValueError(f"the importance has the shape {importance.shape}, for {columns} columns")
    if importance is None or not (greatest := importance.max()) > 0:
        return np.ones(columns, np.float32)
    return np.maximum(importance / greatest, _IMPORTANCE_FLOOR, dtype=np.float32)


def all_finite(data: Bytes, type: Type) -> bool:
    """Whether every weight is finite, judged from the exponents of the stored floats."""
    if type in FORMATS:
        format = FORMATS[type]
        blocks = data.reshape(-1, format.block_bytes).view(np.float16)
        units = [bits.byte // 2 for bits in format.bits if bits.field in (Field.D, Field.DMIN)]
        return all_finite(blocks.take(units, axis=1).view(np.uint8), Type.F16)
    dtype = FLOAT_TYPES[type]
    signed, unsigned = f"i{dtype.itemsize}", f"u{dtype.itemsize}"
    infinities = np.array([np.inf, -np.inf], dtype).view(unsigned)
    return bool(data.view(signed).max() < infinities[0] and data.view(unsigned).max() < infinities[1])
