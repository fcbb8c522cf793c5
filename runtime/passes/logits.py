"""The output matrix, which may be too large to hold, and whose results may be too."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.core.model import Floats, Tensor
from ggufsmith.core.threads import slices, thread_count
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.choice import HOST_BACKEND
from ggufsmith.runtime.backends.cpu.arrays import by_rows
from ggufsmith.runtime.backends.cpu.matrix import TOKEN_BLOCK
from ggufsmith.runtime.backends.operations import Precision, Product
from ggufsmith.runtime.modules.head import Head
from ggufsmith.runtime.passes.weights import held_weights, transposed

HELD_LOGITS = 1 << 26  # in one array
PIECE_WEIGHTS = 1 << 22  # one task's share of a matrix that is not held
_PIECES_BACK = 8  # in one product, when gradients are taken back


class Output:
    """From final states to logits, on the host. Unless its matrix is held, each call packs it piece by piece."""

    def __init__(self, head: Head, precision: Precision = Precision.EXACT, is_held: bool = True) -> None:
        assert head.output
        self.weight = head.output.weight
        self.is_held = is_held
        self._head = head
        self._precision = precision
        self._ops = HOST_BACKEND.get()
        self._rows = max(1, PIECE_WEIGHTS // self.weight.columns // 256) * 256
        self._whole = self._ops.pack(self.weight, precision) if is_held else None
        self._held_back: dict[int, Product] = {}  # by first row

    def __call__(self, states: Floats) -> Floats:
        return self._head.logits(self._whole or self._in_pieces, states)

    def back(self, gradients: Floats) -> Floats:
        """From the gradient at the matrix's products to that at the states."""
        total = np.zeros((len(gradients), self.weight.columns), np.float32)
        for rows in slices(self.weight.rows, _PIECES_BACK * self._rows):
            pulled = self._packed_back(rows)(cpu.copy(gradients[:, rows]))
            by_rows(cpu.add, total, pulled)
        return total

    def _piece(self, rows: slice) -> Tensor:
        return self.weight.select_rows(rows.start, rows.stop - rows.start)

    def _packed_back(self, rows: slice) -> Product:
        product = self._held_back.get(rows.start) or self._ops.pack(transposed(self._piece(rows)), self._precision)
        if self.is_held:
            self._held_back[rows.start] = product
        return product

    def _in_pieces(self, states: Floats) -> Floats:
        out = np.empty((len(states), self.weight.rows), np.float32)

        def fill(rows: slice) -> None:
            out[:, rows] = self._ops.pack(self._piece(rows), self._precision)(states)

        self._ops.each(fill, slices(self.weight.rows, self._rows))
        return out


def outputs_of(heads: Sequence[Head], precision: Precision = Precision.EXACT, copies: int = 1) -> list[Output]:
    """As many are held as there is room for, with so many `copies` of each."""
    sizes = copies * np.cumsum([head.output.weight.size for head in heads if head.output])
    fits = sizes <= held_weights(HOST_BACKEND.get())
    return [Output(head, precision, is_held) for head, is_held in zip(heads, fits.tolist(), strict=True)]


def token_groups(outputs: Sequence[Output], tokens: int) -> list[slice]:
    """The tokens whose logits are held together: few, unless more save packing or keep a GPU busy."""
    blocks = max(1, HELD_LOGITS // outputs[0].weight.rows // TOKEN_BLOCK)
    if HOST_BACKEND.get() is cpu and all(output.is_held for output in outputs):
        blocks = min(blocks, thread_count())
    return slices(tokens, blocks * TOKEN_BLOCK)
