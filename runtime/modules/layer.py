"""How modules are put together: branches of the residual stream, and the steps of a layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from ggufsmith.runtime.backends.operations import Array
from ggufsmith.runtime.modules.batch import Batch, Sink
from ggufsmith.runtime.modules.linear import Steps
from ggufsmith.runtime.modules.module import Module, Small
from ggufsmith.runtime.modules.norm import Norm


class Body(Module, ABC):
    """A function of the tokens' states, such as attention."""

    @abstractmethod
    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        """Adds its result to the sink, and leaves `h` as it is."""


class Step(Module, ABC):
    @abstractmethod
    def forward(self, batch: Batch) -> Steps[None]:
        """Updates the batch."""


@dataclass(frozen=True)
class Branch(Body, Step):
    """after(body(before(h))). As a step, it is added to the residual stream."""

    before: Norm | None
    body: Body
    after: Norm | None = None

    def forward(self, batch: Batch) -> Steps[None]:
        return self.add(batch, batch.x, batch.residual())

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        if self.before:
            h = self.before(batch, h)
        elif h is batch.x:
            h = batch.ops.copy(h)
        if self.after:
            yield from self.body.add(batch, h, own := batch.empty_sink())
            batch.add(sink, self.after(batch, own.array))
        else:
            yield from self.body.add(batch, h, sink)


@dataclass(frozen=True)
class Sum(Body):
    """Bodies side by side, on one input."""

    bodies: tuple[Body, ...]

    def add(self, batch: Batch, h: Array, sink: Sink) -> Steps[None]:
        for body in self.bodies:
            yield from body.add(batch, h, sink)


@dataclass(frozen=True)
class Renormalise(Step):
    norm: Norm

    def forward(self, batch: Batch) -> Steps[None]:
        batch.x = self.norm(batch, batch.x)
        yield from ()


@dataclass(frozen=True)
class Rescale(Step):
    factor: Small | float

    def forward(self, batch: Batch) -> Steps[None]:
        batch.x = batch.ops.scale(batch.x, self.factor.values if isinstance(self.factor, Small) else self.factor)
        yield from ()


@dataclass(frozen=True)
class Layer(Step):
    steps: tuple[Step, ...]

    @staticmethod
    def of(*steps: Step | None) -> "Layer":
        return Layer(tuple(step for step in steps if step))

    def forward(self, batch: Batch) -> Steps[None]:
        for step in self.steps:
            yield from step.forward(batch)
