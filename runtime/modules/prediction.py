"""Multi-token prediction: a further layer that sees a state and the next token, and predicts the token after that."""

from dataclasses import dataclass

from ggufsmith.runtime.modules.batch import Batch
from ggufsmith.runtime.modules.embedding import Lookup
from ggufsmith.runtime.modules.head import Head
from ggufsmith.runtime.modules.layer import Layer, Step
from ggufsmith.runtime.modules.linear import Linear, Steps, project
from ggufsmith.runtime.modules.module import Module
from ggufsmith.runtime.modules.norm import Norm


@dataclass(frozen=True)
class NextToken(Step):
    """Starts a new residual stream from the last head's states."""

    earlier: Norm  # the last head's
    token: str  # the name of its embedding, as a side value
    token_norm: Norm
    state_norm: Norm
    projection: Linear

    def forward(self, batch: Batch) -> Steps[None]:
        token = self.token_norm(batch, batch.side[self.token])
        state = self.state_norm(batch, self.earlier(batch, batch.x))
        (batch.x,) = yield from project(batch, batch.ops.join(token, state), batch.all_tokens, self.projection)


@dataclass(frozen=True)
class Predictor(Module):
    lookup: Lookup
    layer: Layer
    head: Head
