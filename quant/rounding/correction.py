"""Moves weights so that they make up for the errors of earlier layers."""

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.quant.rounding.hessian import Hessian

_BAND = 32  # directions that are trusted or doubted together
_CAUTION = 0.8  # how much of the disagreement is taken out; damping has already removed some
_GREATEST_STEP = 1.5


def regress(halves: Floats, hessian: Hessian) -> Floats:
    """The least-squares map from inputs to errors, with its columns in act-order.

    `halves` is (2, rows, columns): the errors times the inputs, summed over each half of the text.
    Each band of directions is kept only as far as the halves agree on it, so noise is not fitted.
    """
    whitened = halves.take(hessian.order, axis=2)
    hessian.times_upper(whitened.reshape(-1, whitened.shape[2]), transposed=True)
    total: Floats = whitened[0] + whitened[1]
    starts = np.arange(0, total.shape[1], _BAND)
    agreed, whole = (
        np.add.reduceat(np.einsum("ij,ij->j", a, b, dtype=np.float64) / hessian.costs, starts)
        for a, b in (whitened, (total, total))
    )
    trust = np.clip(1 - _CAUTION * (1 - 4 * agreed / np.maximum(whole, 1e-300)), 0, 1)
    total *= trust.repeat(_BAND)[: total.shape[1]].astype(np.float32) / hessian.costs
    hessian.times_upper(total, transposed=False)
    return total


def best_step(predicted: Floats, errors: Floats) -> float:
    """The multiple of a correction that leaves the least of these errors, which it was not fitted to."""
    along, size = (np.einsum("ij,ij->i", predicted, other).sum(dtype=float) for other in (errors, predicted))
    return float(np.clip(along / size, 0, _GREATEST_STEP)) if size > 0 else 1.0
