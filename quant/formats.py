"""Each block format, stated once for the encoders, the decoder and the matrix kernels.

Every format here decodes as

    weight = d * (scale - scale_zero) * level(code) - dmin * (min - min_zero)

with a `code` for each weight, a `scale` and a `min` for each sub-block, and F16 `d` and `dmin`
for each block. A field that a format does not store is 0.
"""

from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf.quants import IQ4_NL

from ggufsmith.core.model import Type

SPAN = 256  # the kernels take this many columns at a time: one super-block, or eight small blocks


class Field(IntEnum):
    """Where each field starts among the words of the kernels' `Span` struct."""

    CODE = 0  # a byte each; the others take a word each
    SCALE = 64
    MIN = 80
    D = 96
    DMIN = 104


@dataclass(frozen=True)
class Bits:
    """Bits `shift` and up of `count` values of a field, stored from `byte` on.

    `run` values in a row take the same bits of successive bytes. The next run takes the next bits
    up in those bytes, until the bytes are full.
    """

    field: Field
    byte: int
    count: int
    width: int
    run: int = 1
    shift: int = 0
    first: int = 0  # the first value's index in the field
    bit: int = 0  # where the first run starts in its bytes
    signed: bool = False  # two's complement, which the kernels see biased

    def position(self, index: int) -> int:
        """The bit of the block at which a value starts."""
        group, within = divmod(index, self.run)
        full, place = divmod(group, max(1, 8 // self.width))
        return 8 * (self.byte + full * self.run + within) + self.bit + place * self.width


@dataclass(frozen=True)
class Format:
    type: Type
    sub: int  # weights in a sub-block
    lowest: int  # the level of code 0
    bits: tuple[Bits, ...]
    scale_zero: int = -1
    min_zero: int = 0
    codebook: tuple[int, ...] = ()  # the levels, where they are not evenly spaced

    @property
    def block(self) -> int:
        return GGML_QUANT_SIZES[self.type][0]

    @property
    def block_bytes(self) -> int:
        return GGML_QUANT_SIZES[self.type][1]

    def top(self, field: Field) -> int:
        """The largest value that a field stores."""
        return (1 << max((b.shift + b.width for b in self.bits if b.field == field), default=0)) - 1

    @cached_property
    def top_code(self) -> int:
        return self.top(Field.CODE)

    @cached_property
    def top_scale(self) -> int:
        return self.top(Field.SCALE)

    @cached_property
    def has_offset(self) -> bool:
        return self.top(Field.DMIN) > 0

    @cached_property
    def level_table(self) -> bytes:
        """The codebook as heights above the lowest level; empty where levels are even."""
        return bytes(level - self.lowest for level in self.codebook)

    @cached_property
    def moves(self) -> bytes:
        """A span's layout as `Move` structs. Values that travel between the same two words share one."""
        counts = {Field.CODE: self.block, Field.SCALE: self.block // self.sub, Field.MIN: self.block // self.sub}
        masks: dict[tuple[int, int, int], list[int]] = defaultdict(lambda: [0, 0])
        for block in range(SPAN // self.block):
            for bits in self.bits:
                for index in range(bits.count):
                    value = block * counts.get(bits.field, 1) + bits.first + index
                    source, source_bit = divmod(8 * block * self.block_bytes + bits.position(index), 32)
                    size = 8 if bits.field == Field.CODE else 32
                    target, target_bit = divmod(32 * bits.field + size * value + bits.shift, 32)
                    mask = masks[source, target, target_bit - source_bit]
                    mask[0] |= (1 << bits.width) - 1 << target_bit
                    mask[1] |= bits.signed << target_bit + bits.width - 1
        moves = [(s, t, max(0, -up), max(0, up), *mask) for (s, t, up), mask in masks.items()]
        return np.array(moves, np.uint32).tobytes()


def _d(byte: int) -> Bits:
    return Bits(Field.D, byte, 1, 16)


def _dmin(byte: int) -> Bits:
    return Bits(Field.DMIN, byte, 1, 16)


def _codes(byte: int, count: int, width: int, run: int, shift: int = 0) -> Bits:
    return Bits(Field.CODE, byte, count, width, run, shift)


# Q4_K and Q5_K: the last four 6-bit scales and mins keep their top bits above the first four.
_K_HEADER = (
    _d(0),
    _dmin(2),
    Bits(Field.SCALE, 4, 4, 6),
    Bits(Field.MIN, 8, 4, 6),
    Bits(Field.SCALE, 12, 4, 4, run=4, first=4),
    Bits(Field.MIN, 12, 4, 4, run=4, first=4, bit=4),
    Bits(Field.SCALE, 4, 4, 2, run=4, first=4, bit=6, shift=4),
    Bits(Field.MIN, 8, 4, 2, run=4, first=4, bit=6, shift=4),
)
_Q2_K_SCALES = (Bits(Field.SCALE, 0, 16, 4, run=16), Bits(Field.MIN, 0, 16, 4, run=16, bit=4))
_Q3_K_SCALES = (Bits(Field.SCALE, 96, 16, 4, run=8), Bits(Field.SCALE, 104, 16, 2, run=4, shift=4))
_Q6_K_SCALES = Bits(Field.SCALE, 192, 16, 8, signed=True)
_IQ4_SCALES = (Bits(Field.SCALE, 2, 8, 2, shift=4), Bits(Field.SCALE, 4, 8, 4))
_IQ4_LEVELS = tuple(IQ4_NL.kvalues)

# fmt: off
FORMATS = {format.type: format for format in (
    Format(Type.Q4_0, 32, -8, (_d(0), _codes(2, 32, 4, 16))),
    Format(Type.Q4_1, 32, 0, (_d(0), _dmin(2), _codes(4, 32, 4, 16)), min_zero=1),
    Format(Type.Q5_0, 32, -16, (_d(0), _codes(2, 32, 1, 1, 4), _codes(6, 32, 4, 16))),
    Format(Type.Q5_1, 32, 0, (_d(0), _dmin(2), _codes(4, 32, 1, 1, 4), _codes(8, 32, 4, 16)), min_zero=1),
    Format(Type.Q8_0, 32, -128, (_d(0), Bits(Field.CODE, 2, 32, 8, signed=True))),
    Format(Type.Q2_K, 16, 0, (*_Q2_K_SCALES, _codes(16, 256, 2, 32), _d(80), _dmin(82)), 0),
    Format(Type.Q3_K, 16, -4, (_codes(0, 256, 1, 32, 2), _codes(32, 256, 2, 32), *_Q3_K_SCALES, _d(108)), 32),
    Format(Type.Q4_K, 32, 0, (*_K_HEADER, _codes(16, 256, 4, 32)), 0),
    Format(Type.Q5_K, 32, 0, (*_K_HEADER, _codes(16, 256, 1, 32, 4), _codes(48, 256, 4, 32)), 0),
    Format(Type.Q6_K, 16, -32, (_codes(0, 256, 4, 64), _codes(128, 256, 2, 32, 4), _Q6_K_SCALES, _d(208)), 128),
    Format(Type.IQ4_NL, 32, -127, (_d(0), _codes(2, 32, 4, 16)), codebook=_IQ4_LEVELS),
    Format(Type.IQ4_XS, 32, -127, (_d(0), *_IQ4_SCALES, _codes(8, 256, 4, 16)), 32, codebook=_IQ4_LEVELS),
)}
# fmt: on
