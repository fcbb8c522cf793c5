"""The forms in which Qwen3.5, Gemma 4, gpt-oss, DeepSeek and SmolLM3 are published, and those that are refused."""

import json
import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ggufsmith
import layouts
from checkpoints import edit_weights
from ggufsmith.convertor.conversion import convert_checkpoint
from ggufsmith.convertor.weights.reshape import stack, transposed, values
from ggufsmith.core.model import Tensor, Type
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.threads import slices
from ggufsmith.quant.tensors import floats_of

SLIDING = "sliding_attention"
FULL = "full_attention"
LINEAR = "linear_attention"
YARN = {"rope_type": "yarn", "factor": 4.0}


def edit_text_config(folder, without=(), **fields):
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    text.update(fields)
    for key in without:
        del text[key]
    (folder / "config.json").write_text(json.dumps(config))


def remove(weights, pattern):
    for name in [name for name in weights if re.search(pattern, name)]:
        del weights[name]


def converted_bytes(folder):
    return ggufsmith.convert(folder, folder / "out.gguf", "F32").path.read_bytes()


def notes(folder):
    return " ".join(difference.text for difference in convert_checkpoint(str(folder)).differences)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen3.5", {"layer_types": [LINEAR, FULL, FULL, LINEAR]}, "layer_types has another pattern"),
        ("qwen3.5", {"layer_types": [SLIDING, FULL] * 2}, "layer_types has 'sliding_attention'"),
        ("qwen3.5", {"linear_value_head_dim": 64}, "linear_value_head_dim is 64"),
        ("qwen3.5", {"linear_num_value_heads": 5}, "5 value heads cannot share 2"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate is False"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type is 'sigmoid'"),
        ("qwen3.5", {"attention_bias": True}, "attention_bias is True"),
        ("qwen3.5", {"rope_parameters": {"mrope_section": [1, 1, 1]}}, "mrope_section is"),
        ("qwen3-next", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3-next", {"mlp_only_layers": [1]}, "mlp_only_layers"),
        ("gemma4-e", {"num_kv_shared_layers": 1}, "just before the num_kv_shared_layers"),
        ("gemma4-e", {"num_kv_shared_layers": 9}, "just before the num_kv_shared_layers"),
        ("gemma4-e", {"per_layer_config": {"4": {"head_dim": 64}}}, "per_layer_config only where"),
        ("gemma4-moe", {"per_layer_config": {"2": {"rms_norm_eps": 1}}}, "per_layer_config only where"),
        ("gemma4-moe", {"layer_types": [FULL]}, "1 entries for 3 layers"),
        ("gemma4-moe", {"rope_parameters": {FULL: YARN}}, "full_attention: rope_type is 'yarn'"),
        ("gemma4-moe", {"rope_parameters": {SLIDING: YARN}}, "sliding_attention: rope_type is 'yarn'"),
        ("gemma4-moe", {"use_bidirectional_attention": "all"}, "not causal"),
        ("gemma4-moe", {"hidden_activation": "silu"}, "hidden_activation is 'silu'"),
        ("gpt-oss", {"swiglu_limit": 10.0}, "swiglu_limit is 10.0"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha is 1.0"),
        ("gpt-oss", {"layer_types": [FULL, FULL]}, "window in every other layer"),
        ("gpt-oss", {"intermediate_size": 64}, "gate_up_proj_blocks is .* the config implies"),
        ("deepseek-v2-lite", {"norm_topk_prob": True}, "norm_topk_prob is True"),
        ("deepseek-v2-lite", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ("deepseek-v3", {"rope_interleave": False}, "rope_interleave is False"),
        ("deepseek-v3", {"rope_parameters": YARN}, "equal mscale and mscale_all_dim"),
        ("deepseek-v3", {"rope_parameters": YARN | {"mscale": 1, "mscale_all_dim": 0.7}}, "equal mscale"),
        ("deepseek-v3", {"rope_parameters": {"rope_type": "linear", "factor": 2}}, "rope_type is 'linear'"),
        ("deepseek-v3", {"n_group": 5}, "from 2 of 5 groups"),
        ("deepseek-v3", {"n_group": 12, "topk_group": 4}, "from 4 of 12 groups"),
        ("deepseek-v3", {"num_hidden_layers": 27}, "27 layers to have no q_lora_rank"),
        ("deepseek-v3", {"num_hidden_layers": 2}, r"layers\.[23]\..* has no place"),
        ("glm-4.7-flash", {"mlp_layer_types": ["sparse", "dense", "sparse"]}, "mlp_layer_types has another"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 0, 1]}, "no_rope_layers gives another"),
        ("smollm3", {"no_rope_layers": None, "no_rope_layer_interval": 3}, "no_rope_layer_interval gives another"),
    ],
)
def test_what_llama_cpp_cannot_follow_is_refused_by_name(copy_of, name, change, cause):
    edit_text_config(folder := copy_of(name), **change)
    with pytest.raises(ggufsmith.InputError, match=cause):
        convert_checkpoint(str(folder))


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("gpt-oss", {}, "YaRN's ramp"),
        ("glm-4.7-flash", {}, "epsilon of 1e-05"),
        ("gemma4-e", {}, "the vision and audio parts"),
        ("qwen3.5", {"rope_parameters": {"mrope_section": [2, 2, 0], "partial_rotary_factor": 0.25}}, "does not turn"),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 9}, "window of 9"),
    ],
)
def test_differences_are_named(copy_of, name, change, words):
    edit_text_config(folder := copy_of(name), **change)
    assert words in notes(folder)


