"""PyTorch files, FP8 weights and PEFT adapters."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import ggufsmith
from checkpoints import edit_weights, logits_of, reference_model
from ggufsmith.core.reader import read_gguf
from vocabularies import VOCAB, byte_level, edit_json

IDS = np.random.default_rng(0).integers(0, 1000, 40)


def converted_bytes(folder):
    return ggufsmith.convert(folder, folder / "out.gguf", "F32").path.read_bytes()


def as_pickle(folder):
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    torch.save({"note": "not weights"}, folder / "training_args.bin")
    return weights


def save_sharded(weights, folder):
    names = {name: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, name in enumerate(weights)}
    for shard in set(names.values()):
        torch.save({name: value for name, value in weights.items() if names[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": names}))


PICKLES = {
    "bin": lambda w, folder: torch.save(w, folder / "pytorch_model.bin"),
    "shards": save_sharded,
    "older format": lambda w, folder: torch.save(w, folder / "model.pt", _use_new_zipfile_serialization=False),
    "wrapped": lambda w, folder: torch.save(
        {"model": {"module." + n: v for n, v in w.items()}, "step": 3}, folder / "a.pth"
    ),
    "strided": lambda w, folder: torch.save(
        {n: v.t().contiguous().t().double() for n, v in w.items()}, folder / "a.bin"
    ),
}


@pytest.mark.parametrize("form", PICKLES)
def test_pytorch_files_give_the_same_gguf(copy_of, converted, form):
    PICKLES[form](as_pickle(folder := copy_of("gpt2")), folder)
    assert converted_bytes(folder) == converted("gpt2").read_bytes()


def test_a_pickle_s_code_is_not_run(copy_of):
    class Payload:
        def __reduce__(self):
            return open, (str(folder / "ran"), "w")

    torch.save(as_pickle(folder := copy_of("granite")) | {"x": Payload()}, folder / "pytorch_model.bin")
    with pytest.raises(ggufsmith.InputError, match=r"pytorch_model\.bin: .* would run code"):
        converted_bytes(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
@pytest.mark.parametrize(("suffix", "block"), [("_scale_inv", (20, 48)), ("_scale", (1, 999)), ("_scale", (999, 999))])
def test_fp8_is_decoded_with_its_scales(copy_of, dtype, suffix, block):
    folder, decoded = copy_of("granite"), {}

    def quantize(weights):
        for name in [name for name in weights if "proj" in name]:
            rows, columns = weights[name].shape
            scales = torch.rand(-(-rows // block[0]), -(-columns // block[1])) * 0.01 + 0.005
            spread = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:rows, :columns]
            weights[name] = (weights[name] / spread).to(dtype)
            weights[name + suffix] = scales.reshape(()) if scales.numel() == 1 else scales
            weights[name.replace("weight", "input_scale")] = torch.ones(())
            decoded[name] = weights[name].float() * spread

    plain = (folder / "model.safetensors").read_bytes()
    edit_weights(folder, quantize)
    settings = {"quant_method": "fp8", "weight_block_size": block if suffix == "_scale_inv" else None}
    edit_json(folder / "config.json", quantization_config=settings)
    from_fp8 = converted_bytes(folder)
    (folder / "model.safetensors").write_bytes(plain)
    edit_weights(folder, lambda weights: weights.update(decoded))
    assert from_fp8 == converted_bytes(folder)


ADAPTERS = {
    "plain": ("llama", {"target_modules": "all-linear", "rank_pattern": {"v_proj": 2}, "alpha_pattern": {"k_proj": 3}}),
    "rslora and dora": ("qwen3", {"target_modules": ["q_proj", "down_proj"], "use_rslora": True, "use_dora": True}),
    "transposed": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "tied embedding": ("llama-spm", {"target_modules": ["embed_tokens", "o_proj"]}),
    "new tokens": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged_into_its_base(checkpoint, tmp_path, kind):
    name, settings = ADAPTERS[kind]
    base = reference_model(checkpoint(name))
    if kind == "new tokens":
        base.resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for value in filter(lambda value: value.requires_grad, model.parameters()):
            value += 0.1 * torch.randn_like(value)
        expected = model(torch.tensor(IDS)[None]).logits[0].numpy()
    model.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=False)

    file = ggufsmith.convert(adapter, tmp_path / "merged.gguf").path
    assert np.abs(logits_of(read_gguf(file), IDS) - expected).max() < 1e-3 * expected.std()
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(tmp_path / "moved"))
    again = ggufsmith.convert(adapter, tmp_path / "again.gguf", adapter_base=checkpoint(name)).path
    assert again.read_bytes() == file.read_bytes()
    assert ggufsmith.verify(file, adapter, adapter_base=checkpoint(name)).passed


def test_experts_stored_one_by_one_or_fused_give_the_same_gguf(copy_of, converted):
    folder = copy_of("mixtral")
    assert any(".experts.0.w1." in name for name in load_file(folder / "model.safetensors"))
    fused = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in fused)
    edit_weights(folder, lambda weights: (weights.clear(), weights.update({n: v.clone() for n, v in fused.items()})))
    assert converted_bytes(folder) == converted("mixtral").read_bytes()


def test_a_nested_config_takes_its_defaults_from_the_class(copy_of, converted):
    path = copy_of("gemma3-vision") / "config.json"
    text, defaults = json.loads(path.read_text())["text_config"], transformers.Gemma3TextConfig().to_dict()
    edit_json(path, text_config={key: value for key, value in text.items() if value != defaults.get(key)})
    assert converted_bytes(path.parent) == converted("gemma3-vision").read_bytes()
    assert any("text only" in note for note in ggufsmith.verify(converted("gemma3-vision"), path.parent).differences)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen3-moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen2-moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("falcon-7b", {"alibi": True}, "alibi is True"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen2", {"rope_parameters": {"rope_type": "llama3"}}, "no 'llama3' rope scaling"),
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, "quantized with awq"),
        ("llama", {"quantization_config": {"load_in_4bit": True}}, "quantized with bitsandbytes"),
    ],
)
def test_what_llama_cpp_cannot_follow_is_refused_by_name(copy_of, name, change, cause):
    edit_json(copy := copy_of(name) / "config.json", **change)
    with pytest.raises(ggufsmith.InputError, match=cause):
        ggufsmith.inspect(copy.parent)


_TEXT = {"vocab_size": VOCAB, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 1}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [2, 3, 3]}}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1}
WRAPPED = {
    "llava": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _VISION | {"image_size": 32}},
    "mistral3": {"text_config": _TEXT, "vision_config": _VISION | {"head_dim": 8}},
    "qwen2_vl": {"text_config": _TEXT | _MROPE, "vision_config": {"depth": 1, "embed_dim": 16, "num_heads": 2}},
    "qwen3_vl": {"text_config": _TEXT | _MROPE | {"head_dim": 16}, "vision_config": _VISION | {"num_heads": 2}},
}


@pytest.mark.parametrize("model_type", WRAPPED)
def test_the_text_model_inside_a_multimodal_one(tmp_path, model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(WRAPPED[model_type])))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    byte_level(tmp_path)
    result = ggufsmith.verify(ggufsmith.convert(tmp_path, tmp_path / "out.gguf").path, tmp_path)
    assert (result.passed, result.checks[-1].name, result.checks[-1].status) == (True, "logits", "passed")
    assert "text only" in str(result)
