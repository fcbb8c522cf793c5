"""Takes the model's own uncertainty back to every matrix product.

The loss is the log-likelihood of tokens drawn from the model itself. The mean outer product of its
gradient is the Fisher information: the curvature of KL divergence about the model.
"""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import cast

import numpy as np

from ggufsmith.core.model import Floats, Ints, Model
from ggufsmith.core.progress import Advance
from ggufsmith.core.threads import parallel_map, slices
from ggufsmith.runtime.architectures import generates, network_for
from ggufsmith.runtime.backends.choice import HOST_BACKEND
from ggufsmith.runtime.backends.cpu.arrays import by_rows
from ggufsmith.runtime.backends.cpu.matrix import TOKEN_BLOCK
from ggufsmith.runtime.backends.cpu.scores import LOGIT_ROWS, softmax
from ggufsmith.runtime.backends.cpu.tape import Tape
from ggufsmith.runtime.backends.operations import Backend, Precision
from ggufsmith.runtime.modules.batch import Batch, Route
from ggufsmith.runtime.modules.embedding import Lookup
from ggufsmith.runtime.modules.head import Head
from ggufsmith.runtime.modules.layer import Layer
from ggufsmith.runtime.modules.linear import Site, Steps
from ggufsmith.runtime.network import Network
from ggufsmith.runtime.passes.hessians import typical
from ggufsmith.runtime.passes.layers import batches_of, drive, run_layer
from ggufsmith.runtime.passes.logits import outputs_of, token_groups
from ggufsmith.runtime.passes.run import Run
from ggufsmith.runtime.passes.weights import Weights

_LEAST_STATE = 1 / 32  # of a typical token's length
_PREDICTOR_SHARE = 0.1  # what a predictor's divergence counts for, beside the model's


@dataclass(frozen=True)
class Trace:
    """One batch at one site: what went in, and how much each output matters."""

    site: Site
    # For each of the site's matrices:
    tokens: list[Floats]  # the squared gradient, summed over the outputs
    rows: list[Floats]  # the same, summed over the tokens
    gradients: list[Floats]  # only for a decoder's layers

    @staticmethod
    def of(site: Site, gradients: list[Floats]) -> "Trace":
        tokens = [np.einsum("ij,ij->i", g, g) for g in gradients]
        rows = [np.einsum("ij,ij->j", g, g) for g in gradients]
        return Trace(site, tokens, rows, gradients)


Visit = Callable[[list[Trace]], None]


@dataclass
class _Slopes:
    """The gradient at a batch's residual stream and side values."""

    x: Floats
    side: dict[str, Floats] = field(default_factory=dict)


def walk_back(model: Model, chunks: Ints, visit: Visit, scratch: Path, advance: Advance) -> dict[str, float]:
    """Visit each site, from the last layer to the first, with a trace for each batch and expert.

    Returns the summed squared gradient at each table's rows. The residual stream before each layer
    waits in a temporary file in `scratch`. It advances by one for each token in each layer.
    """
    network = network_for(model, chunks.shape[1])
    batches = batches_of(network, HOST_BACKEND.get(), chunks, predicts=True)
    if not generates(model):
        return _walk_forward(network, batches, visit, advance)
    with tempfile.TemporaryFile(dir=scratch) as stored:
        for layer in network.layers:
            stored.writelines(batch.x.data for batch in batches)
            run_layer(layer, batches, lambda tokens: advance(tokens / 4), precision=Precision.ROUGH)
        slopes = _head_back(network.head, batches, visit)
        predicted = _predictors_back(network, batches, visit)
        for index, layer in reversed(list(enumerate(network.layers))):
            stored.seek(index * 4 * chunks.size * network.width)
            for batch in batches:
                stored.readinto(batch.x.data)
            _layer_back(layer, batches, slopes, visit)
            advance(chunks.size * 3 / 4)
    totals = Counter[str]({network.tokens.name: _squared(s.x for s in slopes) * network.tokens.scale**2})
    for lookup in network.all_of(Lookup):
        sides = (s.side[name] for s in (*slopes, *predicted) for name in lookup.names if name in s.side)
        totals.update({lookup.table.name: _squared(sides) * lookup.table.scale**2})
    return dict(totals)


def _squared(arrays: Iterable[Floats]) -> float:
    return sum(float(np.einsum("ij,ij->", x, x, dtype=float)) for x in arrays)


def _visit_sites(traces: Iterable[Trace], visit: Visit) -> None:
    sites = defaultdict(list)
    for trace in traces:
        sites[trace.site.names].append(trace)
    HOST_BACKEND.get().each(visit, sites.values())


def _predictors_back(network: Network, batches: list[Batch], visit: Visit) -> list[_Slopes]:
    """Each by its own divergence, which is not taken back into the layers before it."""
    found = []
    for predictor in network.predictors:
        before = batches
        batches = [replace(batch) for batch in batches]
        run_layer(predictor.layer, batches, lambda tokens: None, precision=Precision.ROUGH)
        is_own = predictor.head.output != network.head.output
        slopes = _head_back(predictor.head, batches, visit if is_own else None, _PREDICTOR_SHARE)
        _layer_back(predictor.layer, before, slopes, visit)
        found += slopes
    return found


