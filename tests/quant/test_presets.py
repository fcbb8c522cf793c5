import itertools
import re

import numpy as np
import pytest
import torch
import transformers

import ggufsmith
from ggufsmith.core.model import Model, Tensor
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import write_gguf
from ggufsmith.quant.planning.presets import PRESETS, find_preset
from ggufsmith.quant.rounding.imatrix import Entry, Imatrix
from ggufsmith.quant.rounding.imatrix_files import write_imatrix
from ggufsmith.quant.tensors import floats_of
from vocabularies import VOCAB, byte_level_json

_NARROW = {"vocab_size": VOCAB, "hidden_size": 256, "intermediate_size": 32, "num_attention_heads": 4, "head_dim": 8}
DEEP = {
    "grouped": transformers.LlamaConfig(**_NARROW, num_hidden_layers=17, num_key_value_heads=1),
    "70B": transformers.LlamaConfig(**_NARROW, num_hidden_layers=80, num_key_value_heads=2),
    "falcon": transformers.FalconConfig(
        vocab_size=VOCAB, hidden_size=256, num_attention_heads=4, num_hidden_layers=16, ffn_hidden_size=256
    ),
    "8 experts": transformers.GraniteMoeConfig(**_NARROW | {"intermediate_size": 32}, num_hidden_layers=3),
}


def assert_same_choices(llama_cpp, source, text, folder, presets):
    imatrix = ggufsmith.imatrix(source, folder / "imatrix.gguf", text, chunks=2, context=64).path
    for preset in presets:
        llama_cpp("quantize", "--imatrix", imatrix, source, folder / "theirs.gguf", preset, 2)
        ggufsmith.quantize(source, preset, folder / "ours.gguf", imatrix=imatrix)
        theirs, ours = read_gguf(folder / "theirs.gguf"), read_gguf(folder / "ours.gguf")
        assert {n: t.type for n, t in ours.tensors.items()} == {n: t.type for n, t in theirs.tensors.items()}, preset
        assert (
            ours.metadata.keys() ^ theirs.metadata.keys() == {"ggufsmith.effort"}
            or not PRESETS[preset].uses_calibration
        )
        assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
        yield read_gguf(source), read_gguf(imatrix), ours, theirs


@pytest.mark.parametrize(
    "name", ["llama", "llama-spm", "gpt2", "granitemoe", "falcon-7b", "qwen2-moe", "rwkv6", "bert-reranker"]
)
def test_types_are_llama_quantize_s_and_the_weighted_error_is_no_larger(llama_cpp, converted, text, tmp_path, name):
    slow = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ3_M")  # in llama-quantize
    presets = (
        PRESETS.keys() - slow if name == "llama" else ["Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_S", "Q6_K", "IQ4_XS"]
    )
    for source, imatrix, *files in assert_same_choices(llama_cpp, converted(name), text, tmp_path, presets):
        ours, theirs = (
            sum(
                np.sum((floats_of(t) - floats_of(source.tensors[n])) ** 2 * floats_of(sums)[..., None, :])
                for n, t in file.tensors.items()
                if (sums := imatrix.tensors.get(n + ".in_sum2"))
            )
            for file in files
        )
        assert ours <= 1.02 * theirs


@pytest.mark.parametrize("name", DEEP)
def test_the_rules_for_deep_and_sparse_models(llama_cpp, tmp_path, name):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(DEEP[name]).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "tokenizer.json").write_text(byte_level_json(), "utf-8")
    source = ggufsmith.convert(tmp_path / "model", tmp_path / "model.gguf").path
    assert_same_plans(llama_cpp, source, tmp_path)


def dry_run_types(llama_cpp, source, preset, *options):
    """llama-quantize's plan, which takes it no time."""
    output = llama_cpp("quantize", "--dry-run", *options, source, preset)
    lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+),.*?(?:\((\w+)\))?\s*$", output, re.MULTILINE)
    return {name: (new or old).upper() for name, old, new in lines}


def uniform_imatrix(source, path):
    matrices = {n: t for n, t in read_gguf(source).tensors.items() if t.rows > 1}
    entries = {n: Entry(np.ones((t.matrices, t.columns), "f"), np.ones(t.matrices, "f")) for n, t in matrices.items()}
    write_imatrix(Imatrix(entries, ["text"], 1, 1), path)
    return path


def assert_same_plans(llama_cpp, source, folder, presets=PRESETS):
    imatrix = uniform_imatrix(source, folder / "uniform.gguf")
    for preset in presets:
        plan = ggufsmith.quantize(source, preset, imatrix=imatrix, dry_run=True)
        assert {t.name: t.type for t in plan.tensors} == dry_run_types(
            llama_cpp, source, preset, "--imatrix", imatrix
        ), preset


