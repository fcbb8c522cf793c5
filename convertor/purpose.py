"""What a model is for: to generate, to embed or to rank. Its sentence-transformers files say, or else its card."""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from gguf import PoolingType

from ggufsmith.convertor.card import read_card
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Family
from ggufsmith.convertor.folders import Folders
from ggufsmith.core.errors import MALFORMED, Unsupported, blame
from ggufsmith.core.files import read_json, read_optional_json, read_text

MODULE_FILES = (
    "modules.json",
    "*Pooling/config.json",
    "*LogitScore/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)
_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
_RANKING_DECODERS = ("qwen3", "qwen3vl")  # the only ones that llama.cpp gives a head
_QWEN_RERANKER = re.compile(r"(?i)qwen3(-vl)?[-_ ]reranker")


@dataclass(frozen=True)
class Purpose:
    pooling: PoolingType = PoolingType.NONE
    answers: tuple[int, int | None] | None = None  # the ids of a decoder's "yes" and "no", if a module names them
    has_classifier: bool = False
    is_qwen_reranker: bool = False
    lowercase: bool = False  # texts, before the tokenizer sees them
    differences: list[Difference] = field(default_factory=list)
    prefixes: dict[str, str] = field(default_factory=dict)  # that the caller puts before a query, a document and so on

    @property
    def generates(self) -> bool:
        return self.pooling == PoolingType.NONE


def read_purpose(folders: Folders, name: str, family: Family, config: Config) -> Purpose:
    """The modules come first, since they are what the author runs."""
    purpose = _from_modules(folders.holding("modules.json"))
    if not purpose.generates and purpose.pooling != PoolingType.RANK:
        return purpose
    front, title = read_card(folders.file("README.md"))
    has_classifier = "SequenceClassification" in str(config.get("architectures"))
    is_encoder = family.is_encoder
    tagged = front.get("pipeline_tag") == "text-ranking"
    named = family.architecture in _RANKING_DECODERS and bool(_QWEN_RERANKER.search(f"{name} {title}"))
    if is_encoder and has_classifier and tagged and len(config.section("id2label").values or "ab") != 1:
        config.refuse("it is a reranker with several labels, and llama.cpp would rank by the first")
    if is_encoder:  # sentence-transformers too takes the mean where nothing says otherwise
        return replace(purpose, pooling=PoolingType.RANK if has_classifier else PoolingType.MEAN)
    if purpose.generates and not (has_classifier or tagged or named):
        return purpose
    if family.architecture not in _RANKING_DECODERS:
        config.refuse(f"it is a reranker, and llama.cpp has no ranking head for {family.architecture}")
    lineage = bool(_QWEN_RERANKER.search(str(front.get("base_model"))))
    plain = tagged and purpose.generates and not has_classifier and not config.get("auto_map")
    return replace(
        purpose, pooling=PoolingType.RANK, has_classifier=has_classifier, is_qwen_reranker=named or lineage or plain
    )


def _from_modules(folder: Path) -> Purpose:
    path = folder / "modules.json"
    purpose = Purpose()
    if not path.exists():
        return purpose
    with blame(path, *MALFORMED, RecursionError):
        usage = read_optional_json(folder / "config_sentence_transformers.json")
        for module in json.loads(read_text(path)):
            kind = module["type"].rpartition(".")[2]
            settings = folder / Path(module.get("path", "")).name / "config.json"
            if kind == "Pooling" and purpose.generates:
                purpose = Purpose(_mode(settings, any((usage.get("prompts") or {}).values())))
            elif kind == "LogitScore" and purpose.generates:
                answers = read_json(settings)
                purpose = Purpose(PoolingType.RANK, (int(answers["true_token_id"]), answers.get("false_token_id")))
            elif kind != ("Transformer" if purpose.generates else "Normalize"):
                raise Unsupported(f"{path}: llama.cpp cannot run its {kind} module")
        lowercase = bool(read_optional_json(folder / "sentence_bert_config.json").get("do_lower_case"))
        prefixes = {name: str(text) for name, text in (usage.get("prompts") or {}).items() if text}
        return replace(purpose, lowercase=lowercase, differences=_left_to_the_caller(usage), prefixes=prefixes)


def _mode(path: Path, has_prompts: bool) -> PoolingType:
    settings = read_json(path)
    flags = [
        key.removeprefix("pooling_mode_") for key, on in settings.items() if key.startswith("pooling_mode_") and on
    ]
    stated = settings.get("pooling_mode") or [re.sub("_tokens?$", "", flag) for flag in flags]
    mode = stated if isinstance(stated, str) else "+".join(stated)
    if mode not in _MODES:
        raise Unsupported(f"{path}: llama.cpp has no {mode!r} pooling")
    if settings.get("include_prompt") is False and has_prompts and mode != "lasttoken":
        raise Unsupported(f"{path}: include_prompt is false, and llama.cpp cannot leave a prompt out of its pooling")
    return _MODES[mode]


def _left_to_the_caller(usage: dict[str, Any]) -> list[Difference]:
    differences = []
    if prompt := (usage.get("prompts") or {}).get(usage.get("default_prompt_name")):
        differences.append(Difference(f"the source puts {prompt!r} before every text, and llama.cpp does not"))
    if width := usage.get("truncate_dim"):
        differences.append(Difference(f"the source keeps an embedding's first {width} values, and llama.cpp all"))
    return differences
