"""The Hessian of a matrix's output error, which is the Gram matrix of its inputs."""

from collections.abc import Sequence

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.quant.rounding.algebra import Held
from ggufsmith.quant.rounding.hessian import Gram
from ggufsmith.runtime.backends.operations import Array, Backend, Sample, token_count, tokens_of

_LONGEST_INPUT = 16  # times the median token's
_NEGLIGIBLE = 1e-4


def typical(sizes: Floats) -> float:
    """The median, less those that are next to nothing: a token whose embedding was never trained stays so."""
    if not len(sizes) or not np.isfinite(sizes).all():
        return 0.0
    ordered = np.sort(sizes)
    first = np.searchsorted(ordered, _NEGLIGIBLE * ordered[len(ordered) * 9 // 10])
    return float(ordered[(first + len(ordered)) // 2])


def tempering(ops: Backend, rows: Array, most: float, gains: Floats | None = None) -> Floats:
    """For each row, the factor that holds its length, times any gain, to `most` times a typical row's.

    An attention sink's activations can be thousands of times a normal token's, and so are its errors.
    Least squares would ruin a matrix for every other token to chase them.
    """
    lengths = np.sqrt(ops.row_squares(rows))
    if gains is not None:
        lengths *= gains
    limit = most * typical(lengths)
    factors: Floats = np.divide(limit, lengths, out=np.ones_like(lengths), where=lengths > (limit or np.inf))
    return factors


def tempered(ops: Backend, inputs: Array, gains: Array) -> Sample:
    return Sample(inputs, ops.get(gains) * tempering(ops, inputs, _LONGEST_INPUT))


def gram_of(ops: Backend, samples: Sequence[Sample]) -> Gram:
    weights = np.concatenate([sample.gains for sample in samples]).astype(float) ** 2
    return Gram(ops.moments(None, samples), weights.sum() ** 2 / max((weights**2).sum(), 1e-300), ops.algebra)


def crosses_of(ops: Backend, errors: Sequence[Sample], inputs: Sequence[Sample]) -> list[Held]:
    """The errors times the inputs, summed over each half of the tokens."""
    count = token_count(inputs)
    halves = (slice(0, count // 2), slice(count // 2, count))
    return ops.each(lambda half: ops.moments(tokens_of(errors, half), tokens_of(inputs, half)), halves)
