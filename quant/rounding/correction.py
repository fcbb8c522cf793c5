"""Moves weights so that they make up for the errors of earlier layers."""

from collections.abc import Iterable, Sequence

import numpy as np

from ggufsmith.core.model import Floats
from ggufsmith.core.threads import slices
from ggufsmith.quant.rounding.algebra import Held, product
from ggufsmith.quant.rounding.hessian import Hessian

_BAND = 32  # directions that are trusted or doubted together
_CAUTION = 0.8  # how much of the disagreement is taken out; damping has already removed some
_GREATEST_STEP = 1.5


def regress(halves: Sequence[Held], hessian: Hessian) -> Held:
    """The least-squares map from inputs to errors, with its columns in act-order. It overwrites the first half.

    Each half is (rows, columns): the errors times the inputs, summed over half of the text.
    Each band of directions is kept only as far as the halves agree on it, so noise is not fitted.
    """
    device = hessian.device
    total = halves[0]
    tasks = slices(len(total), device.tile)

    def whiten(rows: slice) -> list[Floats]:
        first, second = (hessian.times_upper(hessian.ordered(half[rows]), transposed=True) for half in halves)
        total[rows] = both = first + second
        return [device.dots(first.T, second.T), device.dots(both.T, both.T)]

    sums = np.sum(device.each(whiten, tasks), axis=0, dtype=float) / hessian.costs
    agreed, whole = np.add.reduceat(sums, np.arange(0, total.shape[1], _BAND), axis=1)
    trust = np.clip(1 - _CAUTION * (1 - 4 * agreed / np.maximum(whole, 1e-300)), 0, 1)
    factors = device.put(trust.repeat(_BAND)[: total.shape[1]].astype(np.float32) / hessian.costs)

    def solve(rows: slice) -> None:
        total[rows] = hessian.times_upper(total[rows] * factors, transposed=False)

    device.each(solve, tasks)
    return total


def best_step(move: Held, hessian: Hessian, trial: Iterable[tuple[Held, Held]]) -> float:
    """The multiple of a correction that leaves the least of the errors of inputs that it was not fitted to."""

    def sums(inputs_and_errors: tuple[Held, Held]) -> list[float]:
        inputs, errors = inputs_and_errors
        predicted = product(hessian.device, hessian.ordered(inputs), move.T)
        return [hessian.device.dots(predicted, other).sum(dtype=float) for other in (errors, predicted)]

    along, size = np.reshape(hessian.device.each(sums, trial), (-1, 2)).sum(axis=0)
    return float(np.clip(along / size, 0, _GREATEST_STEP)) if size > 0 else 1.0
