"""Would llama.cpp rank pairs as a reranker's author does, even with no rounding at all?"""

from dataclasses import replace

from ggufsmith.checks.check import Check
from ggufsmith.core.model import Model
from ggufsmith.data import EVALUATION_TEXT
from ggufsmith.runtime.evaluation.agreement import agreements
from ggufsmith.source import Source, evaluation_chunks, weights_of

_PAIRS = 32
_LEAST_AGREEMENT = 0.99
_LEAST_COSINE = 0.999


def check_pairs(file: Model, source: Source) -> Check:
    base = weights_of(source)
    passages = evaluation_chunks(base, EVALUATION_TEXT, None, _PAIRS)
    ((found, _),) = agreements(base, [replace(base, metadata=file.metadata)], passages, source.pair_encoder)
    detail = f"on {found.passages} pairs, rank agreement is {found.rank_agreement:.3f} and cosine {found.cosine:.3f}"
    if found.rank_agreement >= _LEAST_AGREEMENT and found.cosine >= _LEAST_COSINE:
        return Check("pairs", "passed", detail)
    table = base.tensors.get("token_types.weight")
    cause = "has no token types" if table and table.rows > 1 else "frames a pair otherwise"
    return Check("pairs", "failed", f"llama.cpp cannot rank as the source does, since it {cause}: unrounded, {detail}")
