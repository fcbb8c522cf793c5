"""A release's report: the one record of which files are finished, how each was made and how it was judged."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ggufsmith.checks.check import Check
from ggufsmith.checks.smoke import Answer
from ggufsmith.core.files import sha256_of
from ggufsmith.core.model import Ints
from ggufsmith.defaults import EFFORTS
from ggufsmith.display import aligned, printable, size_text, table
from ggufsmith.runtime.evaluation.agreement import Agreement
from ggufsmith.runtime.evaluation.metrics import Evaluation, kinds_table
from ggufsmith.source import plain_name

REPORT_VERSION = 3
REPORT, CARD, PLOT, SUMS = DOCUMENTS = "report.json", "README.md", "divergence.svg", "SHA256SUMS"

Effort = Literal["fast", "tuned", "best"]
Checksums = dict[str, str]  # SHA-256, by file name


@dataclass(frozen=True)
class TextUsed:
    name: str
    sha256: str
    chunks: int
    context: int

    @staticmethod
    def describe(path: Path, chunks: Ints) -> "TextUsed":
        return TextUsed(plain_name(path.name), sha256_of(path), *chunks.shape)

    @property
    def sample(self) -> tuple[str, int, int]:
        """The same for the same tokens, whatever the file is called."""
        return self.sha256, self.chunks, self.context

    @property
    def shipped_name(self) -> str:
        return f"evaluation-{self.sha256[:8]}.txt"


@dataclass(frozen=True)
class OwnTextUsed:
    """Calibration text that the model wrote."""

    sha256: str
    tokens: int

    @property
    def shipped_name(self) -> str:
        return f"calibration-{self.sha256[:8]}.txt"


@dataclass(frozen=True)
class Origin:
    """A source, as far as it decides tensors."""

    name: str
    hub_id: str | None
    revision: str | None
    weights_sha256: str | None  # of its converted tensors. Version 2 did not record it.
    keys: dict[str, str]  # those of its architecture, which tuning ran it with
    file: str | None = None  # if it is a GGUF file on the hub

    def is_like(self, other: "Origin") -> bool:
        """A key that only one has, such as one that a later version adds, makes no difference."""
        shared = self.keys.keys() & other.keys.keys()
        return self.weights_sha256 == other.weights_sha256 and all(self.keys[key] == other.keys[key] for key in shared)


@dataclass(frozen=True)
class Calibration:
    text: TextUsed | None  # None for an imatrix that was given
    imatrix_sha256: str | None
    most_chunks: int | None  # as asked for
    parse_special: bool
    bundled: bool
    own_tokens: int = 0  # that the model was to write, and add to the text

    @property
    def tokens(self) -> int:
        return self.own_tokens + (self.text.chunks * self.text.context if self.text else 0)

    def covers(self, asked: "Calibration") -> bool:
        """More of the same text covers less. The bundled text stays the same one, even if a later version edits it."""
        if not (self.text and asked.text):
            return self.imatrix_sha256 == asked.imatrix_sha256
        is_same_text = self.text.sha256 == asked.text.sha256 or (self.bundled and asked.bundled)
        is_cut_alike = (self.text.context, self.parse_special) == (asked.text.context, asked.parse_special)
        is_enough = self.most_chunks == asked.most_chunks or self.tokens >= asked.tokens
        return is_same_text and is_cut_alike and is_enough

    def exceeds(self, asked: "Calibration") -> bool:
        return self.covers(asked) and not asked.covers(self)


@dataclass(frozen=True)
class Making:
    """All that decides a file's tensors, beside its preset."""

    source: Origin
    effort: Effort  # as asked for
    calibration: Calibration | None
    rules: list[str]  # of --tensor-type and --recipe
    for_gpu: bool = False  # its types were allocated without regard to their speed

    @property
    def rank(self) -> int:
        return list(EFFORTS).index(self.effort)

    def is_better_than(self, other: "Making") -> bool:
        """By a higher effort, or by more of the same text at the same one."""
        has_more_text = bool(self.calibration and other.calibration and self.calibration.exceeds(other.calibration))
        return self.rank > other.rank or (self.rank == other.rank and has_more_text)


@dataclass(frozen=True)
class Labelling:
    """All that decides the rest of a file's bytes."""

    keys_sha256: str  # of its metadata, less the keys that describe its tensors
    shared: str  # a fingerprint of what every file of a release has alike: its name, overrides and chat template
    split_max_size: int | None


@dataclass(frozen=True)
class Validation:
    """All that decides a file's verdict, beside its bytes."""

    ggufsmith_version: str
    source_sha256: str | None
    evaluation: TextUsed
    max_kld: float | None  # None for no bound of the user's
    llama_cpp: bool

    def covers(self, asked: "Validation") -> bool:
        ours, theirs = ((v.ggufsmith_version, v.source_sha256, v.evaluation.sample, v.max_kld) for v in (self, asked))
        return ours == theirs and self.llama_cpp >= asked.llama_cpp


