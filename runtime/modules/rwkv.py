"""RWKV-6's two branches. Each blends a token with the one before it."""

from dataclasses import dataclass

import numpy as np

from ggufsmith.runtime.backends.operations import Activation, Array
from ggufsmith.runtime.modules.batch import Batch, Sink, cell
from ggufsmith.runtime.modules.layer import Body
from ggufsmith.runtime.modules.linear import Linear, Steps, project, write
from ggufsmith.runtime.modules.module import Footprint, Small
from ggufsmith.runtime.modules.norm import Norm

BLENDS = "wkvrg"  # decay, key, value, receptance and gate each see a blend of their own


@dataclass(frozen=True)
class TimeMix(Body):
    name: str
    first_blend: Small
    blend_down: Linear
    blend_up: Linear  # one for each of `BLENDS`
    blends: tuple[Small, ...]  # (1, width) each
    decay_down: Linear
    decay_up: Linear
    key: Linear
    value: Linear
    receptance: Linear
    bonus: Small  # (heads, head size)
    group_norm: Norm
    group_weight: Small
    group_bias: Small  # (1, width)
    gate: Linear
    output: Linear

    @property
    def footprint(self) -> Footprint:
        return Footprint(state=self.bonus.tensor.size * (self.bonus.tensor.columns + 1))

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        ops = batch.ops
        back = _step_back(batch, h, self.name + "shift")
        (low,) = yield from project(batch, _blend(batch, h, back, self.first_blend), sink.route, self.blend_down)
        lows = ops.split(ops.apply(low, "tanh"), [self.blend_up.weight.columns] * len(BLENDS))

        def blended(part: str, linear: Linear) -> Steps[Array]:
            index = BLENDS.index(part)
            (share,) = yield from project(batch, lows[index], sink.route.through(index), self.blend_up)
            share = ops.add_bias(share, self.blends[index].values, cell(0))
            (y,) = yield from project(batch, ops.add(ops.multiply(share, back), h), sink.route, linear)
            return y

        w = ops.apply((yield from blended("w", self.decay_down)), "tanh")
        (w,) = yield from project(batch, w, sink.route, self.decay_up)
        k = yield from blended("k", self.key)
        v = yield from blended("v", self.value)
        r = yield from blended("r", self.receptance)
        y = self.group_norm(batch, ops.wkv(r, k, v, w, self.bonus.values, batch.sequences, self.name))
        y = ops.add_bias(ops.scale(y, self.group_weight.values), self.group_bias.values, cell(0))
        y = ops.activate(y, (yield from blended("g", self.gate)), Activation.SILU)
        yield from write(batch, y, sink, self.output)


@dataclass(frozen=True)
class ChannelMix(Body):
    name: str
    receptance_blend: Small
    receptance: Linear
    key_blend: Small
    key: Linear
    value: Linear

    @property
    def footprint(self) -> Footprint:
        return Footprint(state=self.key.weight.columns)

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        back = _step_back(batch, h, self.name)
        (r,) = yield from project(batch, _blend(batch, h, back, self.receptance_blend), sink.route, self.receptance)
        (k,) = yield from project(batch, _blend(batch, h, back, self.key_blend), sink.route, self.key)
        (v,) = yield from project(batch, batch.ops.apply(k, "squared_relu"), sink.route, self.value)
        batch.add(sink, batch.ops.multiply(v, batch.ops.apply(r, "sigmoid")))


def _step_back(batch: Batch, h: Array, name: str) -> Array:
    """The previous token's features, less each token's own."""
    taps = np.array([[1], [-1]], np.float32).repeat(h.shape[1], axis=1)
    return batch.ops.convolve(h, taps, batch.sequences, name)


def _blend(batch: Batch, h: Array, back: Array, share: Small) -> Array:
    return batch.ops.add(batch.ops.scale(batch.ops.copy(back), share.values), h)
