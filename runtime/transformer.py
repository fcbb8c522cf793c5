"""The forward pass of every transformer. The tensors that a file has decide which steps it takes."""

import numpy as np

from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.runtime import ops
from ggufsmith.runtime.architecture import Hyperparameters
from ggufsmith.runtime.network import Network, Route, Steps
from ggufsmith.runtime.rope import rope_of


class Transformer(Network):
    def __init__(self, model: Model, hp: Hyperparameters, length: int) -> None:
        super().__init__(model, hp, length)
        self._ropes = {windowed: rope_of(model, hp, length, windowed) for windowed in {False, bool(hp.window)}}
        self._causal = model.get(".attention.causal", bool, True)

    def layer(self, x: Floats, index: int, choices: list[Ints]) -> Steps[None]:
        block, kind, everyone = f"blk.{index}.", self.hp.architecture, self.everyone(x)
        h = self.norm_if_any(x, block + "attn_norm")
        # Falcon 40B's second norm is the attention's, and its first the feed-forward branch's.
        attended = self.norm(x, block + "attn_norm_2") if block + "attn_norm_2.weight" in self.vectors else h
        y = yield from self._attention(block, index, attended, everyone)
        self.add(x, everyone, self.norm_if_any(y, block + "post_attention_norm"))
        if kind.kind == "encoder":
            x[:] = self.norm(x, block + "attn_output_norm")

        if not kind.parallel:
            h = self.norm_if_any(x, block + "ffn_norm")
        if self.hp.n_expert:
            yield from self._experts(x, block, h, choices)
        else:
            y = yield from self._feed_forward(block, "", h, everyone)
            self.add(x, everyone, self.norm_if_any(y, block + "post_ffw_norm"))
        if kind.kind == "encoder":
            x[:] = self.norm(x, block + "layer_output_norm")

    def _attention(self, block: str, index: int, h: Floats, route: Route) -> Steps[Floats]:
        hp, windowed = self.hp, self.hp.is_windowed(index)
        if block + "attn_qkv.weight" in self.model.tensors:
            (fused,) = yield from self.project(h, route, block + "attn_qkv")
            q, k, v = self.ops.split(fused, [n * hp.head_size for n in (hp.n_head, hp.n_head_kv, hp.n_head_kv)])
        else:
            q, k, v = yield from self.project(h, route, block + "attn_q", block + "attn_k", block + "attn_v")
        q, k = self.norm_if_any(q, block + "attn_q_norm"), self.norm_if_any(k, block + "attn_k_norm")
        if rope := self._ropes[windowed]:
            self.ops.rotate(q, rope)
            self.ops.rotate(k, rope)
        window = hp.window if windowed else self.length
        how = ops.Attention(self.length, hp.head_size, hp.attention_scale, window, hp.attention_cap, self._causal)
        return (yield from self._last(self.ops.attend(q, k, v, how), route, block + "attn_output"))

    def _feed_forward(self, block: str, suffix: str, h: Floats, route: Route) -> Steps[Floats]:
        kind, up, gate = self.hp.architecture, f"{block}ffn_up{suffix}", f"{block}ffn_gate{suffix}"
        parts = yield from self.project(h, route, *((up, gate) if kind.gate == "separate" else (up,)))
        if kind.gate == "fused":
            parts = self.ops.split(parts[0], [parts[0].shape[1] // 2] * 2)[::-1]
        inner = self.ops.activate(parts[0], parts[1] if kind.gate else None, kind.gelu)
        del parts  # the gate is large, and a halted layer would keep it
        return (yield from self._last(inner, route, f"{block}ffn_down{suffix}"))

    def _experts(self, x: Floats, block: str, h: Floats, choices: list[Ints]) -> Steps[None]:
        hp, everyone = self.hp, self.everyone(x)
        (logits,) = yield from self.project(h, everyone, block + "ffn_gate_inp")
        if not choices:
            choices.append(np.argsort(-logits, axis=1, kind="stable")[:, : hp.n_expert_used])  # (tokens, used)
        chosen = np.take_along_axis(ops.log_softmax(logits), choices[0], axis=1)
        shares = np.exp(ops.log_softmax(chosen) if hp.architecture.renormalise else chosen)
        for expert in range(hp.n_expert):
            rows, slots = np.divmod(np.flatnonzero(choices[0] == expert), hp.n_expert_used)
            route = Route(rows, everyone.gains[rows] * shares[rows, slots], expert)
            self.add(x, route, (yield from self._feed_forward(block, "_exps", self.ops.take_rows(h, rows), route)))
        if hp.architecture.shared_expert:
            route = Route(
                everyone.rows, ops.sigmoid(np.einsum("ij,j", h, self.vectors[block + "ffn_gate_inp_shexp.weight"]))
            )
            self.add(x, route, (yield from self._feed_forward(block, "_shexp", h, route)))

    def _last(self, inputs: Floats, route: Route, module: str) -> Steps[Floats]:
        return (yield from self.project(inputs, route, module, ends_branch=not self.hp.architecture.post_norms))[0]
