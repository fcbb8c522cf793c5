"""From the residual stream to logits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.runtime.backends.operations import Array
from ggufsmith.runtime.modules.batch import Batch
from ggufsmith.runtime.modules.layer import Step
from ggufsmith.runtime.modules.linear import Linear, Site, Steps
from ggufsmith.runtime.modules.norm import Norm, normed


@dataclass(frozen=True)
class Head(Step):
    """As a step, it only shows what its matrix multiplies, since the logits of a whole batch would be too many."""

    norm: Norm | None
    output: Linear | None  # None if the states are pooled
    divisor: float = 1.0
    cap: float = 0.0

    def states(self, batch: Batch) -> Array:
        return normed(self.norm, batch, batch.x)

    def matrices(self) -> Iterator[tuple[Linear, int]]:
        return iter(())

    def site(self, batch: Batch) -> Site:
        assert self.output
        return Site((self.output,), self.states(batch), batch.all_tokens, is_shown_only=True)

    def forward(self, batch: Batch) -> Steps[None]:
        yield self.site(batch)

    def logits(self, product: Callable[[Floats], Floats], states: Floats) -> Floats:
        logits = product(states / np.float32(self.divisor * (self.cap or 1)))
        if self.cap:
            np.tanh(logits, out=logits)
            logits *= self.cap
        return logits

    def slopes(self, logits: Floats) -> Floats | float:
        """Of the logits, against the output matrix's products."""
        return (1 - (logits / self.cap) ** 2 if self.cap else 1) / self.divisor
