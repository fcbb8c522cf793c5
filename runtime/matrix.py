"""Weight matrices, repacked into the panels that one matrix kernel reads for every type."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Floats, Tensor, Type, row_bytes
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.formats import FORMATS, SPAN
from ggufsmith.runtime.isa import kernels

TOKEN_BLOCK = 132  # one task's tokens: whole tiles, and four blocks cover a chunk of 512


@dataclass(frozen=True)
class Scheme:
    """How weights and activations meet in the kernel's 32-bit words."""

    columns: int
    per_word: int  # 1 float, 2 int16 or 4 bytes
    group: int  # columns that share a weight scale
    block: int  # columns that share an activation scale
    rounds_to_bytes: bool  # activations get 8 bits, as llama.cpp gives them for quantized weights

    @property
    def padded(self) -> int:
        return self.columns + -self.columns % 32

    @property
    def words(self) -> int:
        return self.padded // self.per_word

    @property
    def groups(self) -> int:
        return -(-self.padded // self.group)

    @property
    def depth(self) -> int:
        """Words in a panel's row: the weights, then any scales, then any offsets."""
        return self.words + self.groups * (self.per_word // 2)


@cache
def scheme_for(type: Type, columns: int, exact: bool = False) -> Scheme:
    """F16 and BF16 go through scaled int16, which is twice as fast as F32 and finer than BF16."""
    if (format := FORMATS.get(type)) is None:
        return Scheme(columns, 1 if exact else 2, SPAN, SPAN, False)
    if format.codebook or format.top_code > 31:
        return Scheme(columns, 2, format.block, format.block, True)
    # Half of a group's products are summed in 16 bits.
    group = format.sub if format.top_code * 127 * format.sub // 2 < 1 << 15 else format.sub // 2
    return Scheme(columns, 4, group, format.block, True)


@dataclass(frozen=True)
class Matrix:
    scheme: Scheme
    rows: int
    panels: NDArray[np.uint32]  # (panels, depth, rows in a panel)

    @staticmethod
    def pack(tensor: Tensor, exact: bool = True) -> "Matrix":
        """F32 weights multiply in F32 if `exact`, and otherwise as the 16-bit floats do."""
        scheme, height = scheme_for(tensor.type, tensor.columns, exact and tensor.type == Type.F32), kernels.PANEL_ROWS
        panels = _aligned((-(-tensor.rows // height), scheme.depth, height))

        def fill(rows: slice) -> None:
            data = tensor.read(rows)
            if data.shape != (rows.stop - rows.start, row_bytes(tensor.type, tensor.columns)):
                raise ValueError(f"a {tensor.shape} tensor gave bytes of shape {data.shape}")
            part = panels[rows.start // height : -(-rows.stop // height)]
            kernels.pack(scheme, tensor.type, FORMATS.get(tensor.type), data, part)

        parallel_map(fill, tensor.row_slices())
        return Matrix(scheme, tensor.rows, panels)

    def __call__(self, x: Floats) -> Floats:
        """(tokens, columns) to (tokens, rows)."""
        out = np.empty((len(x), self.rows), np.float32)
        parallel_map(lambda part: self._multiply(x[part], out[part], self.rows, False), slices(len(x), TOKEN_BLOCK))
        return out

    def add_product(self, x: Floats, out: Floats, rows: int) -> None:
        """Add the product with the first `rows` rows to as many columns of `out`, on this thread."""
        self._multiply(x, out, rows, True)

    def _multiply(self, x: Floats, out: Floats, rows: int, add: bool) -> None:
        if x.shape != (len(out), self.scheme.columns) or rows > min(self.rows, out.shape[1]):
            raise ValueError(f"{x.shape} inputs and {out.shape} outputs for a {self.rows, self.scheme.columns} matrix")
        kernels.multiply(self.scheme, self.panels, x, out, rows, add)


def _aligned(shape: tuple[int, ...]) -> NDArray[np.uint32]:
    count = math.prod(shape)
    words = np.empty(count + 16, np.uint32)
    start = -words.ctypes.data % 64 // 4
    return words[start : start + count].reshape(shape)
