"""The operations of a forward pass, other than matrix products. Arrays are (tokens, features)."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.isa import kernels


class Operations(Protocol):
    """What the decoder computes with: this module, or a stand-in for it."""

    def normalise(self, x: Floats, weight: Floats, epsilon: float, centre: bool) -> Floats: ...
    def activate(self, x: Floats, gate: Floats | None = None) -> Floats: ...
    def rotate(self, x: Floats, turns: NDArray[np.complex64], head_size: int) -> None: ...
    def attend(self, q: Floats, k: Floats, v: Floats, length: int, head_size: int, scale: float) -> Floats: ...
    def split(self, x: Floats, widths: list[int]) -> list[Floats]: ...
    def take_rows(self, x: Floats, rows: Ints) -> Floats: ...
    def add_rows(self, x: Floats, rows: Ints, gains: Floats, y: Floats) -> None: ...


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise ValueError(f"mismatched shapes in {what}")


def normalise(x: Floats, weight: Floats, epsilon: float, centre: bool) -> Floats:
    _require(weight.shape == x.shape[1:], "a norm")
    out = np.empty_like(x)
    kernels.normalise(x, weight, epsilon, centre, out)
    return out


def activate(x: Floats, gate: Floats | None = None) -> Floats:
    """x * silu(gate), or gelu(x) without a gate. Overwrites x."""
    _require(x.flags.c_contiguous and (gate is None or gate.shape == x.shape), "an activation")
    kernels.activate(x.reshape(-1), None if gate is None else gate.reshape(-1))
    return x


def rotate(x: Floats, turns: NDArray[np.complex64], head_size: int) -> None:
    """Rope on adjacent pairs, in place. `turns` is (positions in a sequence, rotated pairs)."""
    length, pairs = turns.shape
    heads = x.view(np.complex64).reshape(len(x) // length, length, -1, head_size // 2)
    heads[..., :pairs] *= turns[:, None, :]


def attend(q: Floats, k: Floats, v: Floats, length: int, head_size: int, scale: float) -> Floats:
    """Causal attention within each sequence of `length` tokens."""
    _require(k.shape == v.shape and len(q) == len(k) and q.shape[1] % k.shape[1] == 0, "attention")
    out = np.empty_like(q)
    queries, keys, values, mixed = (a.reshape(len(a), -1, head_size) for a in (q, k, v, out))

    def head(task: tuple[slice, int]) -> None:
        rows, index = task
        kernels.attend(queries[rows], keys[rows], values[rows], index, scale, mixed[rows])

    parallel_map(head, [(rows, index) for rows in slices(len(q), length) for index in range(keys.shape[1])])
    return out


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
