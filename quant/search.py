"""What the encoder tries for each format: the tables that steer `search.pxi`."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import numpy as np

from ggufsmith.core.model import Type
from ggufsmith.quant.formats import FORMATS, Format

# A candidate says on which (fractional) levels the two ends of a sub-block's range land, as
# distances outside the grid: a positive one clips that end, and a negative one leaves room.
Reach = tuple[float, float]


@dataclass(frozen=True)
class Grid:
    low: int
    high: int
    candidates: bytes  # (n, 2) float32, n even
    refinements: int = 0
    has_offset: bool = False
    offset_can_rise: bool = False  # above zero
    level_table: bytes = b""
    thresholds: bytes = b""  # the level below each level
    curve: tuple[float, ...] = (0, 0, 0, 0)  # a cubic from height to the code of the level above


@dataclass(frozen=True)
class Search:
    format: Format
    codes: Grid
    multiples: Grid  # of `d` and `dmin`, in a super-block
    emphasis: float  # how much more large weights count


def _pack(candidates: Iterable[tuple[float, float]]) -> bytes:
    return np.array(list(candidates), np.float32).tobytes()


def _peaks(*ranges: tuple[float, float, int]) -> bytes:
    """Candidates without an offset: 0 stays at 0, and the peak lands on each of these levels."""
    return _pack((0, peak) for start, stop, count in ranges for peak in np.linspace(start, stop, count))


def _ends(top: int, reaches: Iterable[float], other: Iterable[float]) -> bytes:
    """Candidates with an offset: the two ends land this far outside the grid."""
    return _pack((-below, top + above) for below, above in itertools.product(reaches, other))


_CANDIDATES = {
    Type.Q4_0: _peaks((-9.2, -6.8, 9), (6.2, 7.4, 3)),
    Type.Q4_1: _ends(15, (-0.5, 0, 0.5), (-0.75, -0.35, 0, 0.45)),
    Type.Q5_0: _peaks((-17.2, -14.2, 11), (14.2, 15.2, 3)),
    Type.Q5_1: _ends(31, (-0.5, 0, 0.5), (-0.75, -0.35, 0, 0.45)),
    Type.Q8_0: b"",
    Type.Q2_K: _ends(3, (-0.3, 0, 0.5), (-0.3, 0, 0.35, 0.8)),
    Type.Q3_K: _peaks((-5, -3, 7), (2.6, 3.6, 3)),
    Type.Q4_K: _ends(15, (-0.5, 0, 0.5), (-0.75, -0.35, 0, 0.45)),
    Type.Q5_K: _ends(31, (-0.5, 0, 0.5), (-0.75, -0.35, 0, 0.45)),
    Type.Q6_K: _peaks((-32.4, -28.8, 10)),
    Type.IQ4_NL: _peaks((-139, -109, 6), (101, 125, 4)),
    Type.IQ4_XS: _peaks((-139, -109, 6), (101, 125, 4)),
}


@cache
def search_for(type: Type) -> Search:
    format = FORMATS[type]
    heights = format.level_table
    codes = Grid(
        format.lowest,
        format.lowest + (heights[-1] if heights else format.top_code),
        _CANDIDATES[type],
        refinements=1,
        has_offset=format.has_offset,
        offset_can_rise=format.block == format.sub,
        level_table=heights,
        thresholds=heights[:1] + heights[:-1],
        curve=_curve(heights),
    )
    low, high = -format.scale_zero, format.top_scale - format.scale_zero
    end = low or high
    multiples = Grid(low, high, _peaks((end - 0.75, end + 0.5, 6)))
    return Search(format, codes, multiples, emphasis=0.5)


def _curve(heights: bytes) -> tuple[float, ...]:
    """Truncated, the cubic gives a code from 1 up that is the nearest one or the one above it."""
    if not heights:
        return (0, 0, 0, 0)
    last = len(heights) - 1
    targets = np.clip(np.arange(last + 1) + 1.0, 1.3, last + 0.7)
    return tuple(np.polyfit(list(heights), targets, 3))
