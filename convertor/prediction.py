"""Multi-token prediction heads, which follow a model's layers as one more block."""

from collections.abc import Iterable

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Family, Keys, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint

_LEFT_OUT = "the multi-token prediction head is left out"
_NOT_LOADED = ": llama.cpp build 9222 cannot load this architecture with one"
_NEEDS_NEWER = "with its multi-token prediction head, it needs a later llama.cpp than build 9222"


def settled(family: Family, config: Config, checkpoint: Checkpoint | None, wanted: bool | None) -> Config:
    """With `has_mtp` if the head is converted. The stored tensors say whether there is one, or else the config."""
    if family.mtp_prefix is None:
        return config
    prefix = family.mtp_prefix(config)
    is_stored = bool(config.get("claims_mtp"))
    if checkpoint:
        is_stored = any(name.startswith(prefix + family.mtp_sign) for name in checkpoint.left)
    is_kept = is_stored and (family.mtp_loads if wanted is None else wanted)
    if checkpoint and not is_kept:
        checkpoint.drop((prefix,), "it is of the multi-token prediction head")
    return config.changed({"has_mtp": is_kept, "lacks_mtp": is_stored and not is_kept})


def keys(family: Family, config: Config) -> Keys:
    if not (family.mtp_prefix and config.get("has_mtp")):
        return {}
    return {"block_count": parts.layer_count(config) + 1, "nextn_predict_layers": 1}


def differences(family: Family, config: Config) -> list[Difference]:
    if config.get("lacks_mtp"):
        return [Difference(_LEFT_OUT if family.mtp_loads else _LEFT_OUT + _NOT_LOADED)]
    return [Difference(_NEEDS_NEWER)] if config.get("has_mtp") and not family.mtp_loads else []


def head(config: Config, checkpoint: Checkpoint, prefix: str, own: Iterable[parts.Part]) -> Tensors:
    if config.get("has_mtp"):
        yield from parts.block(config, checkpoint, prefix, parts.layer_count(config), own)


def joint(projection: str, token_norm: str, state_norm: str, output_norm: str) -> parts.Part:
    """What a head has besides an ordinary layer, by the source's names."""
    norms = parts.norms(**{"nextn.enorm": token_norm, "nextn.hnorm": state_norm, "nextn.shared_head_norm": output_norm})

    def tensors(config: Config, checkpoint: Checkpoint, prefix: str) -> Tensors:
        width = config.size("hidden_size")
        yield from parts.linear(checkpoint, prefix + projection, "nextn.eh_proj", width, 2 * width)
        yield from norms(config, checkpoint, prefix)

    return tensors
