"""The dense algebra of GPTQ, which another device may take over from LAPACK."""

from contextvars import ContextVar
from typing import Any, Protocol, cast

import numpy as np

from ggufsmith.core.model import Floats

Held = Any  # an array on the device, which slices and multiplies as NumPy's do


class Algebra(Protocol):
    def put(self, x: Floats) -> Held: ...
    def get(self, x: Held) -> Floats: ...

    def invert_root(self, h: Floats) -> bool:
        """H = L Lᵀ becomes L⁻¹, in the lower triangle. Returns False if H is not positive definite."""

    def times_upper(self, x: Floats, upper: Held, transposed: bool) -> None:
        """x becomes x @ upper, or x @ upper.T."""

    def subtract_product(self, x: Held, a: Floats, b: Held, first: int) -> None:
        """x[:, first:] -= a[:, : len(b)] @ b[:, first:]"""


class _Lapack:
    def __init__(self) -> None:
        from ggufsmith.quant import _lapack

        self.invert_root = _lapack.invert_root
        self.times_upper = _lapack.times_upper
        self.subtract_product = _lapack.subtract_product
        self.put = self.get = np.ascontiguousarray


ALGEBRA: ContextVar[Algebra | None] = ContextVar("algebra", default=None)


def algebra() -> Algebra:
    return ALGEBRA.get() or cast(Algebra, _Lapack())
