"""GPTQ: columns are rounded in turn, and the later ones are updated to make up for each one's error."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ggufsmith.core.model import Bytes, Floats, Type, row_bytes
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.formats.codec import decode, require_in_range
from ggufsmith.quant.formats.table import FORMATS, SPAN
from ggufsmith.quant.isa import kernels
from ggufsmith.quant.rounding.algebra import algebra
from ggufsmith.quant.rounding.hessian import Hessian
from ggufsmith.quant.rounding.search import search_for

_ROWS = 256  # one task's share
_TURN = 16  # rows that are rounded together, when rows take turns


@cache
def _trials(type: Type, scale_candidates: int) -> Floats:
    """The lines tried for each sub-block, as `trial_line` in gptq.pxi reads them. A multiple of three."""
    format = FORMATS[type]
    if format.has_exponent:
        return np.array([(step, 0.4, 0, 0) for step in (-1, 0, 1)], np.float32)
    density = scale_candidates // 9
    scales = 4 * density if format.has_offset else scale_candidates
    offsets = 3 * density if format.has_offset else 1
    steps = itertools.product(np.arange(scales) - scales // 2, np.arange(offsets) - offsets // 2)
    size = min(0.04, 0.3 / (format.top_height + 1)) / density
    return np.array([(scale, size, offset, 0.15 / density) for scale, offset in steps], np.float32)


def gptq(
    weights: Floats, hessian: Hessian, type: Type, scale_candidates: int, output_hessians: Sequence[Hessian] = ()
) -> Bytes:
    """`weights` have their columns in act-order, and are overwritten. The blocks come out in stored order.

    With `output_hessians`, each of which covers a band of rows, the rounding is two-sided: the rest of a band
    also makes up for each row's error. docs/algorithms.md has the formulas.
    """
    format = FORMATS[type]
    search = search_for(type)
    trials = _trials(type, scale_candidates)
    columns = weights.shape[1]
    peak = float(max(weights.max(), -weights.min()))
    if columns != len(hessian.order) or columns % format.block:
        raise ValueError(f"cannot round rows of {columns} weights to {type.name} under this Hessian")
    stored = np.arange(columns) // format.block * format.block + hessian.order % format.block
    places = stored % SPAN
    costs = np.maximum(hessian.costs / hessian.costs.max(), 1e-12)
    updates = np.zeros((columns, SPAN), np.float32)
    for span in slices(columns, SPAN):
        updates[span, : span.stop - span.start] = -hessian.upper[span, span].T
    device = algebra()

    def round_rows(rows: Floats) -> Bytes:
        errors = np.empty((len(rows), SPAN), np.float32)
        held = device.put(rows)
        out = np.empty((len(rows), row_bytes(type, columns)), np.uint8)
        for span in slices(columns, SPAN):
            part = device.get(held[:, span])
            kernels.gptq_span(search, trials, part, span.start, updates, costs, places, out, errors)
            device.subtract_product(held, errors, hessian.held[span], span.stop)
        require_in_range(out, type, peak)
        return out

    def round_band(band: tuple[Floats, Hessian]) -> Bytes:
        return _two_sided(*band, round_rows, lambda out: decode(out, type).take(stored, axis=1))

    if output_hessians:
        parts = np.split(weights, np.cumsum([len(band.order) for band in output_hessians[:-1]], dtype=int))
        out = np.concatenate(parallel_map(round_band, zip(parts, output_hessians, strict=True)))
    else:
        out = np.concatenate(parallel_map(lambda rows: round_rows(weights[rows]), slices(len(weights), _ROWS)))
    blocks = out.reshape(len(out), -1, format.block_bytes)
    return blocks.take(np.argsort(hessian.order[:: format.block]), axis=1).reshape(out.shape)


def _two_sided(
    weights: Floats, band: Hessian, round_rows: Callable[[Floats], Bytes], values: Callable[[Bytes], Floats]
) -> Bytes:
    """Each turn's rows first take up the errors of all the earlier ones."""
    errors = weights[band.order]
    parts = []
    for turn in slices(len(errors), _TURN):
        errors[turn] -= band.upper[: turn.start, turn].T @ errors[: turn.start]
        parts.append(round_rows(errors[turn].copy()))
        # Rows of one turn could not take up each other's errors, so the later ones are left with more.
        errors[turn] = np.linalg.inv(band.upper[turn, turn]).T @ (errors[turn] - values(parts[-1]))
    return np.concatenate(parts)[np.argsort(band.order)]
