"""SmolLM3, which is Llama without rope in every fourth layer."""

from dataclasses import replace

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families.llama import LLAMA
from ggufsmith.convertor.family import Keys

_PERIOD = 4  # llama.cpp has no key for it


def keys(config: Config) -> Keys:
    """Despite its name, `no_rope_layers` has 1 for a layer with rope."""
    numbers = range(1, parts.layer_count(config) + 1)
    interval = config.size("no_rope_layer_interval")
    has_rope = config.get("no_rope_layers", [n % interval for n in numbers])[: len(numbers)]
    if list(map(bool, has_rope)) != [n % _PERIOD != 0 for n in numbers]:
        field = "no_rope_layers" if config.get("no_rope_layers") else "no_rope_layer_interval"
        config.refuse(f"llama.cpp leaves rope out of every fourth layer, and {field} gives another pattern")
    return parts.decoder_keys(config)


SMOLLM3 = replace(
    LLAMA,
    model_type="smollm3",
    architecture="smollm3",
    classes=("SmolLM3ForCausalLM", "SmolLM3Model"),
    keys=keys,
    defaults={
        **parts.LLAMA_DEFAULTS, "vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36,
        "num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6,
        "no_rope_layer_interval": _PERIOD, "use_sliding_window": False, "tie_word_embeddings": True,
        "bos_token_id": 128000, "eos_token_id": 128001,
    },
    differences=parts.ignored_window,
)  # fmt: skip

FAMILIES = (SMOLLM3,)
