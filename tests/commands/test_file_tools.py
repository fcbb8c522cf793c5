"""Shards, metadata and imatrix files."""

import json

import numpy as np
import pytest

import ggufsmith
from ggufsmith import InputError
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.shards import read_model
from ggufsmith.quant.rounding.imatrix_files import read_imatrix

SHORT = {"chunks": 3, "context": 64}


def contents(path):
    return {name: (t.type, t.shape, t.read_all().tobytes()) for name, t in read_model(path).tensors.items()}


@pytest.mark.parametrize("effort", ["fast", "tuned"])
def test_our_shards_are_the_same_model_to_every_reader(llama_cpp, converted, text, tmp_path, effort):
    base, options = converted("llama"), {"effort": effort, **SHORT}
    whole = ggufsmith.quantize(base, "Q4_0", tmp_path / "whole.gguf", **options)
    shards = ggufsmith.quantize(base, "Q4_0", tmp_path / "out" / "m.gguf", split_max_size="330kB", **options)
    assert [path.name for path in shards.files] == [f"m-0000{i}-of-00004.gguf" for i in (1, 2, 3, 4)]
    assert sorted((tmp_path / "out").iterdir()) == shards.files
    assert max(path.stat().st_size for path in shards.files) <= 330_000
    assert ggufsmith.merge(shards.files[2], tmp_path / "joined.gguf").path.read_bytes() == whole.path.read_bytes()
    assert ggufsmith.evaluate(shards.path, text, base=whole.path, **SHORT).kld == 0
    assert ggufsmith.verify(shards.path, base, max_kld=0.2).passed
    llama_cpp("gguf-split", "--merge", shards.path, tmp_path / "theirs.gguf")
    assert contents(tmp_path / "theirs.gguf") == contents(whole.path)
    assert "PPL" in llama_cpp("perplexity", "-m", shards.path, "-f", text, "-c", 64, "--chunks", 2, ending="PPL")


def test_llama_gguf_split_s_shards_are_ours(llama_cpp, converted, tmp_path):
    llama_cpp("gguf-split", "--split-max-tensors", 8, converted("llama"), tmp_path / "theirs")
    ours = ggufsmith.split(converted("llama"), tmp_path / "ours", split_max_tensors=8).files
    for path, other in zip(ours, sorted(tmp_path.glob("theirs*")), strict=True):
        assert list(read_gguf(path).tensors) == list(read_gguf(other).tensors)
    assert contents(other) == contents(converted("llama"))


def test_a_broken_set_of_shards_is_refused_by_name(converted, tmp_path):
    first, second, third = ggufsmith.split(converted("llama"), tmp_path / "m", split_max_tensors=8).files
    with pytest.raises(InputError, match="would overwrite an input"):
        ggufsmith.split(first, tmp_path / "m", split_max_tensors=7)
    with pytest.raises(InputError, match=r"llama\.gguf: not a shard of"):
        ggufsmith.merge([first, converted("llama")], tmp_path / "out")
    third.replace(second)
    with pytest.raises(InputError, match=r"00002-of-00003\.gguf: not shard 2 of the same model"):
        ggufsmith.inspect(first)
    second.unlink()
    with pytest.raises(InputError, match=r"00002-of-00003\.gguf: No such file"):
        ggufsmith.inspect(first)
    with pytest.raises(InputError, match="must keep names like"):
        ggufsmith.inspect(first.rename(tmp_path / "renamed.gguf"))


def test_an_edit_changes_only_its_keys(converted, tmp_path):
    (template := tmp_path / "t.jinja").write_text("{{ messages }}\n", "utf-8-sig", newline="\r\n")
    sets = ["llama.context_length=77", "llama.rope.freq_base=float:5e5", 'general.tags=strings:["a"]', "x=a=b:c"]
    file = ggufsmith.edit(
        converted("llama"), tmp_path / "out", override_kv=sets, remove="general.name", chat_template=template
    )
    before, after = (ggufsmith.inspect(path).metadata for path in (converted("llama"), file.path))
    assert {key: after.get(key) for key in before | after if before.get(key) != after.get(key)} == {
        "llama.context_length": 77,
        "llama.rope.freq_base": 5e5,
        "general.tags": ["a"],
        "x": "a=b:c",
        "general.name": None,
        "ggufsmith.user_keys": ["llama.context_length", "llama.rope.freq_base", "tokenizer.chat_template"],
        "tokenizer.chat_template": "{{ messages }}\n",
    }
    assert contents(file.path) == contents(converted("llama"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("llama.block_count=3", "would not load it"),
        ("llama.block_count=str:2", "holds int, not str"),
        ("llama.block_count=-1", "cannot hold"),
        ("llama.rope.freq_base=nan", "not a finite number"),
        ("tokenizer.ggml.add_bos_token=maybe", "true or false"),
        ("tokenizer.ggml.eos_token_id=99999", "past the vocabulary"),
        ("tokenizer.chat_template={% if %}", "chat template fails"),
        ("general.alignment=int:3", "not a power of two"),
        ("split.count=int:3", "set by splitting"),
        ("nothing", "KEY=VALUE"),
    ],
)
def test_an_edit_that_would_break_the_file_is_refused(converted, tmp_path, change, cause):
    with pytest.raises(InputError, match=cause):
        ggufsmith.edit(converted("llama"), tmp_path / "out", override_kv=change)
    assert not list(tmp_path.iterdir())