class _StreamTape(Tape):
    """The slope of a norm at a state of nearly nothing is huge, but such a state has no rounding error to act on."""

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch.ops)
        self.batch = replace(batch, ops=cast(Backend, self), side=dict(batch.side))

    def normalise(self, x: Floats, *settings: object) -> Floats:
        y: Floats = self.__getattr__("normalise")(x, *settings)
        if x is self.batch.x:
            lengths = np.sqrt(np.einsum("ij,ij->i", x, x))[:, None]
            factors = np.minimum(1, lengths / max(_LEAST_STATE * typical(lengths[:, 0]), 1e-30)) ** 2
            self.record(lambda: self.give(y, self.take(y) * factors))
        return y


def _head_back(head: Head, batches: list[Batch], visit: Visit | None, share: float = 1.0) -> list[_Slopes]:
    """The gradient at the end of the residual stream, of a loss that counts for this share."""
    (output,) = outputs_of([head], Precision.FINE, copies=2)
    slopes = [_Slopes(np.empty_like(batch.x)) for batch in batches]
    firsts = np.cumsum([0, *(len(batch.x) for batch in batches)])
    draws = np.random.default_rng(0).random(firsts[-1])
    traces = []

    def at_products(logits: Floats, draws: Floats) -> None:
        """In place of the logits."""
        scale = head.slopes(logits) * share**0.5
        for probabilities, draw in zip(softmax(logits), draws, strict=True):
            probabilities[drawn(probabilities, draw)] -= 1
        logits *= scale

    def take_back(index: int, rows: slice) -> None:
        tape = _StreamTape(batches[index].rows(rows))
        site = head.site(tape.batch)
        g = output(site.inputs)
        by_rows(at_products, g, draws[firsts[index] :][rows], rows=LOGIT_ROWS)
        tape.give(site.inputs, output.back(g))
        list(tape.rewind())
        slopes[index].x[rows] = tape.take(tape.batch.x)
        traces.extend(parallel_map(partial(traced, site, g), slices(len(g), TOKEN_BLOCK)))

    def traced(site: Site, g: Floats, rows: slice) -> Trace:
        """Of a block of tokens, so that no sum depends on the threads."""
        route = Route(site.route.rows[rows], site.route.gains[rows])
        return replace(Trace.of(replace(site, inputs=site.inputs[rows], route=route), [g[rows]]), gradients=[])

    for index, batch in enumerate(batches):
        for rows in token_groups([output], len(batch.x)):
            take_back(index, rows)
    if visit:
        visit(traces)
    return slopes


def drawn(probabilities: Floats, draw: float) -> int:
    return min(int(np.searchsorted(probabilities.cumsum(dtype=float), draw)), len(probabilities) - 1)


def _layer_back(layer: Layer, batches: list[Batch], slopes: list[_Slopes], visit: Visit) -> None:
    """From the batches as they were before the layer. Replaces the gradients after it with those before it."""
    forward = list(layer.matrices())
    backward = [(replace(linear, is_transposed=True), index) for linear, index in reversed(forward)]
    found: list[list[Trace]] = [[] for _ in batches]
    steps = list(map(partial(_there_and_back, layer), batches, slopes, found))
    drive(
        steps,
        Weights(forward + backward, batches[0].ops, Precision.ROUGH, is_shared=len(batches) > 1),
        lambda index: None,
    )
    _visit_sites(chain(*found), visit)


def _there_and_back(layer: Layer, before: Batch, slopes: _Slopes, found: list[Trace]) -> Steps[None]:
    tape = _StreamTape(before)
    run = Run(layer.forward(tape.batch))
    while site := run.site:
        outputs = yield site
        tape.record(partial(tuple, (site, outputs)))
        run.send(outputs)
    tape.give(tape.batch.x, slopes.x)
    for name in list(slopes.side):
        tape.give(tape.batch.side[name], slopes.side.pop(name))
    for site, outputs in tape.rewind():
        gradients = [tape.take(y) for y in outputs]
        found.append(Trace.of(site, gradients))
        for linear, g in zip(site.linears, gradients, strict=True):
            (pulled,) = yield Site((replace(linear, is_transposed=True),), g, site.route)
            tape.give(site.inputs, pulled)
    slopes.x = tape.take(before.x)
    slopes.side = {name: tape.take(side) for name, side in before.side.items() if tape.reaches(side)}


def _walk_forward(network: Network, batches: list[Batch], visit: Visit, advance: Advance) -> dict[str, float]:
    """For a model that predicts no tokens in order: every output counts by its relative error."""
    tokens = sum(len(batch.x) for batch in batches)
    at_embedding = tokens**2 * network.width / _squared(batch.x for batch in batches)

    def traced(steps: Steps[None], found: list[Trace]) -> Steps[None]:
        run = Run(steps)
        while site := run.site:
            outputs = yield site
            rows = [np.full(y.shape[1], len(y) ** 2 / max(_squared([y]), 1e-20), np.float32) for y in outputs]
            ones = np.ones(len(site.inputs), np.float32)
            found.append(Trace(site, [ones] * len(rows), rows, []))
            run.send(outputs)

    for layer in network.layers:
        found: list[list[Trace]] = [[] for _ in batches]
        steps = list(map(traced, map(layer.forward, batches), found))
        drive(
            steps,
            Weights(layer.matrices(), batches[0].ops, Precision.ROUGH),
            lambda index: advance(len(batches[index].x)),
        )
        _visit_sites(chain(*found), visit)
    if network.head.output and network.head.output.role == "output":
        _head_back(network.head, batches, visit)
    return {network.tokens.name: at_embedding}
