"""Weight matrices kept in memory for generation, in about as few bytes as their file has."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from ggufsmith.core.model import Bytes, Floats, Ints, Tensor, Type, row_bytes
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.formats.table import FORMATS, SPAN
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.cpu.matrix import Scheme, aligned_zeros, read_rows
from ggufsmith.runtime.backends.cpu.replay import call
from ggufsmith.runtime.backends.sequences import Cache


@dataclass(frozen=True)
class Strip:
    """How the rows of one vector are stored. `stream.pxi` has the layout."""

    type: Type
    bits: int  # of a code
    sub: int  # columns that share a scale; 0 for floats
    lowest: int
    has_offset: bool
    pace: int  # bytes for each 32 columns
    halves: int  # scales and offsets in each row
    size: int  # bytes in all


@cache
def _layout(type: Type, columns: int, lanes: int) -> tuple[Strip, Scheme]:
    padded = columns + -columns % 32
    if (format := FORMATS.get(type)) is None:
        return Strip(type, 0, 0, 0, False, 0, 0, lanes * (4 + row_bytes(type, padded))), Scheme(columns, 1, SPAN)
    bits = next(bits for bits in (4, 5, 6, 8) if format.top_height < 1 << bits)
    halves = 32 // format.sub * (1 + format.has_offset)
    pace = lanes * (4 * bits + 2 * halves)
    groups = columns // 32
    size = 4 * lanes + groups * pace + groups * pace % (4 * lanes)  # whole vectors
    strip = Strip(type, bits, format.sub, format.lowest, format.has_offset, pace, groups * halves, size)
    return strip, Scheme(columns, 4, format.sub, format.block, has_offsets=True)


def _shape(tensor: Tensor) -> tuple[int, int, int]:
    strip, _ = _layout(tensor.type, tensor.columns, kernels.LANE_COUNT)
    return tensor.matrices, -(-tensor.rows // tensor.matrices // kernels.LANE_COUNT), strip.size


def resident_size(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(_shape(tensor)) for tensor in tensors)


def pack_resident(tensors: Sequence[Tensor]) -> list["Resident"]:
    """In one allocation, which the system can give large pages."""
    ends = np.cumsum([resident_size([tensor]) for tensor in tensors])
    places = np.split(aligned_zeros((int(ends[-1]),)), ends[:-1])
    return parallel_map(lambda pair: Resident.pack(*pair), zip(tensors, places, strict=True))


@dataclass(frozen=True)
class Resident:
    strip: Strip
    scheme: Scheme
    rows: int
    strips: Bytes  # (experts, strips, bytes)

    @staticmethod
    def pack(tensor: Tensor, place: Bytes) -> "Resident":
        lanes = kernels.LANE_COUNT
        height = tensor.rows // tensor.matrices
        strip, scheme = _layout(tensor.type, tensor.columns, lanes)
        strips = place.reshape(_shape(tensor))
        matrices = [tensor.select_rows(expert * height, height) for expert in range(tensor.matrices)]

        def fill(task: tuple[int, slice]) -> None:
            expert, rows = task
            part = strips[expert, rows.start // lanes : -(-rows.stop // lanes)]
            kernels.pack_strips(
                strip, FORMATS.get(tensor.type), read_rows(matrices[expert], rows), tensor.columns, part
            )

        parallel_map(fill, [(expert, rows) for expert, matrix in enumerate(matrices) for rows in matrix.row_slices()])
        return Resident(strip, scheme, height, strips)

    def __call__(self, x: Floats, expert: Ints, cache: Cache) -> Floats:
        """`expert` holds one number, which a recorded pass may change."""
        if x.shape[1] != self.scheme.columns or expert.shape != (1,):
            raise ValueError(f"{x.shape} inputs for a matrix of {self.scheme.columns} columns")
        out = np.empty((len(x), self.rows), np.float32)
        call(kernels.Streamer(self.strip, self.scheme, self.strips, expert, x, out, cache.team).run)
        return out