def test_requantizing_keeps_tensors_that_already_have_their_type(converted, tmp_path):
    first = ggufsmith.quantize(converted("llama"), "Q6_K", tmp_path / "first.gguf").path
    second = ggufsmith.quantize(first, "Q4_0", tmp_path / "second", allow_requantize=True, override_kv="general.name=N")
    assert contents(second.path)["output.weight"] == contents(first)["output.weight"]
    assert (second.tensor_types["Q4_0"], read_gguf(second.path).metadata["general.name"]) == (15, "N")


def test_the_older_imatrix_form_goes_both_ways(llama_cpp, converted, text, tmp_path):
    model = converted("granitemoe")
    new, ours = (ggufsmith.imatrix(model, tmp_path / name, text, **SHORT).path for name in ("new.gguf", "ours.dat"))
    llama_cpp("imatrix", "-m", model, "--in-file", new, "-o", tmp_path / "theirs.dat", "--output-format", "dat")
    expected = read_imatrix(new)
    for path in (ours, tmp_path / "theirs.dat"):
        fitted = read_imatrix(path).fitted_to(read_gguf(model))
        for name in expected.entries:
            np.testing.assert_allclose(fitted.importance(name), expected.importance(name), 1e-5)
    output = llama_cpp("quantize", "--imatrix", ours, model, tmp_path / "q.gguf", "Q4_K_M")
    assert f"loaded {len(expected.entries)} importance matrix entries" in output


def test_merged_imatrices_are_those_of_both_texts(converted, text, tmp_path):
    model, other = converted("granitemoe"), tmp_path / "other.txt"
    other.write_text(text.read_text("utf-8")[::-1], "utf-8")
    first, second = (ggufsmith.imatrix(model, tmp_path / f"{t.stem}.gguf", t, **SHORT).path for t in (text, other))
    merged = ggufsmith.merge([first, second], tmp_path / "merged.gguf")
    added = ggufsmith.imatrix(model, tmp_path / "added.gguf", text, in_files=second, **SHORT)
    assert (merged.chunks, merged.path.read_bytes()) == (6, added.path.read_bytes())
    a, b, both = (read_imatrix(path).entries["blk.1.ffn_up_exps.weight"] for path in (first, second, merged.path))
    assert np.array_equal(both.sums, a.sums + b.sums)

    entry = next(e for e in ggufsmith.inspect(merged.path).importance if e.name == "blk.1.ffn_up_exps.weight")
    assert (entry.tokens, entry.experts_seen, entry.least_expert_tokens) == (2 * 384, 5, both.counts.min())
    assert entry.mean == pytest.approx((both.sums / both.counts[:, None]).mean(), 1e-5)
    with pytest.raises(InputError, match="made for another model"):
        ggufsmith.merge(
            [first, ggufsmith.imatrix(converted("granite"), tmp_path / "i", text, **SHORT).path], tmp_path / "x"
        )


def test_chats_calibrate_as_their_rendered_text_does(chat_model, text, tmp_path):
    words = text.read_text("utf-8").split()
    turns = [" ".join(words[i : i + 40]) for i in range(0, 400, 40)]
    lines = [json.dumps({"messages": [{"role": "user", "content": turn}]}) for turn in turns]
    (tmp_path / "chats.JSONL").write_text("\n".join(lines) + "\n\n", "utf-8-sig", newline="\r\n")
    (tmp_path / "plain.txt").write_text("".join(f"<|begin|><|turn|>user\n{t}<|endoftext|>\n" for t in turns), "utf-8")

    def sums(name, **options):
        path = ggufsmith.imatrix(chat_model, tmp_path / "out", tmp_path / name, **SHORT, **options).path
        return read_imatrix(path).entries["blk.0.attn_q.weight"].sums.tolist()

    assert sums("chats.JSONL") == sums("plain.txt", parse_special=True) != sums("plain.txt")
    (tmp_path / "bad.jsonl").write_text(lines[0] + "\n{}")
    with pytest.raises(InputError, match=r"bad\.jsonl, line 2: expected"):
        sums("bad.jsonl")