@pytest.mark.parametrize(
    ("method", "used", "groups"), [("greedy", 1, 1), ("group_limited_greedy", 2, 1), ("group_limited_greedy", 1, 2)]
)
def test_deepseek_v2_s_groups_count_only_where_they_limit_the_choice(copy_of, method, used, groups):
    folder = copy_of("deepseek-v2-lite")
    edit_text_config(folder, n_routed_experts=8, n_group=2, topk_group=used, topk_method=method)
    conversion = convert_checkpoint(str(folder), weights=False)
    assert conversion.model.get(".expert_group_count", int) == groups
    assert any("its best two" in difference.text for difference in conversion.differences) == (groups > 1)


def test_qwen_s_prediction_head_is_one_more_block(checkpoint, converted):
    source = load_file(checkpoint("qwen3.5") / "model.safetensors")
    tensors = read_gguf(converted("qwen3.5")).tensors
    for target, name, plus in (
        ("nextn.eh_proj", "fc", 0),
        ("nextn.enorm", "pre_fc_norm_embedding", 1),
        ("nextn.hnorm", "pre_fc_norm_hidden", 1),
        ("nextn.shared_head_norm", "norm", 1),
        ("attn_q", "layers.0.self_attn.q_proj", 0),
        ("attn_k_norm", "layers.0.self_attn.k_norm", 1),
    ):
        assert np.array_equal(floats_of(tensors[f"blk.4.{target}.weight"]), source[f"mtp.{name}.weight"] + plus)


def test_the_stored_tensors_say_whether_there_is_a_head(copy_of, converted):
    edit_text_config(folder := copy_of("qwen3.5"), mtp_num_hidden_layers=0)
    assert converted_bytes(folder) == converted("qwen3.5").read_bytes()
    edit_weights(folder, lambda weights: remove(weights, r"^mtp\.fc"))
    with pytest.raises(ggufsmith.InputError, match=r"mtp\.fc\.weight is missing"):
        converted_bytes(folder)
    edit_text_config(folder, mtp_num_hidden_layers=1)
    edit_weights(folder, lambda weights: remove(weights, r"^mtp\."))
    model = convert_checkpoint(str(folder)).model
    assert model.get(".block_count", int) == 4
    assert not any("nextn" in name for name in (*model.metadata, *model.tensors))


@pytest.mark.parametrize(("name", "head"), [("qwen3-next", r"^mtp\."), ("deepseek-v3", r"layers\.3\.")])
def test_a_head_that_llama_cpp_cannot_load_is_named_and_left_out(copy_of, converted, name, head):
    folder = copy_of(name)
    assert "prediction head is left out" in notes(folder)
    edit_weights(folder, lambda weights: remove(weights, head))
    assert "prediction head" not in notes(folder)
    assert converted_bytes(folder) == converted(name).read_bytes()


