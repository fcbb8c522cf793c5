"""A release's report, and the model card that is made from it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import yaml

from ggufsmith.checks.check import Check
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.writer import file_size
from ggufsmith.display import printable, size_text, table
from ggufsmith.runtime.metrics import Evaluation
from ggufsmith.runtime.pooling import Agreement
from ggufsmith.source import plain_name
from ggufsmith.stages.output import bits_per_weight, type_counts
from ggufsmith.stages.planning import REALLOCATED

REPORT_VERSION = 1
MARK = "Quantized and validated with ggufsmith"  # how a later release knows that it may replace a card


@dataclass(frozen=True)
class TextUsed:
    name: str
    sha256: str
    chunks: int
    context: int

    @staticmethod
    def describe(path: Path, chunks: Ints) -> "TextUsed":
        return TextUsed(plain_name(path.name), hashlib.sha256(path.read_bytes()).hexdigest(), *chunks.shape)


@dataclass(frozen=True)
class FileReport:
    preset: str
    file: str | None  # None if it failed
    bytes: int
    bits_per_weight: float
    tensor_types: dict[str, int]
    reallocated: bool  # the types are not the preset's
    passed: bool
    checks: list[Check]
    quality: Evaluation | Agreement | None

    @staticmethod
    def describe(
        preset: str, model: Model, name: str | None, checks: list[Check], quality: Evaluation | Agreement | None
    ) -> "FileReport":
        passed = all(check.status != "failed" for check in checks)
        sizes = (file_size(model), bits_per_weight(model), type_counts(model), REALLOCATED in model.metadata)
        return FileReport(preset, name if passed else None, *sizes, passed, checks, quality)

    def cells(self) -> dict[str, str]:
        cells = {"Preset": self.preset, "Size": size_text(self.bytes), "Bits per weight": f"{self.bits_per_weight:.2f}"}
        if isinstance(quality := self.quality, Agreement):
            cells |= {"Cosine similarity": f"{quality.cosine:.5f}", "Rank agreement": f"{quality.rank_agreement:.4f}"}
        elif quality:
            cells["Perplexity"] = f"{quality.perplexity:.3f} ± {quality.perplexity_stderr:.3f}"
            if quality.kld is not None:
                cells |= {"KL divergence": f"{quality.kld:.5f}", "Top-1 agreement": f"{quality.top1:.1%}"}
        return cells


@dataclass(frozen=True)
class Report:
    report_version: int
    ggufsmith_version: str
    name: str
    hub_id: str | None
    revision: str | None
    architecture: str
    parameters: int
    effort: str
    instruction_set: str
    calibration: TextUsed | None
    evaluation: TextUsed
    differences: list[str]  # from the source, which no GGUF file could avoid
    source: FileReport
    files: list[FileReport]
    passed: bool

    def quality_table(self) -> str:
        rows = [file.cells() for file in (self.source, *self.files)]
        header, verdicts = (
            list({name: None for row in rows for name in row}),
            ["source", *("passed" if f.passed else "FAILED" for f in self.files)],
        )
        cells = [
            [*(row.get(name, "-") for name in header), verdict] for row, verdict in zip(rows, verdicts, strict=True)
        ]
        return table([*header, "Checks"], cells)

    def notes(self) -> list[str]:
        notes = [f"Note: {difference}." for difference in self.differences]
        if reallocated := [file.preset for file in self.files if file.reallocated]:
            notes.append(f"Tensor types were reallocated, within the preset's size, in {', '.join(reallocated)}.")
        return notes

    def __str__(self) -> str:
        checks = [(file.preset, check) for file in self.files for check in file.checks]
        ran = dict.fromkeys(check.name for _, check in checks if check.status != "skipped")
        lines = [f"Checks that ran: {', '.join(ran)}."]
        lines += dict.fromkeys(
            f"Skipped {check.name}: {check.detail}." for _, check in checks if check.status == "skipped"
        )
        lines += [f"{preset} failed: {check.detail}" for preset, check in checks if check.status == "failed"]
        return "\n".join([self.quality_table(), *map(printable, self.notes() + lines)])


def model_card(report: Report, model: Model) -> str:
    front: dict[str, object] = {"tags": ["gguf"]}
    if report.hub_id:
        front |= {"base_model": report.hub_id, "base_model_relation": "quantized"}
    for field in ("license", "license_name", "license_link"):
        if value := model.get("general." + field.replace("_", "."), str, ""):
            front[field] = printable(value)
    text, kept = report.evaluation, [file.file for file in report.files if file.file]
    program = "llama-cli" if model.get(".attention.causal", bool, True) else "llama-server --embeddings"
    parts = [
        f"---\n{yaml.safe_dump(front, width=1 << 20)}---",
        f"# `{report.name}` in GGUF",
        f"{MARK} {report.ggufsmith_version}. `report.json` holds the settings and every measurement.",
        report.quality_table(),
        f"Measured against the source on {text.chunks} chunks of {text.context} tokens of `{text.name}`. "
        "A file that failed its checks is not included.",
        *report.notes(),
        *(f"```sh\n{program} -m {file}\n```" for file in kept[:1]),
    ]
    return "\n\n".join(parts) + "\n"
