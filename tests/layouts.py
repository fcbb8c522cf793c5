"""Publishers' layouts that transformers has no class for, made by rearranging an equivalent class's weights.

Each function takes that class's config and weights, and returns the publisher's. Those that end in `_mtp` return
the tensors of a multi-token prediction head, which transformers does not save.
"""

import re

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

_FP8_BLOCK = 48  # few of the tiny shapes are multiples of it


def renamed(weights, *rules):
    for pattern, replacement in rules:
        weights = {re.sub(pattern, replacement, name): value for name, value in weights.items()}
    return weights


def fuse_qkv(config, weights, target, join):
    for layer in range(config["num_hidden_layers"]):
        for part in ("weight", "bias"):
            names = [f"model.layers.{layer}.self_attn.{name}_proj.{part}" for name in "qkv"]
            if names[0] in weights:
                weights[f"model.layers.{layer}.{target}.{part}"] = join([weights.pop(name) for name in names])


def chatglm(config, weights):
    fuse_qkv(config, weights, "self_attention.query_key_value", torch.cat)
    weights = renamed(
        weights,
        ("self_attn.o_proj", "self_attention.dense"),
        ("gate_up_proj", "dense_h_to_4h"),
        ("down_proj", "dense_4h_to_h"),
        ("model.embed_tokens", "transformer.embedding.word_embeddings"),
        (r"model\.norm", "transformer.encoder.final_layernorm"),
        (r"model\.layers", "transformer.encoder.layers"),
        ("lm_head", "transformer.output_layer"),
    )
    return {
        "model_type": "chatglm", "architectures": ["ChatGLMModel"], "auto_map": {"AutoConfig": "code.ChatGLMConfig"},
        "add_bias_linear": False, "add_qkv_bias": True, "apply_query_key_layer_scaling": True, "rmsnorm": True,
        "apply_residual_connection_post_layernorm": False, "post_layer_norm": True, "original_rope": True,
        "multi_query_attention": True, "multi_query_group_num": config["num_key_value_heads"],
        "ffn_hidden_size": config["intermediate_size"], "hidden_size": config["hidden_size"],
        "kv_channels": config["head_dim"], "layernorm_epsilon": config["rms_norm_eps"],
        "num_attention_heads": config["num_attention_heads"], "num_layers": config["num_hidden_layers"],
        "padded_vocab_size": config["vocab_size"], "rope_ratio": config["rope_parameters"]["rope_theta"] / 1e4,
        "seq_length": 8192, "tie_word_embeddings": False,
    }, weights | {"transformer.rotary_pos_emb.inv_freq": torch.ones(4)}  # fmt: skip


def internlm(config, weights):
    del config["attention_bias"], config["rope_parameters"], config["head_dim"]
    own = {"model_type": "internlm", "architectures": ["InternLMForCausalLM"], "bias": True}
    return config | own | {"rotary": {"base": 10000, "type": "dynamic"}}, weights


def internlm2(config, weights):
    groups, width = config["num_key_value_heads"], config["hidden_size"]
    fuse_qkv(
        config,
        weights,
        "attention.wqkv",
        lambda qkv: torch.cat([w.view(groups, -1, width) for w in qkv], 1).flatten(0, 1),
    )
    weights = renamed(
        weights,
        ("self_attn.o_proj", "attention.wo"),
        *((f"mlp.{new}_proj", f"feed_forward.{old}") for new, old in (("gate", "w1"), ("down", "w2"), ("up", "w3"))),
        ("input_layernorm", "attention_norm"),
        ("post_attention_layernorm", "ffn_norm"),
        ("embed_tokens", "tok_embeddings"),
        ("lm_head", "output"),
    )
    own = {"model_type": "internlm2", "architectures": ["InternLM2ForCausalLM"], "bias": False}
    rope = {
        "rope_theta": config.pop("rope_parameters")["rope_theta"],
        "rope_scaling": {"type": "dynamic", "factor": 2.0},
    }
    return config | own | rope, weights


def refined_web(config, weights):
    return {
        "model_type": "RefinedWeb",
        "architectures": ["RWForCausalLM"],
        "alibi": False,
        "bias": False,
        "hidden_size": config["hidden_size"],
        "n_head": config["num_attention_heads"],
        "n_head_kv": config["num_kv_heads"],
        "n_layer": config["num_hidden_layers"],
        "parallel_attn": True,
        "vocab_size": config["vocab_size"],
        "bos_token_id": 1,
        "eos_token_id": 2,
        "layer_norm_epsilon": 1e-5,
    }, weights


def mxfp4(config, weights):
    """Random codes, with exponents around the weights' own size."""
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        floats = weights.pop(name)
        count, columns, rows = floats.shape
        exponent = 127 + round(float(torch.log2(floats.std() / 4)))
        shape = (count, rows, columns // 32)
        weights[name + "_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[name + "_scales"] = torch.randint(exponent - 1, exponent + 2, shape, dtype=torch.uint8)
    return config | {"quantization_config": {"quant_method": "mxfp4"}}, weights


def from_mxfp4(weights):
    names = [name.removesuffix("_blocks") for name in weights if name.endswith("_blocks")]
    return {
        name: convert_moe_packed_tensors(weights[name + "_blocks"], weights[name + "_scales"], dtype=torch.float32)
        for name in names
    }


def block_fp8(config, weights):
    for name in [name for name in weights if "_proj" in name]:
        scales = torch.rand([-(-size // _FP8_BLOCK) for size in weights[name].shape]) * 0.01 + 0.005
        weights[name] = (weights[name] / _spread(scales, weights[name].shape)).to(torch.float8_e4m3fn)
        weights[name + "_scale_inv"] = scales
    return config | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [_FP8_BLOCK] * 2}}, weights


def from_block_fp8(weights):
    return {
        name: value.float() * _spread(weights[name + "_scale_inv"], value.shape)
        for name, value in weights.items()
        if value.dtype == torch.float8_e4m3fn
    }


def _spread(scales, shape):
    return torch.kron(scales, torch.ones(_FP8_BLOCK, _FP8_BLOCK))[: shape[0], : shape[1]]


def _like_the_last_layer(config, weights, prefix):
    last = f".layers.{config.num_hidden_layers - 1}."
    return {prefix + name.split(last)[1]: _like(value) for name, value in weights.items() if last in name}


def _like(value):
    return torch.randn_like(value) * value.std() + value.mean()


def qwen_mtp(config, weights):
    width = config.hidden_size
    head = _like_the_last_layer(config, weights, "mtp.layers.0.")
    head["mtp.fc.weight"] = torch.randn(width, 2 * width) / width**0.5
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        head[f"mtp.{norm}.weight"] = 0.2 * torch.randn(width)
    return head


def deepseek_mtp(config, weights):
    width = config.hidden_size
    layer = f"model.layers.{config.num_hidden_layers}."
    head = _like_the_last_layer(config, weights, layer)
    head[layer + "eh_proj.weight"] = torch.randn(width, 2 * width) / width**0.5
    head[layer + "embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
    head[layer + "shared_head.head.weight"] = weights["lm_head.weight"].clone()
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        head[f"{layer}{norm}.weight"] = _like(weights["model.norm.weight"])
    return head
