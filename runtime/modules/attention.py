"""Attention with grouped queries."""

from dataclasses import dataclass
from typing import Literal

from ggufsmith.runtime.backends.operations import NO_WINDOW, Array, Heads
from ggufsmith.runtime.modules.batch import Batch, Sink
from ggufsmith.runtime.modules.layer import Body
from ggufsmith.runtime.modules.linear import Linear, Steps, project, write
from ggufsmith.runtime.modules.module import Footprint, Small
from ggufsmith.runtime.modules.norm import Norm, normed
from ggufsmith.runtime.modules.rope import Rope


@dataclass(frozen=True)
class Attention(Body):
    name: str  # of its keys and values, in the cache and for other layers
    inputs: tuple[Linear, ...]  # Q, K and V; or Q and K, which gives V too; or all in one; or Q, if it borrows
    output: Linear
    heads: int
    kv_heads: int
    how: Heads
    rope: Rope | None
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    v_norm: Norm | None = None
    sinks: Small | None = None
    is_gated: bool = False  # each head's query is followed by a gate on its result
    sharing: Literal["lends", "borrows"] | None = None  # of keys and values, between layers

    @property
    def footprint(self) -> Footprint:
        if self.sharing == "borrows":
            return Footprint()
        window = 0 if self.how.window == NO_WINDOW else self.how.window
        return Footprint(self.kv_heads * (self.how.size + self.how.value_size), window=window)

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        mixed = self._mix(batch, *(yield from project(batch, h, sink.route, *self.inputs)))
        yield from write(batch, mixed, sink, self.output)

    def _mix(self, batch: Batch, q: Array, *rest: Array) -> Array:
        ops = batch.ops
        size = self.how.size
        if self.sharing == "borrows":
            k, v = (batch.side[self.name + part] for part in "kv")
        elif rest:
            k, v = self._keys_and_values(batch, rest[0], rest[-1])
        else:
            kv_width = self.kv_heads * size
            q, k, v = ops.split(q, [q.shape[1] - 2 * kv_width, kv_width, kv_width])
            k, v = self._keys_and_values(batch, k, v)
        if self.is_gated:
            q, gate = ops.split(q, [size, size], self.heads)
        q = self._rotated(batch, normed(self.q_norm, batch, q))
        mixed = ops.attend(q, k, v, self.sinks.values if self.sinks else None, self.how, batch.sequences, self.name)
        return ops.multiply(ops.apply(gate, "sigmoid"), mixed) if self.is_gated else mixed

    def _keys_and_values(self, batch: Batch, k: Array, v: Array) -> tuple[Array, Array]:
        v = normed(self.v_norm, batch, v)
        k = self._rotated(batch, normed(self.k_norm, batch, k))
        if self.sharing == "lends":
            batch.side[self.name + "k"] = k
            batch.side[self.name + "v"] = v
        return k, v

    def _rotated(self, batch: Batch, x: Array) -> Array:
        return batch.ops.rotate(x, batch.angles(self.rope)) if self.rope else x
