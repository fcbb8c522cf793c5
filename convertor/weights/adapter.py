"""Merges a PEFT LoRA adapter into its base."""

import math
import re
from pathlib import Path

import numpy as np

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import computed, values
from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.model import Floats, Tensor

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.*)\.lora_(A\.weight|embedding_A)")
_HEAD = "lm_head.weight"


def merge_adapter(base: Checkpoint, path: Path, config: Config, tied_to: str | None) -> None:
    """`tied_to` names the embedding, if the output matrix is tied to it. An adapter changes each on its own."""
    config.require("peft_type", "LORA")
    for key in ("lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora"):
        config.require(key, False)
    if str(config.get("init_lora_weights")).lower().startswith(("pissa", "olora", "corda", "loftq")):
        config.refuse("its initialisation changed the base model too; convert it to a plain LoRA with PEFT first")
    if tied_to and tied_to in base and _HEAD not in base:
        base.left[_HEAD] = base.left[tied_to]

    adapter = Checkpoint([path], str(path), ["base_model.model."])
    for name in [name for name in adapter.left if ".lora_" not in name]:  # whole tensors replace the base's
        target = base.short(name.replace(".base_layer.", ".").replace(".modules_to_save.", "."))
        base.put(target, adapter.take(name), path)
    for match in filter(None, map(_FACTOR.fullmatch, list(adapter.left))):
        module, target = match[1], base.short(match[1] + ".weight")
        down, up = adapter.take(match[0]), adapter.take(f"{module}.lora_{match[2].replace('A', 'B')}")
        flipped = "embedding" in match[2] or (config.get("fan_in_fan_out") and target != _HEAD)
        weight, lengths = base.take(target), module + ".lora_magnitude_vector"
        if (up.rows, up.columns, down.columns) != (weight.shape[flipped], down.rows, weight.shape[not flipped]):
            raise InputError(f"{path}: the factors of {module} do not fit the base's {weight.shape}")
        dora = adapter.take(lengths, weight.rows) if lengths in adapter and not flipped else None
        base.put(target, _merged(weight, up, down, bool(flipped), _scale(config, module, down.rows), dora), path)
    adapter.settle({})


def _scale(config: Config, module: str, rank: int) -> float:
    alphas = config.section("alpha_pattern")
    with blame(alphas.source, re.error):
        key = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), None)
    alpha = alphas.real(key) if key else config.real("lora_alpha", 8)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _merged(weight: Tensor, up: Tensor, down: Tensor, flipped: bool, scale: float, lengths: Tensor | None) -> Tensor:
    def read(rows: slice) -> Floats:
        left, right = (values(down).T, values(up).T) if flipped else (values(up), values(down))
        merged = values(weight, rows) + np.float32(scale) * (left[rows] @ right)
        if lengths:  # DoRA
            merged *= values(lengths).T[rows] / np.linalg.norm(merged, axis=1, keepdims=True)
        return merged

    return computed(weight.shape, read)
