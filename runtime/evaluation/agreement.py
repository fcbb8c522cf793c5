"""How closely an embedder or a reranker follows its base."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import progress
from ggufsmith.core.vocabulary import KEY
from ggufsmith.runtime.evaluation.pooling import is_reranker, pooled, rank_logits
from ggufsmith.runtime.passes.sequences import Tree
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

PairEncoder = Callable[[str, str], tuple[list[int], list[int]]]  # gives ids and their token types


@dataclass(frozen=True)
class Agreement:
    cosine: float  # of their pooled states, on average
    least_cosine: float
    rank_agreement: float  # Spearman's, of a reranker's scores or of the similarities between passages
    passages: int

    @property
    def loss(self) -> float:
        return 1 - self.cosine

    def cells(self) -> dict[str, str]:
        return {"Cosine similarity": f"{self.cosine:.5f}", "Rank agreement": f"{self.rank_agreement:.4f}"}

    def __str__(self) -> str:
        cosine = f"{self.cosine:.6f} (least {self.least_cosine:.6f}, of {self.passages} passages)"
        return f"cosine similarity  {cosine}\nrank agreement     {self.rank_agreement:.6f}"


def agreements(
    base: Model, models: Sequence[Model], passages: Ints, pair_encoder: PairEncoder | None = None
) -> list[tuple[Agreement, NDArray[np.float64]]]:
    """With each one's losses. A reranker's base takes pairs as its author frames them, and the others as llama.cpp."""
    inputs = [[Tree(ids) for ids in passages.tolist()]] * (1 + len(models))
    if is_reranker(base):
        pairs = pairs_from(Tokenizer(base), passages)
        context = base.get(".context_length", int)
        encoders = [pair_encoder or _typed_encoder(base), *map(_untyped_encoder, models)]
        inputs = [[_cut(*encode(*pair), context) for pair in pairs] for encode in encoders]

    def run(model: Model, trees: list[Tree]) -> tuple[Floats, Ints]:
        states = pooled(model, trees, advance)
        units = states / np.maximum(np.linalg.norm(states, axis=1, keepdims=True), 1e-30)
        if is_reranker(model):
            scores = rank_logits(model, states)
        else:  # each passage against the ones that follow it
            scores = np.concatenate([(units[:-gap] * units[gap:]).sum(axis=1) for gap in range(1, 17)])
        return units, scores.argsort().argsort()

    tokens = sum(len(tree.trunk) for trees in inputs for tree in trees)
    with progress("evaluate", tokens * base.get(".block_count", int)) as advance:
        (theirs, their_ranks), *results = map(run, [base, *models], inputs)
    found = []
    for units, ranks in results:
        cosines = (units * theirs).sum(axis=1)
        spearman = float(np.corrcoef(ranks, their_ranks)[0, 1]) if len(ranks) > 1 else 1.0
        agreement = Agreement(float(cosines.mean()), float(cosines.min()), spearman, len(passages))
        found.append((agreement, 1 - cosines.astype(float)))
    return found


def pairs_from(tokenizer: Tokenizer, passages: Ints) -> list[tuple[str, str]]:
    """A few words of every other passage are the query for that passage, and for the next."""
    texts = [tokenizer.decode(ids).strip() or "." for ids in passages.tolist()]
    queries = []
    for words in map(str.split, texts):
        queries.append(" ".join(words[len(words) // 3 :][: max(1, len(words) // 6)]))
    return [(queries[index - index % 2], text) for index, text in enumerate(texts)]


def _untyped_encoder(model: Model) -> PairEncoder:
    tokenizer = Tokenizer(model)
    return lambda query, document: (tokenizer.encode_pair(query, document), [])


def _typed_encoder(model: Model) -> PairEncoder:
    """For a base that is itself a GGUF file. BERT gives its document the second token type."""
    tokenizer = Tokenizer(model)
    table = model.tensors.get("token_types.weight")
    if not (table and table.rows > 1 and model.get(KEY + "model", str) == "bert"):
        return _untyped_encoder(model)

    def encode(query: str, document: str) -> tuple[list[int], list[int]]:
        ids = tokenizer.encode_pair(query, document)
        first = len(tokenizer.encode(query, parse_special=False))
        return ids, [0] * first + [1] * (len(ids) - first)

    return encode


def _cut(ids: list[int], types: list[int], context: int) -> Tree:
    if len(ids) > context:
        ids = ids[: context - 1] + ids[-1:]
        types = types[:context]
    return Tree(ids, types=types)
