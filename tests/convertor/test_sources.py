"""PyTorch files, FP8 weights and PEFT adapters."""

import json
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

import ggufsmith
from checkpoints import edit_weights, logits_of, reference_model
from ggufsmith.convertor.families import FAMILIES
from ggufsmith.convertor.fields import common_keys, settle_fields
from ggufsmith.convertor.recognition import recognise
from ggufsmith.core.reader import read_gguf
from vocabularies import TEMPLATE, VOCAB, byte_level, edit_json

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
    "trained tokens": ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [28, 504, 17]}),
    "tied tokens": ("llama-spm", {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [636]}}),
    "new tokens, trained": ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [VOCAB + 5, 636]}),
    "new tokens, tied": ("llama-spm", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "new tokens": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]}),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_merged_into_its_base(checkpoint, tmp_path, kind):
    name, settings = ADAPTERS[kind]
    base = reference_model(checkpoint(name))
    if kind.startswith("new tokens"):
        base.resize_token_embeddings(VOCAB + 8, mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    torch.manual_seed(0)
    with torch.no_grad():
        for value in filter(lambda value: value.requires_grad, model.parameters()):
            value += 0.1 * torch.randn_like(value)
        expected = model(torch.tensor(IDS)[None]).logits[0].numpy()
    model.save_pretrained(adapter := tmp_path / "adapter", save_embedding_layers=kind.startswith("new tokens"))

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
        ("llama", {"rope_theta": 5e5}, "rope_theta is 500000.0, and 10000.0"),
        ("llama-linear", {"rope_scaling": {"type": "yarn", "factor": 2.0}}, "rope_scaling disagree"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 1}}}, "per_layer_config"),
        ("llama", {"layer_types": ["full_attention", "chunked_attention"]}, "chunked_attention"),
        ("llama", {"auto_map": {"AutoModel": "own.Model"}, "scale_emb": 12}, "scale_emb is a field that only its own"),
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gemma3", {"use_bidirectional_attention": True}, "not causal"),
        ("rwkv6", {"is_causal": False}, "not causal"),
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
    "qwen2_5_vl": {"text_config": _TEXT | _MROPE, "vision_config": _VISION | {"num_heads": 2}},
    "qwen3_vl": {
        "text_config": _TEXT | _MROPE | {"head_dim": 16},
        "vision_config": _VISION | {"num_heads": 2, "deepstack_visual_indexes": [0]},
    },
}


@pytest.mark.parametrize("model_type", WRAPPED)
def test_the_text_model_inside_a_multimodal_one(programs, tmp_path, model_type):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(WRAPPED[model_type])))
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    byte_level(tmp_path)
    file = ggufsmith.convert(tmp_path, tmp_path / "out.gguf").path
    result = ggufsmith.verify(file, tmp_path, llama_cpp=programs)
    assert [check.name for check in result.checks if check.status != "passed"] == ["chat template"]
    assert "text only" in str(result)
    if architecture := {"qwen2_vl": "qwen2vl", "qwen2_5_vl": "qwen2vl", "qwen3_vl": "qwen3vl"}.get(model_type):
        assert ggufsmith.inspect(file).metadata[f"{architecture}.rope.dimension_sections"] == [2, 3, 3, 0]


def test_an_adapter_s_folder_lies_over_its_base(checkpoint, tmp_path):
    peft.get_peft_model(reference_model(checkpoint("llama")), peft.LoraConfig(r=2)).save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    edit_json(tmp_path / "tokenizer_config.json", eos_token="<|turn|>")
    shutil.copy(checkpoint("llama") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=4096)
    keys = ggufsmith.inspect(tmp_path).metadata
    assert (keys["tokenizer.chat_template"], keys["tokenizer.ggml.eos_token_id"]) == (TEMPLATE, 2)
    assert (keys["tokenizer.ggml.bos_token_id"], keys["llama.context_length"]) == (1, 4096)
    torch.save({}, tmp_path / "non_lora_trainables.bin")
    with pytest.raises(ggufsmith.InputError, match=r"non_lora_trainables\.bin: weights beside the adapter's"):
        ggufsmith.inspect(tmp_path)


@pytest.mark.parametrize(
    "stale",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization_config": {"quant_method": "awq"}},
        {"vocab_size": 32000},
        {"a_trainer_s_note": 3},
    ],
    ids=str,
)
def test_what_is_stored_counts_and_not_a_stale_label(copy_of, converted, stale):
    edit_json((folder := copy_of("granite")) / "config.json", **stale)
    assert converted_bytes(folder) == converted("granite").read_bytes()
    assert {c.name: c.status for c in ggufsmith.verify(converted("granite"), folder).checks}["logits"] == "passed"


