"""The one loop: many batches through one layer at a time, so that each weight is read once in a pass."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np

from ggufsmith.core.model import Floats, Ints
from ggufsmith.core.progress import Advance
from ggufsmith.core.threads import slices, thread_count
from ggufsmith.runtime.backends.choice import BACKEND
from ggufsmith.runtime.backends.operations import Array, Backend, Precision
from ggufsmith.runtime.modules.batch import Batch
from ggufsmith.runtime.modules.layer import Step
from ggufsmith.runtime.modules.linear import Site, Steps
from ggufsmith.runtime.modules.moe import MoE
from ggufsmith.runtime.network import Network
from ggufsmith.runtime.passes.run import Run
from ggufsmith.runtime.passes.weights import Weights

PASS_TOKENS = 16384  # enough that reading and packing the weights costs little
_TOKENS_PER_WEIGHT = 512  # what a batch should bring to each matrix, an expert's included
_WAVE = 8  # branches for each thread, whose results wait to be added

Observer = Callable[[int, Site], None]  # called, from any thread, with the batch's index in its pass


def sparsity(network: Network) -> int:
    """Of how many experts a token meets one."""
    return max((moe.count // moe.routing.used for moe in network.all_of(MoE)), default=1)


def batch_tokens(network: Network) -> int:
    """It does not depend on the thread count, so neither do any sums."""
    return max(BACKEND.get().least_batch, _TOKENS_PER_WEIGHT * sparsity(network))


def batch_rows(network: Network, chunks: Ints) -> list[slice]:
    """Whole chunks."""
    length = chunks.shape[1]
    return slices(chunks.size, max(1, batch_tokens(network) // length) * length)


def passes(network: Network, chunks: Ints) -> list[Ints]:
    size = max(1, batch_tokens(network) // chunks.shape[1])
    batches = max(PASS_TOKENS // (size * chunks.shape[1]), thread_count())
    return [chunks[part] for part in slices(len(chunks), size * batches)]


def batches_of(network: Network, ops: Backend, chunks: Ints, predicts: bool = False) -> list[Batch]:
    whole = network.embed(ops, chunks, predicts=predicts)
    return [whole.rows(rows) for rows in batch_rows(network, chunks)]


def drive(
    batches: Sequence[Steps[None]], weights: Weights, finished: Callable[[int], None], observe: Observer | None = None
) -> None:
    """Each batch goes on alone while the weights that it needs are held. Then they all wait for the next ones."""
    runs = dict(enumerate(map(Run, batches)))

    def up_to_last(index: int, run: Run) -> list[Array] | None:
        """The products of its next last site, which have yet to be sent."""
        while (site := run.site) and weights.holds(site):
            if observe:
                observe(index, site)
            if site.is_last:
                return weights.products(site)
            run.send(weights.products(site))
            if run.is_forked:
                break
        return None

    def proceed(index: int) -> None:
        run = runs[index]
        while (site := run.site) and weights.holds(site):
            for outputs in weights.ops.each(partial(up_to_last, index), run.strands(_WAVE * thread_count())):
                if outputs is not None:
                    run.send(outputs)
        if run.site is None:
            del runs[index]
            finished(index)

    weights.ops.each(proceed, list(runs))
    while runs:
        weights.fetch(runs[min(runs)].site)
        weights.ops.each(proceed, list(runs))


def run_layer(
    layer: Step,
    batches: Sequence[Batch],
    advance: Advance,
    observe: Observer | None = None,
    precision: Precision = Precision.EXACT,
) -> None:
    """Updates the batches, and advances by one for each token."""
    weights = Weights(layer.matrices(), batches[0].ops, precision, is_shared=len(batches) > 1)
    drive([layer.forward(batch) for batch in batches], weights, lambda index: advance(len(batches[index].x)), observe)


def states_after(
    network: Network, batches: Iterable[Batch], advance: Advance, precision: Precision = Precision.EXACT
) -> list[Floats]:
    """For each batch, what the output matrix multiplies."""
    batches = list(batches)
    for layer in network.layers:
        run_layer(layer, batches, advance, precision=precision)
    return batches[0].ops.each(lambda batch: batch.ops.get(network.head.states(batch)), batches)


def final_states(network: Network, chunks: Ints, advance: Advance, precision: Precision = Precision.EXACT) -> Floats:
    """(chunks, length, width)"""
    states = states_after(network, batches_of(network, BACKEND.get(), chunks), advance, precision)
    return np.concatenate(states).reshape(*chunks.shape, -1)
