"""H = R Rᵀ, with R upper triangular, in tiles. Each tile is summed in one order, whatever the threads."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.core.threads import slices
from ggufsmith.quant.rounding.algebra import Algebra, Held, product


@dataclass(frozen=True)
class Root:
    device: Algebra
    matrix: Held  # R, but with the inverse of each tile on its diagonal

    @staticmethod
    def of(h: Held, device: Algebra) -> "Root | None":
        """In place, from the last tile to the first. Below its diagonal tiles, H holds zeros."""
        root = Root(device, h)
        for index, tile in reversed(list(enumerate(root._tiles))):
            known = h[tile, tile.stop :]
            if (inverse := device.inverse_root(h[tile, tile] - product(device, known, known.T))) is None:
                return None
            h[tile, tile] = inverse
            device.each(partial(root._substitute, tile), [h[rows] for rows in root._tiles[:index]])
        return root

    @property
    def diagonal(self) -> Floats:
        diagonal: Floats = np.reciprocal(self.device.get(self.matrix.diagonal()))
        return diagonal

    def whiten(self, x: Held) -> None:
        """x becomes x R⁻ᵀ."""
        for tile in reversed(self._tiles):
            self._substitute(tile, x)

    def invert(self) -> Held:
        """R⁻¹, in place of this root."""
        matrix = self.matrix

        def fill(tile: slice, column: Held, rows: slice) -> None:
            between = slice(rows.start, tile.start)
            matrix[rows, tile] = -product(self.device, matrix[rows, between], column[between]) @ matrix[tile, tile]

        for index, tile in enumerate(self._tiles):
            column = 1 * matrix[: tile.start, tile]  # a copy, since the tasks overwrite it
            self.device.each(partial(fill, tile, column), self._tiles[:index])
        return matrix

    @property
    def _tiles(self) -> list[slice]:
        return slices(len(self.matrix), self.device.tile)

    def _substitute(self, tile: slice, x: Held) -> None:
        """One tile's columns of x R⁻ᵀ, once the later ones are in place."""
        later = slice(tile.stop, None)
        known = product(self.device, x[:, later], self.matrix[tile, later].T)
        x[:, tile] = (x[:, tile] - known) @ self.matrix[tile, tile].T
