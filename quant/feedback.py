"""Rounding with error feedback: each column's error is pushed onto the columns still to come."""

import itertools
from functools import cache

import numpy as np

from ggufsmith.core.model import Bytes, Floats, Type, row_bytes
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.quant.algebra import algebra
from ggufsmith.quant.codec import require_in_range
from ggufsmith.quant.formats import FORMATS, SPAN
from ggufsmith.quant.isa import kernels
from ggufsmith.quant.metric import Metric
from ggufsmith.quant.search import search_for

_ROWS = 256  # one task's share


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


def round_with_feedback(weights: Floats, metric: Metric, type: Type, fineness: int) -> Bytes:
    """`weights` have their columns in visiting order, and are overwritten. The blocks come out in stored order."""
    format, search, trials = FORMATS[type], search_for(type), _trials(type, fineness)
    columns, peak = weights.shape[1], float(max(weights.max(), -weights.min()))
    if columns != len(metric.order) or columns % format.block:
        raise ValueError(f"cannot round rows of {columns} weights to {type.name} under this metric")
    places = np.arange(columns) % SPAN // format.block * format.block + metric.order % format.block
    costs = np.maximum(metric.costs / metric.costs.max(), 1e-12)
    pushes = np.zeros((columns, SPAN), np.float32)
    for span in slices(columns, SPAN):
        pushes[span, : span.stop - span.start] = -metric.upper[span, span].T
    out, device = np.empty((len(weights), row_bytes(type, columns)), np.uint8), algebra()

    def work(rows: slice) -> None:
        errors, held = np.empty((rows.stop - rows.start, SPAN), np.float32), device.put(weights[rows])
        for span in slices(columns, SPAN):
            part = device.get(held[:, span])
            kernels.feed_back(search, trials, part, span.start, pushes, costs, places, out[rows], errors)
            device.subtract_product(held, errors, metric.held[span], span.stop)

    parallel_map(work, slices(len(weights), _ROWS))
    require_in_range(out, type, peak)
    blocks = out.reshape(len(out), -1, format.block_bytes)
    return blocks.take(np.argsort(metric.order[:: format.block]), axis=1).reshape(out.shape)
