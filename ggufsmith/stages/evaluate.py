import math
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.threads import use_threads
from ggufsmith.core.vocabulary import KEY
from ggufsmith.runtime.metrics import Evaluation, measure
from ggufsmith.stages.source import EVALUATION_TEXT, chunks_for, open_source, weights_of


def evaluate(
    model: StrPath,
    text_file: StrPath | None = None,
    *,
    base: StrPath | None = None,
    chunks: int | None = None,
    context: int | None = None,
    threads: int | None = None,
) -> Evaluation:
    """Measure perplexity and, given a `base` model, divergence from it. The base tokenizes the text."""
    with use_threads(threads):
        models = [weights_of(open_source(source)) for source in (base, model) if source is not None]
        ids = chunks_for(models[0], Path(text_file or EVALUATION_TEXT), context, chunks)
        theirs, ours = (m.get(KEY + "tokens", list) for m in (models[0], models[-1]))
        if len(ours) != len(theirs) or any(ours[i] != theirs[i] for i in np.unique(ids) if i < len(ours)):
            raise InputError(f"{model}: its vocabulary is not that of the base model {base}")
        results = measure(models, ids)
    for measured, result in zip(models, results, strict=True):
        if math.isnan(result.perplexity):
            raise InputError(f"{measured.source}: the activations overflow, and the logits are NaN")
    return results[-1]
