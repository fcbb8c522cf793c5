"""Which family a checkpoint belongs to, and its config as that family reads it."""

from dataclasses import dataclass
from pathlib import Path

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families import FAMILIES
from ggufsmith.convertor.family import Family
from ggufsmith.convertor.weights.fp8 import refuse_other_methods
from ggufsmith.core.errors import MALFORMED, Unsupported, blame
from ggufsmith.core.files import read_json

# Multimodal model types that run a text model unchanged, with the type that it has by default.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen2_vl": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "smolvlm": "llama",
}
WRAPPER_PREFIXES = ("language_model.", "text_model.")
WRAPPER_DROPPED = {
    r"(visual|vision_tower|vision_model|multi_modal_projector|connector|image_newline)\b.*": "not for text"
}


@dataclass(frozen=True)
class Recognised:
    family: Family
    config: Config
    text_only: bool  # it is the text model inside a multimodal one


def check_supported(folder: Path) -> None:
    """Refuses what the config rules out, before any weights are read or downloaded."""
    with blame(f"{folder / 'config.json'}: a value is of the wrong kind", *MALFORMED):
        found = recognise(folder)
        found.family.keys(found.config)
        found.family.differences(found.config)


def recognise(folder: Path) -> Recognised:
    path = folder / "config.json"
    if not path.exists():
        raise Unsupported(f"{path}: No such file, so this is not a Hugging Face checkpoint")
    config = Config(read_json(path), str(path), folder)
    refuse_other_methods(config)
    model_type, classes = str(config.get("model_type")), config.get("architectures", [])
    name = str(classes[0] if isinstance(classes, list) and classes else "")
    if text_only := model_type in WRAPPERS:
        text = config.section("text_config") if config.get("text_config") else config
        inner = WRAPPERS[model_type] if "_vl" in model_type else text.get("model_type", WRAPPERS[model_type])
        outer = {
            key: config.get(key)
            for key in ("tie_word_embeddings", "quantization_config", "eos_token_id")
            if config.get(key)
        }
        config = config.changed({**text.values, **outer, "model_type": inner}, replace=True)
        model_type, name = str(config.get("model_type")), ""

    family = FAMILIES.get(model_type)
    if family is None or (name and name.lower() not in map(str.lower, family.classes)):
        config.refuse(
            f"unknown architecture {name or model_type} (model type {model_type}); known: {', '.join(FAMILIES)}"
        )
    config = config.changed({**family.defaults, **config.values})
    return Recognised(family, config.changed(family.standard_fields(config)), text_only)
