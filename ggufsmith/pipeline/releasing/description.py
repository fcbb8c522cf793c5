"""What a report says of the release as a whole."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import quote

from ggufsmith import __version__
from ggufsmith.convertor.lineage import LICENCE_FIELDS
from ggufsmith.core.cpu import build_name
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.display import printable
from ggufsmith.pipeline.output import ModelFile
from ggufsmith.pipeline.releasing.plan import Plan
from ggufsmith.pipeline.releasing.subject import Subject
from ggufsmith.publishing.card import CONTEXT
from ggufsmith.publishing.report import REPORT_VERSION, Measured, Report, Usage
from ggufsmith.quant.planning.presets import lossless
from ggufsmith.quant.tensors import with_types
from ggufsmith.runtime.architectures import generates, is_causal, network_for
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.chat.templates import ChatTemplate
from ggufsmith.runtime.evaluation.pooling import is_reranker
from ggufsmith.runtime.passes.costs import PeerCache
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

_KEPT = ("files", "imatrix", "imatrix_making", "texts", "licence_files", "generated_card", "upload", "differences")
_TURNS = [{"role": "system", "content": "{system_prompt}"}, {"role": "user", "content": "{prompt}"}]
_NOT_OF_GGUF = re.compile(r"(?i)transformers|safetensors|pytorch|tf|jax|onnx|openvino|peft|lora|transformers\.js|.*:.*")


def described(plan: Plan) -> Report:
    """The earlier record, under this run's settings."""
    subject = plan.subject
    options = plan.options
    model = plan.subject.model
    earlier = plan.earlier
    full, types = lossless(model)
    cache = PeerCache.of(network_for(model).footprints if is_causal(model) else [], CONTEXT)
    own = ModelFile.describe(with_types(model, types, full.keys), [])
    is_scored = earlier and earlier.evaluation.sample == plan.evaluation.sample
    quality = earlier.source.quality if earlier and is_scored else None
    report = Report(
        report_version=REPORT_VERSION,
        ggufsmith_version=__version__,
        name=subject.name,
        hub_id=subject.origin.hub_id,
        revision=subject.origin.revision,
        architecture=model.architecture,
        parameters=model.parameters,
        effort=options.effort,
        instruction_set=build_name(kernels),
        calibration=plan.calibration.text if any(step.making.calibration for step in plan.asked) else None,
        evaluation=plan.evaluation,
        differences=[],
        source=Measured(
            full.name, None, own.bytes, own.bits_per_weight, own.tensor_types, False, True, [], quality, {}, []
        ),
        files=[],
        passed=False,
        source_sha256=subject.original.sha256,
        settings={
            "parse_special": options.parse_special,
            "split_max_size": options.split_max_size,
            "device": options.device,
        },
        licence=_licence(subject, earlier),
        context_bytes=cache.bytes_per_token,
        state_bytes=cache.fixed_bytes,
        usage=_usage(subject),
        front_matter=_front_matter(subject),
        choices=subject.choices,
    )
    return replace(report, **{name: getattr(earlier, name) for name in _KEPT}) if earlier else report


def concluded(plan: Plan, report: Report) -> Report:
    """With the files that were asked for first, and their verdict. Labels under which nothing passed do not last."""
    labels = {file.labelling.shared for file in report.listed}
    if (earlier := plan.earlier) and labels and plan.subject.labelling.shared not in labels:
        choices = replace(earlier.choices, card_template=report.choices.card_template)
        report = replace(report, name=earlier.name, choices=choices)
        report = replace(report, usage=earlier.usage, differences=earlier.differences)
    order = {step.label: index for index, step in enumerate(plan.asked)}
    files = sorted(report.files, key=lambda file: (order.get(file.preset, len(order)), file.passed, file.bytes))
    touched = {step.label for step in plan.steps}
    return replace(report, files=files, passed=all(file.passed for file in files if file.preset in touched))


def _licence(subject: Subject, earlier: Report | None) -> dict[str, str]:
    """A link is to a file that is released too, or else to the web."""
    stated = {name: subject.model.metadata.get("general." + name.replace("_", ".")) for name in LICENCE_FIELDS}
    licence = {name: printable(value) for name, value in stated.items() if isinstance(value, str) and value}
    shipped = [path.name for path in subject.original.lineage.licence_files]
    shipped += earlier.licence_files if earlier and not shipped else []
    link = licence.pop("license_link", "")
    if link in shipped or re.match(r"https?://", link):
        return licence | {"license_link": link}
    if link and subject.origin.hub_id:
        return licence | {"license_link": f"https://huggingface.co/{subject.origin.hub_id}/blob/main/{quote(link)}"}
    return licence | ({"license_link": shipped[0]} if shipped and (link or licence.get("license") == "other") else {})


def _front_matter(subject: Subject) -> dict[str, Any]:
    """A GGUF source has only its keys to say what a card would."""
    model = subject.model
    lineage = subject.original.lineage
    stored = {"language": "languages", "tags": "tags"}
    fields = {name: model.metadata.get(f"general.{key}") for name, key in stored.items()} | lineage.fields
    front = {name: _items(fields.get(name)) for name in ("language", "datasets", "tags")}
    front["tags"] = [tag for tag in front["tags"] if not _NOT_OF_GGUF.fullmatch(tag)]
    found: dict[str, Any] = {name: items for name, items in front.items() if items}
    if not generates(model) and fields.get("pipeline_tag") == "sentence-similarity":
        found["pipeline_tag"] = fields["pipeline_tag"]
    if not subject.origin.hub_id and (bases := lineage.bases or _stored_bases(model)):
        is_merge = len(bases) > 1
        found |= {
            "base_model": bases if is_merge else bases[0],
            "base_model_relation": "merge" if is_merge else "finetune",
        }
    return found


def _stored_bases(model: Model) -> list[str]:
    urls = (str(url) for key, url in model.metadata.items() if re.fullmatch(r"general\.base_model\..*repo_url", key))
    return [match[1] for url in urls if (match := re.fullmatch(r"https://huggingface\.co/([\w.-]+/[\w.-]+)", url))]


def _items(value: object) -> list[str]:
    items = [value] if isinstance(value, str) else value
    return list(map(printable, items)) if isinstance(items, list) else []


def _usage(subject: Subject) -> Usage:
    model = subject.model
    conversion = subject.original.source.conversion
    if not generates(model):
        prefixes = conversion.purpose.prefixes if conversion else {}
        return Usage("reranker" if is_reranker(model) else "embedder", prefixes=prefixes)
    if not (template := ChatTemplate.of(model, Tokenizer(model))).text:
        return Usage("completion")
    for turns in (_TURNS, _TURNS[1:]):
        with suppress(InputError):  # it takes no system message, or is broken, which a check will say
            return Usage("chat", template.render(turns))
    return Usage("chat")
