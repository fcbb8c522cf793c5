"""The heavy operations of a forward pass, which another device may take over from the kernels."""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from ggufsmith.core.model import Floats, Ints, Tensor

if TYPE_CHECKING:
    from ggufsmith.runtime._kernels import Team


@dataclass(frozen=True)
class Attention:
    # (segments, 2): each one's rows, and how many positions it keeps of those before it.
    # More rows than the segments have repeat the pattern.
    segments: Ints
    head_size: int
    scale: float
    window: int  # how many positions a query sees, up to its own
    cap: float = 0.0  # on the scores, by tanh
    causal: bool = True
    cache: Floats | None = None  # (KV heads, positions, words): kept from call to call
    team: "Team | None" = None

    @property
    def length(self) -> int:
        return int(self.segments[:, 0].sum())


class Product(Protocol):
    """A weight matrix, where its device wants it."""

    def __call__(self, x: Floats) -> Floats:
        """(tokens, columns) to (tokens, rows)."""

    def add_product(self, x: Floats, out: Floats, rows: int) -> None:
        """Add the product with the first `rows` rows to as many columns of `out`, on this thread."""


class Backend(Protocol):
    def pack(self, tensor: Tensor) -> Product: ...
    def attend(self, q: Floats, k: Floats, v: Floats, how: Attention, out: Floats) -> None: ...


BACKEND: ContextVar[Backend | None] = ContextVar("backend", default=None)  # None for the kernels
