"""Models against their base, whether they give logits or pooled states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Ints, Model
from ggufsmith.runtime.architectures import gives_logits
from ggufsmith.runtime.evaluation.agreement import Agreement, PairEncoder, agreements
from ggufsmith.runtime.evaluation.metrics import Evaluation, standard_error, summarise, token_scores

Losses = NDArray[np.float64]


class Compared(NamedTuple):
    quality: Evaluation | Agreement
    losses: Losses  # in the text's order: each scored token's divergence, or 1 less each passage's cosine


def compare(
    base: Model, models: Sequence[Model], chunks: Ints, pair_encoder: PairEncoder | None = None
) -> tuple[Evaluation | None, list[Compared]]:
    """The base's own scores, if it has any, and each model's against it."""
    if not gives_logits(base):
        return None, [Compared(*result) for result in agreements(base, models, chunks, pair_encoder)] if models else []
    own_scores, *others = token_scores([base, *models], chunks)
    own = summarise(own_scores, None)
    return own, [Compared(summarise(scores, own), scores[1]) for scores in others]


def is_worse(losses: Losses, other: Losses, factor: float, errors: float) -> bool:
    """Whether, on the same tokens, one loses over `factor` times as much, by more than so many standard errors."""
    excess = losses[: len(other)] - factor * other
    return not excess.mean() <= errors * standard_error(excess)
