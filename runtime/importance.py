"""Collects an importance matrix."""

from collections import Counter, defaultdict

import numpy as np
from numpy.typing import NDArray

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import progress
from ggufsmith.quant.imatrix import Entry, Imatrix
from ggufsmith.quant.presets import output_name
from ggufsmith.runtime.forward import final_states, network_for, passes
from ggufsmith.runtime.network import Site

Key = tuple[tuple[str, ...], int]  # a site's names and expert


class _Sums:
    """Sums of squared inputs. Batches are added in their own order, whichever thread ends first."""

    def __init__(self) -> None:
        self.totals: dict[Key, NDArray[np.float64]] = {}
        self.counts: Counter[Key] = Counter()
        self._waiting: dict[int, list[tuple[Key, int, Floats]]] = defaultdict(list)

    def observe(self, batch: int, site: Site) -> None:
        self.add(batch, (site.names, site.route.expert), site.inputs)

    def add(self, batch: int, key: Key, inputs: Floats) -> None:
        self._waiting[batch].append((key, len(inputs), np.einsum("ij,ij->j", inputs, inputs)))

    def settle(self) -> None:
        for batch in sorted(self._waiting):
            for key, count, squares in self._waiting.pop(batch):
                self.totals[key] = self.totals.get(key, 0) + squares.astype(np.float64)
                self.counts[key] += count


def collect_imatrix(model: Model, chunks: Ints, dataset: str) -> Imatrix:
    """Covers every layer's matrices and the one that gives the logits, at every position."""
    network, sums = network_for(model, chunks.shape[1]), _Sums()
    with progress("calibrate", len(chunks) * network.hp.n_layer) as advance:
        for part in passes(network, chunks):
            states = final_states(network, part, advance, sums.observe, exact=False)
            for index, chunk in enumerate(states if network.hp.architecture.kind != "encoder" else []):
                sums.add(index, ((output_name(model),), 0), chunk)
            sums.settle()

    entries: dict[str, Entry] = {}
    for names in dict.fromkeys(names for names, _ in sums.totals):
        keys = [(names, expert) for expert in range(model.tensors[names[0]].matrices)]
        entry = Entry(
            np.array([sums.totals[key] for key in keys], np.float32),
            np.array([sums.counts[key] for key in keys], np.float32),
        )
        if not np.isfinite(entry.sums).all():
            raise InputError(f"{model.source}: the activations overflow before {names[0]}")
        entries |= dict.fromkeys(names, entry)
    return Imatrix(entries, [dataset], *chunks.shape)
