"""How far a rounded matrix may lie from its source. Tuning keeps within this, and the weights check demands it.

Two figures are bounded, for each row and for the whole matrix. The *error* is |q - w| / |w|. The *gain* is
q·w / w·w, which noise leaves near 1, and which a row that is scaled, zeroed or out of place does not.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Bytes, Floats, Type
from ggufsmith.quant.formats.codec import decode, encode, recode
from ggufsmith.quant.formats.table import FORMATS, SPAN

Sums = NDArray[np.float64]  # (3, rows): w·w, (q - w)·(q - w) and (q - w)·w

_F32_ERROR = 5e-5  # another converter's order of arithmetic
_TERNARY_ERROR = 0.8  # llama-quantize takes the largest weight for the scale
_LONE_WEIGHT = 0.6  # IQ2_XXS has no zero, so the best fit of one weight in a block of 32 keeps only 0.48 of it
_WIDEST_GAIN = 0.7  # well short of 1, where a zeroed row is
_LEAST_HALF = 6e-8
_PEAK = 10  # times the mean size of a row's first weights
_SAMPLE = 128  # of those


@cache
def nominal_error(type: Type) -> float:
    """Of normally distributed weights."""
    weights = np.random.default_rng(0).standard_normal((16, SPAN), np.float32)
    error = np.linalg.norm(decode(encode(weights, type), type) - weights) / np.linalg.norm(weights)
    return max(round(float(error), 5), _F32_ERROR)


@dataclass(frozen=True)
class Correction:
    """The most that tuning may move a matrix, and one row of it, as a share of its length."""

    matrix: float
    row: float

    @staticmethod
    def among(types: Iterable[Type]) -> "Correction":
        """It makes up for other tensors' errors, so it follows a file's coarsest type."""
        coarsest = max(map(nominal_error, set(types)))
        return Correction(min(0.35, 2 * coarsest), min(0.5, 5 * coarsest))

    def bounding(self, moved: NDArray[np.float64], own: NDArray[np.float64]) -> Floats:
        """The factor that holds each row's move within it, from the lengths of the moves and of the rows."""
        factors = np.minimum(1, self.row * own / np.maximum(moved, 1e-300))
        factors *= min(1, self.matrix * np.linalg.norm(own) / max(np.linalg.norm(factors * moved), 1e-300))
        return np.asarray(factors, np.float32)


UNBOUNDED = Correction(0.6, math.inf)  # as version 0.3.0 tuned


@dataclass(frozen=True)
class Limits:
    error: float
    gain: float  # its distance from 1
    floor: float  # the error of one weight that is always allowed, since scales are stored in F16

    def exceeded(self, sums: Sums, columns: int) -> NDArray[np.bool_]:
        length = np.sqrt(sums[0])
        slack = self.floor * math.sqrt(columns)
        near: NDArray[np.bool_] = np.sqrt(sums[1]) <= np.maximum(self.error * np.maximum(length, 1e-300), slack)
        in_line: NDArray[np.bool_] = np.abs(sums[2]) <= np.maximum(self.gain * length, slack) * length
        return ~(near & in_line)


@dataclass(frozen=True)
class Tolerance:
    matrix: Limits
    row: Limits

    @staticmethod
    def of(type: Type, correction: Correction | None) -> "Tolerance":
        """Without a correction, it is for plain rounding, ours or llama-quantize's, under any imatrix."""
        unit = _TERNARY_ERROR if type in (Type.TQ1_0, Type.TQ2_0) else nominal_error(type)
        floor = _floor(type)
        row_error = min(8 * unit, 0.3 + 2.5 * unit)
        shrinking = min(0.9, 2 * unit**2)  # least squares loses the square of its error, which tells below 2 bits
        matrix_gain = max(0.7 * unit, shrinking)
        if correction is None:
            row_gain = max(min(0.5, 3 * unit), shrinking, _LONE_WEIGHT * (type == Type.IQ2_XXS))
            return Tolerance(Limits(1.8 * unit, matrix_gain, floor), Limits(row_error, row_gain, floor))
        # GPTQ lowers the outputs' error, and raises the weights' own.
        matrix = Limits(math.hypot(2.5 * unit, correction.matrix), matrix_gain + correction.matrix / 3, floor)
        row_gain = max(min(_WIDEST_GAIN, 3 * unit + correction.row / 2), shrinking)
        return Tolerance(matrix, Limits(math.hypot(1.3 * row_error, correction.row), row_gain, floor))

    def stray_rows(self, sums: Sums, columns: int) -> NDArray[np.bool_]:
        return self.row.exceeded(sums, columns)

    def is_stray(self, sums: Sums, columns: int) -> bool:
        return bool(self.matrix.exceeded(sums.sum(axis=1, keepdims=True), columns * sums.shape[1])[0])


def guided(data: Bytes, source: Type, target: Type, importance: Floats) -> Bytes:
    """Rounds under an imatrix, which can give up a large weight in a column that its text hardly used.

    A row that strays so is rounded again with no column below the median, and failing that with all alike.
    """
    rounded = recode(data, source, target, importance)
    if target not in FORMATS or target == source:
        return rounded
    if not (rows := _peaked_rows(data, source)).size:
        return rounded
    values = decode(data[rows], source)
    tried = rounded[rows]
    tolerance = Tolerance.of(target, None)
    for flatter in (np.maximum(importance, np.median(importance)), None):
        if not (is_stray := tolerance.stray_rows(row_sums(decode(tried, target), values), values.shape[1])).any():
            break
        rows = rows[is_stray]
        values = values[is_stray]
        rounded[rows] = tried = encode(values, target, flatter)
    return rounded


def _peaked_rows(data: Bytes, type: Type) -> NDArray[np.intp]:
    """Those with a weight so large that losing it would tell. Without their signs, floats sort as their bits do."""
    if type in FORMATS:
        data = decode(data, type).view(np.uint8)
        type = Type.F32
    bits: NDArray[Any] = data.view(np.uint32 if type == Type.F32 else np.uint16)
    peaks = decode(((bits << 1).max(axis=1, keepdims=True) >> 1).view(np.uint8), type)[:, 0]
    sample = decode(np.ascontiguousarray(bits[:, :_SAMPLE]).view(np.uint8), type)
    with np.errstate(all="ignore"):
        return np.flatnonzero(peaks > _PEAK * np.abs(sample).mean(axis=1))


def row_sums(rounded: Floats, source: Floats) -> Sums:
    error = rounded - source
    with np.errstate(all="ignore"):
        return np.array(
            [np.einsum("ij,ij->i", *pair) for pair in ((source, source), (error, error), (error, source))], float
        )


def _floor(type: Type) -> float:
    if (format := FORMATS.get(type)) is None:
        return _LEAST_HALF
    return _LEAST_HALF * max(4, format.unit * format.scale_step * (format.top_scale + 1) * format.top_height / 8)
