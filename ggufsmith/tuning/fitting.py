"""Corrects and rounds one matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from ggufsmith.core.model import Bytes, Floats, Tensor, Type
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.formats.codec import decode, encode
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.rounding.algebra import Held
from ggufsmith.quant.rounding.gptq import gptq
from ggufsmith.quant.rounding.hessian import Hessian
from ggufsmith.quant.rounding.tolerance import Correction, Sums, Tolerance, guided, row_sums
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.passes.costs import FITTED_WEIGHTS
from ggufsmith.tuning.fisher import BAND


@dataclass(frozen=True)
class Move:
    """What to add to a matrix, so that it makes up for the error in its input. Its columns are in act-order."""

    matrix: Held
    step: float
    is_of_inputs: bool  # it is a map of the inputs, so the weights multiply it

    def of(self, weights: Held, rows: slice) -> Held:
        return weights @ self.matrix if self.is_of_inputs else self.matrix[rows]


@dataclass(frozen=True)
class Fit:
    """For the matrices that share one input."""

    hessian: Hessian
    move: Move | None
    correction: Correction
    scale_candidates: int

    def pieces(self, matrix: Tensor, type: Type, bands: Sequence[Hessian] = ()) -> Iterator[tuple[int, Bytes]]:
        """Finished rows, with the number of the first. `bands` are its output Hessians."""
        count = -(-matrix.size // FITTED_WEIGHTS)
        for rows in slices(matrix.rows, -(-matrix.rows // (count * BAND)) * BAND):
            source = floats_of(matrix.select_rows(rows.start, rows.stop - rows.start))
            firsts = accumulate((len(band.order) for band in bands), initial=0)
            own = [band for band, first in zip(bands, firsts, strict=False) if rows.start <= first < rows.stop]
            own = own if self.hessian.is_well_seen else []
            tensor = rounded(self._corrected(source, rows.start), self.hessian, type, self.scale_candidates, own)
            yield rows.start, within_tolerance(tensor, source, self.hessian.importance, self.correction).read_all()

    def _corrected(self, source: Floats, first: int) -> Held:
        """On the device, in act-order."""
        device = self.hessian.device
        ordered = device.zeros(*source.shape)
        tasks = slices(len(source), device.tile)

        def start(rows: slice) -> tuple[Held, Floats]:
            """Returns the move, and the squared lengths of its rows and the weights'."""
            weights = device.put(source[rows])
            ordered[rows] = self.hessian.ordered(weights)
            if not self.move:
                return None, source[:0]
            move = self.move.of(weights, slice(first + rows.start, first + rows.stop))
            return move, np.stack([device.dots(x, x) for x in (move, weights)])

        moves, squares = zip(*device.each(start, tasks), strict=True)
        if self.move:
            moved, own = np.sqrt(np.concatenate(squares, axis=1, dtype=float))
            factors = self.move.step * self.correction.bounding(self.move.step * moved, own)

            def finish(index: int) -> None:
                ordered[tasks[index]] += device.put(factors[tasks[index], None]) * moves[index]

            device.each(finish, range(len(tasks)))
        return ordered


def rounded(
    ordered: Held, hessian: Hessian, type: Type, scale_candidates: int, output_hessians: Sequence[Hessian] = ()
) -> Tensor:
    """`ordered` has its columns in the Hessian's act-order, and is overwritten."""
    if type in FORMATS:
        data = gptq(ordered, hessian, type, scale_candidates, output_hessians)
    else:
        data = encode(hessian.device.get(ordered).take(np.argsort(hessian.order), axis=1), type)
    return Tensor.from_bytes(tuple(ordered.shape), type, data)


def within_tolerance(tensor: Tensor, source: Floats, importance: Floats, correction: Correction) -> Tensor:
    """Rows that tuning took too far from the source are rounded plainly, or all of them if that is not enough."""
    data = tensor.read_all()
    type = tensor.type
    tolerance = Tolerance.of(tensor.type, correction)

    def sums_of(rows: slice) -> Sums:
        return row_sums(decode(data[rows], type), source[rows])

    def plainly(values: Floats) -> Bytes:
        return guided(np.ascontiguousarray(values).view(np.uint8), Type.F32, type, importance)

    sums = np.concatenate(parallel_map(sums_of, tensor.row_slices()), axis=1)
    if (stray := tolerance.stray_rows(sums, tensor.columns)).any():
        data[stray] = plainly(source[stray])
        sums[:, stray] = row_sums(decode(data[stray], type), source[stray])
    if tolerance.is_stray(sums, tensor.columns):
        data = plainly(source)
    return Tensor.from_bytes(tensor.shape, type, data)
