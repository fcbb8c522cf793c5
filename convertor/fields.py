"""The account of a config: each field is read, or dropped by a named rule, or stops the conversion."""

import logging
import re

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Keys

log = logging.getLogger(__name__)

# transformers obeys these in every family.
_FIXED = ("is_encoder_decoder", "add_cross_attention", "pruned_heads", "per_layer_config")
DROPPED = {
    r"_.*|.*_(version|config)|unsloth_.*|(torch_)?dtype|auto_map|model_name|tokenizer_class|is_llama_config"
    r"|label2id|id2label|problem_type|finetuning_task|task_specific_params|quantization": "it only describes the model",
    r".*(dropout|pdrop).*|initializer_range|pretraining_tp|gradient_checkpointing|router_(aux_loss_coef|jitter_noise)"
    r"|summary_.*|aux_loss_alpha|seq_aux": "it is for training",
    r"use_cache|return_dict|output_.*|torchscript|use_bfloat16|chunk_size_feed_forward|attn_implementation"
    r"|reorder_and_upcast_attn|apply_query_key_layer_scaling|attention_softmax_in_fp32|original_rope"
    r"|cache_implementation|full_attn_mod|interpolate_factor|ep_size"
    r"|mamba_ssm_dtype": "it changes how a result is computed, not the result",
    r".*_token_(id|index)|(max|min)_length|do_sample|temperature|top_[kp]|num_(beams|beam_groups|return_sequences)"
    r"|typical_p|(repetition|length)_penalty": "it is for generation",
    r"attn_logit_softcapping": "only Gemma 2 applies it",
    r"sliding_window|max_window_layers|layer_types": "the family says what becomes of its window",
    r"num_(hidden_layers|attention_heads|kv_heads|ln_in_parallel_attn)|ff_factor|n_ctx|context_length|head_dim|tie_word_embeddings"
    r"|(attention|mlp|lm_head)_bias|vocab_size_per_layer_input|mtp_use_dedicated_embeddings"
    r"|qk_head_dim": "the tensors say it",
}


def common_keys(family: Family, config: Config) -> Keys:
    for key in _FIXED:
        config.require(key, False, {}, [])
    if other := set(config.get("layer_types", ())) - set(family.layer_types):
        config.refuse(f"layer_types has {min(other)!r}, which llama.cpp does not run in this model")
    if family.is_encoder or is_causal(config):
        return {}
    if not family.sees_ahead:
        config.refuse(f"its attention is not causal, and llama.cpp runs {family.architecture} only causally")
    return {"attention.causal": False}


def is_causal(config: Config) -> bool:
    return bool(config.get("is_causal", True)) and not config.get("use_bidirectional_attention")


def settle_fields(config: Config, stated: set[str]) -> None:
    """transformers ignores a field that its class lacks. A checkpoint's own code may not."""
    has_code = any(name.startswith("AutoModel") for name in config.section("auto_map").values)
    for key in sorted(stated - config.read):
        reason = next((why for pattern, why in DROPPED.items() if re.fullmatch(pattern, key)), None)
        if reason is None and has_code and config.values.get(key):
            config.refuse(f"{key} is a field that only its own code reads; remove it if it changes nothing")
        log.debug("dropped the field %s: %s", key, reason or "transformers does not read it")
