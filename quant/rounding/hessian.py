"""The Hessian of a row's output error, and its Cholesky factor, so that columns can be rounded one after another."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.quant.rounding.algebra import Held, algebra

_DAMPING = 0.01  # of each diagonal entry
_DAMPING_PER_WIDTH = 1.0  # more of it, times columns over tokens
_FLOOR = 0.1  # of the median diagonal entry, for columns that the text barely lit


@dataclass(frozen=True)
class Hessian:
    """The damped Gram matrix H of a layer's inputs, with H⁻¹ = Uᵀ diag(1 / costs) U in act-order."""

    order: Ints  # the columns, as they are visited
    upper: Floats  # U: how an error in one column moves the later ones, with ones on its diagonal
    costs: Floats  # of a squared error in each column, once the later columns have made up for it
    held: Held  # U, on the device


def act_order(energy: Floats, sizes: Iterable[int]) -> Ints:
    """Strong columns first, while there are still others to take up their errors. Blocks of each size stay whole."""
    columns = np.arange(len(energy))
    keys: list[Floats | Ints] = [-energy]
    for size in sorted(sizes):
        keys += [columns // size, -energy.reshape(-1, size).sum(axis=1).repeat(size)]
    return np.lexsort(keys)


def factor(gram: Floats, tokens: float, sizes: Iterable[int]) -> Hessian:
    """The fewer tokens there were for each column, the nearer H is drawn to its diagonal."""
    energy = gram.diagonal()
    order = act_order(energy, sizes)
    typical = float(np.median(energy)) or float(energy.mean()) or 1.0
    damping = _DAMPING + _DAMPING_PER_WIDTH * len(gram) / max(tokens, 1)
    while True:
        # Factoring in reverse order gives the factor of the inverse with no more than one inversion.
        h = gram.take(order[::-1], axis=0).take(order[::-1], axis=1)
        h[np.diag_indices_from(h)] += damping * h.diagonal() + (_FLOOR + (10 + damping) / max(tokens, 1)) * typical
        if not np.isfinite(h).all():
            raise OverflowError("the activations overflow")
        if algebra().invert_root(h):
            break
        damping *= 10
    pivots = h.diagonal()[::-1].copy()
    upper = np.triu(h[::-1, ::-1])
    upper /= pivots[:, None]
    return Hessian(order, upper, pivots**-2, algebra().put(upper))
