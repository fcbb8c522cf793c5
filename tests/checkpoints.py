"""Tiny seeded checkpoints in publishers' layouts, with weights large enough that a mistake shows."""

import copy
import json
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

import layouts
import rwkv6
import vocabularies
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.passes.layers import final_states
from ggufsmith.runtime.passes.logits import Output
from vocabularies import VOCAB, spm


class Recipe(NamedTuple):
    model: str  # a class of transformers
    config: dict
    vocabulary: Callable = vocabularies.byte_level
    layout: Callable | None = None
    decode: Callable | None = None  # undoes a layout that rounds, to give the reference's weights
    spreads: Mapping[str, tuple[float, float]] = {}  # mean and deviation, by the ending of a tensor's name
    additions: Callable | None = None  # tensors that the publisher stores and transformers does not load
    dtype: torch.dtype = torch.float32


_SMALL = {
    "vocab_size": VOCAB + 3,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 1,
}
_WIDE = _SMALL | {"hidden_size": 256, "intermediate_size": 256}
_TIED = {"tie_word_embeddings": True}
_GRANITE = {
    "attention_multiplier": 0.07,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_STRETCH = {"factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCH}
_LONG = {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 2, 3, 3], "long_factor": [2, 3, 5, 8, 13, 21]}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_GEMMA = _SMALL | {"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 19}
_GEMMA3 = _GEMMA | {"num_hidden_layers": 7, "rope_theta": 5e4, "rope_local_base_freq": 300.0}
_GLM = _SMALL | {"vocab_size": VOCAB + 12, "head_dim": 16, "rope_theta": 5e6, "rms_norm_eps": 1e-5}
_FALCON = {key: value for key, value in _SMALL.items() if key not in ("intermediate_size", "num_key_value_heads")}
_FALCON_40B = _FALCON | {"hidden_size": 256, "new_decoder_architecture": True, "num_kv_heads": 2}
_BERT = _FALCON | {"intermediate_size": 96, "max_position_embeddings": 130}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 32,
}

_DELTA = _SMALL | {
    "num_hidden_layers": 4,
    "full_attention_interval": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_DELTA_EXPERTS = _EXPERTS | {"shared_expert_intermediate_size": 96}
_DELTA_SPREADS = {"norm.weight": (0, 0.2), "linear_attn.norm.weight": (1, 0.2), "A_log": (-2, 1), "dt_bias": (0, 1)}
_DELTA_SPREADS |= {"conv1d.weight": (0, 1.5), "down_proj": (0, 0.05)}  # else rounding would flip heads and routers
_SECTIONS = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
_QWEN35 = _DELTA | {"rope_parameters": _SECTIONS, "mtp_num_hidden_layers": 1}
_QWEN35_MOE = {key: value for key, value in _QWEN35.items() if key != "intermediate_size"} | _DELTA_EXPERTS
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 2}
_QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4}

