"""The Hessian of a row's output error, and its Cholesky factor, so that columns can be rounded one after another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.model import Floats, Ints, Type
from ggufsmith.core.threads import slices
from ggufsmith.quant.formats.table import FORMATS, SPAN
from ggufsmith.quant.rounding.algebra import HOST, Algebra, Held
from ggufsmith.quant.rounding.cholesky import Root

_DAMPING = 0.01  # of each diagonal entry
_DAMPING_PER_WIDTH = 1.0  # more of it, times columns over tokens
_FLOOR = 0.1  # of the median diagonal entry, for columns that the text barely lit
_CAUTIONS = (3, 9)  # factors on those two, that are tried in turn


@dataclass(frozen=True)
class Hessian:
    """The damped Gram matrix H of a layer's inputs, with H⁻¹ = Uᵀ diag(1 / costs) U in act-order."""

    device: Algebra
    importance: Floats  # the Gram matrix's diagonal, in stored order
    tokens: float  # that it sums, if all counted alike
    order: Ints  # the columns, as they are visited
    upper: Held  # U: how an error in one column moves the later ones, with ones on its diagonal
    costs: Floats  # of a squared error in each column, once the later columns have made up for it
    updates: Floats  # (columns, SPAN): how much a column takes of the error of each earlier one in its span

    @property
    def is_well_seen(self) -> bool:
        """With fewer tokens than columns, as a rare expert has, any error could be fitted and none predicted."""
        return self.tokens >= len(self.order)

    def ordered(self, x: Held) -> Held:
        """A copy on the device, with its columns in act-order."""
        return self.device.take_columns(self.device.put(x), self.device.put(self.order))

    def times_upper(self, x: Held, transposed: bool) -> Held:
        """x U, or x Uᵀ."""
        out = self.device.zeros(*x.shape)

        def fill(tile: slice) -> None:
            if transposed:
                out[:, tile] = x[:, tile.start :] @ self.upper[tile, tile.start :].T
            else:
                out[:, tile] = x[:, : tile.stop] @ self.upper[: tile.stop, tile]

        self.device.each(fill, slices(len(self.order), self.device.tile))
        return out


def whole_sizes(types: Iterable[Type]) -> frozenset[int]:
    """The runs of columns that must stay together, to round to any of these types."""
    return frozenset(size for type in types if (format := FORMATS.get(type)) for size in format.whole_sizes)


def act_order(energy: Floats, sizes: Iterable[int]) -> Ints:
    """Strong columns first, while there are still others to take up their errors. Blocks of each size stay whole."""
    columns = np.arange(len(energy))
    keys: list[Floats | Ints] = [-energy]
    for size in sorted(sizes):
        keys += [columns // size, -energy.reshape(-1, size).sum(axis=1).repeat(size)]
    return np.lexsort(keys)


@dataclass(frozen=True)
class Gram:
    matrix: Held
    tokens: float  # how many equally weighted tokens would say as much
    device: Algebra = HOST

    def hessian(self, sizes: Iterable[int], unseen: Sequence[Held] = ()) -> Hessian:
        """Under the damping with which rounding errors cost least on the `unseen` inputs, if there are any."""
        device = self.device
        energy = device.get(self.matrix.diagonal()).copy()
        if not np.isfinite(energy).all():
            raise OverflowError("the activations overflow")
        order = act_order(energy, sizes)
        root = self._root(order, energy[order], 1)
        least = output_error(root, order, unseen)
        for caution in _CAUTIONS if unseen else ():
            other = self._root(order, energy[order], caution)
            if not (error := output_error(other, order, unseen)) < least:
                break
            root = other
            least = error
        diagonal = root.diagonal
        upper = root.invert()
        updates = device.zeros(len(order), SPAN)

        def normalise(span: slice) -> None:
            upper[span, span.start :] *= diagonals[span]
            updates[span, : span.stop - span.start] = -upper[span, span].T

        diagonals = device.put(diagonal[:, None])
        device.each(normalise, slices(len(order), SPAN))
        return Hessian(device, energy, self.tokens, order, upper, diagonal**2, device.get(updates))

    def _root(self, order: Ints, energy: Floats, caution: float) -> Root:
        """The fewer tokens there were for each column, the nearer H is drawn to its diagonal."""
        tokens = max(self.tokens, 1)
        typical = float(np.median(energy)) or float(energy.mean()) or 1.0
        damping = _DAMPING + caution * _DAMPING_PER_WIDTH * len(order) / tokens
        while True:
            with np.errstate(over="ignore"):
                added = damping * energy + np.float32((caution * _FLOOR + (10 + damping) / tokens) * typical)
            if not np.isfinite(added).all():
                raise OverflowError("the activations overflow")
            if root := Root.of(self._reordered(order, added), self.device):
                return root
            damping *= 10

    def _reordered(self, order: Ints, added: Floats) -> Held:
        """The tiles on and above the diagonal, with `added` on the diagonal itself."""
        device = self.device
        places = device.put(order)
        h = device.zeros(len(order), len(order))

        def fill(rows: slice) -> None:
            h[rows, rows.start :] = device.take_columns(self.matrix[places[rows]], places[rows.start :])

        device.each(fill, slices(len(h), device.tile))
        h.reshape(-1)[:: len(h) + 1] += device.put(added)
        return h


def output_error(root: Root, order: Ints, inputs: Sequence[Held]) -> float:
    """What GPTQ leaves on these inputs, squared, if each column rounds with a variance of 1."""
    device = root.device
    costs = root.diagonal.astype(float) ** 2

    def error(x: Held) -> float:
        root.whiten(x := device.take_columns(x, device.put(order)))
        return float(device.dots(x.T, x.T) @ costs)

    return sum(device.each(error, inputs))
