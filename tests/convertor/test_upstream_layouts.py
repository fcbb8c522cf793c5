"""The keys and tensor names that llama.cpp's converter (August 2026) writes for the same checkpoints."""

from typing import NamedTuple

import pytest

from ggufsmith.convertor.conversion import convert_checkpoint


class Layout(NamedTuple):
    architecture: str
    keys: str
    model: str  # the tensors outside the blocks. A name without its ending is a weight.
    blocks: list[str]
    more_keys: str = "vocab_size"  # that it leaves to llama.cpp's defaults, and we state


_KEYS = """block_count context_length embedding_length rope.freq_base attention.head_count attention.head_count_kv
    attention.layer_norm_rms_epsilon """
_HEAD_KEYS = _KEYS + "attention.key_length attention.value_length "
_EXPERT_KEYS = "expert_count expert_used_count expert_feed_forward_length "
_YARN_KEYS = "rope.scaling.type rope.scaling.factor rope.scaling.original_context_length "
_TIED = "token_embd output_norm "
_UNTIED = _TIED + "output "
_ATTENTION = "attn_q attn_k attn_v attn_output "
_MLP = "ffn_gate ffn_up ffn_down "
_EXPERTS = "ffn_gate_inp ffn_gate_exps ffn_up_exps ffn_down_exps "
_SHARED = _EXPERTS + "ffn_gate_shexp ffn_up_shexp ffn_down_shexp "

_DELTA_KEYS = f"""{_HEAD_KEYS} rope.dimension_count full_attention_interval
    ssm.conv_kernel ssm.group_count ssm.inner_size ssm.state_size ssm.time_step_rank """
_QWEN35_KEYS = _DELTA_KEYS + "rope.dimension_sections nextn_predict_layers "
_QWEN_EXPERT_KEYS = _EXPERT_KEYS + "expert_shared_feed_forward_length "
_DELTA = "attn_norm post_attention_norm attn_qkv attn_gate ssm_conv1d ssm_a ssm_dt.bias ssm_norm ssm_out "
_GATED = _ATTENTION + "attn_norm post_attention_norm attn_q_norm attn_k_norm "
_NEXTN = "nextn.eh_proj nextn.enorm nextn.hnorm nextn.shared_head_norm "
_QWEN35 = [_DELTA + "ssm_alpha ssm_beta ", _GATED] * 2 + [_GATED + _NEXTN]
_QWEN_EXPERTS = _SHARED + "ffn_gate_inp_shexp"

_GEMMA_KEYS = f"""{_HEAD_KEYS} feed_forward_length embedding_length_per_layer_input attention.key_length_swa
    attention.value_length_swa attention.shared_kv_layers attention.sliding_window attention.sliding_window_pattern
    rope.dimension_count rope.dimension_count_swa rope.freq_base_swa """
_GEMMA = (
    f"{_MLP} attn_norm attn_q attn_q_norm attn_output post_attention_norm ffn_norm post_ffw_norm layer_output_scale "
)
_OWN_K = "attn_k attn_k_norm "
_OWN_KV = _OWN_K + "attn_v "
_GEMMA_EXPERTS = """ffn_gate_inp ffn_gate_inp.scale ffn_gate_up_exps ffn_down_exps ffn_down_exps.scale
    pre_ffw_norm_2 post_ffw_norm_1 post_ffw_norm_2"""

_BIASES = " ".join(f"{name}.bias" for name in (_ATTENTION + _EXPERTS).split())
_GPT_OSS = Layout(
    "gpt-oss",
    _HEAD_KEYS + _EXPERT_KEYS + _YARN_KEYS + "feed_forward_length attention.sliding_window",
    _UNTIED,
    [f"{_ATTENTION} {_EXPERTS} {_BIASES} attn_norm post_attention_norm attn_sinks"] * 2,
    "vocab_size rope.dimension_count",
)

_LATENT_KEYS = f"""{_HEAD_KEYS} {_EXPERT_KEYS} vocab_size feed_forward_length rope.dimension_count
    attention.kv_lora_rank attention.key_length_mla attention.value_length_mla leading_dense_block_count
    expert_group_count expert_group_used_count expert_shared_count expert_weights_scale """
