"""MXFP4 weights, moved into GGUF's blocks without changing a value."""

import numpy as np

from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Bytes, Tensor, Type

_BLOCK = 32  # weights that share an exponent
_CODE_BYTES = _BLOCK // 2


def take_mxfp4(checkpoint: Checkpoint, name: str, *shape: int) -> Tensor:
    """From the codes in `name`_blocks and the exponents in `name`_scales.

    Byte j of a block holds codes 2j and 2j + 1 in the source, and codes j and j + 16 in GGUF, low half first.
    """
    blocks, rest = divmod(shape[-1], _BLOCK)
    if rest:
        raise InputError(f"{checkpoint.source}: the rows of {name}, of {shape[-1]} weights, are not whole MXFP4 blocks")
    codes = checkpoint.take_packed(f"{name}_blocks", *shape[:-1], blocks, _CODE_BYTES)
    exponents = checkpoint.take_packed(f"{name}_scales", *shape[:-1], blocks)

    def read(rows: slice) -> Bytes:
        pairs = codes.read(slice(rows.start * blocks, rows.stop * blocks))
        early, late = np.hsplit(pairs, 2)
        out = np.empty((len(pairs), 1 + _CODE_BYTES), np.uint8)
        out[:, 0] = exponents.read(rows).ravel()
        out[:, 1::2] = (early & 0x0F) | (late << 4)
        out[:, 2::2] = (early >> 4) | (late & 0xF0)
        return out.reshape(rows.stop - rows.start, -1)

    return Tensor(shape, Type.MXFP4, read)
