from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.files import StrPath, read_text
from ggufsmith.display import printable, table
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.output import listed
from ggufsmith.runtime.evaluation.embedding import Embedder
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import AnyModel, open_source, weights_of


@dataclass(frozen=True)
class Embeddings:
    embeddings: list[list[float]]
    tokens: int

    def __str__(self) -> str:
        return "\n".join(" ".join(f"{value:.6f}" for value in row) for row in self.embeddings)


@dataclass(frozen=True)
class Reranking:
    scores: list[float]  # in the order of the documents
    order: list[int]  # their indices, best first
    documents: list[str]

    def __str__(self) -> str:
        rows = [(str(i), f"{self.scores[i]:.4f}", printable(self.documents[i][:100])) for i in self.order]
        return table(("Index", "Score", "Document"), rows)


def embed(
    model: AnyModel,
    texts: str | Sequence[str] = (),
    *,
    text_file: StrPath | None = None,
    normalize: bool = True,
    device: str = "cpu",
    threads: int | None = None,
) -> Embeddings:
    """One vector for each text, and for each line of `text_file`, pooled as the file says."""
    with use_machine(threads, device):
        embedder = _embedder(model)
        sequences = list(map(embedder.tokenizer.encode, _texts(texts, text_file)))
        return Embeddings(embedder.embed(sequences, normalize).tolist(), sum(map(len, sequences)))


def rerank(
    model: AnyModel,
    query: str,
    documents: str | Sequence[str] = (),
    *,
    text_file: StrPath | None = None,
    device: str = "cpu",
    threads: int | None = None,
) -> Reranking:
    """Score each document, and each line of `text_file`, against the query."""
    with use_machine(threads, device):
        embedder = _embedder(model)
        texts = _texts(documents, text_file)
        scores = embedder.rerank([embedder.tokenizer.encode_pair(query, text) for text in texts])
    return Reranking(scores.tolist(), (-scores).argsort(kind="stable").tolist(), texts)


def _embedder(model: AnyModel) -> Embedder:
    source = weights_of(open_source(model))
    return Embedder(source, Tokenizer(source))


def _texts(given: str | Sequence[str], file: StrPath | None) -> list[str]:
    return [*listed(given), *filter(str.strip, read_text(Path(file)).split("\n") if file else ())]
