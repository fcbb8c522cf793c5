"""The second step: files that are missing are quantized, and those with old labels are copied under new ones."""

import logging
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import cast

from ggufsmith import __version__
from ggufsmith.core.files import fingerprint
from ggufsmith.core.marks import EFFORT_KEY, OF_ROUNDING, OF_TENSORS, REALLOCATED
from ggufsmith.core.shards import read_model, sharded
from ggufsmith.core.staging import workspace
from ggufsmith.core.writer import Writer
from ggufsmith.pipeline.job import Job
from ggufsmith.pipeline.output import ModelFile
from ggufsmith.pipeline.releasing.companions import Importance
from ggufsmith.pipeline.releasing.plan import Plan, Step
from ggufsmith.pipeline.saved import Saved
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.report import Effort, FileReport

log = logging.getLogger(__name__)


def make(plan: Plan, folder: Folder) -> None:
    """Each file enters the record, unchecked, as soon as it is finished."""
    subject = plan.subject
    options = plan.options
    folder.gather()
    _drop_leftovers(plan, folder)
    if estimate := plan.estimate():
        log.info("this will take %s", estimate)
    missing = {subject.file_name(step.label): step for step in plan.steps if step.action == "make"}
    settings = [options.effort, options.device, options.split_max_size, [(r.pattern, r.type) for r in options.rules]]
    inputs = [subject.origin.weights_sha256, asdict(subject.labelling), asdict(plan.calibration)]
    key = fingerprint(__version__, inputs, settings)

    with workspace(folder.workspace, key) as scratch:
        text = plan.calibration.text
        job = Job(subject.model, options.effort, Saved(scratch), plan.chunks, text.name if text else "", plan.imatrix)
        importance = Importance(plan, folder, job)
        if missing:
            importance.offer()
            designs = {name: job.design(step.request) for name, step in missing.items() if step.request}
            for finished in job.write(designs, next(iter(missing.values())).limit):
                _record(
                    folder, {missing[name].label: unfinished_files for name, unfinished_files in finished.items()}, plan
                )
        importance.ship()
        for step in plan.steps:
            if step.action == "relabel":
                _record(folder, {step.label: _relabelled(plan, step, folder, scratch)}, plan)


def _relabelled(plan: Plan, step: Step, folder: Folder, scratch: Path) -> list[Path]:
    assert step.file is not None
    old = folder.opened(step.file)
    subject = plan.subject
    keys = {key: value for key, value in subject.model.metadata.items() if not key.startswith(OF_ROUNDING)}
    keys |= {key: value for key, value in old.metadata.items() if key.startswith(OF_TENSORS)} | subject.overrides
    shards = sharded(replace(old, metadata=keys), scratch / subject.file_name(step.label), step.limit)
    return Writer(shards).write(step.label)


def _record(folder: Folder, unfinished_files: Mapping[str, list[Path]], plan: Plan) -> None:
    steps = (step for step in plan.steps if step.label in unfinished_files)
    folder.add(
        {
            step.label: (_unchecked(step, unfinished_files[step.label], folder), unfinished_files[step.label])
            for step in steps
        }
    )


def _unchecked(step: Step, unfinished_files: list[Path], folder: Folder) -> FileReport:
    file = ModelFile.describe(model := read_model(unfinished_files[0]), unfinished_files)
    return FileReport(
        preset=step.label,
        file=None,
        bytes=file.bytes,
        bits_per_weight=file.bits_per_weight,
        tensor_types=file.tensor_types,
        reallocated=REALLOCATED in model.metadata,
        passed=False,
        checks=[],
        quality=None,
        sha256=folder.checksums(unfinished_files),
        answers=[],
        effort=step.file.effort if step.file else cast(Effort, model.get(EFFORT_KEY, str, "fast")),
        making=step.making,
        labelling=step.labelling,
        validation=None,
    )


def _drop_leftovers(plan: Plan, folder: Folder) -> None:
    """Attempts that another file has made needless, and files that the publisher has deleted."""
    steps = {step.label: step for step in plan.steps}
    for file in folder.record.files:
        step = steps.get(file.preset)
        if step and step.file == file:
            continue
        if file.validation is None or (step and step.action == "keep" and not file.is_listed):
            folder.drop(file)
        elif file.passed and not (step or file.repo or folder.seems_here(file)):
            log.warning("%s is no longer as it was written, and leaves the release", file.file)
            folder.drop(file)