def fuse_the_trunk_s_experts(weights):
    for prefix in {name.split(".experts.")[0] for name in weights if ".experts." in name and "mtp" not in name}:
        gate, up, down = (
            torch.stack([weights.pop(f"{prefix}.experts.{e}.{part}_proj.weight") for e in range(5)])
            for part in ("gate", "up", "down")
        )
        weights[f"{prefix}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        weights[f"{prefix}.experts.down_proj"] = down


def add_unused_keys_and_values(weights):
    for part in ("k_proj", "k_norm", "v_proj"):
        name = f"model.language_model.layers.%d.self_attn.{part}.weight"
        weights[name % 3] = weights[name % 0].clone()


@pytest.mark.parametrize(
    ("name", "edit"), [("qwen3.5-moe", fuse_the_trunk_s_experts), ("gemma4-e", add_unused_keys_and_values)]
)
def test_weights_as_their_publisher_stores_them(copy_of, converted, name, edit):
    edit_weights(folder := copy_of(name), edit)
    assert converted_bytes(folder) == converted(name).read_bytes()


@pytest.mark.parametrize(
    ("name", "without", "fields"),
    [
        ("gemma4-moe", ["per_layer_config"], {"global_head_dim": 64, "num_global_key_value_heads": 1}),
        ("gemma4-e", ["per_layer_config"], {"global_head_dim": 64, "num_global_key_value_heads": None}),
        ("qwen3-next", ["layer_types"], {"full_attention_interval": 2}),
        ("glm-4.7-flash", ["mlp_layer_types"], {}),
        ("deepseek-v3", [], {"auto_map": {"AutoModel": "own.Model"}, "ep_size": 1, "seq_aux": True}),
    ],
)
def test_configs_as_their_publisher_writes_them(copy_of, converted, name, without, fields):
    edit_text_config(folder := copy_of(name), without, **fields)
    assert converted_bytes(folder) == converted(name).read_bytes()


def test_qwen_s_text_model_saved_alone(copy_of, converted):
    folder = copy_of("qwen3.5")
    transformers.Qwen3_5ForCausalLM.from_pretrained(folder).save_pretrained(folder)
    whole = read_gguf(converted("qwen3.5")).tensors
    alone = convert_checkpoint(str(folder)).model.tensors
    assert set(alone) == {name for name in whole if not name.startswith("blk.4.")}
    assert all(np.array_equal(floats_of(tensor), floats_of(whole[name])) for name, tensor in alone.items())


def test_mxfp4_is_kept_bit_for_bit(checkpoint, tmp_path):
    folder = checkpoint("gpt-oss")
    tensors = read_gguf(ggufsmith.convert(folder, tmp_path / "out.gguf").path).tensors
    decoded = layouts.from_mxfp4(load_file(folder / "model.safetensors"))
    both = decoded["model.layers.1.mlp.experts.gate_up_proj"].mT
    down = decoded["model.layers.1.mlp.experts.down_proj"].mT
    lazy = convert_checkpoint(str(folder)).model.tensors
    for part, expected in {"gate": both[:, ::2], "up": both[:, 1::2], "down": down}.items():
        name = f"blk.1.ffn_{part}_exps.weight"
        assert tensors[name].type == Type.MXFP4
        assert np.array_equal(floats_of(tensors[name]), expected)
        assert np.array_equal(lazy[name].read(slice(61, 131)), tensors[name].read_all()[61:131])


def test_mxfp4_codes_must_be_bytes(copy_of):
    name = "model.layers.0.mlp.experts.down_proj_scales"
    edit_weights(folder := copy_of("gpt-oss"), lambda weights: weights.update({name: weights[name].float()}))
    with pytest.raises(ggufsmith.InputError, match=r"model\.safetensors: .*down_proj_scales is F32 .* not bytes"):
        convert_checkpoint(str(folder))


def test_a_transposed_matrix_is_read_once_for_all_its_slices():
    matrices = np.random.default_rng(0).normal(size=(6, 8, 40)).astype(np.float32)
    reads = Counter()

    def counted(index):
        def read(rows):
            reads[index] += 1
            return matrices[index, rows].view(np.uint8)

        return Tensor((8, 40), Type.F32, read)

    experts = stack([transposed(counted(index)) for index in range(6)])
    rows = [values(experts, part) for part in slices(experts.rows, 7)]
    assert np.array_equal(np.concatenate(rows), matrices.swapaxes(1, 2).reshape(-1, 8))
    assert set(reads.values()) == {1}
