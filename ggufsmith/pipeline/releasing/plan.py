"""The first step: the least work that gives each file that is asked for."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from ggufsmith import __version__
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import sha256_of
from ggufsmith.core.marks import EFFORT_KEY
from ggufsmith.core.model import Ints, Value
from ggufsmith.core.shards import ShardLimit, sharded
from ggufsmith.core.writer import file_size
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.defaults import EFFORTS
from ggufsmith.display import size_text, table
from ggufsmith.pipeline.estimate import Estimate, Workload
from ggufsmith.pipeline.planning import Request, check_limit, design
from ggufsmith.pipeline.rates import Rates
from ggufsmith.pipeline.releasing.adoption import adopted
from ggufsmith.pipeline.releasing.options import Options
from ggufsmith.pipeline.releasing.subject import Original, Subject
from ggufsmith.pipeline.releasing.targets import Target, targets_of
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.report import (
    DOCUMENTS,
    Calibration,
    FileReport,
    Labelling,
    Making,
    Report,
    TextUsed,
    Validation,
)
from ggufsmith.publishing.repository import Repository
from ggufsmith.quant.planning.presets import PRESETS
from ggufsmith.quant.planning.recipe import apply_rules
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.quant.rounding.imatrix_files import read_imatrix
from ggufsmith.source import calibration_chunks, evaluation_chunks, plain_name
from ggufsmith.tuning.own_text import own_tokens

log = logging.getLogger(__name__)

Action = Literal["keep", "validate", "relabel", "make"]  # each includes those before it


@dataclass(frozen=True)
class Step:
    label: str
    action: Action
    file: FileReport | None  # whose tensors serve
    request: Request | None  # None for a file that was not asked for, and only follows the release's labels
    making: Making
    labelling: Labelling
    validation: Validation

    @property
    def limit(self) -> ShardLimit:
        return ShardLimit(self.labelling.split_max_size)


@dataclass(frozen=True)
class PlannedFile:
    preset: str
    action: Action
    file: str
    bytes: int  # at most, where types are still to be allocated


@dataclass(frozen=True)
class DryRun:
    name: str
    files: list[PlannedFile]
    estimate: Estimate | None  # of making those that are missing

    def __str__(self) -> str:
        rows = [(file.preset, file.file, size_text(file.bytes), file.action) for file in self.files]
        cost = f"\nThis will take {self.estimate}." if self.estimate else ""
        return table(("Preset", "File", "Size", "To do"), rows) + cost


@dataclass(frozen=True)
class Plan:
    subject: Subject
    options: Options
    earlier: Report | None
    steps: list[Step]
    calibration: Calibration
    chunks: Ints | None  # of calibration text
    imatrix: Imatrix | None  # that was given
    evaluation: TextUsed
    eval_chunks: Ints

    @property
    def asked(self) -> list[Step]:
        return [step for step in self.steps if step.request]

    def estimate(self) -> Estimate | None:
        return work.estimate(Rates.here()) if (work := self._workload(self.steps)).files else None

    def disk(self, steps: Sequence[Step], folder: Folder) -> int:
        """Bytes that these steps add to the folder, at their peak."""
        old = [(step.action, step.file) for step in steps if step.file and step.action != "keep"]
        copies = sum(file.bytes * ((action == "relabel") + (not folder.seems_here(file))) for action, file in old)
        return copies + (work.disk() if (work := self._workload(steps)).files else 0)

    def _workload(self, steps: Sequence[Step]) -> Workload:
        made = [(step.request, self._sizes[step.label]) for step in steps if step.request and step.action == "make"]
        model = self.subject.model
        return Workload(
            model,
            [(request.preset or PRESETS["Q4_K_M"], size) for request, size in made],
            EFFORTS[self.options.effort],
            text_tokens=0 if self.chunks is None else self.chunks.size,
            own_tokens=self.calibration.own_tokens,
            eval_tokens=self.eval_chunks.size,
            measures_kinds=self.options.measures_kinds,
            has_reference=self.subject.original.source.conversion is not None and not model.is_streamed,
        )

    @cached_property
    def _sizes(self) -> dict[str, int]:
        return {step.label: _outline(self.subject, step)[1] for step in self.steps if step.action == "make"}

    def dry_run(self) -> DryRun:
        outlines = [(step, *_outline(self.subject, step)) for step in self.steps]
        files = [PlannedFile(step.label, step.action, names[0], size) for step, names, size in outlines]
        return DryRun(self.subject.name, files, self.estimate())


def plan(original: Original, options: Options, folder: Folder, hub: Repository | None) -> Plan:
    """Whatever would stop the release is refused here. Nothing is written."""
    if folder.report:
        folder.report = adopted(folder.report, original)
    subject = Subject.of(original, options.choices, folder.report, folder.force)
    model = subject.model
    files = folder.report.files if folder.report else []
    recipe = [Target(plain_name(options.recipe.stem), None)] if options.recipe and not options.labels else []
    targets = recipe or targets_of(options.labels, model)
    fixed = apply_rules(model, options.rules)
    rules = [f"{rule.pattern}={rule.type.name}" for rule in options.rules]

    calibration, chunks = _calibration(subject, options, any(target.size for target in targets))
    imatrix = read_imatrix(options.imatrix).fitted_to(model) if options.imatrix else None
    eval_chunks = evaluation_chunks(model, options.eval_text, options.context, options.eval_chunks)
    evaluation = TextUsed.describe(options.eval_text, eval_chunks)
    validation = Validation(__version__, original.sha256, evaluation, options.max_kld, options.programs is not None)
    labelling = replace(subject.labelling, split_max_size=options.split_max_size)

    steps = []
    for target in targets:
        request = Request(target.preset, target.size, fixed=fixed, overrides=subject.overrides, for_gpu=options.for_gpu)
        for_gpu = options.for_gpu and request.is_allocated(EFFORTS[options.effort])
        making = Making(subject.origin, options.effort, calibration, rules, for_gpu)
        making = making if request.is_guided else replace(making, effort="fast", calibration=None)
        step = Step(target.label, "make", None, request, making, labelling, validation)
        steps.append(_cheapest(step, [file for file in files if file.preset == target.label], folder, hub))
    for file in sorted(files, key=lambda file: file.validation is not None):
        if all(step.label != file.preset for step in steps):
            steps += _following(file, subject, validation, folder)

    planned = Plan(subject, options, folder.report, steps, calibration, chunks, imatrix, evaluation, eval_chunks)
    _refuse_foreign(planned, folder, hub)
    return planned


def _calibration(subject: Subject, options: Options, measures_losses: bool) -> tuple[Calibration, Ints | None]:
    text = options.text or CALIBRATION_TEXT
    chunks = None
    if options.imatrix is None or measures_losses:
        chunks = calibration_chunks(subject.model, text, options.context, options.chunks, options.parse_special)
    if options.imatrix or chunks is None:
        return Calibration(None, sha256_of(options.imatrix) if options.imatrix else None, None, False, False), chunks
    used = TextUsed.describe(text, chunks)
    is_bundled = not options.text
    own = own_tokens(subject.model, chunks, options.chunks) if is_bundled and EFFORTS[options.effort].tunes else 0
    return Calibration(used, None, options.chunks, options.parse_special, is_bundled, own), chunks


def _cheapest(step: Step, files: list[FileReport], folder: Folder, hub: Repository | None) -> Step:
    """`files` are those of its label."""
    to_hand = [file for file in files if file.repo or folder.find(file)]
    choices = [
        replace(step, file=file, making=file.making, action=_action(step, file, folder, hub))
        for file in to_hand
        if _serves(file, step.making, folder.force)
    ]
    if choices:
        best = min(choices, key=lambda c: (-c.making.rank, c.action == "relabel", c.action == "validate"))
        if best.making.is_better_than(step.making):
            log.warning("%s is already better than what is asked for, and stays; --force replaces it", step.label)
        return best
    for file in to_hand:
        is_of_this_source = file.passed and file.making.source.is_like(step.making.source)
        if is_of_this_source and file.making.rank > step.making.rank and not folder.force:
            raise InputError(f"{file.file}: it has the effort {file.making.effort}; say --force to replace it")
    return step


def _serves(file: FileReport, asked: Making, force: bool) -> bool:
    """Whether its tensors are those asked for, or better."""
    made = file.making
    if file.failed("weights", "finite weights") or made.rules != asked.rules or not made.source.is_like(asked.source):
        return False
    if made.rank == asked.rank and made.for_gpu != asked.for_gpu:
        return False
    if made.is_better_than(asked):
        return not (force or file.failed("quality", "smoke test"))
    is_covered = not asked.calibration or bool(made.calibration and made.calibration.covers(asked.calibration))
    return made.rank == asked.rank and is_covered


def _action(step: Step, file: FileReport, folder: Folder, hub: Repository | None) -> Action:
    """A file that is current on the hub stays there, unless the release is for this folder alone."""
    limit = step.labelling.split_max_size
    labelling = file.labelling
    if len(file.sha256) == 1 and (limit is None or file.bytes <= limit):
        labelling = replace(labelling, split_max_size=limit)
    if labelling != step.labelling:
        return "relabel"
    is_on_hub = hub and file.repo == hub.name and not any((folder.path / name).exists() for name in file.sha256)
    is_current = file.validation and file.validation.covers(step.validation)
    return "keep" if is_current and (is_on_hub or folder.find(file)) else "validate"


def _following(file: FileReport, subject: Subject, validation: Validation, folder: Folder) -> list[Step]:
    """A file that was not asked for is finished if a kill left it unchecked, and follows a fix to the labels."""
    is_from_fixed_source = (
        file.validation is not None
        and file.validation.source_sha256 != validation.source_sha256
        and file.labelling.keys_sha256 != subject.labelling.keys_sha256
        and file.making.source.is_like(subject.origin)
    )
    is_behind = is_from_fixed_source or file.labelling.shared != subject.labelling.shared
    is_due = file.validation is None or (file.passed and is_behind)
    if not (is_due and file.making.source.weights_sha256 == subject.origin.weights_sha256):
        return []
    if not (file.repo or folder.find(file)):
        return []
    labelling = replace(subject.labelling, split_max_size=file.labelling.split_max_size)
    if file.validation and validation.max_kld is None:
        validation = replace(validation, max_kld=file.validation.max_kld)
    action: Action = "validate" if labelling == file.labelling else "relabel"
    return [Step(file.preset, action, file, None, file.making, labelling, validation)]


def _outline(subject: Subject, step: Step) -> tuple[list[str], int]:
    """Its files' names and size. Where types are still to be allocated, the first shard's name may yet differ."""
    name = subject.file_name(step.label)
    model = subject.model
    if step.file:
        return [name] if step.action == "relabel" else list(step.file.sha256), step.file.bytes
    assert step.request is not None
    if step.request.size is not None:
        check_limit(model, step.request)
        return [name], step.request.size
    keys: dict[str, Value] = {EFFORT_KEY: step.making.effort} if step.request.is_guided else {}
    planned = design(model, step.request, keys, None).applied_to(model)
    return [path.name for path in sharded(planned, Path(name), step.limit)], file_size(planned)


def _refuse_foreign(planned: Plan, folder: Folder, hub: Repository | None) -> None:
    subject = planned.subject
    inputs = [*planned.subject.model.files, *planned.options.inputs]
    names = [name for step in planned.steps for name in _outline(subject, step)[0]]
    is_own_imatrix = folder.report and planned.calibration.imatrix_sha256 in folder.report.imatrix.values()
    if any(step.making.calibration for step in planned.steps) and not is_own_imatrix:
        names.append(subject.imatrix_name)
    folder.refuse_foreign([*names, *DOCUMENTS], inputs)
    folder.card()  # which may be broken
    if hub and not folder.force:
        hub.refuse_foreign(names)
