"""Perplexity, KL divergence and top-1 agreement, by llama-perplexity's conventions."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import Advance, progress
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.display import aligned, table
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends.cpu.scores import LOGIT_ROWS, divergence, log_softmax
from ggufsmith.runtime.network import Network
from ggufsmith.runtime.passes.layers import final_states, passes
from ggufsmith.runtime.passes.logits import outputs_of, token_groups

_KLD_FLOOR = -16.0  # base log-probabilities below this are left out


@dataclass(frozen=True)
class Evaluation:
    perplexity: float
    perplexity_stderr: float
    tokens: int  # how many were scored
    kld: float | None = None
    kld_stderr: float | None = None
    kld_p99: float | None = None
    top1: float | None = None  # the share of tokens whose likeliest successor is the base model's
    base_perplexity: float | None = None
    kinds: dict[str, float] = field(default_factory=dict)  # the divergence on each kind of bundled text
    greedy: float | None = None  # the share of bundled prompts on which 32 greedy tokens all equal the base model's
    greedy_tokens: float | None = None  # how many do before the first that differs, as a mean

    @property
    def loss(self) -> float:
        """What files are ranked by."""
        return self.perplexity if self.kld is None or math.isnan(self.perplexity) else self.kld

    def cells(self) -> dict[str, str]:
        cells = {"Perplexity": f"{self.perplexity:.3f} ± {self.perplexity_stderr:.3f}"}
        if self.kld is not None:
            cells |= {"KL divergence": f"{self.kld:.5f}", "Top-1 agreement": f"{self.top1:.1%}"}
        return cells

    def kind_cells(self) -> dict[str, str]:
        cells = {kind.capitalize(): f"{kld:.5f}" for kind, kld in self.kinds.items()}
        if self.greedy is not None:
            cells["Greedy agreement"] = f"{self.greedy:.0%} ({self.greedy_tokens:.1f} tokens)"
        return cells

    def __str__(self) -> str:
        lines = [f"perplexity       {self.perplexity:.4f} ± {self.perplexity_stderr:.4f} ({self.tokens} tokens)"]
        if self.kld is not None:
            lines += [
                f"base perplexity  {self.base_perplexity:.4f}",
                f"KL divergence    {self.kld:.6f} ± {self.kld_stderr:.6f} (99th percentile {self.kld_p99:.4f})",
                f"top-1 agreement  {self.top1:.2%}",
            ]
        lines += [f"{name.lower():17}{cell}" for name, cell in self.kind_cells().items()]
        return "\n".join(lines)


def kinds_table(title: str, results: Iterable[tuple[str, object]]) -> str:
    """Of those that have such figures, after an empty line."""
    rows = [
        {title: name, **found.kind_cells()} for name, found in results if isinstance(found, Evaluation) and found.kinds
    ]
    return "\n\n" + table(*aligned(rows)) if rows else ""


def measure(models: Sequence[Model], chunks: Ints) -> list[Evaluation]:
    """Score each model, and compare the others with the first, which runs only once."""
    own, *others = token_scores(models, chunks)
    base = summarise(own, None)
    return [base, *(summarise(scores, base) for scores in others)]


def token_scores(models: Sequence[Model], chunks: Ints) -> NDArray[np.float64]:
    """(models, 3, tokens): negative log-likelihood, divergence and agreement, in each chunk's second half."""
    networks = [network_for(model, chunks.shape[1]) for model in models]
    with progress("evaluate", chunks.size * sum(len(network.layers) + 1 for network in networks)) as advance:
        parts = [_score_pass(networks, part, advance) for part in passes(networks[0], chunks)]
    return np.concatenate(parts, axis=2)


def _score_pass(networks: list[Network], chunks: Ints, advance: Advance) -> NDArray[np.float64]:
    half = chunks.shape[1] // 2
    targets = chunks[:, half + 1 :].ravel()
    states = [final_states(n, chunks, advance)[:, half:-1].copy().reshape(len(targets), -1) for n in networks]
    return state_scores(networks, states, targets, lambda share: advance(share * len(networks) * chunks.size))


def state_scores(networks: list[Network], states: list[Floats], targets: Ints, advance: Advance) -> NDArray[np.float64]:
    """As `token_scores`, from each network's final states. It advances by one in all."""
    outputs = outputs_of([network.head for network in networks])
    scores = np.empty((len(networks), 3, len(targets)))

    def score(logits: Floats, base: Floats, group: slice, own: NDArray[np.float64], rows: slice) -> None:
        """The logits give way to log-probabilities, which the base's already have."""
        loss, kld, agrees = own[:, group][:, rows]
        log_probs = log_softmax(logits[rows])
        loss[:] = -log_probs[np.arange(len(log_probs)), targets[group][rows]]
        if logits is not base:
            kld[:] = divergence(base[rows], log_probs, _KLD_FLOOR)
            agrees[:] = log_probs.argmax(axis=1) == base[rows].argmax(axis=1)

    for group in token_groups(outputs, len(targets)):
        base = None
        for output, state, own in zip(outputs, states, scores, strict=True):
            logits = output(state[group])
            base = logits if base is None else base
            parallel_map(partial(score, logits, base, group, own), slices(len(logits), LOGIT_ROWS))
            del logits
        advance((group.stop - group.start) / len(targets))
    return scores


def summarise(scores: NDArray[np.float64], base: Evaluation | None) -> Evaluation:
    loss, kld, agrees = scores
    with np.errstate(all="ignore"):
        perplexity = float(np.exp(loss.mean()))
        alone = (perplexity, perplexity * standard_error(loss), len(loss))
        if base is None:
            return Evaluation(*alone)
        spread = (standard_error(kld), float(np.percentile(kld, 99)))
        return Evaluation(*alone, float(kld.mean()), *spread, float(agrees.mean()), base.perplexity)


def standard_error(values: NDArray[np.float64]) -> float:
    return float(np.sqrt(values.var() / max(1, len(values) - 1)))
