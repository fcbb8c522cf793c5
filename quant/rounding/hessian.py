"""The Hessian of a row's output error, and its Cholesky factor, so that columns can be rounded one after another."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.rounding.algebra import Held, algebra

_DAMPING = 0.01  # of each diagonal entry
_DAMPING_PER_WIDTH = 1.0  # more of it, times columns over tokens
_FLOOR = 0.1  # of the median diagonal entry, for columns that the text barely lit
_CAUTIONS = (3, 9)  # factors on those two, that are tried in turn
_ROWS = 256  # one task's share


@dataclass(frozen=True)
class Hessian:
    """The damped Gram matrix H of a layer's inputs, with H⁻¹ = Uᵀ diag(1 / costs) U in act-order."""

    order: Ints  # the columns, as they are visited
    upper: Floats  # U: how an error in one column moves the later ones, with ones on its diagonal
    costs: Floats  # of a squared error in each column, once the later columns have made up for it
    held: Held  # U, on the device

    def times_upper(self, x: Floats, transposed: bool) -> None:
        """x, whose columns are in act-order, becomes x U, or x Uᵀ."""
        parallel_map(lambda rows: algebra().times_upper(x[rows], self.held, transposed), slices(len(x), _ROWS))

    def error_on(self, inputs: Floats) -> float:
        """The squared output error that GPTQ leaves on these inputs, if each column rounds with a variance of 1."""
        self.times_upper(left := inputs.take(self.order, axis=1), transposed=True)
        return float(np.einsum("ij,ij->i", left, left).sum(dtype=float))


def act_order(energy: Floats, sizes: Iterable[int]) -> Ints:
    """Strong columns first, while there are still others to take up their errors. Blocks of each size stay whole."""
    columns = np.arange(len(energy))
    keys: list[Floats | Ints] = [-energy]
    for size in sorted(sizes):
        keys += [columns // size, -energy.reshape(-1, size).sum(axis=1).repeat(size)]
    return np.lexsort(keys)


def validated(gram: Floats, tokens: float, sizes: Collection[int], unseen: Floats) -> Hessian:
    """With the damping under which rounding errors cost least on inputs that are not in `gram`."""
    best = factor(gram, tokens, sizes)
    least = best.error_on(unseen)
    for caution in _CAUTIONS:
        other = factor(gram, tokens, sizes, caution)
        if not (error := other.error_on(unseen)) < least:
            break
        best = other
        least = error
    return best


def factor(gram: Floats, tokens: float, sizes: Iterable[int], caution: float = 1.0) -> Hessian:
    """The fewer tokens there were for each column, the nearer H is drawn to its diagonal."""
    energy = gram.diagonal()
    order = act_order(energy, sizes)
    typical = float(np.median(energy)) or float(energy.mean()) or 1.0
    damping = _DAMPING + caution * _DAMPING_PER_WIDTH * len(gram) / max(tokens, 1)
    while True:
        # Factoring in reverse order gives the factor of the inverse with no more than one inversion.
        h = gram.take(order[::-1], axis=0).take(order[::-1], axis=1)
        h[np.diag_indices_from(h)] += (
            damping * h.diagonal() + (caution * _FLOOR + (10 + damping) / max(tokens, 1)) * typical
        )
        if not np.isfinite(h).all():
            raise OverflowError("the activations overflow")
        if algebra().invert_root(h):
            break
        damping *= 10
    pivots = h.diagonal()[::-1].copy()
    upper = np.triu(h[::-1, ::-1])
    upper /= pivots[:, None]
    return Hessian(order, upper, pivots**-2, algebra().put(upper))
