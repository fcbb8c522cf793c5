"""Models against their base, whether they give logits or pooled states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Ints, Model
from ggufsmith.runtime.architectures import generates, gives_logits
from ggufsmith.runtime.evaluation.agreement import Agreement, PairEncoder, agreements
from ggufsmith.runtime.evaluation.metrics import Evaluation, standard_error, summarise, token_scores

Losses = NDArray[np.float64]


class Compared(NamedTuple):
    quality: Evaluation | Agreement
    losses: Losses  # in the text's order: each scored token's divergence, or 1 less each passage's cosine


def compare(
    base: Model, models: Sequence[Model], chunks: Ints, pair_encoder: PairEncoder | None = None, kinds: bool = False
) -> tuple[Evaluation | None, list[Compared]]:
    """The base's own scores, if it has any, and each model's against it, also on the bundled `kinds` of text."""
    if not gives_logits(base):
        return None, [Compared(*result) for result in agreements(base, models, chunks, pair_encoder)] if models else []
    own_scores, *others = token_scores([base, *models], chunks)
    own = summarise(own_scores, None)
    results = [summarise(scores, own) for scores in others]
    if kinds and models and generates(base):
        from ggufsmith.runtime.evaluation.kinds import with_kinds

        results = with_kinds(base, models, results)
    return own, [Compared(result, scores[1]) for result, scores in zip(results, others, strict=True)]


def is_worse(losses: Losses, other: Losses, factor: float, errors: float) -> bool:
    """Whether, on the same tokens, one loses over `factor` times as much, by more than so many standard errors."""
    excess = losses[: len(other)] - factor * other
    return not excess.mean() <= errors * standard_error(excess)
