"""Collects an importance matrix."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import progress
from ggufsmith.quant.imatrix import Entry, Imatrix
from ggufsmith.runtime.forward import batches_of, final_states, network_for, passes
from ggufsmith.runtime.network import Site


class Collector:
    """Sums of squared inputs. Batches are added in their own order, whichever thread ends first."""

    def __init__(self, model: Model, entries: dict[str, Entry]) -> None:
        self._model, self.entries = model, dict(entries)
        self._waiting: dict[int, list[tuple[tuple[str, ...], int, int, Floats]]] = defaultdict(list)

    def observe(self, batch: int, site: Site) -> None:
        squares = np.einsum("ij,ij->j", site.inputs, site.inputs)
        self._waiting[batch].append((site.names, site.route.expert, len(site.inputs), squares))

    def settle(self) -> dict[str, Entry]:
        """Returns the entries that changed."""
        changed = dict[str, None]()
        for batch in sorted(self._waiting):
            for names, expert, count, squares in self._waiting.pop(batch):
                changed |= dict.fromkeys(names)
                for name in names:
                    if name not in self.entries:
                        shape = self._model.tensors[name].matrices, len(squares)
                        self.entries[name] = Entry(np.zeros(shape, np.float32), np.zeros(shape[0], np.float32))
                    with np.errstate(all="ignore"):
                        self.entries[name].sums[expert] += squares
                    self.entries[name].counts[expert] += count
        for name in changed:
            if not np.isfinite(self.entries[name].sums).all():
                raise InputError(f"{self._model.source}: the activations overflow before {name}")
        return {name: self.entries[name] for name in changed}


def collect_imatrix(model: Model, chunks: Ints, start: Imatrix, save: Callable[[Imatrix], None]) -> Imatrix:
    """Covers every layer's matrices and the one that gives the logits, at every position.

    `start` covers the first chunks, or none, and `save` is given the result after each pass.
    """
    network, collector = network_for(model, chunks.shape[1]), Collector(model, start.entries)
    result, rest = start, chunks[start.chunk_count :]
    with progress("calibrate", rest.size * network.hp.n_layer) as advance:
        for part in passes(network, rest):
            states = final_states(network, part, advance, collector.observe, exact=False).reshape(part.size, -1)
            for index, batch in enumerate(batches_of(network, states) if network.has_logits else []):
                collector.observe(index, network.logit_site(batch))
            collector.settle()
            save(result := replace(result, entries=collector.entries, chunk_count=result.chunk_count + len(part)))
    return result
