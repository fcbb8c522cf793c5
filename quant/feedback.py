"""Rounding with error feedback: each column's error is pushed onto the columns still to come."""

import itertools
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ggufsmith.core.model import Bytes, Floats, Type, row_bytes
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.algebra import algebra
from ggufsmith.quant.codec import decode, require_in_range
from ggufsmith.quant.formats import FORMATS, SPAN
from ggufsmith.quant.isa import kernels
from ggufsmith.quant.metric import Metric
from ggufsmith.quant.search import search_for

_ROWS = 256  # one task's share
_TURN = 16  # rows that are rounded together, when rows take turns


@cache
def _trials(type: Type, fineness: int) -> Floats:
    """The lines tried for each sub-block, as `trial_line` in feedback.pxi reads them. A multiple of three."""
    format = FORMATS[type]
    if format.has_exponent:
        return np.array([(step, 0.4, 0, 0) for step in (-1, 0, 1)], np.float32)
    scales, offsets = (4 * fineness, 3 * fineness) if format.has_offset else (9 * fineness, 1)
    steps = itertools.product(np.arange(scales) - scales // 2, np.arange(offsets) - offsets // 2)
    size = min(0.04, 0.3 / (format.top_height + 1)) / fineness
    return np.array([(scale, size, offset, 0.15 / fineness) for scale, offset in steps], np.float32)


def round_with_feedback(
    weights: Floats, metric: Metric, type: Type, fineness: int, bands: Sequence[Metric] = ()
) -> Bytes:
    """`weights` have their columns in visiting order, and are overwritten. The blocks come out in stored order.

    With `bands`, which cover the rows in order, each row's error is also pushed onto the rest of its band.
    """
    format, search, trials = FORMATS[type], search_for(type), _trials(type, fineness)
    columns, peak = weights.shape[1], float(max(weights.max(), -weights.min()))
    if columns != len(metric.order) or columns % format.block:
        raise ValueError(f"cannot round rows of {columns} weights to {type.name} under this metric")
    stored = np.arange(columns) // format.block * format.block + metric.order % format.block
    places, costs = stored % SPAN, np.maximum(metric.costs / metric.costs.max(), 1e-12)
    pushes = np.zeros((columns, SPAN), np.float32)
    for span in slices(columns, SPAN):
        pushes[span, : span.stop - span.start] = -metric.upper[span, span].T
    device = algebra()

    def round_rows(rows: Floats) -> Bytes:
        errors, held = np.empty((len(rows), SPAN), np.float32), device.put(rows)
        out = np.empty((len(rows), row_bytes(type, columns)), np.uint8)
        for span in slices(columns, SPAN):
            part = device.get(held[:, span])
            kernels.feed_back(search, trials, part, span.start, pushes, costs, places, out, errors)
            device.subtract_product(held, errors, metric.held[span], span.stop)
        require_in_range(out, type, peak)
        return out

    def round_band(band: tuple[Floats, Metric]) -> Bytes:
        return _in_turns(*band, round_rows, lambda out: decode(out, type).take(stored, axis=1))

    if bands:
        parts = np.split(weights, np.cumsum([len(band.order) for band in bands[:-1]], dtype=int))
        out = np.concatenate(parallel_map(round_band, zip(parts, bands, strict=True)))
    else:
        out = np.concatenate(parallel_map(lambda rows: round_rows(weights[rows]), slices(len(weights), _ROWS)))
    blocks = out.reshape(len(out), -1, format.block_bytes)
    return blocks.take(np.argsort(metric.order[:: format.block]), axis=1).reshape(out.shape)


def _in_turns(
    weights: Floats, band: Metric, round_rows: Callable[[Floats], Bytes], values: Callable[[Bytes], Floats]
) -> Bytes:
    """Each turn's rows first take up the errors of all the earlier ones."""
    errors, parts = weights[band.order], []
    for turn in slices(len(errors), _TURN):
        errors[turn] -= band.upper[: turn.start, turn].T @ errors[: turn.start]
        parts.append(round_rows(errors[turn].copy()))
        # Rows of one turn could not take up each other's errors, so the later ones are left with more.
        errors[turn] = np.linalg.inv(band.upper[turn, turn]).T @ (errors[turn] - values(parts[-1]))
    return np.concatenate(parts)[np.argsort(band.order)]
