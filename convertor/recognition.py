"""Which family a checkpoint belongs to, and its config as that family reads it."""

from dataclasses import dataclass
from pathlib import Path

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families import FAMILIES
from ggufsmith.convertor.family import Family
from ggufsmith.core.errors import Unsupported
from ggufsmith.core.files import read_json

# Multimodal model types that run a text model unchanged, with the type that it has by default.
WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "llava": "llama",
    "llava_next": "llama",
    "llava_onevision": "qwen2",
    "mistral3": "mistral",
    "qwen2_vl": "qwen2_vl_text",
    "qwen2_5_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "smolvlm": "llama",
}
WRAPPER_PREFIXES = ("language_model.", "text_model.")
WRAPPER_DROPPED = {
    r"(visual|vision_tower|vision_model|multi_modal_projector|connector|image_newline)\b.*": "not for text",
    r"(audio_tower|embed_audio|embed_vision|vision_embedder)\..*": "not for text",
}
_OUTER = ("tie_word_embeddings", "quantization_config", "quantization", "eos_token_id", "vision_config", "audio_config")


@dataclass(frozen=True)
class Recognised:
    family: Family
    config: Config
    text_only: bool  # it is the text model inside a multimodal one
    stated: set[str]  # the fields that the file has for the text model


def recognise(folder: Path) -> Recognised:
    path = folder / "config.json"
    if not path.exists():
        raise Unsupported(f"{path}: No such file, so this is not a Hugging Face checkpoint")
    config = Config(read_json(path), str(path), folder)
    stated = set(config.values)
    model_type = str(config.get("model_type"))
    classes = config.get("architectures", [])
    name = str(classes[0] if isinstance(classes, list) and classes else "")
    if text_only := model_type in WRAPPERS:
        text = config.section("text_config") if config.get("text_config") else config
        inner = text.get("model_type", model_type)
        if inner == model_type or "_vl" in model_type:
            inner = WRAPPERS[model_type]
        outer = {key: config.get(key) for key in _OUTER if config.get(key)}
        config = config.changed({**text.values, **outer, "model_type": inner}, replace=True)
        model_type = str(config.get("model_type"))
        name = ""
        stated = set(text.values)

    family = FAMILIES.get(model_type)
    if family is None or (name and name.lower() not in map(str.lower, family.classes)):
        config.refuse(
            f"unknown architecture {name or model_type} (model type {model_type}); known: {', '.join(FAMILIES)}"
        )
    config = config.changed({**family.defaults, **config.values, "stated_theta": config.get("rope_theta")})
    return Recognised(family, config.changed(family.standard_fields(config)), text_only, stated)
