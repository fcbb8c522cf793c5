"""GLM: rope on half of each head and a fused gate and up, in ChatGLM's own layout and in transformers'."""

from dataclasses import replace
from functools import partial
from typing import Any

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Family, Tensors
from ggufsmith.convertor.vocab.settings import Dialect
from ggufsmith.convertor.weights.checkpoint import Checkpoint


def chatglm_fields(config: Config) -> dict[str, Any]:
    for key, value in (
        ("rmsnorm", True),
        ("post_layer_norm", True),
        ("add_bias_linear", False),
        ("quantization_bit", 0),
    ):
        config.require(key, value)
    config.require("apply_residual_connection_post_layernorm", False)
    return {
        "vocab_size": config.size("padded_vocab_size"),
        "intermediate_size": config.size("ffn_hidden_size"),
        "num_hidden_layers": config.size("num_layers"),
        "num_key_value_heads": config.get("multi_query_group_num") if config.get("multi_query_attention") else None,
        "head_dim": config.size("kv_channels"),
        "max_position_embeddings": config.size("seq_length"),
        "rms_norm_eps": config.real("layernorm_epsilon"),
        "rope_theta": 10000 * config.real("rope_ratio", 1),
        "partial_rotary_factor": 0.5,
    }


def fused_attention(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    (count, kv_count, size) = parts.heads(config)
    width = config.size("hidden_size")
    if not config.get("multi_query_attention"):
        config.refuse("multi_query_attention is off, as in no published ChatGLM3 or GLM-4")
    rows = (count + 2 * kv_count) * size
    layer = layer + "self_attention."
    yield from parts.linear(checkpoint, layer + "query_key_value", "attn_qkv", rows, width, config.get("add_qkv_bias"))
    yield from parts.linear(checkpoint, layer + "dense", "attn_output", width, width)


def chatglm_tensors(config: Config, checkpoint: Checkpoint) -> Tensors:
    yield from parts.embeddings(config, checkpoint, "embedding.word_embeddings.weight", "output_layer.weight")
    layer = (parts.PRE_NORMS, fused_attention, parts.mlp("dense_h_to_4h", "dense_4h_to_h"))
    yield from parts.layers(config, checkpoint, "encoder.layers", layer)
    yield "output_norm.weight", checkpoint.take("encoder.final_layernorm.weight", config.size("hidden_size"))


_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_DIALECT = Dialect(
    pre="chatglm-bpe",
    add_bos=False,
    after_pieces=("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop", *_ROLES),
    stops=("<|user|>", "<|observation|>"),
    prefixes=(("[gMASK]", "<sop>"), ("[gMASK]", "sop")),
    turns="{% for m in messages %}<|{{ m['role'] }}|>\n{{ m['content'] }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}",
)

CHATGLM = Family(
    model_type="chatglm",
    architecture="chatglm",
    classes=("ChatGLMModel", "ChatGLMForConditionalGeneration"),
    keys=partial(parts.decoder_keys, partial_rope=True, square=True),
    tensors=chatglm_tensors,
    defaults={"padded_vocab_size": 65024, "kv_channels": 128, "seq_length": 2048, "layernorm_epsilon": 1e-5},
    prefixes=("transformer.",),
    embedding="embedding.word_embeddings.weight",
    standard_fields=chatglm_fields,
    dialect=_DIALECT,
)

_LAYER = (parts.PRE_NORMS, parts.attention(output_bias=False), parts.mlp("gate_up_proj", "down_proj"))
GLM = Family(
    model_type="glm",
    architecture="chatglm",
    classes=("GlmForCausalLM", "GlmModel"),
    keys=CHATGLM.keys,
    tensors=parts.decoder(*_LAYER),
    defaults={
        **parts.LLAMA_DEFAULTS, "vocab_size": 151552, "intermediate_size": 13696, "num_hidden_layers": 40,
        "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-7,
        "attention_bias": True, "partial_rotary_factor": 0.5,
    },
    dialect=_DIALECT,
)  # fmt: skip

_POST_NORMS = parts.norms(post_attention_norm="post_self_attn_layernorm", post_ffw_norm="post_mlp_layernorm")
GLM4 = replace(
    GLM,
    model_type="glm4",
    architecture="glm4",
    classes=("Glm4ForCausalLM", "Glm4Model"),
    keys=partial(parts.decoder_keys, partial_rope=True),
    tensors=parts.decoder(*_LAYER, _POST_NORMS),
)

FAMILIES = (CHATGLM, GLM, GLM4)
