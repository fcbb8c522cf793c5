"""Runs the source and its quantized forms side by side, and fixes each matrix just before it is used."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np

from ggufsmith.core.errors import blame
from ggufsmith.core.memory import map_within_memory
from ggufsmith.core.model import Bytes, Floats, Ints, Model, Tensor, Type
from ggufsmith.core.progress import progress
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.planning.roles import is_quantizable
from ggufsmith.quant.rounding.hessian import whole_sizes
from ggufsmith.quant.rounding.imatrix import Entry
from ggufsmith.quant.rounding.tolerance import Correction
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends.operations import Backend, Precision, Product
from ggufsmith.runtime.modules.linear import Linear, Site
from ggufsmith.runtime.passes.imatrix import Collector
from ggufsmith.runtime.passes.layers import sparsity
from ggufsmith.tuning.fisher import Fisher
from ggufsmith.tuning.fitting import Fit
from ggufsmith.tuning.holdout import fitted_tokens, trial_tokens
from ggufsmith.tuning.lessons import Lesson, Residual, Uses, is_fine
from ggufsmith.tuning.streams import Outputs, Strand, Stream


@dataclass(frozen=True)
class Target:
    """One quantized form in the making."""

    unfinished: Model  # with its final types, and all that is not tuned here in place
    put: Callable[[str, int, Bytes], None]  # takes a name, a first row and finished rows

    @cached_property
    def correction(self) -> Correction:
        return Correction.among(tensor.type for tensor in self.unfinished.tensors.values())

    @cached_property
    def is_fine(self) -> bool:
        return all(is_fine(tensor.type) for tensor in self.unfinished.tensors.values())

    def fitted_at(self, site: Site) -> dict[str, Type]:
        """The final types of those of its matrices that are tuned."""
        file = self.unfinished
        return {linear.name: file.tensors[linear.name].type for linear in site.linears if _is_fitted(linear, file)}


class Progress(NamedTuple):
    layers: int  # that are finished
    streams: Mapping[str, Tensor]  # what they left in each batch of the source, and of each target
    entries: dict[str, Entry]  # their imatrix


# Called after a layer, with how many are finished, a function that gives the streams, and that layer's imatrix.
Keep = Callable[[int, Callable[[], Mapping[str, Tensor]], dict[str, Entry]], None]


def tuned_names(source: Model, file: Model) -> set[str]:
    """The tensors that wait for tuning. A router is corrected too, but is usable before that."""
    linears = (linear for step in network_for(source).calibrated for linear in step.all_of(Linear))
    return {own.name for own in linears if _is_fitted(own, file) and is_quantizable(own.name, own.weight)}


def _is_fitted(linear: Linear, file: Model) -> bool:
    """The embedding is settled first, and a matrix that keeps its source's block type is carried over."""
    if linear.role in ("embedding", "slice"):
        return False
    return linear.weight.type not in FORMATS or linear.weight.type != file.tensors[linear.name].type


