"""Weight matrices, repacked into the panels that one matrix kernel reads for every type."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Bytes, Floats, Tensor, Type, row_bytes
from ggufsmith.core.threads import parallel_map, slices, thread_count
from ggufsmith.quant.formats.table import FORMATS, SPAN
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.operations import Precision

TOKEN_BLOCK = 132  # one task's tokens: whole tiles, and four blocks cover a chunk of 512
_LEAST_BAND = 512  # rows, since each band rounds the tokens anew


@dataclass(frozen=True)
class Scheme:
    """How weights and activations meet in the kernel's 32-bit words."""

    columns: int
    per_word: int  # 1 float, 2 int16 or 4 bytes
    group: int  # columns that share a weight scale
    block: int = 0  # columns of activations that are rounded to 8 bits together, as llama.cpp does; 0 for none
    centre: int = 0  # the level that a byte of 0 stands for
    has_offsets: bool = False
    groups_per_block: int = 0  # where their scales are taken as whole multiples of one unit

    @property
    def padded(self) -> int:
        return self.columns + -self.columns % (self.group if self.per_word == 4 and not self.block else 32)

    @property
    def words(self) -> int:
        return self.padded // self.per_word

    @property
    def groups(self) -> int:
        return -(-self.padded // self.group)

    @property
    def depth(self) -> int:
        """Words in a panel's row: the weights, then any scales, then any offsets."""
        units = self.groups // self.groups_per_block if self.groups_per_block else 0
        return self.words + self.groups * (self.per_word // 2 + self.has_offsets) + units


def scheme_for(type: Type, columns: int, precision: Precision) -> Scheme:
    """What bytes cannot hold goes through scaled int16, which is faster than F32 and finer than BF16."""
    if (format := FORMATS.get(type)) is None:
        if precision == Precision.ROUGH:
            return Scheme(columns, 4, kernels.ROUGH_COLUMNS)
        return Scheme(columns, 1 if precision == Precision.EXACT and type == Type.F32 else 2, SPAN)
    centre = (format.top_height + 1) // 2 * format.has_offset
    if kernels.SUMS_ARE_WIDE:
        return Scheme(columns, 4, format.sub, format.block, centre, format.has_offset)
    reach = max(centre - format.lowest, format.lowest + format.top_height - centre)
    for group in (format.sub, 8):
        if reach * 127 * group // 2 < 1 << 15 and reach <= 64:  # half of a group's products are summed in 16 bits
            return Scheme(
                columns, 4, group, format.block, centre, format.has_offset, SPAN // group * (format.block == SPAN)
            )
    return Scheme(columns, 2, SPAN, format.block)


@dataclass(frozen=True)
class Matrix:
    scheme: Scheme
    rows: int
    panels: NDArray[np.uint32]  # (panels, depth, rows in a panel)

    def __call__(self, x: Floats) -> Floats:
        out = new_floats(len(x), self.rows)
        blocks = slices(len(x), TOKEN_BLOCK)
        bands = slices(self.rows, self._band(len(blocks)))
        parallel_map(lambda task: self._multiply(x[task[0]], out[task[0]], task[1], False), product(blocks, bands))
        return out

    def add_product(self, x: Floats, out: Floats, rows: slice) -> None:
        """Adds the product with these rows, which start a panel, to the same columns of `out`, on this thread."""
        self._multiply(x, out, rows, True)

    def _band(self, blocks: int) -> int:
        """One task's rows. A few blocks of tokens would leave threads idle, so those share out the rows too."""
        threads = thread_count()
        parts = 1 if blocks >= 2 * threads else threads // math.gcd(threads, blocks)
        return whole_panels(max(_LEAST_BAND, -(-self.rows // parts)))

    def _multiply(self, x: Floats, out: Floats, rows: slice, add: bool) -> None:
        if x.shape != (len(out), self.scheme.columns) or rows.stop > min(self.rows, out.shape[1]):
            raise ValueError(f"{x.shape} inputs and {out.shape} outputs for a {self.rows, self.scheme.columns} matrix")
        kernels.multiply(self.scheme, self.panels, x, out, rows.start, rows.stop, add)


def pack(tensor: Tensor, precision: Precision = Precision.EXACT) -> Matrix:
    scheme = scheme_for(tensor.type, tensor.columns, precision)
    height = kernels.PANEL_ROWS
    panels = _aligned(np.empty, (-(-tensor.rows // height), scheme.depth, 4 * height)).view(np.uint32)

    def fill(rows: slice) -> None:
        part = panels[rows.start // height : -(-rows.stop // height)]
        kernels.pack(scheme, tensor.type, FORMATS.get(tensor.type), read_rows(tensor, rows), part)

    parallel_map(fill, tensor.row_slices())
    return Matrix(scheme, tensor.rows, panels)


def read_rows(tensor: Tensor, rows: slice) -> Bytes:
    data = tensor.read(rows)
    if data.shape != (rows.stop - rows.start, row_bytes(tensor.type, tensor.columns)):
        raise ValueError(f"a {tensor.shape} tensor gave bytes of shape {data.shape}")
    return data


def _aligned(allocate: Callable[[int, type[np.uint8]], Bytes], shape: tuple[int, ...]) -> Bytes:
    data = allocate((count := math.prod(shape)) + 64, np.uint8)
    return data[-data.ctypes.data % 64 :][:count].reshape(shape)


aligned_zeros = partial(_aligned, np.zeros)


def aligned_floats(*shape: int) -> Floats:
    """Zeros."""
    return aligned_zeros((*shape[:-1], 4 * shape[-1])).view(np.float32)


def whole_panels(count: int) -> int:
    return count + -count % kernels.PANEL_ROWS
