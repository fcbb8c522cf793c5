"""A mixture of experts."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from ggufsmith.core.model import Ints
from ggufsmith.runtime.backends.operations import Array, Routing
from ggufsmith.runtime.modules.batch import Batch, Route, Sink, cell
from ggufsmith.runtime.modules.layer import Body
from ggufsmith.runtime.modules.linear import Fork, Linear, Steps, project
from ggufsmith.runtime.modules.mlp import MLP
from ggufsmith.runtime.modules.module import Small
from ggufsmith.runtime.modules.norm import Norm, normed


@dataclass(frozen=True)
class MoE(Body):
    router: Linear
    experts: MLP
    routing: Routing
    choice_bias: Small | None = None  # on the scores, for choosing only
    scale: float = 1.0
    expert_scales: Small | None = None
    router_norm: Norm | None = None  # if the router and the experts normalise their input apart
    expert_norm: Norm | None = None

    @property
    def count(self) -> int:
        return self.router.weight.rows

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        ops = batch.ops
        (logits,) = yield from project(batch, normed(self.router_norm, batch, h), sink.route, self.router)
        if self.router.name not in batch.choices:
            bias = self.choice_bias.values if self.choice_bias else None
            batch.choices[self.router.name] = ops.choose_experts(logits, bias, self.routing)
        choices = batch.choices[self.router.name]
        scales = np.full(self.count, sink.gain * self.scale, np.float32)
        if self.expert_scales:
            scales *= self.expert_scales.values
        shares = ops.share_experts(logits, choices, self.routing, scales)
        h = normed(self.expert_norm, batch, h)
        is_one_token = batch.sequences.cache is not None and len(h) == 1

        def expert(route: Route) -> Steps[None]:
            inputs = h if is_one_token else ops.take_rows(h, route.rows)
            yield from self.experts.add(batch, inputs, replace(sink, route=route))

        yield Fork(map(expert, _slots(choices, shares) if is_one_token else self._routes(batch, choices, shares)))

    def _routes(self, batch: Batch, choices: Ints, shares: Array) -> Iterator[Route]:
        """Tokens, grouped by expert. Only generation leaves out experts, since tuning must meet every one."""
        order = np.argsort(choices, axis=None, kind="stable")
        ends = np.bincount(choices.ravel(), minlength=self.count).cumsum()
        for expert, places in enumerate(np.split(order, ends[:-1])):
            if len(places) or not batch.sequences.cache:
                yield Route(places // self.routing.used, batch.ops.take_rows(shares, places), cell(expert))


def _slots(choices: Ints, shares: Array) -> Iterator[Route]:
    """One token's routes, as views that follow a recorded pass."""
    for slot in range(choices.shape[1]):
        yield Route(cell(0), shares[slot : slot + 1], choices[0, slot : slot + 1])