class Lockstep:
    """The source leads through each branch of a layer, and its quantized forms follow one after another.

    Experts go in waves, of as many as give each token one on average. No result depends on the threads or the memory.
    """

    def __init__(
        self,
        model: Model,
        targets: Sequence[Target],
        chunks: Ints,
        long: Ints,
        scale_candidates: int,
        fisher: Fisher,
        ops: Backend,
    ) -> None:
        """`long` holds any longer sequences. None of their tokens is held out."""
        self._model = model
        self._targets = targets
        self._scale_candidates = scale_candidates
        self._output_hessians = cache(fisher.output_hessians)
        self._ops = ops
        texts = [chunks, long] if len(long) else [chunks]
        self._source = Stream(model, ops, texts)
        self._followers = [Stream(target.unfinished, ops, texts) for target in targets]
        is_fitted = np.pad(fitted_tokens(chunks), (0, long.size), constant_values=1)
        is_tried = np.pad(trial_tokens(chunks), (0, long.size))
        ends = np.cumsum([len(batch.x) for batch in self._source.batches[:-1]], dtype=int)
        self._uses = list(map(Uses, np.split(is_fitted, ends), np.split(is_tried, ends)))
        self._collector = Collector(model.source, ops, {})

    def run(self, earlier: Progress | None, keep: Keep) -> dict[str, Entry]:
        """Returns the source's imatrix."""
        first, saved, entries = earlier or (0, {}, {})
        self._collector.entries |= entries
        for index, stream in enumerate(self._streams):
            prefix = f"{index}/"
            stream.restore({key.removeprefix(prefix): x for key, x in saved.items() if key.startswith(prefix)})
        layers = len(self._source.network.calibrated)
        with progress("tune", layers - first) as advance:
            for layer in range(first, layers):
                self.tune_layer(layer)
                changed = self._collector.settle()
                if layer + 1 < layers:
                    keep(layer + 1, self._state, changed)
                advance(1)
        return self._collector.entries

    def tune_layer(self, layer: int) -> None:
        choices: list[dict[str, Ints]] = [{} for _ in self._source.batches]
        for stream in self._streams:
            stream.enter(layer, choices)
        size = sparsity(self._source.network)
        while wave := self._source.wave(size):
            strands = zip(wave, *(stream.wave(size) for stream in self._followers), strict=True)
            last = map_within_memory(self._ops.each, partial(self._tune_strand, wave, self._shares(wave)), strands)
            for stream, outputs in zip(self._streams, zip(*last, strict=True), strict=True):
                stream.finish(outputs)
            del last, outputs
        self._output_hessians.cache_clear()

    @property
    def _streams(self) -> list[Stream]:
        return [self._source, *self._followers]

    def _state(self) -> dict[str, Tensor]:
        return {f"{index}/{key}": x for index, stream in enumerate(self._streams) for key, x in stream.state().items()}

    def _shares(self, wave: Sequence[Strand]) -> list[Floats]:
        """By batch. The experts of a wave all see the same error in the residual stream, so each takes a part.

        The parts sum to more than the whole, since no expert can predict much of it.
        """

        def shares(index: int) -> Floats:
            counts = np.zeros(len(self._source.batches[index].x), np.float32)
            for site in filter(None, (strand.runs[index].site for strand in wave)):
                counts[site.route.rows] += 1
            return np.asarray(counts.clip(1) ** -0.5, np.float32)

        return self._ops.each(shares, range(len(self._source.batches)))

    def _tune_strand(self, wave: Sequence[Strand], shares: list[Floats], strands: Sequence[Strand]) -> list[Outputs]:
        """One branch of every stream. Returns each one's answer to its last site, if it got there."""
        source, *followers = strands
        lessons = []
        wanted: Outputs = []
        for sites in source.sites():
            self._ops.each(lambda pair: self._collector.observe(*pair), enumerate(sites))
            lessons.append(Lesson(self._ops, sites, self._uses))
            wanted = self._answer(source, sites, {})

        def follow(target: Target, stream: Stream, strand: Strand) -> Outputs:
            residual = Residual(source.batches, strand.batches, [y for (y,) in wanted], shares)
            outputs: Outputs = []
            for sites, lesson in zip(strand.sites(), lessons, strict=True):
                tuned = self._fit(target, lesson, sites, residual if sites[0].writes_residual else None)
                outputs = self._answer(strand, sites, tuned)
            if len(wave) > 1:
                return outputs
            stream.finish([outputs])  # so that only one follower holds wide inputs
            return []

        return [wanted, *map(follow, self._targets, self._followers, followers)]

    def _fit(self, target: Target, lesson: Lesson, sites: list[Site], residual: Residual | None) -> dict[str, Tensor]:
        """Writes the site's matrices to the target's file. Returns those that its stream must now meet."""
        site = lesson.sites[0]
        if not (types := target.fitted_at(site)):
            return {}

        def fit_one(linear: Linear) -> Tensor:
            matrix = linear.weight.matrix(site.index)
            kept = []
            for first, data in fit.pieces(matrix, types[linear.name], self._output_hessians(linear.name)):
                target.put(linear.name, site.index * matrix.rows + first, data)
                kept.append(data[:0] if site.is_shown_only else data)
            return Tensor(matrix.shape, types[linear.name], np.concatenate(kept).__getitem__)

        with blame(f"{self._model.source}: {site.names[0]}", OverflowError):
            hessian, move = lesson.study(sites, whole_sizes(types.values()), target.is_fine, residual)
            fit = Fit(hessian, move, target.correction, self._scale_candidates)
            linears = [linear for linear in site.linears if linear.name in types]
            return dict(zip(types, map_within_memory(self._ops.each, fit_one, linears), strict=True))

    def _answer(self, strand: Strand, sites: list[Site], tuned: Mapping[str, Tensor]) -> Outputs:
        """A last site's products are returned, since they must be added in order. Any other's are sent."""
        site = sites[0]

        def packed(linear: Linear) -> Product:
            return self._ops.pack(tuned.get(linear.name) or linear.weight.matrix(site.index), Precision.FINE)

        products = self._ops.each(packed, () if site.is_shown_only else site.linears)
        if site.is_last:
            return self._ops.each(lambda own: [product(own.inputs) for product in products], sites)
        pairs = zip(strand.runs, sites, strict=True)
        self._ops.each(lambda pair: pair[0].send([product(pair[1].inputs) for product in products]), pairs)
        return []
