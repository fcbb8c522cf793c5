"""The model card: what a template is given, and what becomes of a publisher's edits."""

import json
import math
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from importlib import resources
from itertools import groupby
from typing import Any

from jinja2 import StrictUndefined
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ggufsmith.core.errors import blame
from ggufsmith.display import printable, size_text
from ggufsmith.publishing import version_2
from ggufsmith.publishing.merging import Card, front_matter, merged
from ggufsmith.publishing.report import PLOT, FileReport, Origin, Report, TextUsed, Upload
from ggufsmith.quant.planning.presets import NAMED, PRESETS

CONTEXT = 4096
OVERHEAD = 500_000_000
ENOUGH_KLD = 0.03  # for the recommended file
ENOUGH_COSINE = 0.995
_MEMORIES = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 2048)  # GiB
_PIPELINES = {"embedder": "feature-extraction", "reranker": "text-ranking"}


@dataclass(frozen=True)
class Group:
    """Files whose figures can be compared, smallest first."""

    files: list[FileReport]
    evaluation: TextUsed
    is_current_source: bool


def groups_of(report: Report) -> list[Group]:
    """The latest run's comes first."""

    def key(file: FileReport) -> tuple[Any, ...]:
        assert file.validation is not None
        source = file.making.source
        sample = file.validation.evaluation.sample
        is_earlier = not source.is_like(report.files[0].making.source)
        return is_earlier, sample != report.evaluation.sample, source.weights_sha256 or "", sample

    passed = sorted((f for f in report.files if f.passed and f.quality), key=key)
    groups = []
    for (is_earlier, *_), alike in groupby(passed, key):
        files = sorted(alike, key=lambda file: (file.bytes, file.preset))
        assert files[0].validation is not None
        groups.append(Group(files, files[0].validation.evaluation, not is_earlier))
    return groups


def generated_card(report: Report, repo: str | None) -> Card:
    """With a `repo`, its commands fetch from the hub."""
    groups = groups_of(report)
    source = "the card's template"
    files = sorted((file for group in groups for file in group.files), key=lambda file: (file.bytes, file.preset))
    current = [file for group in groups if group.is_current_source for file in group.files] or files
    variables = {
        "report": report,
        "name": report.name,
        "repo": repo,
        "front_matter": front_matter(_front(report, repo)),
        "files": files,
        "groups": groups,
        "withdrawn": [file for file in report.listed if not file.passed],
        "bases": [bases] if isinstance(bases := report.front_matter.get("base_model", []), str) else bases,
        "recommended": _recommended(current, report.usage.kind in _PIPELINES),
        "fits": _fits(current, OVERHEAD + CONTEXT * report.context_bytes + report.state_bytes),
        "plot": PLOT if is_plotted(report) else None,
        "limits": {"context": CONTEXT, "overhead": OVERHEAD, "kld": ENOUGH_KLD, "cosine": ENOUGH_COSINE},
    }
    with blame(source, Exception):
        return Card.parse(compiled(report.choices.card_template, source).render(variables), source)


def compiled(text: str | None, source: str) -> Any:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True, undefined=StrictUndefined
    )
    environment.filters |= {"text": _escaped, "fenced": _fenced, "size": size_text, "figure": _figure}
    environment.filters |= {"json": partial(json.dumps, ensure_ascii=False)}
    environment.filters |= {"types": _types, "tag": _tag, "base": _base}
    text = text or resources.files(__package__).joinpath("card.md.jinja").read_text("utf-8")
    with blame(source, Exception):
        return environment.from_string(text)


def is_plotted(report: Report) -> bool:
    """A logarithmic axis has no place for a file that loses nothing."""
    return any(file.quality and file.quality.loss > 0 for group in groups_of(report)[:1] for file in group.files)


