import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import KEY
from ggufsmith.core.writer import file_size
from ggufsmith.data import EVALUATION_TEXT
from ggufsmith.defaults import HELLASWAG_TASKS
from ggufsmith.display import aligned, size_text, table
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.output import bits_per_weight
from ggufsmith.runtime.architectures import gives_logits
from ggufsmith.runtime.evaluation.agreement import Agreement
from ggufsmith.runtime.evaluation.comparison import compare
from ggufsmith.runtime.evaluation.hellaswag import HellaSwag, read_tasks, score_tasks
from ggufsmith.runtime.evaluation.metrics import Evaluation, kinds_table, measure
from ggufsmith.source import AnyModel, Source, evaluation_chunks, open_source, weights_of


@dataclass(frozen=True)
class Ranked:
    model: str
    bytes: int
    bits_per_weight: float
    result: Evaluation | Agreement | HellaSwag


@dataclass(frozen=True)
class Ranking:
    files: list[Ranked]  # best first

    def __str__(self) -> str:
        rows = [
            {
                "Model": f.model,
                "Size": size_text(f.bytes),
                "Bits per weight": f"{f.bits_per_weight:.2f}",
                **f.result.cells(),
            }
            for f in self.files
        ]
        return table(*aligned(rows)) + kinds_table("Model", [(file.model, file.result) for file in self.files])


def evaluate(
    model: AnyModel | Sequence[AnyModel],
    text_file: StrPath | None = None,
    *,
    base: AnyModel | None = None,
    chunks: int | None = None,
    context: int | None = None,
    kinds: bool | None = None,
    hellaswag: StrPath | None = None,
    hellaswag_tasks: int = HELLASWAG_TASKS,
    adapter_base: StrPath | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Evaluation | Agreement | HellaSwag | Ranking:
    """Measure perplexity and, given a `base` model, divergence from it. The base tokenizes the text.

    `kinds` adds the divergence on each kind of bundled text, and greedy agreement. It is on unless a text or a number
    of chunks is given. An encoder has no perplexity, and is only compared with its base. `hellaswag` scores those tasks
    in place of a text. Several models give a ranking.
    """
    names = _each(model)
    text = Path(text_file or EVALUATION_TEXT)
    if not names:
        raise InputError("give a model to evaluate")
    if hellaswag and (base is not None or text_file):
        raise InputError("HellaSwag takes the place of a text and a base")
    if kinds and base is None:
        raise InputError("the kinds of text are compared with a base model, so give one")
    kinds = text_file is None and chunks is None if kinds is None else kinds
    results: Sequence[Evaluation | Agreement | HellaSwag]
    with use_machine(threads, device):
        tasks = read_tasks(Path(hellaswag), hellaswag_tasks) if hellaswag else None
        judged = [weights_of(open_source(name, adapter_base)) for name in names]
        if tasks:
            results = [score_tasks(one, tasks) for one in judged]
        elif base is None:
            results = [_alone(one, text, context, chunks) for one in judged]
        else:
            results = _against(open_source(base), judged, text, context, chunks, kinds)
    for one, result in zip(judged, results, strict=True):
        if math.isnan(result.loss):
            raise InputError(f"{one.source}: the activations overflow, here or in the base, and the results are NaN")
    if len(names) == 1:
        return results[0]
    ranked = [Ranked(m.source, file_size(m), bits_per_weight(m), r) for m, r in zip(judged, results, strict=True)]
    return Ranking(sorted(ranked, key=lambda entry: entry.result.loss))


def _each(given: Any) -> list[AnyModel]:
    is_pair = isinstance(given, tuple) and len(given) == 2 and hasattr(given[1], "convert_ids_to_tokens")
    return list(given) if isinstance(given, Sequence) and not (is_pair or isinstance(given, str)) else [given]


def _alone(model: Model, text: Path, context: int | None, count: int | None) -> Evaluation:
    if not gives_logits(model):
        raise InputError(f"{model.source}: an encoder has no perplexity; give a base model to compare it with")
    return measure([model], evaluation_chunks(model, text, context, count))[0]


def _against(
    source: Source, models: list[Model], text: Path, context: int | None, count: int | None, kinds: bool
) -> Sequence[Evaluation | Agreement]:
    base = weights_of(source)
    ids = evaluation_chunks(base, text, context, count)
    theirs = base.get(KEY + "tokens", list)
    for model in models:
        ours = model.get(KEY + "tokens", list)
        if len(ours) != len(theirs) or any(ours[i] != theirs[i] for i in np.unique(ids)):
            raise InputError(f"{model.source}: its vocabulary is not that of the base model {base.source}")
    return [result.quality for result in compare(base, models, ids, source.pair_encoder, kinds)[1]]
