from collections.abc import Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from ggufsmith.core.cpu import instruction_set
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, check_output, scratch_beside, staged
from ggufsmith.core.model import Model
from ggufsmith.core.threads import use_threads
from ggufsmith.core.writer import file_size
from ggufsmith.defaults import RELEASE_PRESETS
from ggufsmith.display import to_json
from ggufsmith.quant.presets import find_preset
from ggufsmith.quant.tensors import with_types
from ggufsmith.runtime.metrics import Evaluation
from ggufsmith.stages.convert import lossless
from ggufsmith.stages.job import Job, find_effort
from ggufsmith.stages.output import bits_per_weight, type_counts
from ggufsmith.stages.planning import REALLOCATED, Request
from ggufsmith.stages.report import MARK, REPORT_VERSION, FileReport, Report, TextUsed, model_card
from ggufsmith.stages.source import CALIBRATION_TEXT, EVALUATION_TEXT, chunks_for, open_source, weights_of
from ggufsmith.stages.validation import Verdict, validate

_OWN_MARKS = {"README.md": MARK, "report.json": '"ggufsmith_version"'}


def release(
    model: StrPath,
    presets: str | Sequence[str] = RELEASE_PRESETS,
    output: StrPath | None = None,
    *,
    effort: str = "tuned",
    text_file: StrPath | None = None,
    chunks: int | None = None,
    eval_file: StrPath | None = None,
    eval_chunks: int | None = None,
    context: int | None = None,
    threads: int | None = None,
) -> Report:
    """Write `output/NAME-PRESET.gguf` for each preset that passes validation, `report.json` and `README.md`."""
    chosen = {p.name: p for p in map(find_preset, presets.split(",") if isinstance(presets, str) else presets)}
    if not chosen:
        raise InputError("a release needs at least one preset")
    effort, text, eval_text = (
        find_effort(effort),
        Path(text_file or CALIBRATION_TEXT),
        Path(eval_file or EVALUATION_TEXT),
    )

    with use_threads(threads), ExitStack() as cleanup:
        source = open_source(model)
        base = weights_of(source, full_precision=True)
        folder = Path(output or f"{source.name}-GGUF")
        paths = {name: folder / f"{source.name}-{name}.gguf" for name in chosen}
        _check_folder(folder, list(paths.values()), [*base.files, text, eval_text])
        ids, eval_ids = chunks_for(base, text, context, chunks), chunks_for(base, eval_text, context, eval_chunks)
        drafts = {name: cleanup.enter_context(scratch_beside(path)) for name, path in paths.items()}

        job = Job(base, effort, ids, text.name)
        designs = {name: job.design(Request(preset)) for name, preset in chosen.items()}
        job.write({drafts[name]: design for name, design in designs.items()})
        own_quality, verdicts = validate(drafts, source, eval_ids)

        files = [_file_report(name, designs[name].applied_to(base), paths[name], verdicts[name]) for name in chosen]
        location = source.conversion.location if source.conversion else None
        report = Report(
            report_version=REPORT_VERSION,
            ggufsmith_version=version("ggufsmith"),
            name=source.name,
            hub_id=location.hub_id if location else None,
            revision=location.revision if location else None,
            architecture=base.architecture,
            parameters=base.parameters,
            effort=effort,
            instruction_set=instruction_set(),
            calibration=TextUsed.describe(text, ids) if any(p.uses_calibration for p in chosen.values()) else None,
            evaluation=TextUsed.describe(eval_text, eval_ids),
            tokenizer_differences=next(iter(verdicts.values())).tokens.differences,
            source=_source_report(base, own_quality),
            files=files,
            passed=all(file.passed for file in files),
        )
        for file in files:
            if file.passed:
                drafts[file.preset].replace(paths[file.preset])
        for name, content in (("report.json", to_json(report) + "\n"), ("README.md", model_card(report, base))):
            with staged(folder / name) as scratch:
                scratch.write_text(content, "utf-8")
    return report


def _check_folder(folder: Path, files: list[Path], inputs: list[Path]) -> None:
    for path in [*files, *(folder / name for name in _OWN_MARKS)]:
        check_output(path, inputs)
    for name, mark in _OWN_MARKS.items():
        if (folder / name).exists() and mark.encode() not in (folder / name).read_bytes():
            raise InputError(f"{folder / name}: not from a release, and would be overwritten; choose another folder")


def _file_report(preset: str, model: Model, path: Path, verdict: Verdict) -> FileReport:
    passed = not verdict.failures
    return FileReport(
        preset,
        path.name if passed else None,
        file_size(model),
        bits_per_weight(model),
        type_counts(model),
        REALLOCATED in model.metadata,
        passed,
        verdict.failures,
        verdict.kld_bound,
        verdict.least_similarity,
        verdict.evaluation,
    )


def _source_report(base: Model, quality: Evaluation) -> FileReport:
    preset, plan = lossless(base)
    model = with_types(base, plan, preset.keys)
    sizes = (file_size(model), bits_per_weight(model), type_counts(model))
    return FileReport(preset.name, None, *sizes, False, True, [], None, None, quality)
