"""The forward pass of every transformer decoder.

A layer is a generator. It yields a `Site` wherever it needs matrix products, and is sent the
results. Whoever drives it decides where the weights come from, and may study the inputs on the way.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.codec import decode
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime import ops
from ggufsmith.runtime.architecture import read_hyperparameters
from ggufsmith.runtime.rope import rope_turns


@dataclass(frozen=True)
class Site:
    """One input, and the weights that multiply it."""

    names: tuple[str, ...]
    inputs: Floats  # (tokens, columns)
    expert: int = 0


Result = TypeVar("Result")
Steps = Generator[Site, list[Floats], Result]


class Decoder:
    """Runs sequences of one length, stacked into the rows of the residual stream `x`."""

    def __init__(self, model: Model, length: int) -> None:
        self.model = model
        self.length = length
        self.hp = hp = read_hyperparameters(model)
        if not hp.architecture.rope and length > hp.context_length:
            raise InputError(f"{model.source}: has positions for {hp.context_length} tokens, not {length}")
        self.turns = rope_turns(model, hp, length)
        self.vectors = {name: floats_of(t) for name, t in model.tensors.items() if len(t.shape) == 1}

    def embed(self, tokens: Ints) -> Floats:
        """(sequences, length) ids to the residual stream."""
        table, ids = self.model.tensors["token_embd.weight"], tokens.ravel()
        if not 0 <= ids.min() <= ids.max() < table.rows:
            raise InputError(f"{self.model.source}: has no embedding for the token {ids.max()}")
        x = np.empty((len(ids), table.columns), np.float32)

        def look_up(rows: slice) -> None:
            if (here := np.flatnonzero((ids >= rows.start) & (ids < rows.stop))).size:
                x[here] = decode(table.read(rows)[ids[here] - rows.start], table.type)

        parallel_map(look_up, table.row_slices())
        x *= self.hp.embedding_scale
        if not self.hp.architecture.rope:
            positions = self.model.tensors["position_embd.weight"].select_rows(0, self.length)
            x.reshape(*tokens.shape, -1)[:] += floats_of(positions)
        return x

    def layer(self, x: Floats, index: int) -> Steps[None]:
        """Updates x in place."""
        block, hp = f"blk.{index}.", self.hp
        everyone, gains = np.arange(len(x)), np.full(len(x), hp.residual_scale, np.float32)
        ops.add_rows(x, everyone, gains, (yield from self._attention(block, self.norm(x, block + "attn_norm"))))
        h = self.norm(x, block + "ffn_norm")
        if not hp.n_expert:
            ops.add_rows(x, everyone, gains, (yield from self._feed_forward(block, h)))
            return

        (logits,) = yield from self._project(h, block + "ffn_gate_inp")
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : hp.n_expert_used]  # (tokens, used)
        shares = np.exp(ops.log_softmax(np.take_along_axis(logits, chosen, axis=1))) * hp.residual_scale
        for expert in range(hp.n_expert):
            rows, slots = np.divmod(np.flatnonzero(chosen == expert), hp.n_expert_used)
            y = yield from self._feed_forward(block, h[rows], "_exps", expert)
            ops.add_rows(x, rows, shares[rows, slots], y)

    def norm(self, x: Floats, name: str) -> Floats:
        weight = self.vectors[name + ".weight"]
        return self._biased(ops.normalise(x, weight, self.hp.epsilon, self.hp.architecture.layer_norm), name)

    def _attention(self, block: str, h: Floats) -> Steps[Floats]:
        hp = self.hp
        if block + "attn_qkv.weight" in self.model.tensors:
            (fused,) = yield from self._project(h, block + "attn_qkv")
            ends = np.cumsum([hp.n_head, hp.n_head_kv]) * hp.head_size
            q, k, v = map(np.ascontiguousarray, np.split(fused, ends, axis=1))
        else:
            q, k, v = yield from self._project(h, block + "attn_q", block + "attn_k", block + "attn_v")
        if self.turns is not None:
            ops.rotate(q, self.turns, hp.head_size)
            ops.rotate(k, self.turns, hp.head_size)
        mixed = ops.attend(q, k, v, self.length, hp.head_size, hp.attention_scale)
        return (yield from self._project(mixed, block + "attn_output"))[0]

    def _feed_forward(self, block: str, h: Floats, suffix: str = "", expert: int = 0) -> Steps[Floats]:
        up, gate, down = (f"{block}ffn_{part}{suffix}" for part in ("up", "gate", "down"))
        names = (up, gate) if self.hp.architecture.gated else (up,)
        inner = ops.activate(*(yield from self._project(h, *names, expert=expert)))
        return (yield from self._project(inner, down, expert=expert))[0]

    def _project(self, inputs: Floats, *modules: str, expert: int = 0) -> Steps[list[Floats]]:
        outputs = yield Site(tuple(f"{module}.weight" for module in modules), inputs, expert)
        return [self._biased(y, module) for y, module in zip(outputs, modules, strict=True)]

    def _biased(self, y: Floats, module: str) -> Floats:
        if (bias := self.vectors.get(module + ".bias")) is not None:
            y += bias
        return y
