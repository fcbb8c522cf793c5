"""Quantizes one model into one or more files, which share all the work that they can."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ggufsmith import __version__
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import fingerprint, stamp_of
from ggufsmith.core.marks import BOUNDED, EFFORT_KEY, FOLDED
from ggufsmith.core.model import Ints, Model, Tensor, Type, Value
from ggufsmith.core.shards import ShardLimit, read_model, sharded
from ggufsmith.core.staging import check_space
from ggufsmith.core.writer import Writer, file_size
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.defaults import EFFORTS, Effort
from ggufsmith.pipeline.planning import Design, Request, design
from ggufsmith.pipeline.saved import Losses, Saved
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.planning.roles import is_quantizable
from ggufsmith.quant.rounding.fold import EMBEDDING
from ggufsmith.quant.rounding.imatrix import Entry, Imatrix, provenance_keys
from ggufsmith.quant.tensors import with_types
from ggufsmith.source import chunks_for

if TYPE_CHECKING:
    from ggufsmith.tuning.own_text import OwnText

log = logging.getLogger(__name__)


def find_effort(name: str) -> str:
    if name.lower() not in EFFORTS:
        raise InputError(f"unknown effort {name!r}: choose from {', '.join(EFFORTS)}")
    return name.lower()


def job_fingerprint(model: Model, chunks: Ints, *settings: object) -> str:
    """Saved progress is used only by the same job on the same files."""
    files = sorted((str(path.resolve()), stamp_of(path)) for path in model.files)
    return fingerprint(__version__, files, chunks.shape, hashlib.sha256(chunks.tobytes()).hexdigest(), settings)


@dataclass(frozen=True)
class Job:
    """The runtime and SciPy load only when a job needs them, since `fast` often takes less time than they do."""

    model: Model
    effort: str
    saved: Saved
    chunks: Ints | None = None  # of calibration text
    dataset: str = ""  # its name
    imatrix: Imatrix | None = None  # guides `fast` in place of the text
    own_tokens: int = 0  # that the model is to write, and add to the text
    folds: bool = False  # the embedding of a Q8_0 file, where that pays

    def design(self, request: Request) -> Design:
        keys = self._provenance() if request.is_guided else {}
        return design(self.model, request, keys, (lambda: self._losses) if request.is_allocated(self._effort) else None)

    def write(self, files: Mapping[str, Design], limit: ShardLimit) -> Iterator[dict[str, list[Path]]]:
        """Writes files under these names in the workspace. Yields the shards of those that are finished together."""
        planned = {name: self._shards(name, file.applied_to(self.model), limit) for name, file in files.items()}
        sizes = [file_size(shard) for shards in planned.values() for path, shard in shards.items() if not path.exists()]
        check_space(self.saved.folder, sum(sizes))
        tuned = {name: file for name, file in files.items() if EFFORT_KEY in file.keys and self._effort.tunes}
        plain = {name: file for name, file in files.items() if name not in tuned}
        if tuned:
            unfinished_files = {name: list(planned[name]) for name in tuned}
            self._tune(tuned, unfinished_files, limit)
            plain |= self._without_gain(tuned, unfinished_files)
            if finished := {name: shards for name, shards in unfinished_files.items() if name not in plain}:
                yield finished
            self.saved.forget_layers()
        for name, file in plain.items():
            model = self._folded(file) or self._rounded(file)
            yield {name: Writer(self._shards(name, model, limit)).write(file.preset.name)}

    @cached_property
    def importance(self) -> Imatrix | None:
        """Tuning collects it on the way."""
        if self.imatrix or self.chunks is None:
            return self.imatrix
        return self.saved.imatrix(self.model, self.chunks, self.dataset)

    @cached_property
    def own_text(self) -> "OwnText":
        from ggufsmith.tuning.own_text import OwnText, cut_text, write_text

        assert self.chunks is not None
        if not self.own_tokens:
            return OwnText(self.chunks[:0], self.chunks[:0])
        text = self.saved.own_text(partial(write_text, self.model, self.own_tokens))
        return cut_text(self.model, text, self.own_tokens, self.chunks.shape[1])

    @cached_property
    def _all_chunks(self) -> Ints:
        assert self.chunks is not None
        return np.concatenate([self.chunks, self.own_text.chunks]) if self.own_tokens else self.chunks

    @property
    def _effort(self) -> Effort:
        return EFFORTS[self.effort]

    def _rounded(self, file: Design) -> Model:
        return with_types(self.model, file.plan, file.keys, self.importance if EFFORT_KEY in file.keys else None)

    def _folded(self, file: Design) -> Model | None:
        """A Q8_0 file, if a fold pays. The bundled text decides that, so that no option changes its bytes."""
        if not self.folds or EFFORT_KEY in file.keys or file.plan.get(EMBEDDING) != Type.Q8_0:
            return None
        from ggufsmith.tuning.embedding import Embedding, is_tied

        if not is_tied(self.model) or self.model.tensors[EMBEDDING].type in FORMATS:
            return None
        chunks = chunks_for(self.model, CALIBRATION_TEXT, context=None, count=1)
        folded = Embedding(self.model, chunks, 0).plainly_folded(Type.Q8_0)
        return folded and replace(file, keys=file.keys | {FOLDED: True}).applied_to(folded)

    def _without_gain(
        self, files: Mapping[str, Design], unfinished_files: Mapping[str, list[Path]]
    ) -> dict[str, Design]:
        """What `fast` would have made, for each tuned file that does worse than that on held-out tokens."""
        from ggufsmith.tuning.holdout import gained

        plain = {name: file.fallback or file for name, file in files.items()}
        plain = {name: _as_fast(file) for name, file in plain.items()}
        tuned = [read_model(unfinished_files[name][0]) for name in files]
        gains = gained(self.model, tuned, list(map(self._rounded, plain.values())), self._all_chunks)
        for name, gain in zip(files, gains, strict=True):
            if gain:
                del plain[name]
            else:
                log.warning("%s: %s gains nothing on held-out tokens, so it is made as by fast", name, self.effort)
        return plain

    def _shards(self, name: str, model: Model, limit: ShardLimit) -> dict[Path, Model]:
        return sharded(model, self.saved.folder / name, limit)

    def _provenance(self) -> dict[str, Value]:
        if self.imatrix:
            return {EFFORT_KEY: self.effort, **self.imatrix.provenance()}
        if self.chunks is None:
            return {}
        entries = sum(is_quantizable(name, tensor) for name, tensor in self.model.tensors.items())
        keys = {EFFORT_KEY: self.effort, **provenance_keys("ggufsmith", self._datasets, entries, len(self._all_chunks))}
        return keys | {BOUNDED: True} if self._effort.tunes else keys

    @property
    def _datasets(self) -> list[str]:
        return [f"{self.dataset} and the model's own text" if self.own_tokens else self.dataset]

    @cached_property
    def _losses(self) -> Losses:
        from ggufsmith.runtime.passes.costs import FISHER_TOKENS, Costs
        from ggufsmith.tuning.fisher import Fisher
        from ggufsmith.tuning.resources import tuning_resources
        from ggufsmith.tuning.sensitivity import fisher_chunks, measure_losses

        chunks = fisher_chunks(self._all_chunks)
        fisher = Fisher(self.saved.folder, chunks.size)
        activations = Costs.of(self.model).gradient_activations(min(chunks.size, FISHER_TOKENS))
        with tuning_resources(self.model, activations, self.saved.folder, on_host=True):
            return self.saved.losses(partial(measure_losses, self.model, chunks, fisher, self._effort.uses_gradients))

    def _tune(self, files: Mapping[str, Design], shards: Mapping[str, list[Path]], limit: ShardLimit) -> None:
        from ggufsmith.runtime.passes.costs import Costs
        from ggufsmith.tuning.embedding import Embedding
        from ggufsmith.tuning.fisher import Fisher
        from ggufsmith.tuning.lockstep import Lockstep, Progress, Target, tuned_names
        from ggufsmith.tuning.resources import tuning_resources
        from ggufsmith.tuning.sensitivity import fisher_chunks

        chunks = self._all_chunks
        long = self.own_text.long
        if self._effort.uses_gradients:
            _ = self._losses  # which gathers the Fisher statistics
        fisher = Fisher(self.saved.folder, fisher_chunks(chunks).size)
        unfinished_files = [path for paths in shards.values() for path in paths]
        scale_candidates = self._effort.scale_candidates
        empty = Imatrix({}, self._datasets, *chunks.shape)

        def keep(done: int, streams: Callable[[], Mapping[str, Tensor]], entries: dict[str, Entry]) -> None:
            self.saved.keep_layers(unfinished_files, done, streams, replace(empty, entries=entries))

        activations = Costs.of(self.model).lockstep_activations(chunks.size + long.size, len(files))
        with tuning_resources(self.model, activations, self.saved.folder) as ops:
            if (earlier := self.saved.layers(unfinished_files)) is None:
                self.saved.forget_layers()
                embedding = Embedding(self.model, chunks, scale_candidates)
                for type in {file.plan[EMBEDDING] for file in files.values()}:
                    start = embedding.as_type(type)
                    for name, file in files.items():
                        if file.plan[EMBEDDING] == type:
                            (writer := Writer(self._shards(name, file.applied_to(start), limit))).create()
                            writer.fill(file.preset.name, skip=tuned_names(self.model, file.applied_to(self.model)))
                            written = read_model(writer.paths[0]).tensors[EMBEDDING]  # which the others copy
                            start = replace(start, tensors={**start.tensors, EMBEDDING: written})
                    del start
            else:
                log.warning("going on from layer %d of an interrupted run", earlier[0])
            writers = [Writer(self._shards(name, file.applied_to(self.model), limit)) for name, file in files.items()]
            targets = [Target(read_model(writer.paths[0]), writer.put) for writer in writers]
            lockstep = Lockstep(self.model, targets, chunks, long, scale_candidates, fisher, ops)
            entries = lockstep.run(Progress(*earlier) if earlier else None, keep)
        self.saved.keep_imatrix(replace(empty, entries=entries))


def _as_fast(file: Design) -> Design:
    return replace(file, keys={key: value for key, value in file.keys.items() if key != BOUNDED} | {EFFORT_KEY: "fast"})
