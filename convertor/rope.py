"""Rotary position settings, in any of the forms that transformers writes."""

import math
from typing import Any

import numpy as np

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Keys, Tensors
from ggufsmith.core.errors import blame
from ggufsmith.core.model import Tensor

_LEAST_CONTEXT = 256  # that llama.cpp allocates
_TRAINED = "original_max_position_embeddings"
# The scalings that are stored as tensors, by the model types for which llama.cpp reads them.
_TENSOR_KINDS = {"phi3": ("longrope",), **dict.fromkeys(("llama", "mistral", "mixtral"), ("llama3", "longrope"))}
# llama.cpp reads no key for these, and computes with the values given here.
_YARN_FIXED = {"beta_fast": 32, "beta_slow": 1}


def rope_settings(config: Config) -> tuple[str, Config]:
    section = _stated(config)
    inherited = {
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor", 1.0),
        _TRAINED: config.get("max_position_embeddings"),
    }
    rope = Config(
        {**inherited, **section.values, **{key: config.get(key) for key in [_TRAINED] if config.get(key)}},
        section.source,
    )
    return "longrope" if rope.get("long_factor") else str(rope.get("rope_type")), rope


def _stated(config: Config) -> Config:
    """People add the older `rope_scaling` to a config that has `rope_parameters`, and mean its base to stay."""
    newer = config.section("rope_parameters")
    older = config.section("rope_scaling")
    kinds = {s.get("rope_type", s.get("type")) for s in (newer, older)} - {None, "default", "mrope"}
    if len(kinds) > 1:
        config.refuse(f"rope_parameters and rope_scaling disagree: {' and '.join(sorted(map(str, kinds)))}")
    for key in newer.values.keys() & older.values.keys() - {"rope_type", "type"}:
        if newer.get(key) != older.get(key):
            config.refuse(f"rope_parameters and rope_scaling disagree on {key}")
    values = {key: value for key, value in {**newer.values, **older.values}.items() if key != "type"}
    if (outer := config.get("stated_theta")) and values.get("rope_theta", outer) != outer:
        config.refuse(f"rope_theta is {outer}, and {values['rope_theta']} in its rope settings")
    return Config(values | {"rope_type": next(iter(kinds), "default")}, (older if older.values else newer).source)


def rope_corrections(config: Config) -> dict[str, Any]:
    both = config.get("rope_scaling") and config.get("rope_parameters")
    return {"rope_parameters": dict(_stated(config).values)} if both else {}


def section_keys(config: Config, head_size: int, default: list[int]) -> Keys:
    """How many pairs follow time, height and width, in a rope that images share."""
    rope = rope_settings(config)[1]
    sections = rope.get("mrope_section", default)
    pairs = _dimensions(rope, head_size) // 2
    if len(sections) != 3 or min(sections) < 0 or sum(sections) != pairs:
        config.refuse(f"mrope_section is {sections}, which does not share out a head's {pairs} pairs")
    return {"rope.dimension_sections": np.array([*sections, 0], np.int32)}


def rope_keys(config: Config, head_size: int, partial: bool = False) -> Keys:
    """Only with `partial` may rope cover less than the whole head."""
    kind, rope = rope_settings(config)
    if not partial:
        rope.require("partial_rotary_factor", 1)
    keys: Keys = {"rope.dimension_count": _dimensions(rope, head_size), "rope.freq_base": rope.real("rope_theta")}
    if kind not in ("default", "dynamic", "linear", "yarn", *_TENSOR_KINDS.get(config.get("model_type"), ())):
        rope.refuse(f"llama.cpp has no {kind!r} rope scaling for this model")
    if kind in ("linear", "yarn"):
        keys |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.real("factor")}
    if kind == "yarn":
        for key, value in _YARN_FIXED.items():
            rope.require(key, value)
        if not config.get("kv_lora_rank"):  # only latent attention has a key for it
            rope.require("mscale", None)
        if rope.get("attention_factor"):  # the key multiplies llama.cpp's own
            own = 1 + 0.1 * math.log(max(rope.real("factor"), 1))
            keys["rope.scaling.attn_factor"] = rope.real("attention_factor") / own
    if kind == "longrope":
        stretch = max(1.0, rope.real("factor", config.size("max_position_embeddings") / rope.size(_TRAINED)))
        gain = math.sqrt(1 + math.log(stretch) / math.log(max(2, rope.size(_TRAINED))))
        keys["rope.scaling.attn_factor"] = rope.real("attention_factor", gain)
    if kind in ("yarn", "longrope"):
        keys["rope.scaling.original_context_length"] = rope.size(_TRAINED)
    return keys


def rope_tensors(config: Config, head_size: int) -> Tensors:
    """Llama 3's scaling and LongRoPE's are divisors, one for each frequency."""
    kind, rope = rope_settings(config)
    if kind == "llama3":
        wavelengths = 2 * np.pi * rope.real("rope_theta") ** (np.arange(0, head_size, 2) / head_size)
        turns = rope.size(_TRAINED) / wavelengths
        kept = np.interp(turns, [rope.real("low_freq_factor"), rope.real("high_freq_factor")], [0, 1])
        yield "rope_freqs.weight", Tensor.from_floats(1 / ((1 - kept) / rope.real("factor") + kept))
    for length in ("long", "short") if kind == "longrope" else ():
        with blame(f"{rope.source}: {length}_factor", ValueError, TypeError):
            factors = np.array(rope.get(f"{length}_factor"), float).reshape(_dimensions(rope, head_size) // 2)
        yield f"rope_factors_{length}.weight", Tensor.from_floats(factors)


def rope_differences(config: Config) -> list[Difference]:
    kind, rope = rope_settings(config)
    if kind == "dynamic":
        return [Difference("llama.cpp does not stretch rope past the trained context, as dynamic scaling does")]
    if kind == "yarn" and not rope.get("truncate", True):
        truncated = {"rope_parameters": {**rope.values, "truncate": True}}
        return [Difference("llama.cpp rounds the ends of YaRN's ramp to whole pairs", truncated)]
    if kind != "longrope":
        return []
    always_long = {"rope_parameters": {**rope.values, "rope_type": kind, "short_factor": rope.get("long_factor")}}
    text = "llama.cpp picks LongRoPE's long factors by the context it allocates, not by the text's length"
    return [Difference(text, always_long if rope.size(_TRAINED) < _LEAST_CONTEXT else {})]


def _dimensions(rope: Config, head_size: int) -> int:
    if not 2 <= (count := int(head_size * rope.real("partial_rotary_factor", 1.0))) <= head_size or count % 2:
        rope.refuse(f"rope cannot cover {count} of a head's {head_size} features")
    return count
