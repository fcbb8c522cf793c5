"""Collects an importance matrix."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import progress
from ggufsmith.quant.rounding.imatrix import Entry, Imatrix
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends.choice import BACKEND
from ggufsmith.runtime.backends.operations import Backend, Precision
from ggufsmith.runtime.modules.linear import Linear, Site
from ggufsmith.runtime.passes.layers import batches_of, passes, run_layer


class _Seen(NamedTuple):
    linears: tuple[Linear, ...]
    matrix: int
    tokens: int
    squares: Floats


class Collector:
    """Sums of squared inputs. Batches are added in their own order, whichever thread ends first."""

    def __init__(self, source: str, ops: Backend, entries: dict[str, Entry]) -> None:
        self.entries = dict(entries)
        self._source = source
        self._ops = ops
        self._waiting: dict[int, list[_Seen]] = defaultdict(list)

    def observe(self, batch: int, site: Site) -> None:
        if site.linears[0].role != "slice":
            squares = self._ops.column_squares(site.inputs)
            self._waiting[batch].append(_Seen(site.linears, site.index, len(site.inputs), squares))

    def settle(self) -> dict[str, Entry]:
        """Returns the entries that changed."""
        changed: dict[str, Entry] = {}
        for batch in sorted(self._waiting):
            for seen in self._waiting.pop(batch):
                for linear in seen.linears:
                    changed[linear.name] = entry = self._entry(linear)
                    with np.errstate(all="ignore"):
                        entry.sums[seen.matrix] += seen.squares
                    entry.counts[seen.matrix] += seen.tokens
        for name, entry in changed.items():
            if not np.isfinite(entry.sums).all():
                raise InputError(f"{self._source}: the activations overflow before {name}")
        return changed

    def _entry(self, linear: Linear) -> Entry:
        if linear.name not in self.entries:
            sums = np.zeros((linear.weight.matrices, linear.weight.columns), np.float32)
            self.entries[linear.name] = Entry(sums, np.zeros(len(sums), np.float32))
        return self.entries[linear.name]


def collect_imatrix(model: Model, chunks: Ints, start: Imatrix, save: Callable[[Imatrix], None]) -> Imatrix:
    """Covers every layer's matrices, the predictors' and the one that gives the logits, at every position.

    `start` covers the first chunks, or none, and `save` is given the result after each pass.
    """
    network = network_for(model, chunks.shape[1])
    collector = Collector(model.source, BACKEND.get(), start.entries)
    result = start
    rest = chunks[start.chunk_count :]
    with progress("calibrate", rest.size * len(network.calibrated)) as advance, BACKEND.get().lowered_precision():
        for part in passes(network, rest):
            batches = batches_of(network, BACKEND.get(), part, predicts=True)
            for step in network.calibrated:
                run_layer(step, batches, advance, collector.observe, Precision.ROUGH)
                collector.settle()
            del batches
            result = replace(result, entries=collector.entries, chunk_count=result.chunk_count + len(part))
            save(result)
    return result
