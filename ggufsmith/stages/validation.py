"""Judges files as they are on disk against the model that they were made from."""

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Ints, Model, Tensor
from ggufsmith.core.progress import progress
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.codec import all_finite, decode
from ggufsmith.runtime.metrics import Evaluation, measure
from ggufsmith.stages.source import Source, weights_of
from ggufsmith.stages.token_check import TokenCheck, check_tokens

# The most mean KL divergence that a file may have, by the start of its preset's name.
KLD_BOUNDS = {"Q2": 2.0, "Q3": 1.0, "Q4": 0.5, "IQ4": 0.5, "Q5": 0.25, "Q6": 0.1, "Q8": 0.05, "F": 0.01, "BF": 0.05}
# The least cosine between a matrix and its source. Misplaced rows give about 0, even where they barely
# move the divergence; two-bit rounding gives about 0.9.
MIN_SIMILARITY = 0.6


@dataclass(frozen=True)
class Verdict:
    failures: list[str]
    tokens: TokenCheck
    least_similarity: float  # of any matrix; NaN if weights are not finite
    kld_bound: float
    evaluation: Evaluation | None  # None if the weights cannot be run


def validate(files: Mapping[str, Path], source: Source, chunks: Ints) -> tuple[Evaluation, dict[str, Verdict]]:
    """`files` are by preset. Returns the source's own scores, and a verdict on each file."""
    base, models = weights_of(source), {preset: read_gguf(path) for preset, path in files.items()}
    with progress("compare weights", len(models)) as advance:
        weakest = {}
        for preset, model in models.items():
            weakest[preset] = _least_similar(model, base)
            advance(1)
    runnable = [preset for preset in models if not np.isnan(weakest[preset][0])]
    own, *scores = measure([base, *(models[preset] for preset in runnable)], chunks)
    evaluations = dict(zip(runnable, scores, strict=True))

    verdicts, token_checks = {}, dict[bytes, TokenCheck]()
    for preset, model in models.items():
        if (signature := _tokenizer_signature(model)) not in token_checks:
            token_checks[signature] = check_tokens(model, source)
        tokens, (similarity, name), evaluation = token_checks[signature], weakest[preset], evaluations.get(preset)
        bound = next(bound for start, bound in KLD_BOUNDS.items() if preset.startswith(start))
        failures = [tokens.failure] if tokens.failure else []
        if evaluation is None or evaluation.kld is None:
            failures.append(f"{name} holds NaN or infinite weights")
        elif not evaluation.kld <= bound:
            failures.append(f"KL divergence is {evaluation.kld:.4f}, and the bound is {bound}")
        if similarity < MIN_SIMILARITY:
            failures.append(f"{name} is unlike its source: cosine {similarity:.2f}, and the bound is {MIN_SIMILARITY}")
        verdicts[preset] = Verdict(failures, tokens, similarity, bound, evaluation)
    return own, verdicts


def _tokenizer_signature(model: Model) -> bytes:
    """Equal for files that hold the same tokenizer."""
    return pickle.dumps([item for item in model.metadata.items() if item[0].startswith("tokenizer.")])


def _least_similar(model: Model, source: Model) -> tuple[float, str]:
    """The lowest cosine with the source, and whose it is. Each expert is judged on its own."""
    tasks = [
        (name, tensor.matrix(index) if tensor.matrices > 1 else tensor, index)
        for name, tensor in model.tensors.items()
        for index in range(tensor.matrices)
    ]

    def judge(task: tuple[str, Tensor, int]) -> tuple[float, str]:
        name, tensor, index = task
        original = source.tensors[name].select_rows(index * tensor.rows, tensor.rows)
        with np.errstate(all="ignore"):
            product, ours, theirs = np.sum(
                parallel_map(lambda rows: _sums(tensor, original, rows), tensor.row_slices()), axis=0
            )
            return (1.0 if theirs == 0 and ours >= 0 else float(product / max(np.sqrt(ours * theirs), 1e-300))), name

    return min(parallel_map(judge, tasks), key=lambda result: -np.inf if np.isnan(result[0]) else result[0])


def _sums(tensor: Tensor, original: Tensor, rows: slice) -> NDArray[np.float64]:
    """The three sums of a cosine. What all rows share is taken out, since it would survive a shuffle."""
    data = tensor.read(rows)
    if not all_finite(data, tensor.type):
        return np.full(3, np.nan)
    ours, theirs = decode(data, tensor.type), decode(original.read(rows), original.type)
    if len(ours) > 1:
        ours, theirs = ours - ours.mean(axis=0), theirs - theirs.mean(axis=0)
    return np.array([np.einsum("ij,ij->", a, b) for a, b in ((ours, theirs), (ours, ours), (theirs, theirs))], float)