_GEMMA4 = _SMALL | {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 19,
    "head_dim": 32,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 5e4, "partial_rotary_factor": 0.25},
    },
}
_GEMMA4_E = _GEMMA4 | {
    "num_hidden_layers": 5,
    "layer_types": [*_GEMMA4["layer_types"], "sliding_attention", "full_attention"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": VOCAB + 3,
}
_V_FROM_K = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
_GEMMA4_MOE = _GEMMA4 | _V_FROM_K | {"hidden_size_per_layer_input": 0, "enable_moe_block": True}
_GEMMA4_MOE |= {"num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA4_SPREADS = {"layer_scalar": (0.8, 0.1), "q_norm.weight": (0.25, 0.05)}  # its scores have no other scale
_GEMMA4_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 8}
_GEMMA4_VISION |= {"num_attention_heads": 2, "num_key_value_heads": 2, "patch_size": 2, "position_embedding_size": 4}
_GEMMA4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
_GEMMA4_AUDIO |= {"subsampling_conv_channels": [8, 4]}
_UNIFIED_VISION = {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4, "output_proj_dims": 16}

_GPT_OSS = _SMALL | {"head_dim": 32, "num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": 19}
_GPT_OSS |= {"rope_parameters": {"rope_type": "yarn", "truncate": False, **_STRETCH}}
_GPT_OSS_SPREADS = {"sinks": (1, 1), "gate_up_proj": (0, 0.4), "down_proj": (0, 0.02)}  # some values reach the clamp

_LATENT = _SMALL | {
    "num_hidden_layers": 3,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "v_head_dim": 64,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 32,
    "n_routed_experts": 5,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.5,
}
_V2_YARN = {"rope_type": "yarn", "mscale": 0.707, "mscale_all_dim": 0.707, **_STRETCH}
_V2_LITE = _LATENT | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "rope_parameters": _V2_YARN}
_SIGMOID = _LATENT | {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_nextn_predict_layers": 1}
_V3 = _SIGMOID | {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
_V3 |= {"rope_parameters": _V2_YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}
_ROUTED_SPREADS = {"e_score_correction_bias": (0, 0.1), "down_proj": (0, 0.05)}  # so that a near tie matters little

DECODERS = {
    "llama": Recipe("LlamaForCausalLM", _WIDE),
    "llama-spm": Recipe("LlamaForCausalLM", _SMALL | _TIED, spm),
    "llama-biases": Recipe("LlamaForCausalLM", _SMALL | {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama-odd": Recipe(
        "LlamaForCausalLM", _SMALL | {"hidden_size": 72, "intermediate_size": 300, "num_key_value_heads": 1}
    ),
    "llama-linear": Recipe("LlamaForCausalLM", _SMALL | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama-yarn": Recipe("LlamaForCausalLM", _SMALL | {"rope_parameters": {"rope_type": "yarn", **_STRETCH}}),
    "llama3": Recipe("LlamaForCausalLM", _SMALL | {"rope_parameters": _LLAMA3}),
    "mistral": Recipe("MistralForCausalLM", _SMALL | {"sliding_window": 20}, spm),
    "mixtral": Recipe("MixtralForCausalLM", _SMALL | {"num_local_experts": 4}, spm),
    "gpt2": Recipe(
        "GPT2LMHeadModel", {"vocab_size": VOCAB, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 128}
    ),
    "granite": Recipe("GraniteForCausalLM", _SMALL | _GRANITE),
    "granitemoe": Recipe("GraniteMoeForCausalLM", _WIDE | _GRANITE | _TIED | {"num_local_experts": 5}),
    "qwen2": Recipe("Qwen2ForCausalLM", _SMALL | _TIED | {"rope_parameters": {"rope_type": "yarn", **_STRETCH}}),
    "qwen2-moe": Recipe("Qwen2MoeForCausalLM", _SMALL | _EXPERTS | {"shared_expert_intermediate_size": 160}),
    "qwen3": Recipe("Qwen3ForCausalLM", _SMALL | {"head_dim": 32}),
    "qwen3-moe": Recipe("Qwen3MoeForCausalLM", _SMALL | _EXPERTS | {"norm_topk_prob": True}),
    "qwen3.5": Recipe(
        "Qwen3_5ForConditionalGeneration",
        {"text_config": _QWEN35 | _TIED, "vision_config": _QWEN_VISION, **_TIED},
        vocabularies.qwen35,
        spreads=_DELTA_SPREADS,
        additions=layouts.qwen_mtp,
    ),
    "qwen3.5-moe": Recipe(
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _QWEN35_MOE, "vision_config": _QWEN_VISION},
        vocabularies.qwen35,
        spreads=_DELTA_SPREADS,
        additions=layouts.qwen_mtp,
    ),
    "qwen3-next": Recipe(
        "Qwen3NextForCausalLM", _DELTA | _DELTA_EXPERTS, spreads=_DELTA_SPREADS, additions=layouts.qwen_mtp
    ),
    "gemma2": Recipe(
        "Gemma2ForCausalLM", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, spm
    ),
    "gemma3": Recipe("Gemma3ForCausalLM", _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, spm),
    "gemma3-vision": Recipe(
        "Gemma3ForConditionalGeneration",
        {"text_config": _GEMMA3, "vision_config": _VISION, "mm_tokens_per_image": 4},
        spm,
    ),
    "gemma4-e": Recipe(
        "Gemma4ForConditionalGeneration",
        {"text_config": _GEMMA4_E, "vision_config": _GEMMA4_VISION, "audio_config": _GEMMA4_AUDIO},
        vocabularies.gemma4,
        spreads=_GEMMA4_SPREADS,
    ),
    "gemma4-moe": Recipe("Gemma4ForCausalLM", _GEMMA4_MOE, vocabularies.gemma4, spreads=_GEMMA4_SPREADS),
    "gemma4-unified": Recipe(
        "Gemma4UnifiedForConditionalGeneration",
        {
            "text_config": _GEMMA4 | _V_FROM_K | {"final_logit_softcapping": None},
            "vision_config": _UNIFIED_VISION,
            "audio_config": {"audio_embed_dim": 16},
        },
        vocabularies.gemma4,
        spreads=_GEMMA4_SPREADS,
    ),
    "gpt-oss": Recipe(
        "GptOssForCausalLM",
        _GPT_OSS,
        vocabularies.harmony,
        layout=layouts.mxfp4,
        decode=layouts.from_mxfp4,
        spreads=_GPT_OSS_SPREADS,
    ),
    "gpt-oss-bf16": Recipe(
        "GptOssForCausalLM", _GPT_OSS, vocabularies.harmony, spreads=_GPT_OSS_SPREADS, dtype=torch.bfloat16
    ),
    "deepseek-v2-lite": Recipe("DeepseekV2ForCausalLM", _V2_LITE, vocabularies.deepseek_v2),
    "deepseek-v3": Recipe(
        "DeepseekV3ForCausalLM", _V3, vocabularies.deepseek_v3, spreads=_ROUTED_SPREADS, additions=layouts.deepseek_mtp
    ),
    "deepseek-v3-fp8": Recipe(
        "DeepseekV3ForCausalLM",
        _V3,
        vocabularies.deepseek_v3,
        layout=layouts.block_fp8,
        decode=layouts.from_block_fp8,
        spreads=_ROUTED_SPREADS,
    ),
    "glm-4.7-flash": Recipe(
        "Glm4MoeLiteForCausalLM", _SIGMOID, vocabularies.glm47, spreads=_ROUTED_SPREADS, additions=layouts.deepseek_mtp
    ),
    "smollm3": Recipe("SmolLM3ForCausalLM", _SMALL | {"num_hidden_layers": 5, "rope_theta": 500.0}),
    "phi3": Recipe(
        "Phi3ForCausalLM",
        _SMALL
        | {
            "original_max_position_embeddings": 256,
            "partial_rotary_factor": 0.75,
            "rope_scaling": _LONG,
            "sliding_window": 20,
        },
        spm,
    ),
    "glm": Recipe("GlmForCausalLM", _GLM),
    "glm4": Recipe("Glm4ForCausalLM", _GLM),
    "chatglm3": Recipe("GlmForCausalLM", _GLM, spm, layouts.chatglm),
    "glm-4-9b": Recipe(
        "GlmForCausalLM", _GLM | {"intermediate_size": 13696}, vocabularies.tiktoken_ranks, layouts.chatglm
    ),
    "internlm": Recipe(
        "LlamaForCausalLM", _SMALL | {"attention_bias": True, "num_key_value_heads": 4}, spm, layouts.internlm
    ),
    "internlm2": Recipe("LlamaForCausalLM", _SMALL | {"rope_theta": 1e6}, vocabularies.spm_with_nul, layouts.internlm2),
    "falcon-7b": Recipe(
        "FalconForCausalLM", _FALCON | {"hidden_size": 320, "num_attention_heads": 5}, vocabularies.falcon
    ),
    "falcon-11b": Recipe("FalconForCausalLM", _FALCON_40B | {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 96}),
    "falcon-40b": Recipe("FalconForCausalLM", _FALCON_40B, vocabularies.falcon, layouts.refined_web),
    "rwkv6": None,
}
ENCODERS = {
    "bert": Recipe("BertModel", _BERT, vocabularies.wordpiece),
    "bert-reranker": Recipe("BertForSequenceClassification", _BERT | {"num_labels": 1}, vocabularies.wordpiece),
    "xlm-roberta": Recipe("XLMRobertaForMaskedLM", _BERT | {"type_vocab_size": 1}, vocabularies.unigram),
    "xlm-reranker": Recipe("XLMRobertaForSequenceClassification", _BERT | {"num_labels": 1}, vocabularies.unigram),
}
MODELS = DECODERS | ENCODERS


def build(name, folder):
    """A checkpoint in another layout keeps transformers' own beside it, as the reference."""
    torch.manual_seed(0)
    if name == "rwkv6":
        save(folder, rwkv6.CONFIG | {"vocab_size": VOCAB + 3}, rwkv6.random_weights(VOCAB + 3))
        vocabularies.world(folder)
        return folder
    recipe = MODELS[name]
    kind = getattr(transformers, recipe.model)
    model = kind(kind.config_class(**copy.deepcopy(recipe.config)))
    is_centred = kind.__name__.startswith(("Gemma2", "Gemma3"))  # their norms are stored less one
    with torch.no_grad():
        for key, value in model.named_parameters():
            if value.ndim > 1:
                value.normal_(0, (value.shape[-1] if name != "gpt2" else 256) ** -0.5)
            else:
                value.normal_(0 if key.endswith("bias") or is_centred else 1, 0.2)
        for ending, spread in recipe.spreads.items():
            for key, value in model.state_dict().items():
                if key.endswith(ending):
                    value.normal_(*spread)
    model.to(recipe.dtype).save_pretrained(own := folder.with_name("reference") if recipe.layout else folder)
    if recipe.layout:
        save(
            folder, *recipe.layout(json.loads((own / "config.json").read_text()), load_file(own / "model.safetensors"))
        )
    if recipe.decode:
        edit_weights(own, lambda weights: weights.update(recipe.decode(load_file(folder / "model.safetensors"))))
    if recipe.additions:
        edit_weights(folder, lambda weights: weights.update(recipe.additions(model.config.get_text_config(), weights)))
    recipe.vocabulary(folder)
    return folder


def save(folder, config, weights):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(weights, folder / "model.safetensors")


def edit_weights(folder, edit):
    """`edit` changes the dict of tensors in place."""
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def reference_model(folder):
    """Set to compute as llama.cpp does: tanh GELU, no window in Mistral and Phi-3, and YaRN's ramp on whole pairs."""
    if (recipe := MODELS[folder.name]).layout:
        folder = folder.with_name("reference")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update(
        {key: "gelu_pytorch_tanh" for key in ("hidden_act", "activation") if getattr(config, key, "") == "gelu"}
    )
    if config.model_type in ("mistral", "phi3"):
        config.sliding_window = None
    if config.model_type == "gpt_oss":
        config.rope_parameters["truncate"] = True
    kind = getattr(transformers, recipe.model)
    return kind.from_pretrained(folder, config=config, dtype=torch.float32, attn_implementation="eager")


def logits_of(model, ids):
    """Ours, as (tokens, vocabulary)."""
    network = network_for(model, len(ids))
    return Output(network.head)(final_states(network, ids[None], lambda amount: None)[0])


@torch.no_grad()
def reference_logits(folder, ids):
    if folder.name == "rwkv6":
        return rwkv6.logits(load_file(folder / "model.safetensors"), torch.tensor(ids)).numpy()
    return reference_model(folder)(input_ids=torch.tensor(ids)[None]).logits[0].numpy()
