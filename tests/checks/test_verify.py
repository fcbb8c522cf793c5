from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner

import ggufsmith
import layouts
from checkpoints import MODELS
from ggufsmith.cli import main
from ggufsmith.convertor.weights.reshape import scaled
from ggufsmith.core.model import Tensor, Type
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import write_gguf
from ggufsmith.quant.tensors import floats_of
from vocabularies import TEMPLATE, edit_json

UP = "blk.0.ffn_up.weight"


@pytest.mark.parametrize("name", MODELS)
def test_every_conversion_verifies(programs, checkpoint, converted, name):
    result = ggufsmith.verify(converted(name), checkpoint(name), llama_cpp=programs)
    failed = {check.name for check in result.checks if check.status == "failed"}
    assert failed - {"quality"} == {"pairs"} if name == "bert-reranker" else not failed
    has_class = MODELS[name] and MODELS[name].layout in (None, layouts.mxfp4)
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


def test_a_gguf_file_can_be_the_source(converted, tmp_path):
    file = ggufsmith.quantize(converted("llama"), "Q5_0", tmp_path / "sound.gguf").path
    assert failures(file, converted("llama")) == {}
    faulty = planted(file, tmp_path / "faulty.gguf", lambda keys: {"llama.rope.freq_base": 5e4})
    assert "is layer 0," in failures(faulty, converted("llama"))["logits"]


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
    assert {check.name: check.status for check in checks}["logits"] == "passed"


def test_keys_that_the_user_set_are_no_faults(copy_of, tmp_path):
    edit_json((source := copy_of("granite")) / "tokenizer_config.json", chat_template=TEMPLATE)
    file = ggufsmith.quantize(source, "Q8_0", tmp_path / "first.gguf", override_kv="granite.rope.freq_base=77").path
    template = "tokenizer.chat_template={{ messages[0].content }}"
    file = ggufsmith.edit(file, tmp_path / "second.gguf", override_kv=template).path
    result = ggufsmith.verify(file, source)
    assert result.passed
    assert result.differences == ["the user set granite.rope.freq_base", "the user set tokenizer.chat_template"]
    file = ggufsmith.edit(file, tmp_path / "third.gguf", override_kv="tokenizer.ggml.eos_token_id=700").path
    assert failures(file, source).keys() == {"stop tokens"}


def test_another_converter_may_leave_defaults_unsaid(checkpoint, converted, tmp_path):
    model = read_gguf(converted("granite"))
    unsaid = ("vocab_size", "key_length", "value_length", "dimension_count", "freq_base", "add_eos_token")
    keys = {key: value for key, value in model.metadata.items() if not key.endswith(unsaid)}
    write_gguf(replace(model, metadata=keys | {"tokenizer.ggml.pre": "olmo"}), tmp_path / "other.gguf")
    assert failures(tmp_path / "other.gguf", checkpoint("granite")) == {}


def test_a_file_must_agree_on_half_of_the_top_tokens_or_keep_the_user_s_bound(converted, tmp_path):
    file = ggufsmith.quantize(converted("llama"), "TQ1_0", tmp_path / "file.gguf").path
    assert "must agree on half" in failures(file, converted("llama"))["quality"]
    verdicts = [
        CliRunner().invoke(main, ["verify", str(file), "--source", str(converted("llama")), "--max-kld", bound])
        for bound in ("9", "0.01", "nan")
    ]
    assert [verdict.exit_code for verdict in verdicts] == [0, 1, 2]


def test_llama_cpp_is_found_on_the_path_and_the_report_says_whether_it_ran(programs, converted, monkeypatch, tmp_path):
    def status(path):
        monkeypatch.setenv("PATH", str(path))
        return ggufsmith.verify(converted("granite")).checks[-1].status

    assert (status(programs), status(tmp_path)) == ("passed", "skipped")
    with pytest.raises(ggufsmith.InputError, match="has no llama-perplexity"):
        ggufsmith.verify(converted("granite"), llama_cpp=tmp_path)


def test_llama_cpp_catches_what_our_runtime_would_get_wrong(programs, converted, monkeypatch):
    monkeypatch.setattr("ggufsmith.runtime.modules.head.Head.logits", lambda head, product, states: 2 * product(states))
    check = ggufsmith.verify(converted("llama"), llama_cpp=programs).checks[-1]
    assert (check.status, "in our runtime" in check.detail) == ("failed", True)
