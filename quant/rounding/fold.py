"""The fold of a tied embedding: features of the final state are divided by factors, and its columns widened to match.

Only each column's variation about its mean is widened, which leaves the differences between logits alone.
"""

import numpy as np

from ggufsmith.core.model import Bytes, Floats, Tensor, Type
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.formats.codec import decode

EMBEDDING = "token_embd.weight"
OUTPUT_NORM = ("output_norm.weight", "output_norm.bias")
WIDEST_FOLD = 0.3  # how far a fold may widen a column, in spreads of a typical one


class Columns:
    """Each column's mean and standard deviation."""

    def __init__(self, table: Tensor) -> None:
        def sums(rows: slice) -> Floats:
            part = decode(table.read(rows), table.type)
            return np.stack([part.sum(axis=0, dtype=float), np.einsum("ij,ij->j", part, part, dtype=float)])

        mean, square = np.sum(parallel_map(sums, table.row_slices()), axis=0) / table.rows
        self._table = table
        self._means = mean.astype(np.float32)
        self._spreads = np.sqrt(np.maximum(square - mean**2, 1e-30)).astype(np.float32)

    def greatest_factors(self, widening: float) -> Floats:
        factors: Floats = 1 + widening * np.median(self._spreads) / self._spreads
        return factors

    def folded(self, factors: Floats) -> Tensor:
        def read(rows: slice) -> Bytes:
            part = decode(self._table.read(rows), self._table.type)
            return np.asarray(part + (factors - 1) * (part - self._means), np.float32).view(np.uint8)

        return Tensor(self._table.shape, Type.F32, read)