_LATENT_YARN_KEYS = _YARN_KEYS + "rope.scaling.yarn_log_multiplier "
_V3_KEYS = "attention.q_lora_rank expert_gating_func expert_weights_norm "
_LATENT = "attn_norm ffn_norm attn_kv_a_mqa attn_kv_a_norm attn_k_b attn_v_b attn_output "
_LOW_RANK = _LATENT + "attn_q_a attn_q_a_norm attn_q_b "
_V3 = [_LOW_RANK + _MLP] + [_LOW_RANK + _SHARED + "exp_probs_b.bias"] * 2

# Qwen3-Next and GLM-4.7-Flash are listed without their prediction heads, which build 9222 does not load.
LAYOUTS = {
    "qwen3.5": Layout("qwen35", _QWEN35_KEYS + "feed_forward_length", _TIED, [mixer + _MLP for mixer in _QWEN35]),
    "qwen3.5-moe": Layout(
        "qwen35moe", _QWEN35_KEYS + _QWEN_EXPERT_KEYS, _UNTIED, [mixer + _QWEN_EXPERTS for mixer in _QWEN35]
    ),
    "qwen3-next": Layout(
        "qwen3next",
        _DELTA_KEYS + _QWEN_EXPERT_KEYS + "feed_forward_length",
        _UNTIED,
        [_DELTA + "ssm_ba " + _QWEN_EXPERTS, _GATED + _QWEN_EXPERTS] * 2,
    ),
    "gemma4-e": Layout(
        "gemma4",
        _GEMMA_KEYS + "final_logit_softcapping",
        _TIED + "rope_freqs per_layer_token_embd per_layer_model_proj per_layer_proj_norm",
        [_GEMMA + own + "inp_gate proj post_norm" for own in (_OWN_KV, _OWN_KV, _OWN_KV, "", "")],
    ),
    "gemma4-moe": Layout(
        "gemma4",
        _GEMMA_KEYS + _EXPERT_KEYS + "final_logit_softcapping",
        _TIED + "rope_freqs",
        [_GEMMA + own + _GEMMA_EXPERTS for own in (_OWN_KV, _OWN_KV, _OWN_K)],
    ),
    "gemma4-unified": Layout(
        "gemma4",
        _GEMMA_KEYS,
        _TIED + "rope_freqs",
        [_GEMMA + own for own in (_OWN_KV, _OWN_KV, _OWN_K)],
        "vocab_size final_logit_softcapping",
    ),
    "gpt-oss": _GPT_OSS,
    "gpt-oss-bf16": _GPT_OSS,
    "deepseek-v2-lite": Layout(
        "deepseek2",
        _LATENT_KEYS + _LATENT_YARN_KEYS,
        _UNTIED,
        [_LATENT + "attn_q " + feed_forward for feed_forward in (_MLP, _SHARED, _SHARED)],
        _V3_KEYS,
    ),
    "deepseek-v3": Layout("deepseek2", _LATENT_KEYS + _LATENT_YARN_KEYS + _V3_KEYS, _UNTIED, _V3, ""),
    "glm-4.7-flash": Layout("deepseek2", _LATENT_KEYS + _V3_KEYS, _UNTIED, _V3, ""),
    "smollm3": Layout(
        "smollm3",
        _KEYS + "feed_forward_length rope.dimension_count vocab_size",
        _TIED,
        [_ATTENTION + _MLP + "attn_norm ffn_norm"] * 5,
        "attention.key_length attention.value_length",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_keys_and_tensor_names(checkpoint, name):
    layout = LAYOUTS[name]
    model = convert_checkpoint(str(checkpoint(name))).model
    keys = {key for key in model.metadata if not key.startswith(("general.", "tokenizer."))}
    assert keys == {f"{layout.architecture}.{key}" for key in f"{layout.keys} {layout.more_keys}".split()}
    names = layout.model.split()
    names += [f"blk.{index}.{part}" for index, block in enumerate(layout.blocks) for part in block.split()]
    assert set(model.tensors) == {n if n.endswith((".bias", ".scale", ".ssm_a")) else f"{n}.weight" for n in names}
    assert model.get(".block_count", int) == len(layout.blocks)
