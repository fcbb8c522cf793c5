"""The gated delta net: linear attention whose state forgets, and corrects what it holds for each key."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.runtime.backends.operations import Activation, Array
from ggufsmith.runtime.modules.batch import Batch, Sink, cell
from ggufsmith.runtime.modules.layer import Body
from ggufsmith.runtime.modules.linear import Linear, Steps, project, write
from ggufsmith.runtime.modules.module import Footprint, Small
from ggufsmith.runtime.modules.norm import Norm


@dataclass(frozen=True)
class DeltaNet(Body):
    name: str
    inputs: tuple[Linear, ...]  # Q, K and V in one; the output's gate; and beta and alpha, apart or in one
    filters: Small  # (channels, length), over Q, K and V
    q_norm: Norm
    k_norm: Norm
    alpha_bias: Small  # (1, heads)
    rates: Small  # (heads,): the logarithm of the decay is this, times softplus(alpha)
    output_norm: Norm
    output: Linear
    heads: int
    key_heads: int
    is_grouped: bool  # the heads that share a key head lie together; else the key heads repeat in turn

    @property
    def footprint(self) -> Footprint:
        channels, length = self.filters.tensor.shape
        return Footprint(state=self.heads * self.k_norm.size * self.output_norm.size + channels * (length - 1))

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        mixed = self._mix(batch, *(yield from project(batch, h, sink.route, *self.inputs)))
        yield from write(batch, mixed, sink, self.output)

    def _mix(self, batch: Batch, qkv: Array, gate: Array, *strengths: Array) -> Array:
        ops = batch.ops
        group = self.heads // self.key_heads
        key_width = self.key_heads * self.k_norm.size
        beta, alpha = strengths if len(strengths) == 2 else ops.split(strengths[0], [group, group], self.key_heads)
        beta = ops.apply(beta, "sigmoid")
        alpha = ops.add_bias(alpha, self.alpha_bias.values, cell(0))
        log_decay = ops.scale(ops.apply(alpha, "softplus"), self.rates.values)
        qkv = ops.activate(ops.convolve(qkv, self._taps, batch.sequences, self.name + "conv"), None, Activation.SILU)
        q, k, v = ops.split(qkv, [key_width, key_width, gate.shape[1]])
        q = self.q_norm(batch, q)
        k = self.k_norm(batch, k)
        mixed = ops.delta_rule(q, k, v, log_decay, beta, self._key_of, batch.sequences, self.name)
        return ops.activate(self.output_norm(batch, mixed), gate, Activation.SILU)

    @cached_property
    def _taps(self) -> Floats:
        return np.ascontiguousarray(self.filters.values.T)

    @cached_property
    def _key_of(self) -> Ints:
        heads = np.arange(self.heads, dtype=np.int64)
        return heads // (self.heads // self.key_heads) if self.is_grouped else heads % self.key_heads
