from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path

from ggufsmith.checks.check import Check
from ggufsmith.checks.quality import check_quality
from ggufsmith.checks.verifier import Verifier
from ggufsmith.core.cpu import instruction_set
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, check_output, scratch_beside, staged
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.progress import progress
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.threads import use_threads
from ggufsmith.defaults import RELEASE_PRESETS
from ggufsmith.display import to_json
from ggufsmith.quant.presets import find_preset
from ggufsmith.quant.tensors import with_types
from ggufsmith.source import CALIBRATION_TEXT, EVALUATION_TEXT, chunks_for, open_source, weights_of
from ggufsmith.stages.convert import lossless
from ggufsmith.stages.evaluate import compare, evaluation_chunks
from ggufsmith.stages.job import Job, find_effort
from ggufsmith.stages.planning import Request
from ggufsmith.stages.report import MARK, REPORT_VERSION, FileReport, Report, TextUsed, model_card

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
    adapter_base: StrPath | None = None,
    threads: int | None = None,
) -> Report:
    """Write `output/NAME-PRESET.gguf` for each preset that passes validation, `report.json` and `README.md`.

    A file that fails is left as `NAME-PRESET.gguf.failed`.
    """
    chosen = {p.name: p for p in map(find_preset, presets.split(",") if isinstance(presets, str) else presets)}
    if not chosen:
        raise InputError("a release needs at least one preset")
    effort, calibrates = find_effort(effort), any(preset.uses_calibration for preset in chosen.values())
    text, eval_text = Path(text_file or CALIBRATION_TEXT), Path(eval_file or EVALUATION_TEXT)

    with use_threads(threads), ExitStack() as cleanup:
        source = open_source(model, adapter_base)
        base = weights_of(source, full_precision=True)
        folder = Path(output or f"{source.name}-GGUF")
        paths = {name: folder / f"{source.name}-{name}.gguf" for name in chosen}
        _check_folder(folder, list(paths.values()), [*base.files, text, eval_text])
        ids, eval_ids = (
            chunks_for(base, text, context, chunks),
            evaluation_chunks(base, eval_text, context, eval_chunks),
        )
        drafts = {name: cleanup.enter_context(scratch_beside(path)) for name, path in paths.items()}

        job, verifier = Job(base, effort, ids, text.name), Verifier(source)
        job.write({drafts[name]: job.design(Request(preset)) for name, preset in chosen.items()})
        own, *files = _validate(base, drafts, paths, verifier, eval_ids)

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
            calibration=TextUsed.describe(text, ids) if calibrates else None,
            evaluation=TextUsed.describe(eval_text, eval_ids),
            differences=verifier.differences,
            source=own,
            files=files,
            passed=all(file.passed for file in files),
        )
        for file in files:
            final = paths[file.preset]
            (failed := final.with_name(final.name + ".failed")).unlink(missing_ok=True)
            drafts[file.preset].replace(final if file.passed else failed)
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


def _validate(
    base: Model, drafts: Mapping[str, Path], paths: Mapping[str, Path], verifier: Verifier, chunks: Ints
) -> list[FileReport]:
    """The source's report, then each file's, judged as it is on disk."""
    models, checks = {preset: read_gguf(draft) for preset, draft in drafts.items()}, dict[str, list[Check]]()
    with progress("verify", len(models)) as advance:
        for preset, model in models.items():
            checks[preset] = verifier.check(model)
            advance(1)
    runnable = [preset for preset in models if all(check.status == "passed" for check in checks[preset][:2])]
    own, scores = compare(base, [models[preset] for preset in runnable], chunks)
    qualities = dict(zip(runnable, scores, strict=True))
    for preset, quality in qualities.items():
        checks[preset].append(check_quality(preset, quality))

    full, plan = lossless(base)
    return [
        FileReport.describe(full.name, with_types(base, plan, full.keys), None, [], own),
        *(FileReport.describe(p, model, paths[p].name, checks[p], qualities.get(p)) for p, model in models.items()),
    ]
