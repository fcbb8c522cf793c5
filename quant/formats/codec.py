"""Rows of one type to rows of another."""

import numpy as np
from gguf import GGML_QUANT_SIZES
from numpy.typing import NDArray

from ggufsmith.core.model import Bytes, Floats, Type, row_bytes
from ggufsmith.quant.formats.table import FORMATS, Field, Format
from ggufsmith.quant.isa import kernels
from ggufsmith.quant.rounding.search import search_for

FLOAT_TYPES = {Type.F32: 0x7F800000, Type.F16: 0x7C00, Type.BF16: 0x7F80}  # with the bits of infinity
INTEGER_TYPES = frozenset({Type.I8, Type.I16, Type.I32, Type.I64})  # tables of some architectures, only ever copied
SUPPORTED = frozenset(FLOAT_TYPES) | frozenset(FORMATS)

_IMPORTANCE_FLOOR = 1e-7  # of the greatest: a column that calibration never lit is still rounded with care
_TOP_EXPONENT = 252  # of MXFP4: twelve times the next power of two is infinite
_LARGEST = 1e10  # no block type reaches this far, and the search's sums stay finite below it


def columns_of(data: Bytes, type: Type) -> int:
    block, size = GGML_QUANT_SIZES[type]
    if data.shape[1] % size:
        raise ValueError(f"rows of {data.shape[1]} bytes are not whole {type.name} blocks")
    return int(data.shape[1] // size * block)


def decode(data: Bytes, type: Type) -> Floats:
    """(rows, row bytes) to (rows, columns)."""
    if type == Type.F32:
        return data.view(np.float32)
    out = np.empty((len(data), columns_of(data, type)), np.float32)
    if type in FLOAT_TYPES:
        kernels.cast(data.reshape(-1), type, out.view(np.uint8).reshape(-1), Type.F32)
    else:
        kernels.decode(FORMATS[type], data, out)
    return out


def encode(values: Floats, type: Type, importance: Floats | None = None) -> Bytes:
    """(rows, columns) to (rows, row bytes). `importance` weighs each column's squared error."""
    return recode(np.ascontiguousarray(values, np.float32).view(np.uint8), Type.F32, type, importance)


def recode(data: Bytes, source: Type, target: Type, importance: Floats | None = None) -> Bytes:
    """Finite rows of one type as another. Raises OverflowError if the target cannot hold them."""
    if source == target:
        return data
    if source not in FLOAT_TYPES:
        return encode(decode(data, source), target, importance)
    columns = columns_of(data, source)
    peak = 0.0
    if columns % GGML_QUANT_SIZES[target][0]:
        raise ValueError(f"rows of {columns} weights are not whole {target.name} blocks")
    out = np.empty((len(data), row_bytes(target, columns)), np.uint8)
    if target in FLOAT_TYPES:
        kernels.cast(data.reshape(-1), source, out.reshape(-1), target)
    else:
        peak = kernels.encode(search_for(target), source, data, _normalised(importance, columns), out)
    require_in_range(out, target, peak)
    return out


def require_in_range(encoded: Bytes, type: Type, peak: float) -> None:
    """`peak` is the greatest magnitude that went into a block type."""
    if not (peak <= _LARGEST and all_finite(encoded, type)):
        raise OverflowError(f"its values are too large for {type.name}")


def _normalised(importance: Floats | None, columns: int) -> Floats:
    if importance is not None and importance.shape != (columns,):
        raise ValueError(f"the importance has the shape {importance.shape}, for {columns} columns")
    if importance is None or not (greatest := importance.max()) > 0:
        return np.ones(columns, np.float32)
    return np.asarray(np.maximum(importance / greatest, _IMPORTANCE_FLOOR), np.float32)


def all_finite(data: Bytes, type: Type) -> bool:
    """Whether every weight is finite, judged from the exponents of the stored floats."""
    if type in FORMATS:
        format = FORMATS[type]
        if format.has_exponent:
            return int(_units(data, format, Field.D).max()) <= _TOP_EXPONENT
        fields = (Field.D, Field.DMIN) if format.has_offset else (Field.D,)
        return all(all_finite(_units(data, format, field).view(np.uint8), Type.F16) for field in fields)
    size = row_bytes(type, 1)
    infinity = FLOAT_TYPES[type]
    most_positive = int(data.view(f"i{size}").max())
    most_negative = int(data.view(f"u{size}").max())
    return most_positive < infinity and most_negative < infinity | 1 << 8 * size - 1


def _units(data: Bytes, format: Format, field: Field) -> NDArray[np.uint16]:
    """Every block's `d` or `dmin`, as stored."""
    blocks = data.reshape(-1, format.block_bytes)
    units = np.zeros(len(blocks), np.uint16)
    for bits in format.bits:
        if bits.field == field:
            stored = blocks[:, bits.byte : bits.byte + 2].view(np.uint16)[:, 0]
            units |= (stored >> bits.bit & (1 << bits.width) - 1) << bits.shift
    return units
