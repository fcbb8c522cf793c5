"""A release's report, and the model card that is made from it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import yaml

from ggufsmith.core.model import Ints, Model
from ggufsmith.display import printable, size_text, table
from ggufsmith.runtime.metrics import Evaluation
from ggufsmith.stages.source import plain_name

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
    file: str | None  # None if it failed, and so was not kept
    bytes: int
    bits_per_weight: float
    tensor_types: dict[str, int]
    reallocated: bool  # the types are not the preset's
    passed: bool
    failures: list[str]
    kld_bound: float | None
    least_similarity: float | None
    quality: Evaluation | None

    def cells(self) -> list[str]:
        cells = [self.preset, size_text(self.bytes), f"{self.bits_per_weight:.2f}", "-", "-", "-"]
        if quality := self.quality:
            cells[3] = f"{quality.perplexity:.3f} ± {quality.perplexity_stderr:.3f}"
            if quality.kld is not None and quality.top1 is not None:
                cells[4:] = f"{quality.kld:.5f}", f"{quality.top1:.1%}"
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
    tokenizer_differences: list[str]  # from the source, which no GGUF key can express
    source: FileReport
    files: list[FileReport]
    passed: bool

    def quality_table(self) -> str:
        header = ("Preset", "Size", "Bits per weight", "Perplexity", "KL divergence", "Top-1 agreement", "Checks")
        rows = [[*file.cells(), "passed" if file.passed else "FAILED"] for file in self.files]
        return table(header, [[*self.source.cells(), "source"], *rows])

    def notes(self) -> list[str]:
        notes = [f"GGUF cannot express this of the source tokenizer: {limit}." for limit in self.tokenizer_differences]
        if reallocated := [file.preset for file in self.files if file.reallocated]:
            notes.append(f"Tensor types were reallocated, within the preset's size, in {', '.join(reallocated)}.")
        return notes

    def __str__(self) -> str:
        failures = [f"{file.preset} failed: {failure}" for file in self.files for failure in file.failures]
        return "\n".join([self.quality_table(), *map(printable, self.notes() + failures)])


def model_card(report: Report, model: Model) -> str:
    front: dict[str, object] = {"tags": ["gguf"]}
    if report.hub_id:
        front |= {"base_model": report.hub_id, "base_model_relation": "quantized"}
    for field in ("license", "license_name", "license_link"):
        if value := model.get("general." + field.replace("_", "."), str, ""):
            front[field] = printable(value)
    text, kept = report.evaluation, [file.file for file in report.files if file.file]
    parts = [
        f"---\n{yaml.safe_dump(front, width=1 << 20)}---",
        f"# `{report.name}` in GGUF",
        f"{MARK} {report.ggufsmith_version}. `report.json` holds the settings and every measurement.",
        report.quality_table(),
        f"Measured against the source on {text.chunks} chunks of {text.context} tokens of `{text.name}`. "
        "Lower KL divergence is better. A file that failed its checks is not included.",
        *report.notes(),
        *(f"```sh\nllama-cli -m {file}\n```" for file in kept[:1]),
    ]
    return "\n\n".join(parts) + "\n"
