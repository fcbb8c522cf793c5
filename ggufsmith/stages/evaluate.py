import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.threads import use_threads
from ggufsmith.core.vocabulary import KEY
from ggufsmith.runtime.architecture import architecture_of
from ggufsmith.runtime.metrics import Evaluation, measure
from ggufsmith.runtime.pooling import Agreement, agreements
from ggufsmith.source import EVALUATION_TEXT, chunks_for, open_source, weights_of

_PASSAGE = 64


def evaluate(
    model: StrPath,
    text_file: StrPath | None = None,
    *,
    base: StrPath | None = None,
    chunks: int | None = None,
    context: int | None = None,
    adapter_base: StrPath | None = None,
    threads: int | None = None,
) -> Evaluation | Agreement:
    """Measure perplexity and, given a `base` model, divergence from it. The base tokenizes the text.

    An encoder has no perplexity, and is only compared with its base.
    """
    with use_threads(threads):
        judged = weights_of(open_source(model, adapter_base))
        reference = judged if base is None else weights_of(open_source(base))
        ids = evaluation_chunks(reference, Path(text_file or EVALUATION_TEXT), context, chunks)
        theirs, ours = reference.get(KEY + "tokens", list), judged.get(KEY + "tokens", list)
        if len(ours) != len(theirs) or any(ours[i] != theirs[i] for i in np.unique(ids)):
            raise InputError(f"{model}: its vocabulary is not that of the base model {base}")
        own, others = compare(reference, [] if base is None else [judged], ids)
    if (result := others[0] if others else own) is None:
        raise InputError(f"{model}: an encoder has no perplexity; give a base model to compare it with")
    if math.isnan(result.cosine if isinstance(result, Agreement) else result.perplexity + (result.kld or 0)):
        raise InputError(f"{model}: the activations overflow, here or in the base, and the results are NaN")
    return result


def evaluation_chunks(model: Model, text: Path, context: int | None, count: int | None) -> Ints:
    """An encoder's are short passages by default, so that there are many to rank."""
    if context is None and architecture_of(model).kind == "encoder":
        context = min(_PASSAGE, model.get(".context_length", int))
    return chunks_for(model, text, context, count)


def compare(base: Model, models: list[Model], ids: Ints) -> tuple[Evaluation | None, Sequence[Evaluation | Agreement]]:
    """The base's own scores, if it has any, and each model's against it."""
    if architecture_of(base).kind == "encoder":
        return None, agreements(base, models, ids) if models else []
    own, *others = measure([base, *models], ids)
    return own, others