_SQUARE, _SIZES = (32, 256), {"context_length": 64, "embedding_length": 256, "feed_forward_length": 256}
_HEADS = {"attention.head_count": 4, "attention.head_count_kv": 1, "attention.layer_norm_rms_epsilon": 1e-5}
FOREIGN = {
    "mamba": (
        {"attention.head_count": 0, "attention.layer_norm_rms_epsilon": 1e-5, "ssm.conv_kernel": 4}
        | {"ssm.inner_size": 512, "ssm.state_size": 16, "ssm.time_step_rank": 32},
        ["blk"],
        {"ssm_in.weight": _SQUARE, "ssm_conv1d.weight": (512, 4), "ssm_dt.weight": (512, 32), "ssm_a": (512, 16)},
    ),
    "deepseek2": (
        _HEADS
        | {"leading_dense_block_count": 0, "attention.q_lora_rank": 256, "attention.kv_lora_rank": 256}
        | {"expert_feed_forward_length": 32, "expert_shared_count": 1, "expert_count": 4, "expert_used_count": 2}
        | {"expert_weights_scale": 1.0},
        ["blk"],
        {f"{name}.weight": _SQUARE for name in ("attn_q_a", "attn_q_b", "attn_kv_b", "attn_output", "ffn_down_shexp")}
        | {"ffn_gate_inp.weight": (4, 256), "ffn_up_exps.weight": (4, *_SQUARE), "ffn_down_exps.weight": (4, *_SQUARE)},
    ),
    "t5": (
        _HEADS | {"attention.relative_buckets_count": 32},
        ["enc.blk", "dec.blk"],
        {f"{name}.weight": _SQUARE for name in ("attn_q", "attn_k", "attn_v", "attn_o", "ffn_up", "ffn_down")}
        | {"attn_rel_b.weight": (32, 4), "attn_norm.weight": (256,)},
    ),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_an_architecture_that_we_cannot_run(llama_cpp, tmp_path, name):
    (keys, stacks, layer), rng, source = FOREIGN[name], np.random.default_rng(0), tmp_path / "source.gguf"
    shapes = {f"{s}.{i}.{key}": shape for s, i, (key, shape) in itertools.product(stacks, range(9), layer.items())}
    tensors = {
        n: Tensor.from_floats(rng.standard_normal(s)) for n, s in (shapes | {"token_embd.weight": _SQUARE}).items()
    }
    metadata = {f"{name}.{key}": value for key, value in (_SIZES | keys | {"block_count": 9}).items()}
    write_gguf(Model({"general.architecture": name, **metadata}, tensors), source)
    assert_same_plans(llama_cpp, source, tmp_path)

    llama_cpp("quantize", source, tmp_path / "theirs.gguf", "Q8_0")
    shard = ggufsmith.quantize(source, "Q8_0", tmp_path / "ours.gguf", split_max_size="100kB").path
    edited = ggufsmith.edit(shard, tmp_path / "edited.gguf", override_kv="general.name=Mine").path
    ours, theirs = read_gguf(edited), read_gguf(tmp_path / "theirs.gguf")
    assert all(np.array_equal(t.read_all(), theirs.tensors[n].read_all()) for n, t in ours.tensors.items())
    assert ggufsmith.inspect(edited).metadata["general.name"] == "Mine"
    with pytest.raises(ggufsmith.InputError, match=f"needs an imatrix, and ggufsmith cannot run {name}"):
        ggufsmith.quantize(source, "IQ2_M", tmp_path / "tiny.gguf")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (["--pure"], {"pure": True}),
        (["--leave-output-tensor"], {"leave_output_tensor": True}),
        (["--output-tensor-type", "q8_0"], {"output_tensor_type": "q8_0"}),
        (["--token-embedding-type", "q5_1"], {"token_embedding_type": "Q5_1"}),
        (["--tensor-type", r"0\.ffn_down=q2_k"], {"tensor_type": r"0\.ffn_down=q2_k"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_llama_quantize_s_options(llama_cpp, converted, name, theirs, ours):
    plan = ggufsmith.quantize(converted(name), "Q4_K_M", dry_run=True, **ours)
    assert {t.name: t.type for t in plan.tensors} == dry_run_types(llama_cpp, converted(name), "Q4_K_M", *theirs)


def test_rows_that_fit_no_block_are_f16(checkpoint, tmp_path):
    assert ggufsmith.quantize(checkpoint("llama-odd"), "q4_k", tmp_path / "a.gguf").tensor_types.keys() == {
        "F16",
        "F32",
    }


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ggufsmith.InputError, match=r"Q9.*Q4_K_M"):
        find_preset("Q9")
