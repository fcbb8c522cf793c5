"""The forward pass of every transformer decoder.

A layer is a generator. It yields a `Site` wherever it needs matrix products, and is sent the
results. Whoever drives it decides where the weights come from, and may study the inputs on the way.
"""

import copy
from collections.abc import Generator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.codec import decode
from ggufsmith.quant.presets import output_name
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime import ops
from ggufsmith.runtime.architecture import read_hyperparameters
from ggufsmith.runtime.ops import Operations
from ggufsmith.runtime.rope import rope_turns


@dataclass(frozen=True)
class Route:
    """The tokens of a batch that take one branch, and how strongly its result is added to each."""

    rows: Ints
    gains: Floats
    expert: int = 0


@dataclass(frozen=True)
class Site:
    """One input, and the weights that multiply it."""

    names: tuple[str, ...]
    inputs: Floats  # (tokens, columns)
    route: Route
    ends_branch: bool = False  # its one result goes straight into the residual stream


Result = TypeVar("Result")
Steps = Generator[Site, list[Floats], Result]


class Decoder:
    """Runs sequences of one length, stacked into the rows of the residual stream `x`."""

    def __init__(self, model: Model, length: int) -> None:
        self.model = model
        self.length = length
        self.ops: Operations = ops
        self.hp = hp = read_hyperparameters(model)
        if not hp.architecture.rope and length > hp.context_length:
            raise InputError(f"{model.source}: has positions for {hp.context_length} tokens, not {length}")
        self.turns = rope_turns(model, hp, length)
        self.vectors = {name: floats_of(t) for name, t in model.tensors.items() if len(t.shape) == 1}

    def using(self, operations: Operations) -> "Decoder":
        other = copy.copy(self)
        other.ops = operations
        return other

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

    def layer(self, x: Floats, index: int, choices: list[Ints]) -> Steps[None]:
        """Updates x in place. Passes that share a `choices` list use the experts that the first one chose."""
        block, hp = f"blk.{index}.", self.hp
        everyone = self._everyone(x)
        y = yield from self._attention(block, self.norm(x, block + "attn_norm"), everyone)
        self.ops.add_rows(x, everyone.rows, everyone.gains, y)
        h = self.norm(x, block + "ffn_norm")
        if not hp.n_expert:
            self.ops.add_rows(x, everyone.rows, everyone.gains, (yield from self._feed_forward(block, "", h, everyone)))
            return

        (logits,) = yield from self._project(h, everyone, block + "ffn_gate_inp")
        if not choices:
            choices.append(np.argsort(-logits, axis=1, kind="stable")[:, : hp.n_expert_used])  # (tokens, used)
        shares = np.exp(ops.log_softmax(np.take_along_axis(logits, choices[0], axis=1)))
        for expert in range(hp.n_expert):
            rows, slots = np.divmod(np.flatnonzero(choices[0] == expert), hp.n_expert_used)
            route = Route(rows, everyone.gains[rows] * shares[rows, slots], expert)
            self.ops.add_rows(
                x,
                rows,
                route.gains,
                (yield from self._feed_forward(block, "_exps", self.ops.take_rows(h, rows), route)),
            )

    def output_site(self, x: Floats) -> Site:
        return Site((output_name(self.model),), self.norm(x, "output_norm"), self._everyone(x))

    def _everyone(self, x: Floats) -> Route:
        return Route(np.arange(len(x)), np.full(len(x), self.hp.residual_scale, np.float32))

    def norm(self, x: Floats, name: str) -> Floats:
        weight = self.vectors[name + ".weight"]
        return self._biased(self.ops.normalise(x, weight, self.hp.epsilon, self.hp.architecture.layer_norm), name)

    def _attention(self, block: str, h: Floats, route: Route) -> Steps[Floats]:
        hp = self.hp
        if block + "attn_qkv.weight" in self.model.tensors:
            (fused,) = yield from self._project(h, route, block + "attn_qkv")
            q, k, v = self.ops.split(fused, [n * hp.head_size for n in (hp.n_head, hp.n_head_kv, hp.n_head_kv)])
        else:
            q, k, v = yield from self._project(h, route, block + "attn_q", block + "attn_k", block + "attn_v")
        if self.turns is not None:
            self.ops.rotate(q, self.turns, hp.head_size)
            self.ops.rotate(k, self.turns, hp.head_size)
        mixed = self.ops.attend(q, k, v, self.length, hp.head_size, hp.attention_scale)
        return (yield from self._project(mixed, route, block + "attn_output", ends_branch=True))[0]

    def _feed_forward(self, block: str, suffix: str, h: Floats, route: Route) -> Steps[Floats]:
        up, gate, down = (f"{block}ffn_{part}{suffix}" for part in ("up", "gate", "down"))
        names = (up, gate) if self.hp.architecture.gated else (up,)
        inner = self.ops.activate(*(yield from self._project(h, route, *names)))
        return (yield from self._project(inner, route, down, ends_branch=True))[0]

    def _project(self, inputs: Floats, route: Route, *modules: str, ends_branch: bool = False) -> Steps[list[Floats]]:
        outputs = yield Site(tuple(f"{module}.weight" for module in modules), inputs, route, ends_branch)
        return [self._biased(y, module) for y, module in zip(outputs, modules, strict=True)]

    def _biased(self, y: Floats, module: str) -> Floats:
        if (bias := self.vectors.get(module + ".bias")) is not None:
            y += bias
        return y
