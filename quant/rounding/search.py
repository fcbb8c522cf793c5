"""What the encoder tries for each format: the tables that steer `search.pxi` and `lattice.pxi`."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from ggufsmith.core.model import Type
from ggufsmith.quant.formats.lattice import Lattice
from ggufsmith.quant.formats.table import FORMATS, Format
from ggufsmith.quant.rounding.circuit import Circuit, circuit_for


@dataclass(frozen=True)
class Grid:
    low: int
    high: int
    candidates: bytes  # (n, 2) float32, n even
    has_offset: bool = False
    offset_can_rise: bool = False  # above zero
    level_table: bytes = b""
    thresholds: bytes = b""  # the level below each level; for 4-bit floats, the code of each magnitude
    curve: tuple[float, ...] = (0, 0, 0, 0)  # a cubic from height to the code of the level above
    is_float4: bool = False


@dataclass(frozen=True)
class PointSearch:
    lattice: Lattice
    circuit: Circuit
    heights: bytes  # of the levels above the first
    guesses: bytes  # float32: the top level, over the geometric mean of a sub-block's peak and its RMS


@dataclass(frozen=True)
class Search:
    format: Format
    codes: Grid
    multiples: Grid  # of `d` and `dmin`, in a super-block
    points: PointSearch | None
    favour: float = 0.0  # for large weights, in plain rounding
    restored: float = 0.0  # the share of the lost gain that a super-block's units then make up


# Each candidate rounds a sub-block once, and its scale is then fitted by least squares. They were
# chosen greedily, for the least imatrix-weighted error on a sample of Granite's weights.

# Without an offset: the level on which the weight of greatest magnitude lands.
_IQ4_PEAKS = (-127, 120, -139, -108, 109, 91)
_PEAKS = {
    Type.Q3_K: (-4, -5.2, -3.2, -4.4),
    Type.Q4_0: (-8, -9.2, -7, -8.4, 6.1, -8.8),
    Type.Q5_0: (-16, -15, -17, -14, -13, -16.4),
    Type.Q6_K: (-32, -29, -30.8, -26, -30, -28),
    Type.Q8_0: (-128, -127),  # only under GPTQ
    Type.IQ4_NL: _IQ4_PEAKS,
    Type.IQ4_XS: _IQ4_PEAKS,
    Type.MXFP4: (12, 8),  # only under GPTQ
    Type.TQ1_0: (1, 2.4),
    Type.TQ2_0: (1, 2.4),
}
# With one: the levels on which the least and the greatest weight land.
_ENDS = {
    Type.Q2_K: ((0, 3), (-0.75, 3.5), (-0.25, 4), (-0.75, 3)),
    Type.Q4_K: ((0, 15), (-0.5, 14.75), (0.25, 15.5), (0, 14), (-0.5, 15.5), (0.75, 14)),
    Type.Q5_K: ((0, 31), (0, 30), (-0.75, 31), (0.25, 31.5), (0.75, 30), (-0.75, 31.75)),
    Type.Q4_1: ((0, 15), (0.25, 15.5), (-0.5, 15), (1, 15), (-0.25, 15.5), (0.75, 14), (-0.5, 14.75), (-0.75, 15.5)),
    Type.Q5_1: ((0, 31), (0.75, 31.25), (1, 30), (-0.5, 31), (0, 31.5), (1, 30.75), (0.25, 30.25), (-1, 31)),
}
# A least-squares fit shrinks weights by its own squared error, 7% in Q2_K. Unlike noise, that adds up over a sum
# of products and from matrix to matrix, so it pays to give up a little of the error for less of it.
_AGAINST_SHRINKING = dict.fromkeys((Type.Q2_K, Type.Q3_K), (0.5, 0.4))
# Lattices: the guesses of a `PointSearch`.
_POINTS = {
    Type.IQ3_S: (1.4, 1.7),
    Type.IQ3_XXS: (1.4, 1.7),
    Type.IQ2_S: (1.1, 1.4),
    Type.IQ2_XS: (1.1, 1.4),
    Type.IQ2_XXS: (1.1, 1.4),
    Type.IQ1_M: (0.6, 0.8, 1.0, 1.3),
    Type.IQ1_S: (0.6, 0.8, 1.0, 1.3),
}


def _peaks(levels: tuple[float, ...]) -> bytes:
    return np.array([(0, level) for level in levels], np.float32).tobytes()


@cache
def search_for(type: Type) -> Search:
    format = FORMATS[type]
    heights = format.level_table
    if lattice := format.lattice:
        heights = bytes(level - lattice.levels[0] for level in lattice.levels).ljust(16, b"\0")
        points = PointSearch(lattice, circuit_for(lattice), heights, np.array(_POINTS[type], np.float32).tobytes())
        return Search(format, Grid(0, 0, b""), Grid(0, 0, b""), points)
    codes = Grid(
        format.lowest,
        1 if format.lowest == -1 else format.lowest + format.top_height,  # TQ2_0 could store a 2, and never does
        np.array(_ENDS[type], np.float32).tobytes() if format.has_offset else _peaks(_PEAKS[type]),
        has_offset=format.has_offset,
        offset_can_rise=format.block == format.sub,
    )
    if format.has_exponent:
        magnitudes = np.searchsorted(format.codebook[:8], range(16)).astype(np.uint8)
        codes = replace(codes, thresholds=magnitudes.tobytes(), is_float4=True)
    elif heights:
        codes = replace(codes, level_table=heights, thresholds=heights[:1] + heights[:-1], curve=_curve(heights))
    low = -format.scale_zero
    high = format.top_scale - format.scale_zero
    end = low or high
    multiples = Grid(low, high, _peaks(tuple(end + step / 4 for step in range(-3, 3))))
    return Search(format, codes, multiples, None, *_AGAINST_SHRINKING.get(type, ()))


def _curve(heights: bytes) -> tuple[float, ...]:
    """Truncated, the cubic gives a code from 1 up that is the nearest one or the one above it."""
    last = len(heights) - 1
    targets = np.clip(np.arange(last + 1) + 1.0, 1.3, last + 0.7)
    return tuple(np.polyfit(list(heights), targets, 3))
