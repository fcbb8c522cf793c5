"""Quantizes one model into one or more files, which share all the work that they can."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Ints, Model, Type, Value
from ggufsmith.core.writer import check_space, file_size, write_gguf, writing
from ggufsmith.defaults import EFFORTS
from ggufsmith.quant.imatrix import Imatrix, provenance_keys
from ggufsmith.quant.presets import is_quantizable
from ggufsmith.quant.tensors import with_types
from ggufsmith.stages.planning import Design, Request, design

_EFFORT_KEY = "ggufsmith.effort"  # only files that calibration guided have it


def find_effort(name: str) -> str:
    if name.lower() not in EFFORTS:
        raise InputError(f"unknown effort {name!r}: choose from {', '.join(EFFORTS)}")
    return name.lower()


@dataclass(frozen=True)
class Job:
    """The runtime and SciPy load only when a job needs them, since `fast` often takes less time than they do."""

    model: Model
    effort: str
    chunks: Ints | None = None  # of calibration text
    dataset: str = ""  # its name
    imatrix: Imatrix | None = None  # guides `fast` in place of the text

    def design(self, request: Request) -> Design:
        guided = request.preset is None or request.preset.uses_calibration or request.has_limit or bool(request.fixed)
        keys = self._provenance() if guided else {}
        allocates = request.has_limit or (self.effort == "best" and guided and not request.fixed)
        return design(self.model, request, keys, (lambda: self._losses) if allocates else None)

    def write(self, files: Mapping[Path, Design]) -> None:
        """The files are in one folder, under names that the caller has staged."""
        check_space(next(iter(files)).parent, sum(file_size(d.applied_to(self.model)) for d in files.values()))
        guided = {path: d for path, d in files.items() if _EFFORT_KEY in d.keys}
        tuned = guided if self.effort != "fast" else {}
        if tuned:
            self._tune(tuned)
        for path, file in files.items():
            if path not in tuned:
                imatrix = self._importance if path in guided else None
                write_gguf(with_types(self.model, file.plan, file.keys, imatrix), path, file.preset.name)

    def _provenance(self) -> dict[str, Value]:
        if self.imatrix:
            return {_EFFORT_KEY: self.effort, **self.imatrix.provenance()}
        if self.chunks is None:
            return {}
        entries = sum(is_quantizable(name, tensor) for name, tensor in self.model.tensors.items())
        return {_EFFORT_KEY: self.effort, **provenance_keys("ggufsmith", [self.dataset], entries, len(self.chunks))}

    @cached_property
    def _importance(self) -> Imatrix | None:
        if self.imatrix or self.chunks is None:
            return self.imatrix
        from ggufsmith.runtime.importance import collect_imatrix

        return collect_imatrix(self.model, self.chunks, self.dataset)

    @cached_property
    def _losses(self) -> dict[str, dict[Type, float]]:
        from ggufsmith.tuning.blas import blas_on_one_thread
        from ggufsmith.tuning.sensitivity import measure_losses

        assert self.chunks is not None
        with blas_on_one_thread():
            return measure_losses(self.model, self.chunks)

    def _tune(self, files: Mapping[Path, Design]) -> None:
        from ggufsmith.tuning.blas import blas_on_one_thread
        from ggufsmith.tuning.embedding import NAME, Embedding
        from ggufsmith.tuning.lockstep import Target, tune_layers

        assert self.chunks is not None
        fineness = 2 if self.effort == "best" else 1
        with blas_on_one_thread(), ExitStack() as open_files:
            embedding, targets = Embedding(self.model, self.chunks, fineness), []
            starts = {type: embedding.as_type(type) for type in {file.plan[NAME] for file in files.values()}}
            for path, file in files.items():
                start = starts[file.plan[NAME]]
                writer = open_files.enter_context(writing(file.applied_to(start), path, file.preset.name))
                targets.append(Target(start, file.plan, writer.put))
            tune_layers(self.model, targets, self.chunks, fineness)
