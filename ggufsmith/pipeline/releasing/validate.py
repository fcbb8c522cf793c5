"""The third step: files are judged as they are on disk, and only then get their names."""

from dataclasses import replace
from functools import cache, partial

from ggufsmith.checks.suite import Suite, Verdict
from ggufsmith.pipeline.releasing.companions import shipped_imatrix
from ggufsmith.pipeline.releasing.plan import Plan, Step
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.report import FileReport
from ggufsmith.quant.planning.presets import NAMED


def validate(plan: Plan, folder: Folder) -> None:
    due = [step for step in plan.steps if step.action != "keep"]
    original = plan.subject.original.source
    imatrix = cache(partial(shipped_imatrix, folder))
    kinds = plan.options.measures_kinds
    for max_kld in dict.fromkeys(step.validation.max_kld for step in due):
        steps = [step for step in due if step.validation.max_kld == max_kld]
        files = [_due_file(step, folder) for step in steps]
        models = list(map(folder.opened, files))
        presets = {model.source: NAMED.get(step.label) for model, step in zip(models, steps, strict=True)}
        suite = Suite(
            original, lambda: plan.eval_chunks, imatrix, plan.options.programs, max_kld, smoke=True, kinds=kinds
        )
        findings = suite.run(models, presets)
        record = folder.record
        source = replace(record.source, quality=findings.source)
        folder.save(replace(record, source=source, differences=findings.differences))
        for step, file, verdict in zip(steps, files, findings.verdicts, strict=True):
            folder.refuse_foreign(file.sha256 if verdict.passed else (), list(plan.subject.model.files))
            folder.settle(file, _checked(file, step, verdict))


def _due_file(step: Step, folder: Folder) -> FileReport:
    if step.file and step.action == "validate":
        return step.file
    return next(file for file in folder.record.files if file.preset == step.label and file.validation is None)


def _checked(file: FileReport, step: Step, verdict: Verdict) -> FileReport:
    return replace(
        file,
        file=next(iter(file.sha256)) if verdict.passed else None,
        passed=verdict.passed,
        checks=verdict.checks,
        quality=verdict.quality,
        answers=verdict.answers,
        baseline=verdict.baseline,
        validation=step.validation,
    )
