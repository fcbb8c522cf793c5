"""Texts to embeddings, and queries and documents to scores."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Model
from ggufsmith.core.progress import Advance, progress
from ggufsmith.runtime.architectures import context_length
from ggufsmith.runtime.evaluation.pooling import is_reranker, pooled, rank_scores
from ggufsmith.runtime.passes.sequences import Tree
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer


class Embedder:
    def __init__(self, model: Model, tokenizer: Tokenizer, context: int | None = None) -> None:
        trained = context_length(model)
        self.model = model
        self.tokenizer = tokenizer
        self._context = min(context or trained, trained)

    def embed(
        self, sequences: Sequence[Sequence[int]], normalise: bool, check: Advance = lambda amount: None
    ) -> Floats:
        if is_reranker(self.model):
            raise InputError(f"{self.model.source}: a reranker gives scores, not embeddings")
        states = self._pooled(sequences, check)
        return states / np.maximum(np.linalg.norm(states, axis=1, keepdims=True), 1e-30) if normalise else states

    def rerank(self, pairs: Sequence[Sequence[int]], check: Advance = lambda amount: None) -> Floats:
        """The score of each of `tokenizer.encode_pair`'s sequences."""
        if not is_reranker(self.model):
            raise InputError(f"{self.model.source}: not a reranker")
        return rank_scores(self.model, self._pooled(pairs, check))

    def _pooled(self, sequences: Sequence[Sequence[int]], check: Advance) -> Floats:
        source = self.model.source
        if not sequences:
            raise InputError(f"{source}: there is no text to run")
        for number, ids in enumerate(sequences, 1):
            if not 0 < len(ids) <= self._context:
                raise InputError(f"{source}: input {number} has {len(ids)} tokens, and it takes 1 to {self._context}")
        with progress("embed", sum(map(len, sequences)) * self.model.get(".block_count", int)) as advance:

            def step(amount: float) -> None:
                check(amount)
                advance(amount)

            states = pooled(self.model, list(map(Tree, sequences)), step)
        if not np.isfinite(states).all():
            raise InputError(f"{source}: the activations overflow")
        return states
