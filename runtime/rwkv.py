"""The forward pass of RWKV-6."""

from dataclasses import replace

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime import ops
from ggufsmith.runtime.network import Network, Route, Steps

_GROUP_EPSILON = 64e-5
_MIXED = "wkvrg"  # decay, key, value, receptance and gate each see their own blend of a token and the one before


class Rwkv(Network):
    def layer(self, x: Floats, index: int, choices: list[Ints]) -> Steps[None]:
        block, everyone = f"blk.{index}.", self.everyone(x)
        self.add(
            x, everyone, (yield from self._time_mix(block + "time_mix_", self.norm(x, block + "attn_norm"), everyone))
        )
        h = self.norm(x, block + "attn_norm_2")
        self.add(x, everyone, (yield from self._channel_mix(block + "channel_mix_", h, everyone)))
        if (period := self.model.get(".rescale_every_n_layers", int, 0)) and (index + 1) % period == 0:
            x *= 0.5

    def _time_mix(self, prefix: str, h: Floats, route: Route) -> Steps[Floats]:
        back, head_size = self._step_back(prefix, h), self.hp.head_size
        (low,) = yield from self.project(h + back * self.vectors[prefix + "lerp_x.weight"], route, prefix + "w1")
        lerps = self._lerps(prefix)

        def blended(part: str, module: str) -> Steps[Floats]:
            i = _MIXED.index(part)
            (lerp,) = yield from self.project(np.tanh(np.hsplit(low, 5)[i]), replace(route, expert=i), prefix + "w2")
            lerp += lerps[i]
            lerp *= back
            lerp += h
            return (yield from self.project(lerp, route, prefix + module))[0]

        (w,) = yield from self.project(np.tanh((yield from blended("w", "decay_w1"))), route, prefix + "decay_w2")
        w += self.vectors[prefix + "decay.weight"]
        k = yield from blended("k", "key")
        v = yield from blended("v", "value")
        r = yield from blended("r", "receptance")
        bonus = floats_of(self.model.tensors[prefix + "first.weight"]).reshape(-1, head_size)
        state = self.memory.state(prefix + "state", lambda: ops.wkv_state(*bonus.shape)) if self.memory else None
        y = ops.normalise(
            ops.wkv(r, k, v, w, bonus, self.length, state), np.ones(head_size, np.float32), _GROUP_EPSILON, True
        )
        y *= self.vectors[prefix + "ln.weight"]
        y += self.vectors[prefix + "ln.bias"]
        y = ops.activate(y, (yield from blended("g", "gate")), gelu=False)
        return (yield from self.project(y, route, prefix + "output", ends_branch=True))[0]

    def _channel_mix(self, prefix: str, h: Floats, route: Route) -> Steps[Floats]:
        back = self._step_back(prefix, h)
        (r,) = yield from self.project(h + back * self.vectors[prefix + "lerp_r.weight"], route, prefix + "receptance")
        (k,) = yield from self.project(h + back * self.vectors[prefix + "lerp_k.weight"], route, prefix + "key")
        (v,) = yield from self.project(np.square(np.maximum(k, 0, out=k), out=k), route, prefix + "value")
        return v * ops.sigmoid(r)

    def _step_back(self, prefix: str, h: Floats) -> Floats:
        """The previous token's features, less each token's own."""
        back, sequences = -h, (-1, self.length, h.shape[1])
        back.reshape(sequences)[:, 1:] += h.reshape(sequences)[:, :-1]
        if self.memory:
            previous = self.memory.state(prefix, lambda: np.zeros_like(h[0]))
            back[0] += previous
            previous[:] = h[-1]
        return back

    def _lerps(self, prefix: str) -> Floats:
        if fused := self.model.tensors.get(prefix + "lerp_fused.weight"):
            return floats_of(fused).reshape(len(_MIXED), -1)
        return np.stack([self.vectors[f"{prefix}lerp_{part}.weight"] for part in _MIXED])
