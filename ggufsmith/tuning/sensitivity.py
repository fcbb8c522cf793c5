"""Estimates the KL divergence that each tensor would cost in each type.

To second order it is half the output error, squared and weighted by the Fisher information. The
output error is measured, by rounding a sample of each matrix's rows by GPTQ.
"""

import numpy as np

from ggufsmith.core.errors import blame
from ggufsmith.core.model import Floats, Ints, Model, Tensor, Type
from ggufsmith.core.progress import progress
from ggufsmith.core.threads import parallel_map
from ggufsmith.defaults import EFFORTS
from ggufsmith.quant.formats.codec import decode, encode
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.planning.roles import candidate_types, is_native, is_quantizable
from ggufsmith.quant.rounding.fold import EMBEDDING
from ggufsmith.quant.rounding.hessian import Hessian, whole_sizes
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.architectures import generates, network_for
from ggufsmith.runtime.backends.choice import HOST_BACKEND
from ggufsmith.runtime.backends.operations import Precision
from ggufsmith.runtime.evaluation.chunks import evenly
from ggufsmith.runtime.passes.costs import FISHER_PASSES, FISHER_TOKENS
from ggufsmith.runtime.passes.gradients import Trace, walk_back
from ggufsmith.runtime.passes.hessians import gram_of, tempered
from ggufsmith.tuning.fisher import Fisher
from ggufsmith.tuning.fitting import rounded

Losses = dict[str, dict[Type, float]]

_SCALE_CANDIDATES = EFFORTS["tuned"].scale_candidates
_ROWS = 24  # sampled from each matrix
_EXPERTS = 4  # rounded for each tensor; the others count by their share of the gradient


