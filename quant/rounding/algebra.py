"""Where the dense algebra of tuning runs. It is written once, in what NumPy's arrays and torch's have in common."""

from collections.abc import Callable, Iterable
from functools import reduce
from operator import iadd
from typing import Any, Protocol

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.threads import Item, Result, parallel_map, slices

_DEPTH = 12  # tiles that one task of a product sums over

Held = Any  # an array on the device, which slices and multiplies as NumPy's do


class Algebra(Protocol):
    tile: int  # rows or columns in one task

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Tasks that use the device: side by side on the CPU, and in turn on a GPU."""

    def put(self, x: Floats | Ints) -> Held:
        """What is there already stays."""

    def get(self, x: Held) -> Floats: ...
    def zeros(self, rows: int, columns: int) -> Held: ...
    def take_columns(self, x: Held, columns: Held) -> Held: ...

    def dots(self, a: Held, b: Held) -> Floats:
        """Of each pair of rows."""

    def inverse_root(self, h: Held) -> Held | None:
        """R⁻¹, where H = R Rᵀ and R is upper triangular. Only H's upper triangle counts. None if there is no R."""


class _Host:
    tile = 256
    each = staticmethod(parallel_map)
    put = staticmethod(np.asarray)
    get = staticmethod(np.ascontiguousarray)

    def zeros(self, rows: int, columns: int) -> Floats:
        return np.zeros((rows, columns), np.float32)

    def take_columns(self, x: Floats, columns: Ints) -> Floats:
        return x.take(columns, axis=1)

    def dots(self, a: Floats, b: Floats) -> Floats:
        result: Floats = np.einsum("ij,ij->i", a, b)
        return result

    def inverse_root(self, h: Floats) -> Floats | None:
        from ggufsmith.quant._lapack import invert_root

        flipped = h[::-1, ::-1].copy()
        return np.triu(flipped[::-1, ::-1]) if invert_root(flipped) else None


HOST: Algebra = _Host()


def product(device: Algebra, a: Held, b: Held) -> Held:
    """a @ b. A long sum is cut into tasks, so that a chain of such products still uses many threads."""
    parts = slices(max(len(b), 1), _DEPTH * device.tile)
    return reduce(iadd, device.each(lambda part: a[:, part] @ b[part], parts))
