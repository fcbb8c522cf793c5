"""The back end for GPUs. The device holds a pass's activations, and the weights that are in use."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.memory import available_memory
from ggufsmith.core.model import Bytes, Floats, Ints, Tensor, Type
from ggufsmith.core.threads import Item, Result, slices
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.rounding.algebra import Algebra, Held
from ggufsmith.quant.tensors import floats_of, in_memory
from ggufsmith.runtime.backends.operations import (
    Activation,
    Angles,
    Array,
    Elementwise,
    Heads,
    Precision,
    Product,
    Resident,
    Routing,
    Sample,
)
from ggufsmith.runtime.backends.sequences import Cache, Sequences, kept
from ggufsmith.runtime.backends.torch_algebra import TorchAlgebra

_HALVES = {Type.F16: "float16", Type.BF16: "bfloat16"}
_QUERIES = 1024  # whose scores are held at once
_DELTA_CHUNK = 64  # tokens that the delta rule takes in one solve
_LEAST_SHARES = 2.0**-14  # llama.cpp divides by no smaller a sum


class Torch:
    """A `Backend`, driven from one thread."""

    least_batch = 4096

    def __init__(self, device: str) -> None:
        try:
            self.torch: Any = importlib.import_module("torch")
        except ImportError:
            raise InputError(f"the device {device} needs torch: install ggufsmith[torch]") from None
        try:
            self.device = self.torch.zeros(1, device=device).device
        except (RuntimeError, AssertionError) as error:
            raise InputError(f"torch cannot use the device {device}: {str(error).splitlines()[0]}") from error
        self._functional = self.torch.nn.functional
        self.algebra: Algebra = TorchAlgebra(self)

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        return list(map(function, items))

    def free_memory(self) -> int:
        if self.device.type != "cuda":
            return available_memory()
        cuda = self.torch.cuda
        cached = cuda.memory_reserved(self.device) - cuda.memory_allocated(self.device)
        return int(cuda.mem_get_info(self.device)[0] + cached)

    @contextmanager
    def lowered_precision(self) -> Iterator[None]:
        """TF32, whose 10 bits of fraction hold any 16-bit weight."""
        matmul = self.torch.backends.cuda.matmul
        before = matmul.allow_tf32
        matmul.allow_tf32 = True
        try:
            yield
        finally:
            matmul.allow_tf32 = before

    def put(self, x: Floats | Ints | Bytes) -> Array:
        if self.torch.is_tensor(x):
            return x
        return self.torch.from_numpy(np.require(x, requirements=["C", "W"])).to(self.device)

    def get(self, x: Array) -> Floats:
        result: Floats = x.contiguous().cpu().numpy()
        return result

    def pack(self, tensor: Tensor, precision: Precision = Precision.EXACT) -> Product:
        if half := _HALVES.get(tensor.type):
            weights = self.put(in_memory(tensor).read_all()).view(getattr(self.torch, half))
        else:
            weights = self.put(floats_of(tensor).reshape(tensor.rows, -1))
        block = FORMATS[tensor.type].block if tensor.type in FORMATS else 0
        return lambda x: (_rounded(x, block) if block else x) @ weights.float().T

    def pack_resident(self, tensors: Sequence[Tensor]) -> list[Resident]:
        def multiply(matrices: list[Product], x: Array, index: Ints, cache: Cache) -> Array:
            return matrices[index[0]](x)

        return [partial(multiply, [self.pack(t.matrix(i)) for i in range(t.matrices)]) for t in tensors]

    def column_squares(self, x: Array) -> Floats:
        return self.get(x.square().sum(0))

    def row_squares(self, x: Array) -> Floats:
        return self.get(x.square().sum(1))

    def moments(self, left: Sequence[Sample] | None, right: Sequence[Sample]) -> Held:
        def scaled(sample: Sample) -> Array:
            return self.put(sample.values) * self.put(sample.gains[:, None])

        sums = self.algebra.zeros((left or right)[0].values.shape[1], right[0].values.shape[1])
        for index, x in enumerate(map(scaled, right)):
            sums.addmm_((scaled(left[index]) if left else x).T, x)
        return sums

    def zeros_like(self, x: Array) -> Array:
        return self.torch.zeros_like(x)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def add(self, x: Array, y: Array) -> Array:
        return x + y

    def multiply(self, x: Array, y: Array) -> Array:
        return x * y

    def scale(self, x: Array, factor: float | Floats) -> Array:
        return x * (self.put(factor) if isinstance(factor, np.ndarray) else factor)

    def add_bias(self, x: Array, biases: Floats, index: Ints) -> Array:
        return x + self.put(biases[index[0]])

    def apply(self, x: Array, function: Elementwise) -> Array:
        return x.relu().square() if function == "squared_relu" else getattr(self._functional, function)(x)

    def activate(self, x: Array, gate: Array | None, kind: Activation) -> Array:
        if kind == Activation.CLAMPED_SILU and gate is not None:
            gate = gate.clamp(max=7)
            return (x.clamp(-7, 7) + 1) * gate * (1.702 * gate).sigmoid()
        gelu = partial(self._functional.gelu, approximate="tanh")
        function = gelu if kind == Activation.GELU else self._functional.silu
        return function(x) if gate is None else x * function(gate)

    def normalise(self, x: Array, weight: Floats, epsilon: float, centre: bool) -> Array:
        norm = self._functional.layer_norm if centre else self._functional.rms_norm
        return norm(_by_size(x, len(weight)), weight.shape, self.put(weight), eps=epsilon).flatten(1)

    def split(self, x: Array, widths: Sequence[int], heads: int = 1) -> list[Array]:
        return [part.flatten(1).clone() for part in _by_size(x, sum(widths)).split(list(widths), -1)]

    def join(self, *parts: Array, heads: int = 1) -> Array:
        return self.torch.cat([part.unflatten(1, (heads, -1)) for part in parts], -1).flatten(1)

    def take_rows(self, x: Array, rows: Ints) -> Array:
        return x[self.put(rows)]

    def add_rows(self, x: Array, y: Array, gains: Array, rows: Ints) -> Array:
        if np.array_equal(rows, np.arange(len(x))):
            return x.addcmul_(gains[:, None], y)
        return x.index_add_(0, self.put(rows), gains[:, None] * y)

    def sigmoid_of_dot(self, x: Array, weight: Floats) -> Array:
        return (x @ self.put(weight)).sigmoid()

    def choose_experts(self, logits: Array, bias: Floats | None, routing: Routing) -> Ints:
        scores = logits
        if bias is not None or routing.groups > 1:
            scores = _scores(logits, routing) + (0 if bias is None else self.put(bias))
        if routing.groups > 1:
            groups = scores.unflatten(1, (routing.groups, -1))
            ranked = groups.topk(min(2, groups.shape[2])).values.sum(-1).argsort(descending=True, stable=True)
            lost = ranked.argsort() >= routing.groups_used
            scores = groups.masked_fill(lost[..., None], -self.torch.inf).flatten(1)
        choices: Ints = scores.argsort(descending=True, stable=True)[:, : routing.used].cpu().numpy()
        return np.sort(choices)

    def share_experts(self, logits: Array, choices: Ints, routing: Routing, scales: Floats) -> Array:
        shares = _scores(logits, routing).gather(1, self.put(choices))
        if routing.renormalise:
            shares = shares / shares.sum(-1, keepdim=True).clamp(min=_LEAST_SHARES)
        return (shares * self.put(scales[choices])).flatten()

    def rotate(self, x: Array, angles: Angles) -> Array:
        positions, pairs = angles.cos.shape
        first = slice(0, pairs) if angles.halves else slice(0, 2 * pairs, 2)
        second = slice(pairs, 2 * pairs) if angles.halves else slice(1, 2 * pairs, 2)
        cos = self.put(angles.cos)[:, None]
        sin = self.put(angles.sin)[:, None]
        heads = _by_size(x, angles.head_size).unflatten(0, (-1, positions))
        out = heads.clone()
        out[..., first] = heads[..., first] * cos - heads[..., second] * sin
        out[..., second] = heads[..., first] * sin + heads[..., second] * cos
        return out.reshape(x.shape)

    def attend(
        self, q: Array, k: Array, v: Array, sinks: Floats | None, how: Heads, over: Sequences, name: str
    ) -> Array:
        both = self.torch.cat([_by_size(k, how.size), _by_size(v, how.value_size)], -1)
        queries = _by_size(q, how.size).unflatten(1, (both.shape[1], -1))
        if cache := over.cache:
            past = int(over.segments[0, 1])
            seen = kept(cache.positions, name, lambda: both.new_zeros(cache.context, *both.shape[1:]))
            seen[past : past + len(q)] = both
            return self._attend_last(queries, seen[: past + len(q)], sinks, how)
        results = []
        for trunk, *branches in over.trees(len(q)):
            results.append(self._attend_last(queries[trunk], both[trunk], sinks, how))
            for rows in branches:
                results.append(self._attend_last(queries[rows], self.torch.cat([both[trunk], both[rows]]), sinks, how))
        return self.torch.cat(results)

    def _attend_last(self, queries: Array, seen: Array, sinks: Floats | None, how: Heads) -> Array:
        """The last positions' queries, (rows, KV heads, group, size), against every position's key and value."""
        if len(queries) == len(seen) <= how.window and sinks is None and not how.cap:
            return self._attend_fused(queries, seen, how)
        places = self.torch.arange(len(seen), device=self.device)
        results = []
        for rows in slices(len(queries), _QUERIES):
            scores = how.scale * self.torch.einsum("qhgd,khd->hgqk", queries[rows], seen[..., : how.size])
            if how.cap:
                scores = how.cap * (scores / how.cap).tanh()
            back = places[len(seen) - len(queries) :][rows, None] - places
            scores = scores.masked_fill((back >= how.window) | ((back < 0) & how.causal), -self.torch.inf)
            total = scores.logsumexp(-1, keepdim=True)
            if sinks is not None:
                total = total.logaddexp(self.put(sinks).view(*scores.shape[:2], 1, 1))
            results.append(self.torch.einsum("hgqk,khd->qhgd", (scores - total).exp(), seen[..., how.size :]))
        return self.torch.cat(results).flatten(1)

    def _attend_fused(self, queries: Array, seen: Array, how: Heads) -> Array:
        both = seen.repeat_interleave(queries.shape[2], 1)
        parts = (queries.flatten(1, 2), both[..., : how.size], both[..., how.size :])
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        mixed = self._functional.scaled_dot_product_attention(q, k, v, is_causal=how.causal, scale=how.scale)
        return mixed[0].transpose(0, 1).flatten(1).contiguous()

    def convolve(self, x: Array, taps: Floats, over: Sequences, name: str) -> Array:
        weights = self.put(taps)

        def step(rows: slice, history: Array) -> tuple[Array, Array]:
            padded = self.torch.cat([history, x[rows]])
            count = rows.stop - rows.start
            return sum(weight * padded[tap : tap + count] for tap, weight in enumerate(weights)), padded[count:]

        return self._recur(step, x.new_zeros(len(taps) - 1, x.shape[1]), len(x), over, name)

    def delta_rule(
        self, q: Array, k: Array, v: Array, log_decay: Array, beta: Array, key_of: Ints, over: Sequences, name: str
    ) -> Array:
        index = self.put(key_of)
        q, k = (a.unflatten(1, (int(key_of.max()) + 1, -1))[:, index] for a in (q, k))
        v = v.unflatten(1, (len(key_of), -1))
        inputs = [a.transpose(0, 1) for a in (q, k, v, log_decay[..., None], beta[..., None])]

        def step(rows: slice, state: Array) -> tuple[Array, Array]:
            results = []
            for chunk in zip(*(a[:, rows].split(_DELTA_CHUNK, 1) for a in inputs), strict=True):
                result, state = self._delta_chunk(state, *chunk)
                results.append(result)
            return self.torch.cat(results, 1).transpose(0, 1).flatten(1), state

        return self._recur(step, v.new_zeros(len(key_of), k.shape[2], v.shape[2]), len(v), over, name)

    def _delta_chunk(
        self, state: Array, q: Array, k: Array, v: Array, log_decay: Array, beta: Array
    ) -> tuple[Array, Array]:
        """Arrays are (heads, rows, size). The rows' changes to the state solve one triangular system."""
        logs = log_decay.cumsum(1)
        decays = (logs - logs.mT).tril().exp().tril()
        coupling = (beta * k @ k.mT * decays).tril(-1)
        misses = beta * (v - logs.exp() * k @ state)
        changes = self.torch.linalg.solve_triangular(coupling, misses, upper=False, unitriangular=True)
        result = logs.exp() * q @ state + (q @ k.mT * decays) @ changes
        return result, logs[:, -1:].exp() * state + (k * (logs[:, -1:] - logs).exp()).mT @ changes

    def wkv(self, r: Array, k: Array, v: Array, w: Array, bonus: Floats, over: Sequences, name: str) -> Array:
        heads, size = bonus.shape
        r, k, v, decay = (_by_size(a, size) for a in (r, k, v, (-w.exp()).exp()))
        own = self.put(bonus)[..., None]

        def step(rows: slice, state: Array) -> tuple[Array, Array]:
            results = []
            for t in range(rows.start, rows.stop):
                outer = k[t, :, :, None] * v[t, :, None]
                results.append((r[t, :, None] @ (state + own * outer)).flatten())
                state = decay[t, :, :, None] * state + outer
            return self.torch.stack(results), state

        return self._recur(step, r.new_zeros(heads, size, size), len(r), over, name)

    def _recur(
        self, step: Callable[[slice, Array], tuple[Array, Array]], empty: Array, rows: int, over: Sequences, name: str
    ) -> Array:
        """`step` takes a segment from a state to its result and the state after it."""
        results = []
        for trunk, *branches in over.trees(rows):
            result, state = step(trunk, over.cache.states.get(name, empty) if over.cache else empty)
            results += [result, *(step(branch, state)[0] for branch in branches)]
            if over.cache:
                over.cache.states[name] = state
        return self.torch.cat(results)


def _by_size(x: Array, size: int) -> Array:
    return x.unflatten(1, (x.shape[1] // size, size))


def _scores(logits: Array, routing: Routing) -> Array:
    return logits.sigmoid() if routing.sigmoid else logits.softmax(-1)


def _rounded(x: Array, block: int) -> Array:
    """A quantized matrix meets inputs rounded to 8 bits, as it does in llama.cpp."""
    blocks = _by_size(x, block)
    unit = blocks.abs().amax(-1, keepdim=True) / 127
    levels = (blocks * (1 / unit.clamp(min=1e-30))).round()
    return (levels * (unit.half() if block == 32 else unit)).flatten(1)
