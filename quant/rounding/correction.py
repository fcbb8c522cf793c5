"""Moves weights so that they make up for the errors of earlier layers."""

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.rounding.algebra import algebra
from ggufsmith.quant.rounding.hessian import Hessian

_ROWS = 256  # one task's share
_BAND = 32  # directions that are trusted or doubted together
_CAUTION = 0.8  # how much of the disagreement is taken out; damping has already removed some


def regress(halves: Floats, hessian: Hessian) -> Floats:
    """The least-squares map from inputs to errors, with its columns in act-order.

    `halves` is (2, rows, columns): the errors times the inputs, summed over each half of the text.
    Each band of directions is kept only as far as the halves agree on it, so noise is not fitted.
    """
    whitened = halves.take(hessian.order, axis=2)
    flat = whitened.reshape(-1, whitened.shape[2])
    parallel_map(lambda rows: algebra().times_upper(flat[rows], hessian.held, True), slices(len(flat), _ROWS))
    total: Floats = whitened[0] + whitened[1]
    starts = np.arange(0, total.shape[1], _BAND)
    agreed, whole = (
        np.add.reduceat(np.einsum("ij,ij->j", a, b, dtype=np.float64) / hessian.costs, starts)
        for a, b in (whitened, (total, total))
    )
    trust = np.clip(1 - _CAUTION * (1 - 4 * agreed / np.maximum(whole, 1e-300)), 0, 1)
    total *= trust.repeat(_BAND)[: total.shape[1]].astype(np.float32) / hessian.costs
    parallel_map(lambda rows: algebra().times_upper(total[rows], hessian.held, False), slices(len(total), _ROWS))
    return total
