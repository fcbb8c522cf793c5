"""Encoders: one embedding, or one set of scores, for each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from gguf import PoolingType

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import Advance, progress
from ggufsmith.runtime.forward import network_for
from ggufsmith.runtime.matrix import pack
from ggufsmith.runtime.sequences import Tree, passes_of


@dataclass(frozen=True)
class Agreement:
    """How closely an encoder follows its base."""

    cosine: float  # of their pooled states, on average
    least_cosine: float
    rank_agreement: float  # Spearman's, of a reranker's scores or of the similarities between passages
    passages: int

    @property
    def loss(self) -> float:
        return 1 - self.cosine

    def cells(self) -> dict[str, str]:
        return {"Cosine similarity": f"{self.cosine:.5f}", "Rank agreement": f"{self.rank_agreement:.4f}"}

    def __str__(self) -> str:
        cosine = f"{self.cosine:.6f} (least {self.least_cosine:.6f}, of {self.passages} passages)"
        return f"cosine similarity  {cosine}\nrank agreement     {self.rank_agreement:.6f}"


def pooling_of(model: Model) -> int:
    if (pooling := model.get(".pooling_type", int, 0)) > max(PoolingType):
        raise InputError(f"{model.source}: the pooling type {pooling} is unknown")
    return pooling


def pooled(model: Model, sequences: Sequence[Sequence[int]], advance: Advance = lambda amount: None) -> Floats:
    """(sequences, width). A file that names no pooling gets the mean."""
    network, pooling = network_for(model, max(map(len, sequences))), pooling_of(model)
    taken = {PoolingType.CLS: slice(1), PoolingType.RANK: slice(1), PoolingType.LAST: slice(-1, None)}
    tokens = taken.get(PoolingType(pooling), slice(None))
    passes = passes_of(network, list(map(Tree, sequences)), advance)
    return np.stack([states[tokens].mean(axis=0) for part in passes for states in part])


def rank_scores(model: Model, states: Floats) -> Floats:
    """A reranker's head: (sequences, width) to (sequences, labels)."""
    vectors = network_for(model, 1).vectors
    for name in ("cls", "cls.output"):
        if tensor := model.tensors.get(name + ".weight"):
            states = pack(tensor)(states) + vectors.get(name + ".bias", 0)
            states = np.tanh(states) if name == "cls" else states
    return states


def agreements(base: Model, models: Sequence[Model], passages: Ints) -> list[Agreement]:
    def run(model: Model) -> tuple[Floats, Ints]:
        states = pooled(model, passages.tolist(), advance)
        units = states / np.maximum(np.linalg.norm(states, axis=1, keepdims=True), 1e-30)
        if pooling_of(model) == PoolingType.RANK:
            scores = rank_scores(model, states)[:, -1]
        else:  # each passage against the ones that follow it
            scores = np.concatenate([(units[:-gap] * units[gap:]).sum(axis=1) for gap in range(1, 17)])
        return units, scores.argsort().argsort()

    with progress("evaluate", passages.size * base.get(".block_count", int) * (1 + len(models))) as advance:
        (theirs, their_ranks), *results = map(run, [base, *models])
    cosines = [(units * theirs).sum(axis=1) for units, _ in results]
    return [
        Agreement(
            float(cosine.mean()), float(cosine.min()), float(np.corrcoef(ranks, their_ranks)[0, 1]), len(passages)
        )
        for cosine, (_, ranks) in zip(cosines, results, strict=True)
    ]
