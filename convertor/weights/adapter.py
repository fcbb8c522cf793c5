"""Merges a PEFT LoRA adapter into its base."""

import math
import re
from pathlib import Path

import numpy as np

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.files import loose_weights, read_weights
from ggufsmith.convertor.weights.reshape import computed, concatenate, values
from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.model import Floats, Tensor

CONFIG = "adapter_config.json"
WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_FACTOR = re.compile(r"(.*)\.lora_(A\.weight|embedding_A)")
_HEAD = "lm_head.weight"
_TOKENS = ".trainable_tokens_delta"
_WRAPPERS = re.compile(r"\.(base_layer|modules_to_save|original_module|token_adapter)\b")
_UNMERGEABLE = (
    "lora_bias", "layer_replication", "alora_invocation_tokens", "use_qalora", "target_parameters", "arrow_config",
    "use_bdlora", "kasa_config",
)  # fmt: skip


def merge_adapter(base: Checkpoint, config: Config, embedding: str, tied: bool) -> Path:
    """Returns the adapter's file. A LoRA changes a `tied` embedding and output matrix each on its own."""
    _check_config(config)
    path = min((config.folder / name for name in WEIGHTS), key=lambda path: not path.exists())
    if others := [name for name in loose_weights(config.folder) if not name.startswith(("model", "pytorch_model"))]:
        raise InputError(f"{config.folder / others[0]}: weights beside the adapter's, which PEFT would not load")
    if tied and embedding in base and _HEAD not in base:
        base.left[_HEAD] = base.left[embedding]

    adapter = Checkpoint([read_weights(path)], str(path), ["base_model.model."])
    whole = [name for name in adapter.left if ".lora_" not in name and not name.endswith(_TOKENS)]
    # A trained copy replaces the frozen one that is saved beside it.
    for name in sorted(whole, key=lambda name: (".modules_to_save." in name, ".original_module." not in name)):
        base.put(base.short(_WRAPPERS.sub("", name)), adapter.take(name), path)
    if tied and (base.rows_of(embedding) or 0) > (base.rows_of(_HEAD) or 0):  # it grew, and only one name was saved
        base.left[_HEAD] = base.left[embedding]
    for name in [name for name in adapter.left if name.endswith(_TOKENS)]:
        module = _WRAPPERS.sub("", name.removesuffix(_TOKENS))
        rows = adapter.take(name)
        target = base.short(module + ".weight")
        for table in (target, _HEAD) if tied and target == embedding else (target,):
            base.put(table, _with_rows(base.take(table), _token_ids(config, module), rows, path), path)
    for match in filter(None, map(_FACTOR.fullmatch, list(adapter.left))):
        module = match[1]
        target = base.short(match[1] + ".weight")
        down = adapter.take(match[0])
        up = adapter.take(f"{module}.lora_{match[2].replace('A', 'B')}")
        flipped = "embedding" in match[2] or (config.get("fan_in_fan_out") and target != _HEAD)
        weight = base.take(target)
        lengths = module + ".lora_magnitude_vector"
        if (up.rows, up.columns, down.columns) != (weight.shape[flipped], down.rows, weight.shape[not flipped]):
            raise InputError(f"{path}: the factors of {module} do not fit the base's {weight.shape}")
        dora = adapter.take(lengths, weight.rows) if lengths in adapter and not flipped else None
        base.put(target, _merged(weight, up, down, bool(flipped), _scale(config, module, down.rows), dora), path)
    adapter.settle({})
    return path


def _check_config(config: Config) -> None:
    config.require("peft_type", "LORA")
    for key in _UNMERGEABLE:
        config.require(key, False, [], {})
    if (
        str(config.get("init_lora_weights"))
        .lower()
        .startswith(("pissa", "olora", "corda", "loftq", "lora_ga", "astra"))
    ):
        config.refuse("its initialisation changed the base model too; convert it to a plain LoRA with PEFT first")


def _token_ids(config: Config, module: str) -> list[int]:
    ids = config.get("trainable_token_indices")
    if isinstance(ids, dict):
        ids = next((listed for name, listed in ids.items() if module.endswith(name)), None)
    if not (isinstance(ids, list) and all(type(index) is int for index in ids)):
        config.refuse(f"trainable_token_indices does not say which rows of {module} were trained")
    return ids


def _with_rows(table: Tensor, ids: list[int], trained: Tensor, path: Path) -> Tensor:
    """Despite their name, the deltas replace the rows. New tokens may lie past the table, if they leave no gap."""
    added = {index for index in ids if index >= table.rows}
    places = np.array(ids)
    height = table.rows + len(added)
    if trained.shape != (len(ids), table.columns) or min(ids) < 0 or max(ids) >= height:
        raise InputError(f"{path}: its trained tokens do not fit the base's {table.shape}")
    grown = concatenate([table, Tensor.from_floats(np.zeros((len(added), table.columns)))]) if added else table

    def read(rows: slice) -> Floats:
        part = values(grown, rows).copy()
        inside = (rows.start <= places) & (places < rows.stop)
        part[places[inside] - rows.start] = values(trained)[inside]
        return part

    return computed(grown.shape, read)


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
