"""Feed-forward branches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ggufsmith.runtime.backends.operations import Activation, Array
from ggufsmith.runtime.modules.batch import Batch, Sink
from ggufsmith.runtime.modules.layer import Body
from ggufsmith.runtime.modules.linear import Linear, Steps, project, write
from ggufsmith.runtime.modules.module import Small


@dataclass(frozen=True)
class MLP(Body):
    """One, or a stack of experts, of which the sink's route names one."""

    inputs: tuple[Linear, ...]  # up and its gate; or the gate and up in one; or up alone
    down: Linear
    activation: Activation

    def matrices(self) -> Iterator[tuple[Linear, int]]:
        return iter(sorted(super().matrices(), key=lambda matrix: matrix[1]))

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        inner = self._activated(batch, *(yield from project(batch, h, sink.route, *self.inputs)))
        yield from write(batch, inner, sink, self.down)

    def _activated(self, batch: Batch, up: Array, gate: Array | None = None) -> Array:
        inner = self.down.weight.columns
        if up.shape[1] > inner:
            gate, up = batch.ops.split(up, [inner, inner])
        return batch.ops.activate(up, gate, self.activation)


@dataclass(frozen=True)
class Gated(Body):
    """A body whose result is scaled, for each token, by the sigmoid of a dot product."""

    weight: Small
    body: Body

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        gains = batch.ops.scale(batch.ops.sigmoid_of_dot(h, self.weight.values), sink.gain)
        yield from self.body.add(batch, h, replace(sink, route=replace(sink.route, gains=gains)))
