from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import ggufsmith
from checkpoints import MODELS
from ggufsmith.cli import main
from ggufsmith.convertor.weights.reshape import pair_rope_halves, scaled
from ggufsmith.core.model import Tensor, Type
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import write_gguf
from ggufsmith.quant.tensors import floats_of
from vocabularies import edit_json

UP = "blk.0.ffn_up.weight"


@pytest.mark.parametrize("name", MODELS)
def test_every_conversion_verifies(checkpoint, converted, name):
    result = ggufsmith.verify(converted(name), checkpoint(name))
    assert [check for check in result.checks if check.status == "failed"] == []
    has_class = MODELS[name] and not MODELS[name].layout
    assert {c.name: c.status for c in result.checks}["logits"] == ("passed" if has_class else "skipped")


@pytest.mark.parametrize(
    ("name", "words"),
    [("mistral", "sliding window of 20"), ("phi3", "LongRoPE"), ("falcon-7b", "tanh form"), ("bert", "token type 0")],
)
def test_differences_from_the_source_are_named(checkpoint, converted, name, words):
    assert words in str(ggufsmith.verify(converted(name), checkpoint(name)))


def planted(file, target, keys=lambda keys: {}, tensors=lambda tensors: {}):
    model = read_gguf(file)
    changed = {"metadata": model.metadata | keys(model.metadata), "tensors": model.tensors | tensors(model.tensors)}
    write_gguf(replace(model, **changed), target)
    return target


def failures(*arguments):
    return {check.name: check.detail for check in ggufsmith.verify(*arguments).checks if check.status == "failed"}


def unpermuted(tensor):
    for _ in range(5):  # the permutation of a head of 64 has order 6
        tensor = pair_rope_halves(tensor, 64)
    return tensor


FAULTS = {
    "missed permutation": (
        {"tensors": lambda t: {name: unpermuted(t[name]) for name in ("blk.1.attn_q.weight", "blk.1.attn_k.weight")}},
        {"weights": "blk.1.attn_k.weight is unlike"},
    ),
    "swapped gate and up": (
        {
            "tensors": lambda t: {
                "blk.0.ffn_up.weight": t["blk.0.ffn_gate.weight"],
                "blk.0.ffn_gate.weight": t["blk.0.ffn_up.weight"],
            }
        },
        {"weights": "blk.0.ffn_gate.weight is unlike"},
    ),
    "rope base": ({"keys": lambda k: {"llama.rope.freq_base": 5e4}}, {"logits": "is layer 0,"}),
    "pre-tokenizer": ({"keys": lambda k: {"tokenizer.ggml.pre": "smollm"}}, {"token ids": "differ"}),
    "stop token": (
        {"keys": lambda k: {"tokenizer.ggml.eot_token_id": 0}},
        {"stop tokens": "not stop on the tokens [2]"},
    ),
    "template": (
        {"keys": lambda k: {"tokenizer.chat_template": "{{ messages[0].content }}"}},
        {"chat template": "renders"},
    ),
    "template's BOS": ({"keys": lambda k: {"tokenizer.ggml.bos_token_id": 0}}, {"chat template": "renders"}),
}


@pytest.mark.parametrize("preset", ["F32", "Q4_K_M"])
@pytest.mark.parametrize("fault", FAULTS)
def test_planted_faults_are_caught_and_placed(copy_of, tmp_path, fault, preset):
    source, (edits, expected) = copy_of("llama"), FAULTS[fault]
    edit_json(source / "tokenizer_config.json", chat_template="{{ bos_token }}{{ messages[0].content }}")
    file = ggufsmith.quantize(source, preset, tmp_path / "sound.gguf").path
    if preset == "F32" and "tensors" in edits:
        expected = expected | {"logits": f"is layer {expected['weights'][4]}"}
    found = failures(planted(file, tmp_path / "faulty.gguf", **edits), source)
    assert found.keys() == expected.keys()
    assert all(expected[name] in found[name] for name in found)


def test_a_gguf_file_can_be_the_source(converted, tmp_path):
    file = ggufsmith.quantize(converted("llama"), "Q4_0", tmp_path / "sound.gguf").path
    assert failures(file, converted("llama")) == {}
    assert failures(planted(file, tmp_path / "faulty.gguf", **FAULTS["rope base"][0]), converted("llama")).keys() == {
        "logits"
    }


REFUSED = {
    "norms and biases must be F32": {
        "tensors": lambda t: {"output_norm.weight": Tensor.from_bytes((256,), Type.F16, np.zeros(512, np.uint8))}
    },
    "with the tensor extra.weight": {"tensors": lambda t: {"extra.weight": t["output_norm.weight"]}},
    "output.weight has the shape": {"tensors": lambda t: {"output.weight": t["output.weight"].select_rows(0, 10)}},
    "llama.block_count is int32": {"keys": lambda k: {"llama.block_count": np.int32(2)}},
    "occurs twice": {"keys": lambda k: {"tokenizer.ggml.tokens": ["a", *k["tokenizer.ggml.tokens"][1:]]}},
    "'made-up' is not supported": {"keys": lambda k: {"tokenizer.ggml.pre": "made-up"}},
    "Phi-3's tokens": {"keys": lambda k: {"general.name": "not phi3"}},
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_llama_cpp_refuses_fails_without_a_source(llama_cpp, converted, text, tmp_path, cause):
    file = planted(converted("llama"), tmp_path / "faulty.gguf", **REFUSED[cause])
    result = CliRunner().invoke(main, ["verify", str(file)])
    assert (result.exit_code, cause in result.stdout) == (1, True)
    with pytest.raises(AssertionError):
        llama_cpp("perplexity", "-m", file, "-f", text, "-c", 32, "--chunks", 1, "-t", 1)


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("llama-biases", lambda t: t.pop("blk.1.attn_output.bias"), "blk.1.attn_output.bias is in its source alone"),
        ("llama-biases", lambda t: t.pop("output.weight"), "output.weight is unlike"),
        ("llama3", lambda t: t.pop("rope_freqs.weight"), "rope_freqs.weight is in its source alone"),
        ("granite", lambda t: t.update({UP: scaled(Tensor.from_floats(floats_of(t[UP])), 2)}), f"{UP} is unlike"),
    ],
)
def test_a_quantized_file_s_dropped_or_rescaled_tensors_are_caught(checkpoint, tmp_path, name, edit, cause):
    model = read_gguf(ggufsmith.quantize(checkpoint(name), "Q8_0", tmp_path / "sound.gguf").path)
    edit(model.tensors)
    write_gguf(model, tmp_path / "faulty.gguf")
    assert cause in failures(tmp_path / "faulty.gguf", checkpoint(name))["weights"]


def test_a_context_so_short_that_llama_cpp_always_takes_the_long_factors(copy_of, tmp_path):
    edit_json((folder := copy_of("phi3")) / "config.json", original_max_position_embeddings=128)
    checks = ggufsmith.verify(ggufsmith.convert(folder, tmp_path / "out.gguf").path, folder).checks
    assert (checks[-1].name, checks[-1].status) == ("logits", "passed")