@pytest.mark.parametrize(
    ("name", "label", "cause"),
    [
        ("qweight", {"quant_method": "awq"}, "quantized with awq, as layers.0.mlp.up_proj.qweight shows"),
        ("weight", {"load_in_4bit": True}, "quantized with bitsandbytes"),
        ("qweight", None, "already quantized, as"),
    ],
)
def test_weights_that_are_quantized_are_refused(copy_of, name, label, cause):
    packed = {f"model.layers.0.mlp.up_proj.{name}": torch.zeros(4, 4, dtype=torch.uint8)}
    edit_weights(folder := copy_of("granite"), lambda weights: weights.update(packed))
    edit_json(folder / "config.json", quantization_config=label)
    with pytest.raises(ggufsmith.InputError, match=cause):
        ggufsmith.inspect(folder)


def test_older_rope_scaling_added_to_a_newer_config_keeps_its_base(copy_of):
    path, yarn = copy_of("qwen3") / "config.json", {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    edit_json(path, rope_parameters={"rope_type": "default", "rope_theta": 1e6}, rope_scaling=yarn)
    file = ggufsmith.convert(path.parent, path.with_name("out.gguf")).path
    keys = ggufsmith.inspect(file).metadata
    assert (keys["qwen3.rope.freq_base"], keys["qwen3.rope.scaling.type"]) == (1e6, "yarn")
    assert {c.name: c.status for c in ggufsmith.verify(file, path.parent).checks}["logits"] == "passed"


@pytest.mark.parametrize("field", [{"is_causal": False}, {"use_bidirectional_attention": True}], ids=str)
def test_attention_that_is_not_causal(programs, copy_of, field):
    edit_json((folder := copy_of("llama-spm")) / "config.json", **field)
    file = ggufsmith.convert(folder, folder / "out.gguf").path
    assert ggufsmith.inspect(file).metadata["llama.attention.causal"] is False
    assert {check.status for check in ggufsmith.verify(file, folder, llama_cpp=programs).checks} == {"passed"}


@pytest.mark.parametrize("model_type", sorted(FAMILIES.keys() & transformers.CONFIG_MAPPING.keys()))
def test_every_field_of_transformers_classes_is_read_or_dropped_by_a_rule(tmp_path, caplog, model_type):
    settings = {"qwen3_moe": {"norm_topk_prob": True}, "deepseek_v2": {"num_experts_per_tok": 6}}.get(model_type, {})
    transformers.AutoConfig.for_model(model_type, **settings).save_pretrained(tmp_path)
    found = recognise(tmp_path)
    common_keys(found.family, found.config)
    found.family.keys(found.config)
    found.family.differences(found.config)
    found.config.read.update(["vocab_size", "query_pre_attn_scalar"])  # with the tensors
    with caplog.at_level("DEBUG"):
        settle_fields(found.config, found.stated)
    assert "does not read it" not in caplog.text


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin", "tokenizer.json", "tokenizer.model"])
def test_a_git_lfs_pointer_is_named(copy_of, name):
    folder = copy_of("llama-spm")
    if name.endswith(".bin"):
        (folder / "model.safetensors").unlink()
    (folder / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
    for source in (folder, folder / name):
        with pytest.raises(ggufsmith.InputError, match=f"{name}: a Git LFS pointer"):
            ggufsmith.inspect(source)


@pytest.mark.parametrize("path", ["/secret/run", "~/secret/run", "../secret", r"C:\secret\run", "out/secret/run-5"])
def test_local_paths_in_a_card_stay_out_of_the_file(copy_of, path):
    front = {"base_model": [path, "org/Base"], "datasets": [path, "secret/notes.jsonl"], "license": "mit"}
    if not path.startswith("out"):
        front |= {"tags": [f"base_model:adapter:{path}", "lora"], "license_link": path, "model_name": path}
    ((folder := copy_of("granite")) / "README.md").write_text(f"---\n{yaml.safe_dump(front)}---\n")
    keys = ggufsmith.inspect(folder).metadata
    assert "secret" not in str(keys).lower()
    assert (keys["general.license"], keys["general.base_model.0.repo_url"]) == (
        "mit",
        "https://huggingface.co/org/Base",
    )
