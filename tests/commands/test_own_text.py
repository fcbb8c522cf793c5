"""Calibration text that the model writes."""

from dataclasses import replace

import pytest

import ggufsmith
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.core.writer import write_gguf
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.publishing.stored import read_report
from ggufsmith.quant.rounding.imatrix_files import read_imatrix
from ggufsmith.source import calibration_chunks
from ggufsmith.tuning import own_text
from ggufsmith.tuning.own_text import own_tokens, write_text
from vocabularies import TEMPLATE

CHECKS = {"eval_chunks": 2, "max_kld": 1}
THINKING_WITH_TOOLS = "{{ tools | tojson if tools }}" + TEMPLATE + "{{ '<think>' if enable_thinking }}"


def with_keys(path, **keys):
    model = read_gguf(path)
    return replace(model, metadata={**model.metadata, **keys})


@pytest.fixture
def short_bundle(monkeypatch, text):
    for module in ("commands.quantize", "pipeline.releasing.plan"):
        monkeypatch.setattr(f"ggufsmith.{module}.CALIBRATION_TEXT", text)
    monkeypatch.setattr(own_text, "LONG_CONTEXT", 512)
    monkeypatch.setattr(own_text, "ANSWER_TOKENS", 24)
    monkeypatch.setattr(own_text, "_LEAST_TOKENS", 2048)
    monkeypatch.setattr(own_text, "_TOKENS_PER_COLUMN", 1)


def test_the_text_has_every_kind_in_the_model_s_template(chat_model, monkeypatch):
    monkeypatch.setattr(own_text, "ANSWER_TOKENS", 4)
    model = with_keys(chat_model, **{TEMPLATE_KEY: THINKING_WITH_TOOLS})
    text = write_text(model, 6000)
    assert all(mark in text for mark in ("<|turn|>assistant", "<think>", '"book_hotel"', "```"))
    assert any(letter.isalpha() and ord(letter) > 0x400 for letter in text)
    assert text == write_text(model, 6000)


@pytest.mark.parametrize("template", ["", "{{ raise_exception('no') }}"])
def test_a_model_without_a_working_template_is_asked_in_plain_text(chat_model, template):
    assert "Question: " in write_text(with_keys(chat_model, **{TEMPLATE_KEY: template}), 1000)


def test_the_text_is_sized_by_the_widest_input_and_the_experts_within_a_cap(converted, monkeypatch):
    monkeypatch.setattr(own_text, "_LEAST_TOKENS", 0)
    dense, sparse = (read_gguf(converted(name)) for name in ("llama", "granitemoe"))
    bundled = calibration_chunks(dense, CALIBRATION_TEXT, 64, 2, False)
    assert own_tokens(dense, bundled, None) + 128 == 10 * dense.tensors["blk.0.ffn_down.weight"].columns
    widest = max(sparse.tensors[f"blk.0.ffn_{name}_exps.weight"].columns for name in ("up", "down"))
    rarity = 2 * sparse.get(".expert_count", int) // sparse.get(".expert_used_count", int)
    assert own_tokens(sparse, bundled, None) + 128 == 10 * widest * rarity
    assert (own_tokens(dense, bundled, 2), own_tokens(dense, bundled, 5)) == (0, 192)
    assert own_tokens(read_gguf(converted("bert")), bundled, None) == 0
    monkeypatch.setattr(own_text, "CALIBRATION_TOKENS", 1024)
    assert own_tokens(sparse, bundled, None) == 1024 - 128


@pytest.mark.parametrize("effort", ["tuned", "best"])
def test_a_release_ships_the_text_and_adds_a_preset_without_writing_it_again(
    chat_model, tmp_path, short_bundle, monkeypatch, effort
):
    monkeypatch.setattr("ggufsmith.checks.smoke.QUESTIONS", ())  # random weights stop only by chance
    options = {"effort": effort, "context": 64}
    alone = ggufsmith.quantize(chat_model, "Q5_0", tmp_path / "alone.gguf", **options)
    folder = tmp_path / "release"
    first, plain = ggufsmith.release(chat_model, "Q4_0,Q8_0", folder, **CHECKS, **options).files
    name = first.own_text.shipped_name
    assert (plain.own_text, "<|turn|>assistant" in (folder / name).read_text("utf-8")) == (None, True)
    assert all(name in (folder / document).read_text("utf-8") for document in ("README.md", "SHA256SUMS"))
    counts = read_imatrix(folder / "chatty.imatrix").entries["blk.0.attn_q.weight"].counts
    assert counts[0] == 64 * first.making.calibration.text.chunks + first.own_text.tokens
    assert first.own_text.tokens > 1500

    monkeypatch.setattr(own_text, "write_text", lambda *_: pytest.fail("it wrote"))
    report = ggufsmith.release(chat_model, "Q5_0", folder, **CHECKS, **options)
    assert report == read_report(folder / "report.json")
    assert report.files[0].own_text == first.own_text
    assert (folder / report.files[0].file).read_bytes() == alone.path.read_bytes()
    renamed = ggufsmith.release(chat_model, "Q5_0", folder, name="other", **CHECKS, **options)
    assert (renamed.files[0].own_text, (folder / name).exists()) == (first.own_text, True)


def test_a_given_text_or_the_fast_effort_has_nothing_added(converted, text, tmp_path, short_bundle, monkeypatch):
    monkeypatch.setattr(own_text, "write_text", lambda *_: pytest.fail("it wrote"))
    for name, options in {"given": {"text_file": text}, "fast": {"effort": "fast"}}.items():
        report = ggufsmith.release(converted("llama"), "Q4_0", tmp_path / name, context=64, **CHECKS, **options)
        assert (report.passed, report.files[0].own_text) == (True, None)


def test_a_model_with_few_positions_writes_within_them(converted, tmp_path, short_bundle):
    write_gguf(with_keys(converted("llama"), **{"llama.context_length": 32}), short := tmp_path / "short.gguf")
    (file,) = ggufsmith.release(short, "Q4_0", tmp_path / "release", context=32, **CHECKS).files
    assert (file.passed, file.own_text.tokens > 1500) == (True, True)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-e"])
def test_the_text_is_written_and_the_kinds_measured_on_the_other_back_end(converted, tmp_path, short_bundle, name):
    options = {"context": 64, "device": "torch"}
    file = ggufsmith.quantize(converted(name), "Q5_0", tmp_path / "file.gguf", effort="tuned", **options)
    ours, theirs = (
        ggufsmith.evaluate(file.path, base=converted(name), chunks=1, kinds=True, device=device).kinds
        for device in ("cpu", "torch")
    )
    assert "own text" in read_gguf(file.path).metadata["quantize.imatrix.dataset"]
    assert theirs == pytest.approx(ours, rel=0.3)  # only our kernels round the activations
