"""The third step: files are judged as they are on disk, and only then get their names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

from ggufsmith.checks.suite import Findings, Suite, Verdict
from ggufsmith.core.model import Ints, Model
from ggufsmith.pipeline.releasing.companions import shipped_imatrix
from ggufsmith.pipeline.releasing.options import Options
from ggufsmith.pipeline.releasing.plan import Plan, Step
from ggufsmith.publishing.folder import Folder
from ggufsmith.publishing.report import FileReport
from ggufsmith.quant.planning.presets import NAMED
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.source import Source


def validate(plan: Plan, folder: Folder, known: Mapping[str, Findings]) -> None:
    """`known` has the findings, by label, of files that were judged where they were made."""
    due = [step for step in plan.steps if step.action != "keep"]
    source = plan.subject.original.source
    imatrix = cache(partial(shipped_imatrix, folder))
    for max_kld in dict.fromkeys(step.validation.max_kld for step in due):
        steps = [step for step in due if step.validation.max_kld == max_kld]
        files = {step.label: _due_file(step, folder) for step in steps}
        unknown = [step for step in steps if step.label not in known]
        models = [folder.opened(files[step.label]) for step in unknown]
        found = {**known, **judge(source, unknown, models, plan.options, plan.eval_chunks, imatrix)}
        record = folder.record
        differences = list(dict.fromkeys(text for label in files for text in found[label].differences))
        own = replace(record.source, quality=found[steps[0].label].source)
        folder.save(replace(record, source=own, differences=differences))
        for step in steps:
            file = files[step.label]
            (verdict,) = found[step.label].verdicts
            folder.refuse_foreign(file.sha256 if verdict.passed else (), list(plan.subject.model.files))
            folder.settle(file, _checked(file, step, verdict))


def judge(
    source: Source,
    steps: Sequence[Step],
    files: Sequence[Model],
    options: Options,
    chunks: Ints,
    imatrix: Callable[[], Imatrix | None],
) -> dict[str, Findings]:
    """By label, each with its one verdict. The steps have one bound on divergence."""
    if not steps:
        return {}
    max_kld = steps[0].validation.max_kld
    suite = Suite(source, lambda: chunks, imatrix, options.programs, max_kld, smoke=True, kinds=options.measures_kinds)
    findings = suite.run(files, {file.source: NAMED.get(step.label) for file, step in zip(files, steps, strict=True)})
    return {step.label: replace(findings, verdicts=[own]) for step, own in zip(steps, findings.verdicts, strict=True)}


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
