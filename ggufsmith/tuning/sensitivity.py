"""Estimates the KL divergence that each tensor would cost in each type.

To second order it is half the output error, squared and weighted by the Fisher information. The
output error is measured, by rounding a sample of each matrix's rows with error feedback.
"""

from collections import defaultdict
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.errors import blame
from ggufsmith.core.model import Floats, Ints, Model, Tensor, Type
from ggufsmith.quant.codec import decode, encode
from ggufsmith.quant.formats import FORMATS
from ggufsmith.quant.roles import candidate_types, is_quantizable
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.backward import Trace, walk_back
from ggufsmith.runtime.moments import Sample, moments_of
from ggufsmith.tuning.embedding import NAME as EMBEDDING
from ggufsmith.tuning.embedding import spread_over
from ggufsmith.tuning.fitting import rounded

Losses = dict[str, dict[Type, float]]

_TOKENS = 4096
_ROWS = 24  # sampled from each matrix
_EXPERTS = 4  # rounded for each tensor; the others count by their share of the gradient


def sample_of(chunks: Ints) -> Ints:
    return spread_over(chunks, _TOKENS)


def measure_losses(model: Model, chunks: Ints, scratch: Path) -> Losses:
    # By name and expert: the squared gradient, and for some experts each type's loss.
    gradients: dict[str, dict[int, float]] = defaultdict(dict)
    measured: dict[str, dict[int, dict[Type, float]]] = defaultdict(dict)

    def visit(traces: list[Trace]) -> None:
        names, expert = traces[0].site.names, traces[0].site.route.expert
        rows = [np.sum([trace.rows[index] for trace in traces], axis=0, dtype=float) for index in range(len(names))]
        for name, weights in zip(names, rows, strict=True):
            gradients[name][expert] = weights.sum()
        if expert % max(1, model.tensors[names[0]].matrices // _EXPERTS) == 0:
            matrices = {name: model.tensors[name].matrix(expert) for name in names}
            with blame(f"{model.source}: {names[0]}", OverflowError):
                for name, losses in zip(names, _site_losses(traces, list(matrices.values()), rows), strict=True):
                    measured[name][expert] = losses

    at_embedding, losses = walk_back(model, chunks, visit, scratch), Losses()
    for name, tensor in model.tensors.items():
        if is_quantizable(name, tensor):
            experts = sorted(measured[name])
            share = sum(gradients[name][e] for e in experts) / max(sum(sorted(gradients[name].values())), 1e-300)
            losses[name] = {
                type: sum(measured[name][e][type] for e in experts) / max(share, 1e-300)
                for type in candidate_types(tensor)
            }

    # Tensors that are looked up, and a reranker's head, are judged by their plain error.
    for name in [name for name in losses if name == EMBEDDING or not measured[name]]:
        sample = _sampled_rows(model.tensors[name], np.ones(model.tensors[name].rows, np.float32))
        for type in losses[name]:
            losses[name][type] += at_embedding * float(np.mean((decode(encode(sample, type), type) - sample) ** 2))
    return {name: {type: loss / (2 * chunks.size) for type, loss in row.items()} for name, row in losses.items()}


def _sampled_rows(tensor: Tensor, weights: Floats) -> Floats:
    """Rows drawn evenly by their weights."""
    picks = np.searchsorted(weights.cumsum(), (np.arange(_ROWS) + 0.5) / _ROWS * weights.sum())
    return np.concatenate([floats_of(tensor.select_rows(min(row, tensor.rows - 1), 1)) for row in picks.tolist()])


def _site_losses(traces: list[Trace], matrices: list[Tensor], row_weights: list[Floats]) -> list[dict[Type, float]]:
    """The rounding sees the inputs as tuning will, and is judged with each token counted by its gradient."""
    types, inputs = candidate_types(matrices[0]), np.concatenate([trace.site.inputs for trace in traces])
    metric = moments_of([Sample.tempered(trace.site.inputs, trace.site.route.gains) for trace in traces]).metric(types)
    shares = np.concatenate([trace.tokens for trace in traces]).astype(float)
    shares /= max(shares.sum(), 1e-300)
    noise = {block: _input_noise(inputs, shares, block) for block in {FORMATS[t].block for t in types if t in FORMATS}}

    def losses(tensor: Tensor, weights: Floats) -> dict[Type, float]:
        sample, result = _sampled_rows(tensor, weights), {}
        for type in candidate_types(tensor):
            error = floats_of(rounded(sample.take(metric.order, axis=1), metric, type, 1)) - sample
            total = (shares @ (inputs @ error.T) ** 2).sum()
            if type in FORMATS:
                total += (sample**2 @ noise[FORMATS[type].block]).sum()
            result[type] = float(total * weights.sum() / _ROWS)
        return result

    return [losses(tensor, weights) for tensor, weights in zip(matrices, row_weights, strict=True)]


def _input_noise(inputs: Floats, shares: NDArray[np.float64], block: int) -> NDArray[np.float64]:
    """The variance that rounding the inputs to 8 bits, in blocks of this size, adds to each column."""
    peaks = np.abs(inputs).reshape(len(inputs), inputs.shape[1] // block, block).max(axis=2)
    return np.repeat(shares @ (peaks / 127) ** 2 / 12, block)
