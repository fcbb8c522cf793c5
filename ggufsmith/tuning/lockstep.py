"""Runs the source and its quantized forms side by side, and fixes each matrix just before it is used."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from ggufsmith.core.errors import blame
from ggufsmith.core.memory import map_within_memory
from ggufsmith.core.model import Bytes, Floats, Ints, Model, Tensor
from ggufsmith.core.progress import progress
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.planning.roles import is_quantizable
from ggufsmith.quant.rounding.imatrix import Entry
from ggufsmith.quant.rounding.tolerance import Correction
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.choice import HOST_BACKEND, host_product
from ggufsmith.runtime.modules.linear import Linear, Site
from ggufsmith.runtime.passes.hessians import Sample, hessian_sums, tempering
from ggufsmith.runtime.passes.imatrix import Collector
from ggufsmith.runtime.passes.layers import batches_of
from ggufsmith.runtime.passes.run import Run
from ggufsmith.runtime.passes.weights import Weights
from ggufsmith.tuning.fisher import Fisher
from ggufsmith.tuning.fitting import Trial, fit
from ggufsmith.tuning.holdout import fitted_tokens, trial_tokens

_LONGEST_ERROR = 4  # times the median token's
_FEWEST_TRIED = 64  # tokens


@dataclass(frozen=True)
class Target:
    """One quantized form in the making."""

    unfinished: Model  # with its final types, and all that is not tuned here in place
    put: Callable[[str, int, Bytes], None]  # takes a name, a first row and finished rows

    @cached_property
    def correction(self) -> Correction:
        return Correction.among(tensor.type for tensor in self.unfinished.tensors.values())


class Progress(NamedTuple):
    layers: int  # that are finished
    streams: Mapping[str, Tensor]  # what they left in each batch of the source, and of each target
    entries: dict[str, Entry]  # their imatrix


def tuned_names(source: Model, file: Model) -> set[str]:
    """The tensors that wait for tuning. A router is corrected too, but is usable before that."""
    linears = (linear for step in network_for(source).calibrated for linear in step.all_of(Linear))
    return {own.name for own in linears if _is_fitted(own, file) and is_quantizable(own.name, own.weight)}


def _is_fitted(linear: Linear, file: Model) -> bool:
    """The embedding is settled first, and a matrix that keeps its source's block type is carried over."""
    if linear.role in ("embedding", "slice"):
        return False
    return linear.weight.type not in FORMATS or linear.weight.type != file.tensors[linear.name].type


class _Stream:
    """The calibration text on its way through one model, halted at a site."""

    def __init__(self, model: Model, texts: Sequence[Ints]) -> None:
        self.network = network_for(model, max(text.shape[1] for text in texts))
        ops = HOST_BACKEND.get()
        self.batches = [batch for text in texts for batch in batches_of(self.network, ops, text, predicts=True)]
        self.goals: dict[int, Floats] = {}  # by batch: the residual stream as the last branch left it
        self._looked_up = set(self.batches[0].side)
        self.sites: list[Site] = []
        self._runs: list[Run] = []

    def enter(self, layer: int, choices: list[dict[str, Ints]]) -> None:
        for batch, shared in zip(self.batches, choices, strict=True):
            batch.choices = shared
        self._runs = [Run(self.network.calibrated[layer].forward(batch)) for batch in self.batches]
        self.sites = list(filter(None, parallel_map(lambda run: run.site, self._runs)))

    def proceed(self, products: Callable[[Site], list[Floats]], leads: bool = False) -> None:
        """To the next site. At the end of the layer there are no sites."""

        def step(index: int) -> Site | None:
            site = self.sites[index]
            outputs = products(site)
            if leads and site.writes_residual:
                self.goals[index] = cpu.take_rows(self.batches[index].x, site.route.rows)
                cpu.add_rows(self.goals[index], outputs[0], site.route.gains, np.arange(len(outputs[0])))
            self._runs[index].send(outputs)
            return self._runs[index].site

        self.sites = list(filter(None, parallel_map(step, range(len(self.sites)))))

    def arrays(self) -> dict[str, Floats]:
        """What the layers have made."""
        return {
            f"{index}/{name}": array
            for index, batch in enumerate(self.batches)
            for name, array in {"x": batch.x, **batch.side}.items()
            if name not in self._looked_up
        }

    def restore(self, key: str, saved: Tensor) -> None:
        index, name = key.split("/")
        batch = self.batches[int(index)]
        if name == "x":
            batch.x[:] = floats_of(saved)
        else:
            batch.side[name] = cpu.copy(floats_of(saved))


