"""Tokens that tuning does not fit. Some choose its damping and its steps, and on others it must then show a gain."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.defaults import CONTEXT
from ggufsmith.runtime.evaluation.chunks import evenly
from ggufsmith.runtime.evaluation.comparison import compare, is_worse

_CHUNKS_FOR_EACH = 16
_MOST_CHUNKS = 4
_TRIAL_TOKENS = 3072  # at most


def held_out(chunks: Ints) -> list[int]:
    """The chunks whose second halves, which evaluation scores, are held out."""
    return evenly(range(len(chunks)), min(_MOST_CHUNKS, max(1, len(chunks) // _CHUNKS_FOR_EACH)))


def held_out_tokens(tokens: int) -> int:
    """About how many are in those chunks."""
    return min(_MOST_CHUNKS * CONTEXT, max(min(tokens, CONTEXT), tokens // _CHUNKS_FOR_EACH))


def trial_tokens(chunks: Ints) -> Floats:
    """(tokens,): 1 in the chunks that settings are tried on. They are whole, so that they hold other passages."""
    count = min(len(chunks) // _CHUNKS_FOR_EACH, _TRIAL_TOKENS // chunks.shape[1])
    weights = np.zeros(chunks.shape, np.float32)
    weights[evenly(np.delete(np.arange(len(chunks)), held_out(chunks)).tolist(), count)] = 1
    return weights.ravel()


def fitted_tokens(chunks: Ints) -> Floats:
    """(tokens,): 1 where a token is fitted, and 0 where it is held out."""
    weights = np.ones(chunks.shape, np.float32)
    weights[held_out(chunks), chunks.shape[1] // 2 :] = 0
    return weights.ravel() - trial_tokens(chunks)


def gained(source: Model, tuned: Sequence[Model], plain: Sequence[Model], chunks: Ints) -> list[bool]:
    """For each tuned model. A loss within one standard error is taken for noise."""
    ours, theirs = (compare(source, models, chunks[held_out(chunks)])[1] for models in (tuned, plain))
    return [not is_worse(a.losses, b.losses, factor=1, errors=1) for a, b in zip(ours, theirs, strict=True)]
