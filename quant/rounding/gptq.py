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
from ggufsmith.quant.rounding.algebra import Held, product
from ggufsmith.quant.rounding.hessian import Hessian
from ggufsmith.quant.rounding.search import search_for

_ROWS = 128  # in one call of the kernel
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
    weights: Held, hessian: Hessian, type: Type, scale_candidates: int, output_hessians: Sequence[Hessian] = ()
) -> Bytes:
    """`weights` have their columns in act-order, and are overwritten. The blocks come out in stored order.

    With `output_hessians`, each of which covers a band of rows, the rounding is two-sided: the rest of a band
    also makes up for each row's error. docs/algorithms.md has the formulas.
    """
    format = FORMATS[type]
    device = hessian.device
    search = search_for(type)
    trials = _trials(type, scale_candidates)
    columns = weights.shape[1]
    if columns != len(hessian.order) or columns % format.block:
        raise ValueError(f"cannot round rows of {columns} weights to {type.name} under this Hessian")
    stored = np.arange(columns) // format.block * format.block + hessian.order % format.block
    places = stored % SPAN
    costs = np.maximum(hessian.costs / hessian.costs.max(), 1e-12)
    updates = hessian.updates
    spans = slices(columns, SPAN)

    def round_span(part: Floats, first: int, out: Bytes) -> Floats:
        """Returns the errors."""
        errors = np.empty((len(part), SPAN), np.float32)

        def run(rows: slice) -> None:
            kernels.gptq_span(search, trials, part[rows], first, updates, costs, places, out[rows], errors[rows])

        parallel_map(run, slices(len(part), _ROWS))
        return errors[:, : part.shape[1]]

    def round_rows(rows: Held) -> Bytes:
        """Each span gives way to its errors. A GPU works on the next span while the kernel rounds this one."""
        peak = float(max(rows.max(), -rows.min()))
        out = np.empty((len(rows), row_bytes(type, columns)), np.uint8)
        ahead = rows[:, spans[0]]
        for span, following in itertools.pairwise([*spans, slice(0, 0)]):
            part = device.get(ahead)
            ahead = rows[:, following] - product(device, rows[:, : span.start], hessian.upper[: span.start, following])
            rows[:, span] = device.put(round_span(part, span.start, out))
            ahead -= rows[:, span] @ hessian.upper[span, following]
        require_in_range(out, type, peak)
        return out

    def round_turn(rows: Floats) -> tuple[Bytes, Floats]:
        out = round_rows(device.put(rows))
        return out, decode(out, type).take(stored, axis=1)

    def round_bands(bands: slice) -> Bytes:
        return _two_sided(
            device.get(weights[firsts[bands.start] : firsts[bands.stop]]), output_hessians[bands], round_turn
        )

    if output_hessians:
        firsts = np.cumsum([0, *(len(band.order) for band in output_hessians)])
        parts = device.each(round_bands, slices(len(output_hessians), max(1, device.tile // firsts[1])))
    else:
        parts = device.each(lambda rows: round_rows(weights[rows]), slices(len(weights), device.tile))
    blocks = np.argsort(hessian.order[:: format.block])
    parts = parallel_map(lambda part: part.reshape(len(part), len(blocks), -1).take(blocks, axis=1), parts)
    return np.concatenate(parts).reshape(len(weights), -1)


def _two_sided(
    weights: Floats, bands: Sequence[Hessian], round_rows: Callable[[Floats], tuple[Bytes, Floats]]
) -> Bytes:
    """A turn has some rows of every band, which first take up the errors of their band's earlier ones.

    `round_rows` gives blocks, and the values that they hold.
    """
    firsts = np.cumsum([0, *(len(band.order) for band in bands[:-1])])
    errors = [weights[first + band.order] for first, band in zip(firsts, bands, strict=True)]
    parts = []
    rows = []
    for turn in slices(max(map(len, errors)), _TURN):
        for own, band in zip(errors, bands, strict=True):
            own[turn] -= band.upper[: turn.start, turn].T @ own[: turn.start]
        blocks, values = round_rows(np.concatenate([own[turn] for own in errors]))
        parts.append(blocks)
        rows += [first + band.order[turn] for first, band in zip(firsts, bands, strict=True)]
        ends = np.cumsum([len(own[turn]) for own in errors])
        for own, band, rounded in zip(errors, bands, np.split(values, ends[:-1]), strict=True):
            # Rows of one turn could not take up each other's errors, so the later ones are left with more.
            own[turn] = np.linalg.inv(band.upper[turn, turn]).T @ (own[turn] - rounded)
    return np.concatenate(parts)[np.argsort(np.concatenate(rows))]
