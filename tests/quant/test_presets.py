import numpy as np
import pytest
import torch
import transformers

import ggufsmith
from ggufsmith.core.reader import read_gguf
from ggufsmith.quant.presets import PRESETS, find_preset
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
    presets = PRESETS if name == "llama" else ["Q2_K", "Q3_K_M", "Q4_0", "Q4_K_M", "Q5_K_S", "Q6_K", "IQ4_XS"]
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
def test_the_rules_for_deep_and_sparse_models(llama_cpp, text, tmp_path, name):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(DEEP[name]).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "tokenizer.json").write_text(byte_level_json(), "utf-8")
    source = ggufsmith.convert(tmp_path / "model", tmp_path / "model.gguf").path
    presets = ["Q2_K", "Q2_K_S", "Q3_K_M", "Q3_K_L", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_0", "Q5_K_M", "IQ4_NL"]
    assert len(list(assert_same_choices(llama_cpp, source, text, tmp_path, presets))) == len(presets)


def test_rows_that_fit_no_block_are_f16(checkpoint, tmp_path):
    assert ggufsmith.quantize(checkpoint("llama-odd"), "q4_k", tmp_path / "a.gguf").tensor_types.keys() == {
        "F16",
        "F32",
    }


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(ggufsmith.InputError, match=r"Q9.*Q4_K_M"):
        find_preset("Q9")