def fisher_chunks(chunks: Ints) -> Ints:
    """Those that gradients are taken on. A backward pass costs five forward ones."""
    return chunks[evenly(range(len(chunks)), max(1, FISHER_PASSES * FISHER_TOKENS // chunks.shape[1]))]


def measure_losses(model: Model, chunks: Ints, fisher: Fisher, thorough: bool) -> Losses:
    """From one pass over evenly spaced chunks. If `thorough`, passes over the rest go before it, for `fisher`."""
    count = -(-chunks.size // FISHER_TOKENS)
    losses = Losses()
    layers = len(network_for(model).layers)
    quantizable = {
        name: t for name, t in model.tensors.items() if is_quantizable(name, t) and not is_native(model, name)
    }
    passes = min(count, len(chunks)) if thorough and generates(model) else 1
    first, *others = (slice(start, None, count) for start in range(passes))

    def visit(traces: list[Trace]) -> None:
        if thorough:
            fisher.observe(traces)
        if quantizable.keys().isdisjoint(traces[0].site.names):
            return
        with blame(f"{model.source}: {traces[0].site.names[0]}", OverflowError):
            losses.update(_tensor_losses(traces, fisher))

    fisher.clear()
    with progress("gradients", sum(chunks[part].size for part in (first, *others)) * layers) as advance:
        for part in others:
            walk_back(model, chunks[part], fisher.observe, fisher.folder, advance)
        at_tables = walk_back(model, chunks[first], visit, fisher.folder, advance)
    fisher.settle()

    # Tensors that are looked up, and a reranker's head, are judged by their plain error.
    for name in [name for name in quantizable if name in at_tables or name not in losses]:
        sample = _sampled_rows(quantizable[name], np.ones(quantizable[name].rows, np.float32))
        row = losses.setdefault(name, dict.fromkeys(candidate_types(quantizable[name]), 0.0))
        for type in row:
            row[type] += at_tables.get(name, at_tables[EMBEDDING]) * float(
                np.mean((decode(encode(sample, type), type) - sample) ** 2)
            )
    return {name: {t: loss / (2 * chunks[first].size) for t, loss in losses[name].items()} for name in quantizable}


def _tensor_losses(traces: list[Trace], fisher: Fisher) -> Losses:
    names = traces[0].site.names
    stacks = [linear.weight for linear in traces[0].site.linears]
    experts = stacks[0].matrices
    reliefs = [_relief(fisher.output_hessians(name)) for name in names]
    chosen = range(0, experts, max(1, experts // _EXPERTS))

    def expert_losses(expert: int) -> list[dict[Type, float]]:
        own = [trace for trace in traces if trace.site.index == expert]
        rows = [np.sum([t.rows[i] for t in own], axis=0, dtype=float) * relief for i, relief in enumerate(reliefs)]
        return _site_losses(own, [stack.matrix(expert) for stack in stacks], rows)

    measured = HOST_BACKEND.get().each(expert_losses, chosen)
    losses = Losses()
    for index, name in enumerate(names):
        gradients = np.array([trace.rows[index].sum(dtype=float) for trace in traces])
        share = gradients[[trace.site.index in chosen for trace in traces]].sum() / max(gradients.sum(), 1e-300)
        losses[name] = {t: sum(m[index][t] for m in measured) / max(float(share), 1e-300) for t in measured[0][index]}
    return losses


def _relief(bands: list[Hessian]) -> float:
    """The share of the rows' errors that is left once later rows have made up for them."""
    if not bands:
        return 1.0
    alone = sum(parallel_map(lambda band: float((band.costs @ np.linalg.inv(band.upper).T ** 2).sum()), bands))
    return sum(float(band.costs.sum()) for band in bands) / alone


def _sampled_rows(tensor: Tensor, weights: Floats) -> Floats:
    """Rows drawn evenly by their weights."""
    picks = np.searchsorted(weights.cumsum(), (np.arange(_ROWS) + 0.5) / _ROWS * weights.sum())
    return np.concatenate([floats_of(tensor.select_rows(min(row, tensor.rows - 1), 1)) for row in picks.tolist()])


def _site_losses(traces: list[Trace], matrices: list[Tensor], row_weights: list[Floats]) -> list[dict[Type, float]]:
    """The rounding sees the inputs as tuning will, and is judged with each token counted by its gradient."""
    ops = HOST_BACKEND.get()
    types = candidate_types(matrices[0])
    blocks = {FORMATS[type].block for type in types if type in FORMATS}
    samples = parallel_map(lambda trace: tempered(ops, trace.site.inputs, trace.site.route.gains), traces)
    hessian = gram_of(ops, samples).hessian(whole_sizes(types))
    noises = parallel_map(lambda trace: {block: _input_noise(trace.site.inputs, block) for block in blocks}, traces)

    def losses(index: int) -> dict[Type, float]:
        sample = _sampled_rows(matrices[index], row_weights[index])
        shares = np.concatenate([trace.tokens[index] for trace in traces])
        shares /= max(shares.sum(), 1e-37)

        def error(type: Type) -> Floats:
            return floats_of(rounded(hessian.ordered(sample), hessian, type, _SCALE_CANDIDATES)) - sample

        errors = ops.pack(Tensor.from_floats(np.concatenate(ops.each(error, types))), Precision.ROUGH)
        squares = np.concatenate(ops.each(lambda trace: errors(trace.site.inputs) ** 2, traces))
        totals = (shares @ squares).reshape(len(types), _ROWS).sum(axis=1, dtype=float)
        variances = {block: shares @ np.concatenate([noise[block] for noise in noises]) for block in blocks}
        result = {}
        for type, total in zip(types, totals, strict=True):
            if format := FORMATS.get(type):
                total += (sample**2 @ variances[format.block].repeat(format.block)).sum()
            result[type] = float(total * row_weights[index].sum() / _ROWS)
        return result

    return ops.each(losses, range(len(matrices)))


def _input_noise(inputs: Floats, block: int) -> Floats:
    """The variance that rounding the inputs to 8 bits, in blocks of this size, adds within each token's blocks."""
    peaks = np.abs(inputs).reshape(len(inputs), inputs.shape[1] // block, block).max(axis=2)
    variances: Floats = (peaks / 127) ** 2 / 12
    return variances
