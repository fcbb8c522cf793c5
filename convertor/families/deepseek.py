"""DeepSeek V2 and V3, and GLM-4.7-Flash: latent attention, and experts in groups after a few dense layers."""

from dataclasses import replace
from functools import partial
from typing import Any

from gguf import ExpertGatingFuncType

from ggufsmith.convertor import latent_attention, parts, prediction
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Family, Keys, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint


def standard_fields(config: Config) -> dict[str, Any]:
    return latent_attention.standard_fields(config) | {
        "num_local_experts": config.size("n_routed_experts"),
        "shared_size": config.size("n_shared_experts") * config.size("moe_intermediate_size"),
        "claims_mtp": bool(config.get("num_nextn_predict_layers", config.get("num_mtp_layers"))),
    }


def glm_fields(config: Config) -> dict[str, Any]:
    dense = config.get("first_k_dense_replace", 1)
    if kinds := config.get("mlp_layer_types"):
        dense = kinds.count("dense")
        if kinds != ["dense"] * dense + ["sparse"] * (parts.layer_count(config) - dense):
            config.refuse("llama.cpp needs the dense layers first, and mlp_layer_types has another pattern")
    return standard_fields(config) | {"first_k_dense_replace": dense}


def groups(config: Config) -> tuple[int, int]:
    """How many groups the experts are in, and from how many of them a token's are chosen."""
    count = config.size("n_group", 1)
    used = config.size("topk_group", 1)
    if config.get("topk_method") == "greedy" or used == count:
        count = used = 1
    size, rest = divmod(parts.expert_count(config), count)
    if rest or size < 2 or used > count or used * size < config.size("num_experts_per_tok"):
        config.refuse(f"llama.cpp cannot choose its experts from {used} of {count} groups (topk_group and n_group)")
    return count, used


def keys(config: Config, scoring: str, methods: tuple[str, ...]) -> Keys:
    config.require("scoring_func", scoring)
    config.require("topk_method", *methods)
    config.require("moe_layer_freq", 1)
    config.require("mlp_bias", False)
    keys = parts.decoder_keys(config) | latent_attention.keys(config) | parts.expert_keys(config)
    group_count, groups_used = groups(config)
    return keys | {
        "leading_dense_block_count": config.count("first_k_dense_replace"),
        "expert_feed_forward_length": config.size("moe_intermediate_size"),
        "expert_shared_count": config.size("n_shared_experts"),
        "expert_group_count": group_count,
        "expert_group_used_count": groups_used,
        "expert_gating_func": int(ExpertGatingFuncType[scoring.upper()]),
        "expert_weights_scale": config.real("routed_scaling_factor"),
        "expert_weights_norm": bool(config.get("norm_topk_prob")),
    }


def v2_keys(config: Config) -> Keys:
    config.require("norm_topk_prob", False)  # transformers ignores it, and DeepSeek's own code then skips the scale
    return keys(config, "softmax", ("greedy", "group_limited_greedy"))


def v2_differences(config: Config) -> list[Difference]:
    by_two = Difference("llama.cpp ranks a group of experts by its best two, and the source by its best one")
    return latent_attention.differences(config) + ([by_two] if groups(config)[0] > 1 else [])


def choice_bias(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    yield "exp_probs_b.bias", checkpoint.take(layer + "mlp.gate.e_score_correction_bias", parts.expert_count(config))


def mtp_layer(config: Config) -> str:
    return f"layers.{parts.layer_count(config)}."


def mtp_copies(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    """A head may store an embedding and an output matrix of its own."""
    for source, target in (("embed_tokens", "embed_tokens"), ("shared_head.head", "shared_head_head")):
        if f"{layer}{source}.weight" in checkpoint:
            shape = config.size("vocab_size"), config.size("hidden_size")
            yield from parts.linear(checkpoint, layer + source, f"nextn.{target}", *shape)


def tensors(config: Config, checkpoint: Checkpoint, router: tuple[parts.Part, ...] = ()) -> Tensors:
    dense = config.count("first_k_dense_replace")
    shared = parts.mlp(module="mlp.shared_experts", suffix="_shexp", size="shared_size")
    feed_forward = parts.when(
        "is_sparse", *router, parts.experts("moe_intermediate_size"), shared, otherwise=parts.mlp()
    )
    layer = (parts.PRE_NORMS, latent_attention.tensors, feed_forward)
    yield from parts.decoder(*layer, fields=lambda config, index: {"is_sparse": index >= dense})(config, checkpoint)
    head = (*layer, prediction.joint("eh_proj", "enorm", "hnorm", "shared_head.norm"), mtp_copies)
    yield from prediction.head(config.changed({"is_sparse": True}), checkpoint, mtp_layer(config), head)


DEEPSEEK_V2 = Family(
    model_type="deepseek_v2",
    architecture="deepseek2",
    classes=("DeepseekV2ForCausalLM", "DeepseekV2Model"),
    keys=v2_keys,
    tensors=tensors,
    defaults={
        **parts.LLAMA_DEFAULTS, **parts.LLAMA_IDS, "vocab_size": 102400, "q_lora_rank": 1536, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 1407,
        "n_routed_experts": 64, "n_shared_experts": 2, "routed_scaling_factor": 1.0, "topk_method": "greedy",
    },
    standard_fields=standard_fields,
    layer_types=("full_attention",),
    mtp_prefix=mtp_layer,
    mtp_sign="eh_proj.",
    mtp_loads=False,
    differences=v2_differences,
    sees_ahead=False,
)  # fmt: skip

DEEPSEEK_V3 = replace(
    DEEPSEEK_V2,
    model_type="deepseek_v3",
    classes=("DeepseekV3ForCausalLM", "DeepseekV3Model"),
    keys=partial(keys, scoring="sigmoid", methods=("noaux_tc",)),
    tensors=partial(tensors, router=(choice_bias,)),
    defaults={
        "vocab_size": 129280, "hidden_size": 7168, "intermediate_size": 18432, "num_hidden_layers": 61,
        "num_attention_heads": 128, "max_position_embeddings": 4096, "rms_norm_eps": 1e-6, "q_lora_rank": 1536,
        "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        "first_k_dense_replace": 3, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1,
        "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5,
        "bos_token_id": 0, "eos_token_id": 1,
    },
    differences=latent_attention.differences,
)  # fmt: skip

GLM4_MOE_LITE = replace(
    DEEPSEEK_V3,
    model_type="glm4_moe_lite",
    classes=("Glm4MoeLiteForCausalLM", "Glm4MoeLiteModel"),
    defaults={
        "vocab_size": 154880, "hidden_size": 2048, "intermediate_size": 10240, "num_hidden_layers": 47,
        "num_attention_heads": 20, "max_position_embeddings": 202752, "rms_norm_eps": 1e-5, "q_lora_rank": 768,
        "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64, "v_head_dim": 256,
        "moe_intermediate_size": 1536, "n_routed_experts": 64, "n_shared_experts": 1, "num_experts_per_tok": 4,
        "norm_topk_prob": True, "routed_scaling_factor": 1.8, "bos_token_id": 0, "eos_token_id": 1,
    },
    standard_fields=glm_fields,
)  # fmt: skip

FAMILIES = (DEEPSEEK_V2, DEEPSEEK_V3, GLM4_MOE_LITE)