def tune_layers(
    model: Model,
    targets: Sequence[Target],
    chunks: Ints,
    long: Ints,
    scale_candidates: int,
    fisher: Fisher,
    earlier: Progress | None,
    keep: Callable[[int, dict[str, Floats], dict[str, Entry]], None],
) -> dict[str, Entry]:
    """Returns the source's imatrix. After each layer, `keep` is given the streams and that layer's entries.

    `long` holds any longer sequences. None of their tokens is held out.
    """
    first, saved, entries = earlier or (0, {}, {})
    collector = Collector(model.source, cpu, entries)
    texts = [chunks, long] if len(long) else [chunks]
    streams = [_Stream(each, texts) for each in (model, *(target.unfinished for target in targets))]
    for key, tensor in saved.items():
        stream, _, name = key.partition("/")
        streams[int(stream)].restore(name, tensor)
    source = streams[0]
    steps = source.network.calibrated
    firsts = np.cumsum([0, *(len(batch.x) for batch in source.batches)])
    output_hessians = cache(fisher.output_hessians)
    is_fitted = np.pad(fitted_tokens(chunks), (0, long.size), constant_values=1)
    is_tried = np.pad(trial_tokens(chunks), (0, long.size))

    def fit_site(wanted: list[Site], originals: Weights, target: Target, stream: _Stream) -> dict[str, Tensor]:
        site = wanted[0]
        fitted = [linear for linear in site.linears if _is_fitted(linear, target.unfinished)]
        if not fitted:
            return {}
        weights = {linear.name: floats_of(linear.weight.matrix(site.index)) for linear in fitted}
        samples = [
            _sample(wanted[index], own, stream.batches[index].x, source.goals.get(index), originals)
            for index, own in enumerate(stream.sites)
        ]
        places = [firsts[index] + own.route.rows for index, own in enumerate(stream.sites)]
        trial = _trial(samples, [np.flatnonzero(is_tried[own]) for own in places])
        samples = [
            replace(sample, gains=sample.gains * is_fitted[own]) for sample, own in zip(samples, places, strict=True)
        ]
        with blame(f"{model.source}: {site.names[0]}", OverflowError):
            sums = hessian_sums(samples, weights[fitted[0].name].shape[0 if site.writes_residual else 1])
            types = {name: target.unfinished.tensors[name].type for name in weights}
            of_outputs = {name: output_hessians(name) for name in weights}
            tensors = fit(
                weights, types, sums, trial, site.writes_residual, scale_candidates, of_outputs, target.correction
            )
        for name, tensor in tensors.items():
            target.put(name, site.index * tensor.rows, tensor.read_all())
        return tensors

    def follow(wanted: list[Site], originals: Weights, index: int) -> None:
        stream = streams[1 + index]
        site = stream.sites[0]
        tensors = fit_site(wanted, originals, targets[index], stream)
        needed = () if site.is_shown_only else site.linears
        matrices = [host_product(tensors.get(own.name) or own.weight.matrix(site.index)) for own in needed]
        stream.proceed(lambda site: [matrix(site.inputs) for matrix in matrices])

    def tune_layer(layer: int) -> None:
        originals = Weights(steps[layer].matrices(), HOST_BACKEND.get(), exact=False)
        choices: list[dict[str, Ints]] = [{} for _ in source.batches]
        for stream in streams:
            stream.enter(layer, choices)
        while wanted := source.sites:
            parallel_map(lambda pair: collector.observe(*pair), enumerate(wanted))
            if not originals.holds(wanted[0]):
                originals.fetch(wanted[0])
            source.proceed(originals.products, leads=True)
            map_within_memory(partial(follow, wanted, originals), range(len(targets)))

    with progress("tune", len(steps) - first) as advance:
        for layer in range(first, len(steps)):
            tune_layer(layer)
            output_hessians.cache_clear()
            changed = collector.settle()
            if steps[layer + 1 :]:
                arrays = {f"{i}/{key}": x for i, stream in enumerate(streams) for key, x in stream.arrays().items()}
                keep(layer + 1, arrays, changed)
            advance(1)
    return collector.entries


def _sample(wanted: Site, site: Site, x: Floats, goal: Floats | None, originals: Weights) -> Sample:
    """`wanted` is the source's site, and `site` the quantized stream's, whose residual stream is `x`."""
    rows = site.route.rows
    gains = site.route.gains

    def input_errors() -> Floats:
        return _shortened(wanted.inputs - site.inputs)

    def shortfall() -> Floats:
        """What the unchanged matrix would leave between this residual stream and the source's."""
        assert goal is not None
        gap: Floats = goal - x[rows]
        gap -= gains[:, None] * originals.products(site)[0]
        gap = _shortened(gap)
        gap /= np.maximum(gains, 1e-6)[:, None]
        return gap

    return Sample.tempered(site.inputs, gains, shortfall if site.writes_residual else input_errors)


def _trial(samples: list[Sample], rows: list[Ints]) -> Trial | None:
    """These rows of each sample, if they are enough to judge by."""
    if sum(map(len, rows)) < _FEWEST_TRIED:
        return None

    def taken(sample: Sample, own: Ints) -> tuple[Floats, Floats]:
        assert sample.targets
        gains = sample.gains[own, None]
        return gains * sample.inputs[own], gains * sample.targets()[own]

    parts = parallel_map(lambda pair: taken(*pair), [pair for pair in zip(samples, rows, strict=True) if len(pair[1])])
    return Trial(*map(np.concatenate, zip(*parts, strict=True)))


def _shortened(errors: Floats) -> Floats:
    errors *= tempering(errors, _LONGEST_ERROR)[:, None]
    return errors
