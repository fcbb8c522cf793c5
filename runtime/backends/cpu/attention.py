"""Rope and attention."""

from dataclasses import replace
from itertools import product

import numpy as np

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.backends.cpu.arrays import by_size, dots, require
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.cpu.matrix import aligned_floats, whole_panels
from ggufsmith.runtime.backends.cpu.replay import call
from ggufsmith.runtime.backends.cpu.scores import softmax
from ggufsmith.runtime.backends.cpu.tape import Pull, gradient_of
from ggufsmith.runtime.backends.operations import Angles, Heads
from ggufsmith.runtime.backends.sequences import Sequences, kept

_QUERIES = 128  # taken back together, so that masked scores are mostly skipped


def rotate(x: Floats, angles: Angles) -> Floats:
    require(angles.cos.shape == angles.sin.shape and 2 * angles.cos.shape[1] <= angles.head_size, "a rope")
    call(kernels.rotate, by_size(x, angles.head_size), angles.cos, angles.sin, angles.halves)
    return x


@gradient_of(rotate)
def _rotate_back(x: Floats, angles: Angles) -> Pull:
    return lambda g: [rotate(g, replace(angles, sin=-angles.sin))]


def attend(q: Floats, k: Floats, v: Floats, sinks: Floats | None, how: Heads, over: Sequences, name: str) -> Floats:
    queries = by_size(q, how.size)
    keys = by_size(k, how.size)
    values = by_size(v, how.value_size)
    heads = queries.shape[1]
    kv_heads = keys.shape[1]
    require(
        keys.shape[:2] == values.shape[:2] == (len(q), kv_heads) and heads % kv_heads == 0 < how.window, "attention"
    )
    require(
        len(q) % over.length == 0 < over.segments[:, 0].min() and (sinks is None or len(sinks) == heads), "attention"
    )
    out = new_floats(len(q), heads, how.value_size)

    def attend_head(task: tuple[slice, int]) -> None:
        rows, head = task
        own = panels[head : head + 1] if over.cache else _new_cache(1, how, int(over.segments.sum(axis=1).max()))
        kernels.attend(queries[rows], keys[rows], values[rows], sinks, how, over.segments, head, own, None, out[rows])

    if cache := over.cache:
        panels = kept(cache.positions, name, lambda: _new_cache(kv_heads, how, cache.context))
        require(len(panels) == kv_heads, "a cache")
    if cache and (cache.team or len(q) < _QUERIES):
        call(kernels.attend, queries, keys, values, sinks, how, over.segments, 0, panels, cache.team, out)
    else:
        parallel_map(attend_head, product(slices(len(q), over.length), range(kv_heads)))
    return out.reshape(len(q), -1)


def _new_cache(kv_heads: int, how: Heads, positions: int) -> Floats:
    return aligned_floats(kv_heads, whole_panels(positions), whole_panels(how.size) + whole_panels(how.value_size))


@gradient_of(attend)
def _attend_back(q: Floats, k: Floats, v: Floats, sinks: Floats | None, how: Heads, over: Sequences, name: str) -> Pull:
    """For causal attention over sequences without branches."""
    sizes = (how.size, how.size, how.value_size)

    def pull(g: Floats) -> list[Floats]:
        results = [np.zeros_like(a) for a in (q, k, v)]
        arrays = [by_size(a, size) for a, size in zip((q, k, v, *results, g), (*sizes, *sizes, sizes[2]), strict=True)]
        heads = arrays[0].shape[1]
        group = heads // arrays[1].shape[1]

        def take_back(task: tuple[list[slice], slice]) -> None:
            (rows,), own = task
            for head in range(own.start, own.stop):
                sink = -np.inf if sinks is None else float(sinks[head])
                _head_back(how, sink, *(a[rows, head * a.shape[1] // heads] for a in arrays))

        parallel_map(take_back, product(over.trees(len(q)), slices(heads, group)))
        return results

    return pull


def _head_back(
    how: Heads, sink: float, q: Floats, k: Floats, v: Floats, at_q: Floats, at_k: Floats, at_v: Floats, g: Floats
) -> None:
    """Each array is (positions, head size)."""
    for rows in slices(len(q), _QUERIES):
        seen = slice(max(0, rows.start + 1 - how.window), rows.stop)
        with_sink = np.full((rows.stop - rows.start, seen.stop - seen.start + 1), sink, np.float32)
        scores = with_sink[:, 1:]
        scores[:] = (q[rows] * how.scale) @ k[seen].T
        slopes: Floats | float = how.scale
        if how.cap:
            scores[:] = np.tanh(scores / how.cap) * how.cap
            slopes = np.asarray(how.scale * (1 - (scores / how.cap) ** 2), np.float32)
        back = np.arange(rows.start, rows.stop)[:, None] - np.arange(seen.start, seen.stop)
        scores[(back < 0) | (back >= how.window)] = -np.inf
        weights = softmax(with_sink)[:, 1:]
        at_v[seen] += weights.T @ g[rows]
        at_weights = g[rows] @ v[seen].T
        weights *= (at_weights - dots(at_weights, weights)) * slopes
        at_q[rows] += weights @ k[seen]
        at_k[seen] += weights.T @ q[rows]
