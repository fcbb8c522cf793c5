"""Tiny seeded checkpoints in publishers' layouts, with weights large enough that a mistake shows."""

import copy
import json
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file

import layouts
import rwkv6
import vocabularies
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.passes.layers import final_states, output_head
from vocabularies import VOCAB, spm


class Recipe(NamedTuple):
    model: str  # a class of transformers
    config: dict
    vocabulary: Callable = vocabularies.byte_level
    layout: Callable | None = None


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
    "gemma2": Recipe(
        "Gemma2ForCausalLM", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}, spm
    ),
    "gemma3": Recipe("Gemma3ForCausalLM", _GEMMA3 | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}, spm),
    "gemma3-vision": Recipe(
        "Gemma3ForConditionalGeneration",
        {"text_config": _GEMMA3, "vision_config": _VISION, "mm_tokens_per_image": 4},
        spm,
    ),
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
    with torch.no_grad():
        for key, value in model.named_parameters():
            if value.ndim > 1:
                value.normal_(0, (value.shape[-1] if name != "gpt2" else 256) ** -0.5)
            else:
                value.normal_(0 if key.endswith("bias") or "gemma" in name else 1, 0.2)
    model.save_pretrained(own := folder.with_name("reference") if recipe.layout else folder)
    if recipe.layout:
        save(
            folder, *recipe.layout(json.loads((own / "config.json").read_text()), load_file(own / "model.safetensors"))
        )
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
    """Set to compute as llama.cpp does: tanh GELU, and no sliding window but Gemma's."""
    if (recipe := MODELS[folder.name]).layout:
        folder = folder.with_name("reference")
    config = transformers.AutoConfig.from_pretrained(folder)
    config.update(
        {key: "gelu_pytorch_tanh" for key in ("hidden_act", "activation") if getattr(config, key, "") == "gelu"}
    )
    if config.model_type in ("mistral", "phi3"):
        config.sliding_window = None
    kind = getattr(transformers, recipe.model)
    return kind.from_pretrained(folder, config=config, dtype=torch.float32, attn_implementation="eager")


def logits_of(model, ids):
    """Ours, as (tokens, vocabulary)."""
    network = network_for(model, len(ids))
    return output_head(network.head)(final_states(network, ids[None], lambda amount: None)[0])


@torch.no_grad()
def reference_logits(folder, ids):
    if folder.name == "rwkv6":
        return rwkv6.logits(load_file(folder / "model.safetensors"), torch.tensor(ids))
    return reference_model(folder)(input_ids=torch.tensor(ids)[None]).logits[0].numpy()
