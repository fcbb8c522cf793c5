"""The operations of `ops`, recorded so that a gradient can be taken back through them.

Experts' gains count as constants. Most operations work in place, so an array's gradient is
likewise one buffer that each step back rewrites.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.threads import slices
from ggufsmith.runtime import ops

_QUERIES = 128  # taken back together, so that masked scores are mostly skipped


class Tape:
    def __init__(self) -> None:
        self._steps: list[Callable[[], None]] = []
        self._gradients: dict[int, Floats] = {}  # by id; the steps keep the arrays alive

    def record(self, step: Callable[[], None]) -> None:
        self._steps.append(step)

    def give(self, x: Floats, gradient: Floats) -> None:
        if id(x) in self._gradients:
            self._gradients[id(x)] += gradient
        else:
            self._gradients[id(x)] = gradient

    def take(self, x: Floats) -> Floats:
        return self._gradients.pop(id(x))

    def rewind(self) -> None:
        while self._steps:
            self._steps.pop()()

    def normalise(self, x: Floats, weight: Floats, epsilon: float, centre: bool) -> Floats:
        out, seen = ops.normalise(x, weight, epsilon, centre), x - x.mean(axis=1, keepdims=True) * centre

        def back() -> None:
            g, power = self.take(out) * weight, _dots(seen, seen) / x.shape[1] + epsilon
            g -= seen * (_dots(g, seen) / (x.shape[1] * power)) + g.mean(axis=1, keepdims=True) * centre
            self.give(x, g / np.sqrt(power))

        self.record(back)
        return out

    def activate(self, x: Floats, gate: Floats | None = None) -> Floats:
        """Slopes are central differences, so each activation is written only in its kernel."""
        seen = x.copy()

        def back() -> None:
            g, step = self.take(x), np.float32(0.01)
            if gate is None:
                self.give(x, g * (ops.activate(seen + step) - ops.activate(seen - step)) / (2 * step))
                return
            scaled = g * seen / (2 * step)
            self.give(gate, ops.activate(scaled.copy(), gate + step) - ops.activate(scaled, gate - step))
            self.give(x, ops.activate(g, gate))

        self.record(back)
        return ops.activate(x, gate)

    def rotate(self, x: Floats, turns: NDArray[np.complex64], head_size: int) -> None:
        ops.rotate(x, turns, head_size)
        self.record(lambda: ops.rotate(self._gradients[id(x)], turns.conj(), head_size))

    def attend(self, q: Floats, k: Floats, v: Floats, length: int, head_size: int, scale: float) -> Floats:
        out = ops.attend(q, k, v, length, head_size, scale)

        def back() -> None:
            results = [np.zeros_like(a) for a in (q, k, v)]
            heads = [
                a.reshape(-1, length, a.shape[1] // head_size, head_size)
                for a in (q, k, v, out, self.take(out), *results)
            ]
            count = heads[0].shape[2]
            for sequence, head in np.ndindex(len(heads[0]), count):
                _attend_back(scale, *(a[sequence, :, head * a.shape[2] // count] for a in heads))
            for a, result in zip((q, k, v), results, strict=True):
                self.give(a, result)

        self.record(back)
        return out

    def split(self, x: Floats, widths: list[int]) -> list[Floats]:
        parts = ops.split(x, widths)
        self.record(lambda: self.give(x, np.concatenate([self.take(part) for part in parts], axis=1)))
        return parts

    def take_rows(self, x: Floats, rows: Ints) -> Floats:
        out = ops.take_rows(x, rows)

        def back() -> None:
            if id(x) not in self._gradients:
                self.give(x, np.zeros_like(x))
            ops.add_rows(self._gradients[id(x)], rows, np.ones(len(rows), np.float32), self.take(out))

        self.record(back)
        return out

    def add_rows(self, x: Floats, rows: Ints, gains: Floats, y: Floats) -> None:
        ops.add_rows(x, rows, gains, y)
        self.record(lambda: self.give(y, self._gradients[id(x)][rows] * gains[:, None]))


def _dots(a: Floats, b: Floats) -> Floats:
    dots: Floats = np.einsum("ij,ij->i", a, b)
    return dots[:, None]


def _attend_back(
    scale: float, q: Floats, k: Floats, v: Floats, out: Floats, g: Floats, dq: Floats, dk: Floats, dv: Floats
) -> None:
    """One head: each array is (positions, head size)."""
    future = np.triu(np.full((_QUERIES, _QUERIES), -1e30, np.float32), 1)
    for rows in slices(len(q), _QUERIES):
        seen, count = slice(0, rows.stop), rows.stop - rows.start
        scores = (q[rows] * scale) @ k[seen].T
        scores[:, rows] += future[:count, :count]
        weights = np.exp(np.maximum(ops.log_softmax(scores), -40, out=scores), out=scores)  # no denormals
        dv[seen] += weights.T @ g[rows]
        weights *= g[rows] @ v[seen].T - _dots(g[rows], out[rows])
        dq[rows] += scale * (weights @ k[seen])
        dk[seen] += scale * (weights.T @ q[rows])
