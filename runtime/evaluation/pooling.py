"""Embedders and rerankers: one state, or one set of scores, for each sequence."""

from collections.abc import Sequence

import numpy as np
from gguf import PoolingType

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Model
from ggufsmith.core.progress import Advance
from ggufsmith.runtime.architectures import architecture_of, network_for
from ggufsmith.runtime.backends.choice import HOST_BACKEND
from ggufsmith.runtime.passes.sequences import Tree, passes_of


def pooling_of(model: Model) -> int:
    if (pooling := model.get(".pooling_type", int, 0)) > max(PoolingType):
        raise InputError(f"{model.source}: the pooling type {pooling} is unknown")
    return pooling


def is_reranker(model: Model) -> bool:
    return pooling_of(model) == PoolingType.RANK


def pool(model: Model, states: Floats) -> Floats:
    """(tokens, width) to (width,). A file that names no pooling gets the mean."""
    pooling = pooling_of(model)
    if pooling == PoolingType.RANK:
        pooling = PoolingType.LAST if architecture_of(model).ranks else PoolingType.CLS
    taken: dict[int, slice] = {PoolingType.CLS: slice(1), PoolingType.LAST: slice(-1, None)}
    state: Floats = states[taken.get(pooling, slice(None))].mean(axis=0)
    return state


def pooled(model: Model, sequences: Sequence[Tree], advance: Advance = lambda amount: None) -> Floats:
    """(sequences, width)."""
    network = network_for(model, max(len(tree.trunk) for tree in sequences))
    return np.stack([pool(model, states) for part in passes_of(network, sequences, advance) for states in part])


def label_logits(model: Model, states: Floats) -> Floats:
    """A reranker's head: (sequences, width) to (sequences, labels)."""
    for linear in network_for(model).ranker:
        states = HOST_BACKEND.get().pack(linear.weight)(states) + (linear.bias.values if linear.bias else 0)
        states = np.tanh(states) if linear.role == "neurons" else states
    return states


def rank_logits(model: Model, states: Floats) -> Floats:
    """The first label's logit. A decoder's is taken against its other labels, as its log-odds."""
    logits = label_logits(model, states)
    if not architecture_of(model).ranks:
        return logits[:, 0]
    odds: Floats = logits[:, 0] - np.logaddexp.reduce(logits[:, 1:], axis=1)
    return odds


def rank_scores(model: Model, states: Floats) -> Floats:
    """As llama.cpp gives them: an encoder's logit, or a decoder's probability."""
    logits = rank_logits(model, states)
    return np.exp(-np.logaddexp(np.float32(0), -logits)) if architecture_of(model).ranks else logits
