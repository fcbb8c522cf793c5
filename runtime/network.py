"""A model, as modules."""

from dataclasses import dataclass

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints
from ggufsmith.runtime.backends.operations import Backend
from ggufsmith.runtime.backends.sequences import Sequences
from ggufsmith.runtime.modules.batch import Batch
from ggufsmith.runtime.modules.embedding import Lookup, Table
from ggufsmith.runtime.modules.head import Head
from ggufsmith.runtime.modules.layer import Layer, Step
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.runtime.modules.module import Footprint, Module
from ggufsmith.runtime.modules.norm import Norm, normed
from ggufsmith.runtime.modules.prediction import Predictor


@dataclass(frozen=True)
class Network(Module):
    source: str  # what errors call it
    tokens: Table
    layers: tuple[Layer, ...]
    head: Head
    positions: Table | None = None
    token_types: Table | None = None
    embedding_norm: Norm | None = None
    lookups: tuple[Lookup, ...] = ()
    residual_scale: float = 1.0  # on every branch
    predictors: tuple[Predictor, ...] = ()  # only calibration runs them
    ranker: tuple[Linear, ...] = ()  # a reranker's head: a matrix under tanh, and one that gives the labels' logits

    @property
    def width(self) -> int:
        return self.tokens.weight.columns

    @property
    def n_vocab(self) -> int:
        return self.tokens.weight.rows

    @property
    def calibrated(self) -> list[Step]:
        """The steps that show every matrix its inputs, once."""
        steps: list[Step] = [*self.layers]
        if self.head.output:
            steps.append(self.head)
        for predictor in self.predictors:
            steps.append(predictor.layer)
            if predictor.head.output != self.head.output:
                steps.append(predictor.head)
        return steps

    @property
    def footprints(self) -> list[Footprint]:
        return [module.footprint for layer in self.layers for module in layer.all_of(Module)]

    def finite(self, logits: Floats) -> Floats:
        """Refuses logits that no token can be drawn from."""
        if not np.isfinite(logits).all():
            raise InputError(f"{self.source}: the activations overflow, and the logits are not finite")
        return logits

    def embed(
        self,
        ops: Backend,
        tokens: Ints,
        over: Sequences | None = None,
        types: Ints | None = None,
        predicts: bool = False,
    ) -> Batch:
        """`tokens` is (sequences, length), and each is a plain one unless `over` says otherwise.

        llama.cpp has no `types`, and takes them all as 0. If it `predicts`, the batch can go through the predictors.
        """
        over = over or Sequences.of([(tokens.shape[1], 0)])
        if not 0 <= tokens.min() <= tokens.max() < self.n_vocab:
            raise InputError(f"{self.source}: has no embedding for the token {tokens.max()}")
        x = self.tokens.rows(tokens.ravel())
        if self.positions:
            x.reshape(*tokens.shape, -1)[:] += self.positions.rows(over.positions)
        if self.token_types:
            x.reshape(*tokens.shape, -1)[:] += self.token_types.rows(np.zeros(1, int) if types is None else types)
        batch = Batch(ops, over, ops.put(x), residual_scale=self.residual_scale)
        batch.x = normed(self.embedding_norm, batch, batch.x)
        for lookup in self.all_of(Lookup) if predicts else self.lookups:
            batch.side |= {name: ops.put(rows) for name, rows in lookup.values(tokens).items()}
        return batch
