"""Tokens that tuning does not fit, on which it must then show a gain over plain rounding."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.runtime.evaluation.chunks import evenly
from ggufsmith.runtime.evaluation.comparison import compare, is_worse

_CHUNKS_FOR_EACH = 16
_MOST_CHUNKS = 4


def held_out(chunks: Ints) -> list[int]:
    """The chunks whose second halves, which evaluation scores, are held out."""
    return evenly(range(len(chunks)), min(_MOST_CHUNKS, max(1, len(chunks) // _CHUNKS_FOR_EACH)))


def fitted_tokens(chunks: Ints) -> Floats:
    """(tokens,): 1 where a token is fitted, and 0 where it is held out."""
    weights = np.ones(chunks.shape, np.float32)
    weights[held_out(chunks), chunks.shape[1] // 2 :] = 0
    return weights.ravel()


def gained(source: Model, tuned: Sequence[Model], plain: Sequence[Model], chunks: Ints) -> list[bool]:
    """For each tuned model. A loss within one standard error is taken for noise."""
    ours, theirs = (compare(source, models, chunks[held_out(chunks)])[1] for models in (tuned, plain))
    return [not is_worse(a.losses, b.losses, factor=1, errors=1) for a, b in zip(ours, theirs, strict=True)]
