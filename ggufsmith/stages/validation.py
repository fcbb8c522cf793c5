"""Judges a release's files as they are on disk."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ggufsmith.checks.check import Check
from ggufsmith.checks.quality import check_quality
from ggufsmith.checks.smoke import Answer, SmokeTest
from ggufsmith.checks.verifier import Verifier
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.progress import progress
from ggufsmith.core.shards import read_model
from ggufsmith.publishing.folder import checksums_of
from ggufsmith.publishing.report import FileReport
from ggufsmith.quant.tensors import with_types
from ggufsmith.runtime.metrics import Evaluation
from ggufsmith.runtime.pooling import Agreement
from ggufsmith.stages.convert import lossless
from ggufsmith.stages.evaluate import compare
from ggufsmith.stages.output import ModelFile
from ggufsmith.stages.planning import REALLOCATED


def validate(base: Model, drafts: Mapping[str, list[Path]], verifier: Verifier, chunks: Ints) -> list[FileReport]:
    """The source's report, then each preset's. A report is published, so files go by their names alone."""
    models = {preset: replace(read_model(paths[0]), source=paths[0].name) for preset, paths in drafts.items()}
    checks, answers, smoke = dict[str, list[Check]](), dict[str, list[Answer]](), SmokeTest(base)
    with progress("verify", len(models)) as advance:
        for preset, model in models.items():
            checks[preset] = verifier.check(model)
            if all(check.status == "passed" for check in checks[preset][:2]):
                check, answers[preset] = smoke.run(model)
                checks[preset].append(check)
            advance(1)
    own, scores = compare(base, [models[preset] for preset in answers], chunks)
    qualities = dict(zip(answers, scores, strict=True))
    for preset, quality in qualities.items():
        checks[preset].append(check_quality(preset, quality))

    full, plan = lossless(base)
    return [
        _described(full.name, with_types(base, plan, full.keys), [], [], own, []),
        *(
            _described(p, model, drafts[p], checks[p], qualities.get(p), answers.get(p, []))
            for p, model in models.items()
        ),
    ]


def _described(
    preset: str,
    model: Model,
    paths: list[Path],
    checks: list[Check],
    quality: Evaluation | Agreement | None,
    answers: list[Answer],
) -> FileReport:
    file, passed = ModelFile.describe(model, paths), all(check.status != "failed" for check in checks)
    sums, sizes = checksums_of(paths) if passed else {}, (file.bytes, file.bits_per_weight, file.tensor_types)
    return FileReport(
        preset, next(iter(sums), None), *sizes, REALLOCATED in model.metadata, passed, checks, quality, sums, answers
    )
