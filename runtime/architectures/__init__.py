"""One short file for each family, which reads its keys and builds its layers from modules."""

from collections.abc import Callable
from dataclasses import dataclass

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.runtime.architectures import (
    bert,
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    llama,
    qwen,
    qwen35,
    rwkv,
)
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.network import Network


@dataclass(frozen=True)
class Architecture:
    build: Callable[[Loader], Network]
    is_encoder: bool = False
    ranks: bool = False  # a decoder that may have a head to rank with
    unknown: tuple[str, ...] = ()  # endings of the tensors or keys of variants that only llama.cpp runs


ARCHITECTURES = {
    "bert": Architecture(bert.bert, is_encoder=True),
    "chatglm": Architecture(glm.chatglm),
    "deepseek2": Architecture(deepseek.deepseek2, unknown=("attn_kv_b.weight", "attention.temperature_scale")),
    "falcon": Architecture(falcon.falcon),
    "gemma2": Architecture(gemma.gemma2),
    "gemma3": Architecture(gemma.gemma3),
    "gemma4": Architecture(gemma4.gemma4),
    "glm4": Architecture(glm.glm4),
    "gpt-oss": Architecture(gpt_oss.gpt_oss),
    "gpt2": Architecture(gpt2.gpt2),
    "granite": Architecture(llama.granite),
    "granitemoe": Architecture(llama.granite),
    "internlm2": Architecture(llama.internlm2),
    "llama": Architecture(llama.llama),
    "phi3": Architecture(llama.phi3),
    "qwen2": Architecture(qwen.qwen2),
    "qwen2moe": Architecture(qwen.qwen2moe),
    "qwen2vl": Architecture(qwen.qwen2vl),
    "qwen3": Architecture(qwen.qwen3, ranks=True),
    "qwen35": Architecture(qwen35.qwen35),
    "qwen35moe": Architecture(qwen35.qwen35),
    "qwen3moe": Architecture(qwen.qwen3moe),
    "qwen3next": Architecture(qwen35.qwen3next, unknown=("ssm_in.weight",)),
    "qwen3vl": Architecture(qwen.qwen3vl, ranks=True),
    "rwkv6": Architecture(rwkv.rwkv6),
    "smollm3": Architecture(llama.smollm3),
}


def can_run(model: Model) -> bool:
    architecture = ARCHITECTURES.get(model.architecture)
    return architecture is not None and not _unknown_part(model, architecture)


def _unknown_part(model: Model, architecture: Architecture) -> str | None:
    return next((name for name in (*model.metadata, *model.tensors) if name.endswith(architecture.unknown)), None)


def architecture_of(model: Model) -> Architecture:
    if (architecture := ARCHITECTURES.get(model.architecture)) is None:
        known = ", ".join(ARCHITECTURES)
        raise InputError(f"{model.source}: cannot run the architecture {model.architecture!r}, only {known}")
    return architecture


def network_for(model: Model, length: int = 1) -> Network:
    """For sequences of up to this length. Building it checks every tensor's name and shape."""
    architecture = architecture_of(model)
    file = Loader(model, length)
    if unknown := _unknown_part(model, architecture):
        file.refuse(f"cannot run the form of {model.architecture} that has {unknown}")
    network = architecture.build(file)
    file.finish()
    return network


def context_length(model: Model) -> int:
    return Loader(model, 1).size("context_length")


def gives_logits(model: Model) -> bool:
    """Else it is an embedder or a reranker, whose states are pooled."""
    return not (architecture_of(model).is_encoder or Loader(model, 1).is_pooled)


def is_causal(model: Model) -> bool:
    return Loader(model, 1).is_causal


def generates(model: Model) -> bool:
    return gives_logits(model) and is_causal(model)
