"""Each block format, stated once for the encoders, the decoder and the matrix kernels.

Every format here decodes as

    weight = unit * d * (scale_step * scale - scale_zero) * level(code) - dmin * (min - min_zero)

with a `code` for each weight, a `scale` and a `min` for each sub-block, and F16 `d` and `dmin`
for each block. A field that a format does not store is 0. MXFP4's `d` is a bare exponent. Some
formats store their codes in groups, as entries and signs, which `points.pxd` spells out.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property

import numpy as np
from gguf import GGML_QUANT_SIZES
from gguf.quants import IQ4_NL, MXFP4

from ggufsmith.core.model import Type
from ggufsmith.quant.formats.lattice import GROUP, Lattice, Signs

SPAN = 256  # the kernels take this many columns at a time: one super-block, or eight small blocks


class Field(IntEnum):
    """Where each field starts among the words of the kernels' `Span` struct."""

    CODE = 0  # a byte each; the others take a word each
    SCALE = 64
    MIN = 80
    D = 96
    DMIN = 104
    ENTRY = 112
    SIGNS = 176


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
    lattice: Lattice | None = None
    unit: float = 1.0

    @property
    def scale_step(self) -> int:
        return 2 if self.lattice else 1

    @property
    def whole_sizes(self) -> tuple[int, ...]:
        """The runs of columns that must stay together when columns are reordered."""
        return (self.block, self.sub, GROUP) if self.lattice else (self.block, self.sub)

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
    def top_height(self) -> int:
        """Of the greatest level above the lowest."""
        if self.codebook or not self.top(Field.CODE):
            return max(self.codebook, default=-self.lowest) - self.lowest
        return self.top(Field.CODE)

    @cached_property
    def top_scale(self) -> int:
        return self.top(Field.SCALE)

    @cached_property
    def has_offset(self) -> bool:
        return self.top(Field.DMIN) > 0

    @cached_property
    def has_exponent(self) -> bool:
        return self.top(Field.D) == 255

    @cached_property
    def has_trits(self) -> bool:
        return self.top(Field.ENTRY) > 0 and not self.lattice

    @cached_property
    def level_table(self) -> bytes:
        """The codebook as heights above the lowest level; empty where levels are even."""
        return bytes(level - self.lowest for level in self.codebook)

    @cached_property
    def moves(self) -> bytes:
        """A span's layout as `Move` structs. Values that travel between the same two words share one."""
        counts = {Field.CODE: self.block, Field.SCALE: self.block // self.sub, Field.MIN: self.block // self.sub}
        masks: dict[tuple[int, int, int], list[int]] = defaultdict(lambda: [0, 0])
        size = self.block_bytes
        for block in range(SPAN // self.block):
            for bits in self.bits:
                for index, bit in itertools.product(range(bits.count), range(bits.width)):
                    value = block * counts.get(bits.field, 1) + bits.first + index
                    source, source_bit = divmod(8 * block * size + bits.position(index) + bit, 32)
                    width = 8 if bits.field == Field.CODE else 32
                    target, target_bit = divmod(32 * bits.field + width * value + bits.shift + bit, 32)
                    mask = masks[source, target, target_bit - source_bit]
                    mask[0] |= 1 << target_bit
                    mask[1] |= (bits.signed and bit == bits.width - 1) << target_bit
        moves = [(s, t, max(0, -up), max(0, up), *mask) for (s, t, up), mask in masks.items()]
        return np.array(moves, np.uint32).tobytes()


def _d(byte: int) -> Bits:
    return Bits(Field.D, byte, 1, 16)


def _dmin(byte: int) -> Bits:
    return Bits(Field.DMIN, byte, 1, 16)


def _codes(byte: int, count: int, width: int, run: int, shift: int = 0) -> Bits:
    return Bits(Field.CODE, byte, count, width, run, shift)


def _at(field: Field, width: int, positions: Iterable[int], shift: int = 0) -> tuple[Bits, ...]:
    """Values that start at these bits of the block."""
    return tuple(Bits(field, 0, 1, width, shift=shift, first=i, bit=bit) for i, bit in enumerate(positions))


def _fours(start: int, stride: int, step: int, count: int = 8) -> list[int]:
    """Bit positions in runs of four, `step` apart within a run."""
    return [start + stride * run + step * place for run in range(count) for place in range(4)]


def _lattice(type: Type, sub: int, top: int, unit: float, signs: Signs, *bits: Bits) -> Format:
    return Format(type, sub, -top, bits, lattice=Lattice(type, signs), unit=unit)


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
    Format(Type.MXFP4, 32, -12, (Bits(Field.D, 0, 1, 8), _codes(1, 32, 4, 16)), codebook=tuple(MXFP4.kvalues)),
    Format(Type.TQ2_0, 32, -1, (_codes(0, 256, 2, 32), _d(64))),
    Format(Type.TQ1_0, 32, -1, (Bits(Field.ENTRY, 0, 52, 8), _d(52))),
    _lattice(Type.IQ3_S, 32, 15, 1, Signs.FREE, _d(0), Bits(Field.ENTRY, 2, 64, 8),
             Bits(Field.ENTRY, 66, 64, 1, shift=8), Bits(Field.SIGNS, 74, 32, 8), Bits(Field.SCALE, 106, 8, 4)),
    _lattice(Type.IQ3_XXS, 32, 62, 1 / 4, Signs.EVEN, _d(0), Bits(Field.ENTRY, 2, 64, 8),
             *_at(Field.SIGNS, 7, _fours(528, 32, 7)), *_at(Field.SCALE, 4, range(556, 784, 32))),
    _lattice(Type.IQ2_S, 16, 43, 1 / 8, Signs.FREE, _d(0), Bits(Field.ENTRY, 2, 32, 8), Bits(Field.SIGNS, 34, 32, 8),
             Bits(Field.ENTRY, 66, 32, 2, shift=8), Bits(Field.SCALE, 74, 16, 4)),
    _lattice(Type.IQ2_XS, 16, 43, 1 / 8, Signs.EVEN, _d(0), *_at(Field.ENTRY, 9, range(16, 528, 16)),
             *_at(Field.SIGNS, 7, range(25, 528, 16)), Bits(Field.SCALE, 66, 16, 4)),
    _lattice(Type.IQ2_XXS, 32, 43, 1 / 8, Signs.EVEN, _d(0), *_at(Field.ENTRY, 8, _fours(16, 64, 8)),
             *_at(Field.SIGNS, 7, _fours(48, 64, 7)), *_at(Field.SCALE, 4, range(76, 528, 64))),
    _lattice(Type.IQ1_M, 16, 9, 1 / 8, Signs.GROUP_SHIFT, Bits(Field.ENTRY, 0, 32, 8),
             *_at(Field.ENTRY, 3, range(256, 384, 4), 8), *_at(Field.SIGNS, 1, range(259, 384, 4)),
             *_at(Field.SCALE, 3, _fours(384, 16, 3, 4)),
             *(Bits(Field.D, 48 + 2 * i, 1, 4, shift=4 * i, bit=12) for i in range(4))),
    _lattice(Type.IQ1_S, 32, 9, 1 / 8, Signs.SUB_SHIFT, _d(0), Bits(Field.ENTRY, 2, 32, 8),
             *_at(Field.ENTRY, 3, _fours(272, 16, 3), 8), *_at(Field.SCALE, 3, range(284, 400, 16)),
             *_at(Field.SIGNS, 1, _fours(287, 16, 0))),
)}
# fmt: on