@dataclass(frozen=True)
class Measured:
    preset: str  # or a size, or a recipe's name
    file: str | None  # the first shard, if there are several; None if it failed
    bytes: int
    bits_per_weight: float
    tensor_types: dict[str, int]
    reallocated: bool  # the types are not the preset's
    passed: bool
    checks: list[Check]
    quality: Evaluation | Agreement | None
    sha256: Checksums  # of each shard
    answers: list[Answer]  # in the smoke test

    def cells(self) -> dict[str, str]:
        cells = {"Preset": self.preset, "Size": size_text(self.bytes), "Bits per weight": f"{self.bits_per_weight:.2f}"}
        return cells | (self.quality.cells() if self.quality else {})


@dataclass(frozen=True)
class FileReport(Measured):
    effort: Effort  # that it has, which is `fast` where tuning gained nothing
    making: Making
    labelling: Labelling
    validation: Validation | None  # None until it is checked
    baseline: float | None = None  # the loss of the same preset at `fast`
    repo: str | None = None  # where these bytes were uploaded
    own_text: OwnTextUsed | None = None

    @property
    def texts(self) -> Checksums:
        """That are released with it."""
        used = (self.validation and self.validation.evaluation, self.own_text)
        return {text.shipped_name: text.sha256 for text in used if text}

    @property
    def is_listed(self) -> bool:
        """A file that fails only after its upload stays on the hub, with a warning on the card."""
        return self.passed or self.repo is not None

    def failed(self, *names: str) -> bool:
        return any(check.status == "failed" and check.name in names for check in self.checks)


@dataclass(frozen=True)
class Choices:
    """What the publisher chose for the whole release. Each holds until it is given again."""

    name: str | None = None
    override_kv: list[str] | None = None
    chat_template: str | None = None
    card_template: str | None = None


@dataclass(frozen=True)
class Usage:
    kind: Literal["chat", "completion", "embedder", "reranker"]
    prompt: str = ""  # a chat's, with placeholders
    prefixes: dict[str, str] = field(default_factory=dict)  # an embedder's


@dataclass(frozen=True)
class Upload:
    """The last one from this folder. What has changed since, here or on the hub, is told by it."""

    repo: str
    choices: Choices
    generated_card: str
    card: str


@dataclass(frozen=True)
class Report:
    """The fields down to `context_bytes` are the latest run's. `files` has those that it asked for first."""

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
    differences: list[str]  # from the source, which no GGUF file could avoid or which the user asked for
    source: Measured
    files: list[FileReport]
    passed: bool  # every file that it asked for
    source_sha256: str | None
    settings: dict[str, Any]  # that the fields above do not hold
    licence: dict[str, str]  # as a card's front matter names it
    context_bytes: int  # of llama.cpp's cache, for each token
    usage: Usage
    front_matter: dict[str, Any]  # the rest that comes from the source
    state_bytes: int = 0  # of that cache, in layers that are recurrent or have a short window
    imatrix: Checksums = field(default_factory=dict)
    imatrix_making: Making | None = None
    texts: Checksums = field(default_factory=dict)  # that files were evaluated on, or that the model wrote
    licence_files: Checksums = field(default_factory=dict)
    choices: Choices = Choices()
    generated_card: str | None = ""  # without the publisher's edits; None if version 2 wrote it
    upload: Upload | None = None

    @property
    def listed(self) -> list[FileReport]:
        return [file for file in self.files if file.is_listed]

    @property
    def checksums(self) -> Checksums:
        """Of every file on the card, the imatrix and the texts."""
        return {name: sha for file in self.listed for name, sha in file.sha256.items()} | self.imatrix | self.texts

    def quality_table(self) -> str:
        header, rows = aligned([file.cells() for file in (self.source, *self.files)])
        verdicts = ["source", *map(self._verdict, self.files)]
        cells = [[*row, verdict] for row, verdict in zip(rows, verdicts, strict=True)]
        return table([*header, "Checks"], cells) + kinds_table("Preset", [(f.preset, f.quality) for f in self.files])

    def failures(self) -> list[str]:
        return [
            f"{f.preset} failed: {check.detail}" for f in self.files for check in f.checks if check.status == "failed"
        ]

    def __str__(self) -> str:
        lines = [f"Note: {difference}." for difference in self.differences]
        if reallocated := [file.preset for file in self.files if file.reallocated]:
            lines.append(f"Tensor types were reallocated in {', '.join(reallocated)}.")
        checks = [check for file in self.files for check in file.checks]
        ran = dict.fromkeys(check.name for check in checks if check.status != "skipped")
        lines.append(f"Checks that ran: {', '.join(ran)}.")
        lines += dict.fromkeys(
            f"Skipped {check.name}: {check.detail}." for check in checks if check.status == "skipped"
        )
        return "\n".join([self.quality_table(), *map(printable, lines + self.failures())])

    def _verdict(self, file: FileReport) -> str:
        is_on_another_text = file.validation and file.validation.evaluation.sample != self.evaluation.sample
        return ("passed" if file.passed else "FAILED") + (", on other text" if is_on_another_text else "")
