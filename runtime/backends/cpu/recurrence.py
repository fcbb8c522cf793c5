"""Operations that carry a state of fixed size along each sequence."""

from collections.abc import Callable
from itertools import product

import numpy as np

from ggufsmith.core.memory import new_floats
from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.backends.cpu.arrays import by_size, dots, require
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.cpu.matrix import aligned_floats, whole_panels
from ggufsmith.runtime.backends.cpu.replay import call
from ggufsmith.runtime.backends.cpu.tape import Pull, gradient_of
from ggufsmith.runtime.backends.sequences import Sequences, kept

_HEADS = 4  # one task's share


def convolve(x: Floats, taps: Floats, over: Sequences, name: str) -> Floats:
    require(taps.shape[1:] == x.shape[1:] and len(x) % over.length == 0, "a convolution")
    history = kept(over.cache.states if over.cache else {}, name, lambda: np.zeros_like(taps[1:]))
    out = new_floats(*x.shape)

    def work(rows: slice) -> None:
        call(kernels.convolve, x[rows], taps, over.previous, history, bool(over.cache), out[rows])

    parallel_map(work, slices(len(x), over.length))
    return out


@gradient_of(convolve)
def _convolve_back(x: Floats, taps: Floats, over: Sequences, name: str) -> Pull:
    """The same filter, run backwards through sequences without branches."""
    backwards = Sequences(over.segments[::-1])
    return lambda g: [convolve(g[::-1].copy(), taps, backwards, name)[::-1].copy()]


def _recur(
    step: Callable[[slice, int, Floats], None], heads: int, words: int, rows: int, over: Sequences, name: str
) -> None:
    """`step` takes a segment's rows, a first head, and states of so many `words` for some heads, which it updates."""

    def grow(task: tuple[list[slice], slice]) -> None:
        (trunk, *branches), group = task
        states = aligned_floats(2, group.stop - group.start, words)
        step(trunk, group.start, states[0])
        for branch in branches:
            states[1] = states[0]
            step(branch, group.start, states[1])

    require(rows % over.length == 0, "a recurrence")
    if over.cache:
        step(slice(rows), 0, kept(over.cache.states, name, lambda: aligned_floats(heads, words)))
    else:
        parallel_map(grow, product(over.trees(rows), slices(heads, _HEADS)))


def delta_rule(
    q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats, key_of: Ints, over: Sequences, name: str
) -> Floats:
    q, k, v = _delta_heads(q, k, v, key_of)
    require(
        q.shape == k.shape and log_decay.shape == beta.shape == v.shape[:2] == (len(q), len(key_of)), "a delta rule"
    )
    out = new_floats(*v.shape)
    team = over.cache.team if over.cache else None

    def step(rows: slice, head: int, states: Floats) -> None:
        call(
            kernels.delta_rule,
            q[rows],
            k[rows],
            v[rows],
            log_decay[rows],
            beta[rows],
            key_of,
            head,
            states,
            team,
            out[rows],
        )

    strips = v.shape[2] + -v.shape[2] % kernels.DELTA_STRIP
    _recur(step, len(key_of), k.shape[2] * strips, len(v), over, name)
    return out.reshape(len(v), -1)


def _delta_heads(q: Floats, k: Floats, v: Floats, key_of: Ints) -> list[Floats]:
    key_size = k.shape[1] // (int(key_of.max()) + 1)
    return [by_size(q, key_size), by_size(k, key_size), by_size(v, v.shape[1] // len(key_of))]


@gradient_of(delta_rule)
def _delta_rule_back(
    q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats, key_of: Ints, over: Sequences, name: str
) -> Pull:
    """For sequences without branches."""
    q, k, v = _delta_heads(q, k, v, key_of)

    def pull(g: Floats) -> list[Floats]:
        at_q, at_k = np.zeros((2, len(v), len(key_of), k.shape[2]), np.float32)
        at_v, at_decay, at_beta = map(np.zeros_like, (v, log_decay, beta))

        def take_back(task: tuple[list[slice], int]) -> None:
            (rows,), head = task
            given = q[rows], k[rows], v[rows], log_decay[rows], beta[rows], key_of, g.reshape(v.shape)[rows]
            kernels.delta_rule_back(*given, head, at_q[rows], at_k[rows], at_v[rows], at_decay[rows], at_beta[rows])

        parallel_map(take_back, product(over.trees(len(v)), range(len(key_of))))
        heads_of = np.argsort(key_of).reshape(k.shape[1], -1)
        results = at_q[:, heads_of].sum(axis=2), at_k[:, heads_of].sum(axis=2), at_v, at_decay, at_beta
        return [np.ascontiguousarray(result).reshape(len(v), -1) for result in results]

    return pull


def wkv(r: Floats, k: Floats, v: Floats, w: Floats, bonus: Floats, over: Sequences, name: str) -> Floats:
    require(r.shape == k.shape == v.shape == w.shape == (len(r), bonus.size), "a recurrence")
    heads, size = bonus.shape
    r, k, v, w = (by_size(a, size) for a in (r, k, v, w))
    out = new_floats(*r.shape)

    def step(rows: slice, head: int, states: Floats) -> None:
        call(kernels.wkv, r[rows], k[rows], v[rows], w[rows], bonus, head, states, out[rows])

    _recur(step, heads, whole_panels(size) * (size + 1), len(r), over, name)
    return out.reshape(len(r), -1)


@gradient_of(wkv)
def _wkv_back(r: Floats, k: Floats, v: Floats, w: Floats, bonus: Floats, over: Sequences, name: str) -> Pull:
    """For sequences without branches."""

    def pull(g: Floats) -> list[Floats]:
        results = [np.empty_like(r) for _ in range(4)]
        arrays = [by_size(a, bonus.shape[1]) for a in (r, k, v, w, g, *results)]
        for (rows,), heads in product(over.trees(len(r)), slices(len(bonus), 4 * _HEADS)):
            _wkv_heads_back(bonus[heads], *(a[rows, heads] for a in arrays))
        return results

    return pull


def _wkv_heads_back(
    bonus: Floats, r: Floats, k: Floats, v: Floats, w: Floats, g: Floats,
    at_r: Floats, at_k: Floats, at_v: Floats, at_w: Floats,
) -> None:  # fmt: skip
    """Arrays are (positions, heads, size), and a state is (heads, keys, values)."""
    rate = np.minimum(np.exp(w), 40)
    decay = np.exp(-rate)[..., None]
    states = np.zeros((*r.shape, r.shape[2]), np.float32)  # before each position
    for t in range(1, len(r)):
        states[t] = decay[t - 1] * states[t - 1] + k[t - 1, :, :, None] * v[t - 1, :, None]
    at_r[:] = (states @ g[..., None])[..., 0] + bonus * k * dots(v, g)
    at_k[:] = bonus * r * dots(v, g)
    at_v[:] = dots(r, bonus * k) * g
    slopes = np.zeros_like(states[0])  # at the state after position t
    for t in reversed(range(len(r))):
        at_k[t] += (slopes @ v[t, :, :, None])[..., 0]
        at_v[t] += (k[t, :, None] @ slopes)[:, 0]
        at_w[t] = -rate[t] * (decay[t] * dots(slopes, states[t]))[..., 0]
        slopes = decay[t] * slopes + r[t, :, :, None] * g[t, :, None]