def with_edits(generated: Card, card: Card | None, report: Report | None) -> Card:
    """The edits are those that `card` has over what `report` says was generated. Else they follow the title."""
    if card is None:
        return generated
    if report and report.generated_card is not None:
        return merged(Card.parse(report.generated_card), card, generated)
    ours = version_2.front_matter(report.licence, report.hub_id) if report else {}
    fields = {key: value for key, value in card.fields.items() if value != ours.get(key)}
    front = merged(Card("", ""), Card(front_matter(fields), ""), Card(generated.front, "")).front
    own = version_2.written_by_hand(card.body, report.differences) if report else card.body.strip("\n")
    title = re.match(r"\s*(#.*\n+)?", generated.body)
    assert title is not None
    return Card(front, title[0] + (f"{own}\n\n" if own else "") + generated.body[title.end() :])


def as_uploaded(generated: Card, last: Upload) -> Card:
    """With the edits that the last upload had."""
    return merged(Card.parse(last.generated_card), Card.parse(last.card), generated)


def _front(report: Report, repo: str | None) -> dict[str, Any]:
    inherited = report.front_matter
    kind = report.usage.kind
    tags = [
        "gguf",
        "ggufsmith",
        *(["imatrix"] if report.imatrix else []),
        *(["conversational"] if kind == "chat" else []),
    ]
    return {
        **report.licence,
        **({"base_model": report.hub_id, "base_model_relation": "quantized"} if report.hub_id else {}),
        "pipeline_tag": _PIPELINES.get(kind, "text-generation"),
        "library_name": "gguf",
        **({"quantized_by": repo.partition("/")[0]} if repo else {}),
        **inherited,
        "tags": list(dict.fromkeys([*tags, *inherited.get("tags", [])])),
    }


def _loss(file: FileReport) -> float:
    return file.quality.loss if file.quality else math.inf


def _recommended(files: list[FileReport], is_pooled: bool) -> FileReport | None:
    enough = [file for file in files if _loss(file) <= (1 - ENOUGH_COSINE if is_pooled else ENOUGH_KLD)]
    return enough[0] if enough else min(files, key=_loss, default=None)


def _fits(files: list[FileReport], extra: int) -> list[dict[str, Any]]:
    rows = dict[str, dict[str, Any]]()
    for memory in _MEMORIES:
        if fitting := [file for file in files if file.bytes + extra <= memory << 30]:
            best = min(fitting, key=_loss)
            rows.setdefault(best.preset, {"gib": memory, "file": best, "bytes": best.bytes + extra})
    return list(rows.values())


def _escaped(text: object) -> str:
    return re.sub(r"[\\`*\[\]<>&|$~]|(?<!\w)_|_(?!\w)", r"\\\g<0>", printable(str(text)))


def _fenced(text: str) -> str:
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall(r"`*", text)))
    lines: Iterable[str] = map(printable, text.removesuffix("\n").replace("\t", "    ").split("\n"))
    return "\n".join([fence, *lines, fence])


def _figure(value: float, digits: int = 3) -> str:
    """With so many significant digits, and no exponent."""
    if not 0 < abs(value) < math.inf:
        return f"{value:g}"
    decimals = min(6, max(0, digits - 1 - math.floor(math.log10(abs(value)))))
    return f"{value:.{decimals}f}"


def _types(file: FileReport) -> str:
    """Those of the matrices, commonest first. Vectors are always F32."""
    counts = {name: count for name, count in file.tensor_types.items() if name != "F32"} or file.tensor_types
    text = ", ".join(f"{_escaped(name)} × {count}" for name, count in counts.items())
    preset = NAMED.get(file.preset)
    is_as_named = preset and not file.reallocated and next(iter(counts), "") == preset.base.name
    return text if is_as_named else f"**{text}**"


def _tag(file: FileReport) -> str:
    """Ollama knows llama.cpp's presets by name, and any other file by its own."""
    return file.preset if file.preset in PRESETS else str(file.file)


def _base(source: Origin) -> str:
    """As a command names it."""
    name = f"{source.hub_id}@{source.revision}" + (f":{source.file}" if source.file else "")
    return shlex.quote(printable(name)) if source.hub_id else "SOURCE"
