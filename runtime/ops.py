"""The operations of a forward pass, other than matrix products. Arrays are (tokens, features)."""

from dataclasses import dataclass
from itertools import product
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.backend import BACKEND, Attention
from ggufsmith.runtime.isa import kernels
from ggufsmith.runtime.matrix import aligned_zeros
from ggufsmith.runtime.program import call


@dataclass(frozen=True)
class Rope:
    cos: Floats  # (positions in a sequence, rotated pairs)
    sin: Floats
    head_size: int
    halves: bool  # feature j turns with j + pairs; else 2j with 2j + 1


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
    out = new_floats(*x.shape)
    call(kernels.normalise, x.reshape(-1, len(weight)), weight, epsilon, centre, out.reshape(-1, len(weight)))
    return out


def activate(x: Floats, gate: Floats | None, gelu: bool) -> Floats:
    """x * f(gate), or f(x) without a gate, where f is GELU or SiLU. Overwrites x."""
    _require(x.flags.c_contiguous and (gate is None or gate.shape == x.shape), "an activation")
    call(kernels.activate, x.reshape(-1), None if gate is None else gate.reshape(-1), gelu)
    return x


def sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x), np.float32)


def rotate(x: Floats, rope: Rope) -> None:
    """In place."""
    _require(x.flags.c_contiguous and rope.cos.shape == rope.sin.shape, "a rope")
    _require(2 * rope.cos.shape[1] <= rope.head_size, "a rope")
    call(kernels.rotate, x.reshape(len(x), -1, rope.head_size), rope.cos, rope.sin, rope.halves)


def attention_cache(kv_heads: int, head_size: int, positions: int) -> Floats:
    return aligned_zeros((kv_heads, _whole_panels(positions), 8 * _whole_panels(head_size))).view(np.float32)


def attend(q: Floats, k: Floats, v: Floats, how: Attention) -> Floats:
    _require(k.shape == v.shape and len(q) == len(k) and q.shape[1] % k.shape[1] == 0 < how.window, "attention")
    _require(len(q) % how.length == 0 < how.segments[:, 0].min(), "attention")
    out = new_floats(*q.shape)
    queries, keys, values, mixed = (a.reshape(len(a), -1, how.head_size) for a in (q, k, v, out))

    def attend_alone(task: tuple[slice, int]) -> None:
        rows, head = task
        cache = attention_cache(1, how.head_size, int(how.segments.sum(axis=1).max()))
        kernels.attend(queries[rows], keys[rows], values[rows], head, how, cache, mixed[rows])

    if how.cache is not None:
        _require(how.cache.shape[::2] == (keys.shape[1], 2 * _whole_panels(how.head_size)), "a cache")
        call(kernels.attend, queries, keys, values, 0, how, how.cache, mixed)
    elif backend := BACKEND.get():
        backend.attend(q, k, v, how, out)
    else:
        parallel_map(attend_alone, product(slices(len(q), how.length), range(keys.shape[1])))
    return out


def wkv_state(heads: int, size: int) -> Floats:
    return aligned_zeros((heads, 4 * _whole_panels(size) * (size + 1))).view(np.float32)


def wkv(r: Floats, k: Floats, v: Floats, w: Floats, bonus: Floats, length: int, state: Floats | None = None) -> Floats:
    """RWKV's recurrence within each sequence. The decay is exp(-exp(w)), and `bonus` is (heads, head size)."""
    _require(r.shape == k.shape == v.shape == w.shape == (len(r), bonus.size), "a recurrence")
    out = new_floats(*r.shape)

    def recur(task: tuple[slice, int]) -> None:
        rows, head = task
        *inputs, result = (a[rows].reshape(-1, *bonus.shape) for a in (r, k, v, w, out))
        memory = wkv_state(1, bonus.shape[1])[0] if state is None else state[head]
        kernels.wkv(inputs[0], inputs[1], inputs[2], inputs[3], bonus[head], head, memory, result)

    parallel_map(recur, product(slices(len(r), length), range(len(bonus))))
    return out


def _whole_panels(count: int) -> int:
    return count + -count % kernels.PANEL_ROWS


def split(x: Floats, widths: list[int]) -> list[Floats]:
    """The parts of a single row are views, so that they follow it in a recorded pass."""
    parts = np.split(x, np.cumsum(widths[:-1]), axis=1)
    return parts if len(x) == 1 else [np.positive(part, out=new_floats(*part.shape)) for part in parts]


def take_rows(x: Floats, rows: Ints) -> Floats:
    return x.take(rows, axis=0, out=new_floats(len(rows), x.shape[1]), mode="clip")


def add_bias(x: Floats, bias: Floats) -> None:
    _require(bias.shape == x.shape[1:], "a bias")
    call(kernels.add_bias, x, bias)


def sigmoid_of_dot(x: Floats, weight: Floats) -> Floats:
    _require(weight.shape == x.shape[1:], "a gate")
    call(kernels.sigmoid_of_dot, x, weight, out := np.empty(len(x), np.float32))
    return out


def choose_experts(logits: Floats, used: int) -> Ints:
    """(tokens, used), in the experts' own order."""
    call(kernels.choose_experts, logits, choices := np.zeros((len(logits), used), np.int64))
    return choices


def share_experts(logits: Floats, choices: Ints, renormalise: bool, gain: float) -> Floats:
    _require(len(choices) == len(logits) and 0 <= choices.min() <= choices.max() < logits.shape[1], "routing")
    call(kernels.share_experts, logits, choices, renormalise, gain, shares := np.empty(choices.shape, np.float32))
    return shares


def add_rows(x: Floats, rows: Ints, gains: Floats, y: Floats) -> None:
    """x[rows] += gains * y."""
    _require(y.shape == (len(rows), x.shape[1]) and len(gains) == len(rows), "a residual")
    _require(not len(rows) or 0 <= rows.min() <= rows.max() < len(x), "a residual")
    call(kernels.add_rows, x, rows, gains, y)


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
