"""Drives the network: many chunks through one layer at a time, so each weight is read once a pass."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import Advance
from ggufsmith.core.threads import parallel_map, slices, thread_count
from ggufsmith.quant.roles import output_name
from ggufsmith.runtime.architecture import read_hyperparameters
from ggufsmith.runtime.backend import Product
from ggufsmith.runtime.matrix import pack
from ggufsmith.runtime.network import Network, Site, Steps
from ggufsmith.runtime.rwkv import Rwkv
from ggufsmith.runtime.shapes import check_tensors
from ggufsmith.runtime.transformer import Transformer

PASS_TOKENS = 16384  # enough that reading and packing the weights costs little
_TOKENS_PER_WEIGHT = 512  # what a batch should bring to each matrix, an expert's included

Matrices = dict[tuple[str, int], Product]  # by name and expert
Observer = Callable[[int, Site], None]  # called, from any thread, with the batch's index in its pass


def network_for(model: Model, length: int) -> Network:
    hp = read_hyperparameters(model)
    check_tensors(model, hp)
    return (Rwkv if hp.architecture.kind == "rwkv" else Transformer)(model, hp, length)


def batch_tokens(network: Network) -> int:
    """It does not depend on the thread count, so neither do any sums."""
    return _TOKENS_PER_WEIGHT * (network.hp.n_expert // network.hp.n_expert_used if network.hp.n_expert else 1)


def batch_size(network: Network) -> int:
    """In chunks."""
    return max(1, batch_tokens(network) // network.length)


def passes(network: Network, chunks: Ints) -> list[Ints]:
    size = batch_size(network)
    batches = max(PASS_TOKENS // (size * network.length), thread_count())
    return [chunks[part] for part in slices(len(chunks), size * batches)]


def batch_rows(network: Network, tokens: int) -> list[slice]:
    return slices(tokens, batch_size(network) * network.length)


def batches_of(network: Network, x: Floats) -> list[Floats]:
    return [x[rows] for rows in batch_rows(network, len(x))]


def load_layer(model: Model, index: int, exact: bool = True) -> Matrices:
    keys = [
        (name, expert)
        for name, tensor in model.tensors.items()
        if name.startswith(f"blk.{index}.") and len(tensor.shape) > 1
        for expert in range(tensor.matrices)
    ]
    matrices = parallel_map(lambda key: pack(model.tensors[key[0]].matrix(key[1]), exact), keys)
    return dict(zip(keys, matrices, strict=True))


def products(site: Site, matrices: Matrices) -> list[Floats]:
    return [matrices[name, site.route.expert](site.inputs) for name in site.names]


def drive(steps: Steps[None], respond: Callable[[Site], list[Floats]]) -> None:
    with suppress(StopIteration), np.errstate(all="ignore"):  # callers check what comes out
        site = next(steps)
        while True:
            site = steps.send(respond(site))


def run_layer(
    network: Network, x: Floats, layer: int, advance: Advance, observe: Observer | None = None, exact: bool = True
) -> None:
    """Updates x in place, and advances by one for each token."""
    run_batches([(network, batch) for batch in batches_of(network, x)], layer, advance, observe, exact)


def run_batches(
    batches: list[tuple[Network, Floats]], layer: int, advance: Advance, observe: Observer | None, exact: bool
) -> None:
    """Each batch has its own view of one network."""
    matrices = load_layer(batches[0][0].model, layer, exact)

    def run(batch: int) -> None:
        def respond(site: Site) -> list[Floats]:
            if observe:
                observe(batch, site)
            return products(site, matrices)

        network, x = batches[batch]
        drive(network.layer(x, layer, []), respond)
        advance(len(x))

    parallel_map(run, range(len(batches)))


def final_states(
    network: Network, chunks: Ints, advance: Advance, observe: Observer | None = None, exact: bool = True
) -> Floats:
    """(chunks, length, width): what the output matrix multiplies."""
    x = network.embed(chunks)
    for layer in range(network.hp.n_layer):
        run_layer(network, x, layer, advance, observe, exact)
    return network.output_site(x).inputs.reshape(*chunks.shape, -1)


def output_head(network: Network, exact: bool = True) -> Callable[[Floats], Floats]:
    """The function from final states to logits."""
    return partial(logits_from, network, pack(network.model.tensors[output_name(network.model)], exact))


def logits_from(network: Network, product: Callable[[Floats], Floats], states: Floats) -> Floats:
    logits = product(states / np.float32(network.hp.logit_scale * (network.hp.logit_cap or 1)))
    if network.hp.logit_cap:
        np.tanh(logits, out=logits)
        logits *= network.hp.logit_cap
    return logits
