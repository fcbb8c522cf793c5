"""The operations of a forward pass, other than matrix products. Arrays are (tokens, features)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.isa import kernels


@dataclass(frozen=True)
class Rope:
    cos: Floats  # (positions in a sequence, rotated pairs)
    sin: Floats
    head_size: int
    halves: bool  # feature j turns with j + pairs; else 2j with 2j + 1


@dataclass(frozen=True)
class Attention:
    length: int  # of each sequence
    head_size: int
    scale: float
    window: int  # how many positions a query sees, up to its own
    cap: float = 0.0  # on the scores, by tanh
    causal: bool = True


class Operations(Protocol):
    """What the decoder computes with: this module, or a stand-in for it."""

    def normalise(self, x: Floats, weight: Floats, epsilon: float, centre: bool) -> Floats: ...
    def activate(self, x: Floats, gate: Floats | None, gelu: bool) -> Floats: ...
    def rotate(self, x: Floats, rope: Rope) -> None: ...
    def attend(self, q: Floats, k: Floats, v: Floats, how: Attention) -> Floats: ...
    def split(self, x: Floats, widths: list[int]) -> list[Floats]: ...
    def take_rows(self, x: Floats, rows: Ints) -> Floats: ...
    def add_rows(self, x: Floats, rows: Ints, gains: Floats, y: Floats) -> None: ...


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"mismatched shapes in {what}")


def normalise(x: Floats, weight: Floats, epsilon: float, centre: bool) -> Floats:
    """A weight shorter than the rows applies to each head on its own."""
    _require(x.shape[1] % len(weight) == 0, "a norm")
    out = np.empty_like(x)
    kernels.normalise(x.reshape(-1, len(weight)), weight, epsilon, centre, out.reshape(-1, len(weight)))
    return out


def activate(x: Floats, gate: Floats | None, gelu: bool) -> Floats:
    """x * f(gate), or f(x) without a gate, where f is GELU or SiLU. Overwrites x."""
    _require(x.flags.c_contiguous and (gate is None or gate.shape == x.shape), "an activation")
    kernels.activate(x.reshape(-1), None if gate is None else gate.reshape(-1), gelu)
    return x


def sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x), np.float32)


def rotate(x: Floats, rope: Rope) -> None:
    """In place."""
    _require(x.flags.c_contiguous and rope.cos.shape == rope.sin.shape, "a rope")
    _require(2 * rope.cos.shape[1] <= rope.head_size, "a rope")
    kernels.rotate(x.reshape(len(x), -1, rope.head_size), rope.cos, rope.sin, rope.halves)


def attend(q: Floats, k: Floats, v: Floats, how: Attention) -> Floats:
    _require(k.shape == v.shape and len(q) == len(k) and q.shape[1] % k.shape[1] == 0 < how.window, "attention")
    out = np.empty_like(q)
    _by_head(
        lambda a, head: kernels.attend(a[0], a[1], a[2], head, how, a[3]), [q, k, v, out], how.length, how.head_size
    )
    return out


def wkv(r: Floats, k: Floats, v: Floats, w: Floats, bonus: Floats, length: int) -> Floats:
    """RWKV's recurrence within each sequence. The decay is exp(-exp(w)), and `bonus` is (heads, head size)."""
    _require(r.shape == k.shape == v.shape == w.shape == (len(r), bonus.size), "a recurrence")
    out = np.empty_like(r)
    _by_head(
        lambda a, head: kernels.wkv(a[0], a[1], a[2], a[3], bonus[head], head, a[4]),
        [r, k, v, w, out],
        length,
        bonus.shape[1],
    )
    return out


def _by_head(kernel: Callable[[list[Floats], int], None], arrays: list[Floats], length: int, size: int) -> None:
    """Run a kernel on each sequence, as (positions, heads, size) arrays, for each head of the second."""
    shaped = [a.reshape(len(a), -1, size) for a in arrays]
    tasks = [(rows, head) for rows in slices(len(shaped[0]), length) for head in range(shaped[1].shape[1])]
    parallel_map(lambda task: kernel([a[task[0]] for a in shaped], task[1]), tasks)


def split(x: Floats, widths: list[int]) -> list[Floats]:
    return [np.ascontiguousarray(part) for part in np.split(x, np.cumsum(widths[:-1]), axis=1)]


def take_rows(x: Floats, rows: Ints) -> Floats:
    return x.take(rows, axis=0)


def add_rows(x: Floats, rows: Ints, gains: Floats, y: Floats) -> None:
    """x[rows] += gains * y."""
    _require(y.shape == (len(rows), x.shape[1]) and len(gains) == len(rows), "a residual")
    _require(not len(rows) or 0 <= rows.min() <= rows.max() < len(x), "a residual")
    kernels.add_rows(x, rows, gains, y)


def transpose_into(out: Floats, column: int, x: Floats, gains: Floats) -> None:
    """Write (gains * x) transposed, from `column` on."""
    _require(x.shape == (len(gains), len(out)) and 0 <= column <= out.shape[1] - len(x), "a transposition")
    kernels.transpose_scaled(x, gains, out, column)


def log_softmax(logits: Floats) -> Floats:
    """Overwrites the logits."""
    kernels.log_softmax(logits)
    return logits


def divergence(base: Floats, other: Floats, floor: float) -> NDArray[np.float64]:
    """KL(base ‖ other) for each row of log-probabilities, over the base's entries above `floor`."""
    _require(base.shape == other.shape, "a divergence")
    out = np.empty(len(base))
    kernels.divergence(base, other, floor, out)
    return out
