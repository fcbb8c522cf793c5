"""The second step: files that are missing are quantized, and those with old labels are copied under new ones."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import cast

from ggufsmith import __version__
from ggufsmith.checks.suite import Findings
from ggufsmith.core.files import fingerprint
from ggufsmith.core.marks import EFFORT_KEY, OF_ROUNDING, OF_TENSORS, REALLOCATED
from ggufsmith.core.shards import read_model, sharded
from ggufsmith.core.staging import workspace
from ggufsmith.core.threads import parallel_map
from ggufsmith.core.writer import Writer
from ggufsmith.pipeline.job import Job
from ggufsmith.pipeline.output import ModelFile
from ggufsmith.pipeline.releasing.companions import Importance, offer_own_text, ship_own_text
from ggufsmith.pipeline.releasing.plan import Plan, Step
from ggufsmith.pipeline.releasing.spreading import Cluster, made_here, made_on
from ggufsmith.pipeline.saved import Saved
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.report import Effort, FileReport, OwnTextUsed

log = logging.getLogger(__name__)


@contextmanager
def making(plan: Plan, folder: Folder, cluster: Cluster | None) -> Iterator[Callable[[Plan], dict[str, Findings]]]:
    """Gives a function that makes any part of the plan. All its calls share one job, and what that has measured."""
    subject = plan.subject
    options = plan.options
    folder.gather()
    if log.isEnabledFor(logging.INFO) and (estimate := plan.estimate()):
        log.info("this will take %s", estimate)
    settings: list[object] = [options.effort, options.device, options.split_max_size, options.for_gpu]
    settings += [(rule.pattern, rule.type) for rule in options.rules]
    inputs = [subject.origin.weights_sha256, asdict(subject.labelling), asdict(plan.calibration)]
    with workspace(folder.workspace, fingerprint(__version__, inputs, settings)) as scratch:
        text = plan.calibration.text
        dataset = text.name if text else ""
        own_tokens = plan.calibration.own_tokens
        job = Job(subject.model, options.effort, Saved(scratch), plan.chunks, dataset, plan.imatrix, own_tokens, True)
        yield partial(_make, folder, job, cluster)


def _make(folder: Folder, job: Job, cluster: Cluster | None, plan: Plan) -> dict[str, Findings]:
    """Each file enters the record, unchecked, as soon as it is finished. Returns what workers found of theirs."""
    _drop_leftovers(plan, folder)
    missing = {plan.subject.file_name(step.label): step for step in plan.steps if step.action == "make"}
    importance = Importance(plan, folder, job)
    findings: dict[str, Findings] = {}
    if missing:
        importance.offer()
        offer_own_text(plan, folder, job)
        for made in made_on(cluster, plan, job, missing) if cluster else made_here(job, missing):
            is_calibrated = any(missing[name].making.calibration for name in made.shards)
            own_text = ship_own_text(folder, made.job) if job.own_tokens and is_calibrated else None
            _record(folder, {missing[name].label: shards for name, shards in made.shards.items()}, plan, own_text)
            job.saved.learn_from(made.job.saved)
            findings |= made.findings
    importance.ship()
    for step in plan.steps:
        if step.action == "relabel" and step.file:
            _record(folder, {step.label: _relabelled(plan, step, folder, job.saved.folder)}, plan, step.file.own_text)
    return findings


def _relabelled(plan: Plan, step: Step, folder: Folder, scratch: Path) -> list[Path]:
    assert step.file is not None
    old = folder.opened(step.file)
    subject = plan.subject
    keys = {key: value for key, value in subject.model.metadata.items() if not key.startswith(OF_ROUNDING)}
    keys |= {key: value for key, value in old.metadata.items() if key.startswith(OF_TENSORS)} | subject.overrides
    shards = sharded(replace(old, metadata=keys), scratch / subject.file_name(step.label), step.limit)
    return Writer(shards).write(step.label)


def _record(folder: Folder, shards: Mapping[str, list[Path]], plan: Plan, own_text: OwnTextUsed | None) -> None:
    steps = [step for step in plan.steps if step.label in shards]
    files = parallel_map(lambda step: _unchecked(step, shards[step.label], folder, own_text), steps)
    folder.add({file.preset: (file, shards[file.preset]) for file in files})


def _unchecked(step: Step, shards: list[Path], folder: Folder, own_text: OwnTextUsed | None) -> FileReport:
    file = ModelFile.describe(model := read_model(shards[0]), shards)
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
        sha256=folder.checksums(shards),
        answers=[],
        effort=step.file.effort if step.file else cast(Effort, model.get(EFFORT_KEY, str, "fast")),
        making=step.making,
        labelling=step.labelling,
        validation=None,
        own_text=own_text,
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
