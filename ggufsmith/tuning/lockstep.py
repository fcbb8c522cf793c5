"""Runs the source and its quantized forms side by side, and fixes each matrix just before it is used."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ggufsmith.core.errors import blame
from ggufsmith.core.model import Bytes, Floats, Ints, Model, Tensor
from ggufsmith.core.progress import progress
from ggufsmith.core.threads import parallel_map
from ggufsmith.quant.presets import Plan
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.forward import Matrices, batches_of, load_layer, network_for, products
from ggufsmith.runtime.matrix import Matrix
from ggufsmith.runtime.moments import Sample, moments_of, tempering
from ggufsmith.runtime.network import Site, Steps
from ggufsmith.tuning.fitting import fit

_LONGEST_ERROR = 4  # times the median token's


@dataclass(frozen=True)
class Target:
    """One quantized form in the making."""

    start: Model  # the source, with the embedding that this form will have
    plan: Plan
    put: Callable[[str, int, Bytes], None]  # takes a name, a first row and finished rows


class _Stream:
    """The calibration text on its way through one model, halted at a site."""

    def __init__(self, model: Model, chunks: Ints) -> None:
        self.network = network_for(model, chunks.shape[1])
        self.batches = batches_of(self.network, self.network.embed(chunks))
        self.sites: list[Site] = []
        self.goals: dict[int, Floats] = {}  # by batch: the residual stream as the last branch left it
        self.matrices: Matrices = {}  # those that it last proceeded with
        self._steps: list[Steps[None]] = []

    def enter(self, layer: int, choices: list[list[Ints]]) -> None:
        self._steps = [self.network.layer(x, layer, shared) for x, shared in zip(self.batches, choices, strict=True)]
        self.sites = parallel_map(next, self._steps)

    def proceed(self, matrices: Matrices, leads: bool = False) -> None:
        """To the next site. At the end of the layer there are no sites."""
        self.matrices = matrices

        def step(batch: int) -> Site | None:
            site = self.sites[batch]
            outputs = products(site, matrices)
            if leads and site.ends_branch:
                self.goals[batch] = self.batches[batch][site.route.rows] + site.route.gains[:, None] * outputs[0]
            try:
                return self._steps[batch].send(outputs)
            except StopIteration:
                return None

        self.sites = [site for site in parallel_map(step, range(len(self.sites))) if site]


def tune_layers(model: Model, targets: Sequence[Target], chunks: Ints, fineness: int) -> None:
    """Every layer's matrices, and the output matrix if it is not the embedding."""
    source, streams = _Stream(model, chunks), [_Stream(target.start, chunks) for target in targets]

    def fit_site(wanted: list[Site], target: Target, stream: _Stream) -> dict[str, Tensor]:
        names, expert, to_outputs = wanted[0].names, wanted[0].route.expert, wanted[0].ends_branch
        weights = {name: floats_of(model.tensors[name].matrix(expert)) for name in names}
        samples = [_sample(source, site, stream, batch) for batch, site in enumerate(wanted)]
        with blame(f"{model.source}: {names[0]}", OverflowError):
            moments = moments_of(samples, weights[names[0]].shape[0 if to_outputs else 1])
            fitted = fit(weights, target.plan, moments, to_outputs, fineness)
        for name, tensor in fitted.items():
            target.put(name, expert * tensor.rows, tensor.read_all())
        return fitted

    def follow(wanted: list[Site], index: int) -> None:
        fitted, expert = fit_site(wanted, targets[index], streams[index]), wanted[0].route.expert
        streams[index].proceed({(name, expert): Matrix.pack(tensor) for name, tensor in fitted.items()})

    with progress("tune", source.network.hp.n_layer) as advance:
        for layer in range(source.network.hp.n_layer):
            originals, choices = load_layer(model, layer, exact=False), [list[Ints]() for _ in source.batches]
            for stream in (source, *streams):
                stream.enter(layer, choices)
            while wanted := source.sites:
                source.proceed(originals, leads=True)
                parallel_map(partial(follow, wanted), range(len(targets)))
            advance(1)

    if "output.weight" in model.tensors:
        for stream in (source, *streams):
            stream.sites = [stream.network.output_site(x) for x in stream.batches]
        for target, stream in zip(targets, streams, strict=True):
            fit_site(source.sites, target, stream)


def _sample(source: _Stream, wanted: Site, stream: _Stream, batch: int) -> Sample:
    site = stream.sites[batch]
    rows, gains = site.route.rows, site.route.gains
    if not site.ends_branch:
        return Sample.tempered(site.inputs, gains, lambda: _shortened(wanted.inputs - site.inputs))

    def shortfall() -> Floats:
        """What the unchanged matrix would leave between this residual stream and the source's."""
        gap: Floats = source.goals[batch] - stream.batches[batch][rows]
        gap -= gains[:, None] * products(site, source.matrices)[0]
        gap = _shortened(gap)
        gap /= np.maximum(gains, 1e-6)[:, None]
        return gap

    return Sample.tempered(site.inputs, gains, shortfall)


def _shortened(errors: Floats) -> Floats:
    errors *= tempering(errors, _LONGEST_ERROR)[:, None]
    return errors
