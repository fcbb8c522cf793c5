"""The gated delta net of Qwen3-Next and Qwen3.5, in which several value heads share each key head."""

from typing import NamedTuple

import numpy as np

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Keys, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint
from ggufsmith.convertor.weights.reshape import computed, concatenate, pick_columns, reshaped, ungroup, values
from ggufsmith.core.model import Tensor


class _Heads(NamedTuple):
    keys: int
    values: int
    size: int

    @property
    def key_width(self) -> int:
        return self.keys * self.size

    @property
    def value_width(self) -> int:
        return self.values * self.size

    @property
    def channels(self) -> int:
        """Of the convolution: queries, keys, then values."""
        return 2 * self.key_width + self.value_width


def _heads(config: Config) -> _Heads:
    size = config.size("linear_key_head_dim")
    config.require("linear_value_head_dim", size)
    heads = _Heads(config.size("linear_num_key_heads"), config.size("linear_num_value_heads"), size)
    if heads.values % heads.keys:
        config.refuse(f"{heads.values} value heads cannot share {heads.keys} key heads")
    return heads


def keys(config: Config) -> Keys:
    config.require("output_gate_type", "swish", "silu")
    heads = _heads(config)
    return {
        "ssm.conv_kernel": config.size("linear_conv_kernel_dim"),
        "ssm.state_size": heads.size,
        "ssm.group_count": heads.keys,
        "ssm.time_step_rank": heads.values,
        "ssm.inner_size": heads.value_width,
    }


def grouped(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    """Qwen3-Next's, whose projection holds each key head's query, key, values and gates together."""
    heads = _heads(config)
    width = config.size("hidden_size")
    layer += "linear_attn."
    fused = checkpoint.take(layer + "in_proj_qkvz.weight", heads.channels + heads.value_width, width)
    share = heads.value_width // heads.keys
    q, k, v, z = ungroup(fused, heads.size, heads.size, share, share)
    yield "attn_qkv.weight", concatenate(q + k + v)
    yield "attn_gate.weight", concatenate(z)
    yield from parts.linear(checkpoint, layer + "in_proj_ba", "ssm_ba", 2 * heads.values, width)
    yield from _recurrence(config, checkpoint, layer).items()


def tiled(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    """Qwen3.5's. The source keeps a key head's value heads together, and llama.cpp gives each key head one in turn."""
    heads = _heads(config)
    layer += "linear_attn."
    found = {
        f"{target}.weight": checkpoint.take(f"{layer}in_proj_{source}.weight", rows, config.size("hidden_size"))
        for source, target, rows in (
            ("qkv", "attn_qkv", heads.channels),
            ("z", "attn_gate", heads.value_width),
            ("b", "ssm_beta", heads.values),
            ("a", "ssm_alpha", heads.values),
        )
    } | _recurrence(config, checkpoint, layer)
    order = np.arange(heads.values).reshape(heads.keys, -1).T.ravel()

    for name in ("attn_qkv.weight", "ssm_conv1d.weight", "attn_gate.weight", "ssm_beta.weight", "ssm_alpha.weight"):
        tensor = found[name]
        first = 2 * heads.key_width if tensor.rows == heads.channels else 0  # of the value heads' rows
        size = (tensor.rows - first) // heads.values
        pieces = [tensor.select_rows(first + head * size, size) for head in order.tolist()]
        found[name] = concatenate([tensor.select_rows(0, first), *pieces])
    for name in ("ssm_a", "ssm_dt.bias", "ssm_out.weight"):
        columns = np.arange(found[name].columns).reshape(heads.values, -1)
        found[name] = pick_columns(found[name], columns[order].ravel())
    yield from found.items()


def _recurrence(config: Config, checkpoint: Checkpoint, layer: str) -> dict[str, Tensor]:
    """All that follows the input projections."""
    heads = _heads(config)
    taps = config.size("linear_conv_kernel_dim")
    kernel = checkpoint.take(layer + "conv1d.weight", heads.channels, 1, taps)
    log_decay = checkpoint.take(layer + "A_log", heads.values)
    return {
        "ssm_conv1d.weight": reshaped(kernel, heads.channels, taps),
        "ssm_a": computed(log_decay.shape, lambda rows: -np.exp(values(log_decay, rows))),
        "ssm_dt.bias": checkpoint.take(layer + "dt_bias", heads.values),
        "ssm_norm.weight": checkpoint.take(layer + "norm.weight", heads.size),
        "ssm_out.weight": checkpoint.take(layer + "out_proj.weight", config.size("hidden_size"), heads.value_width),
    }
