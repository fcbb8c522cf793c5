"""Every command, on the families that each break an assumption of a plain transformer."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
import torch

import ggufsmith
from checkpoints import logits_of, reference_model
from ggufsmith.core.model import Type
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import write_gguf
from ggufsmith.quant.rounding.imatrix_files import read_imatrix
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.passes import weights
from ggufsmith.runtime.passes.costs import PeerCache
from vocabularies import TEMPLATE

FAMILIES = ["qwen3.5-moe", "qwen3-next", "gemma4-e", "gemma4-moe", "gpt-oss", "deepseek-v3", "smollm3"]
SHORT = {"chunks": 8, "context": 64}


def bytes_of(path, name):
    return read_gguf(path).tensors[name].read_all().tobytes()


@pytest.mark.parametrize("name", FAMILIES)
def test_a_release_at_the_best_effort_passes_every_check(checkpoint, tmp_path, name):
    report = ggufsmith.release(checkpoint(name), "Q5_0", tmp_path, effort="best", eval_chunks=8, **SHORT)
    statuses = {check.name: check.status for check in report.files[0].checks}
    assert report.passed
    assert statuses["logits"] == statuses["weights"] == "passed"


@pytest.mark.parametrize("name", FAMILIES)
def test_both_back_ends_agree(converted, text, tmp_path, fine_products, name):
    model = read_gguf(converted(name))
    write_gguf(
        replace(model, metadata={**model.metadata, "tokenizer.chat_template": TEMPLATE}), file := tmp_path / "file"
    )

    def results(device):
        imatrix = read_imatrix(ggufsmith.imatrix(file, tmp_path / device, text, device=device, **SHORT).path)
        chat = ggufsmith.chat(file, ["Hello", "And then?"], temp=0, max_tokens=6, device=device)
        return imatrix.entries, ggufsmith.evaluate(file, text, device=device, **SHORT).perplexity, chat.messages

    entries, perplexity, messages = results("cpu")
    other_entries, *others = results("torch")
    assert others == [pytest.approx(perplexity, 1e-4), messages]
    for key, entry in entries.items():
        assert np.abs(other_entries[key].sums - entry.sums).mean() < 0.01 * entry.sums.mean()


def test_a_layer_that_is_loaded_in_parts_gives_the_same_bytes(converted, tmp_path, monkeypatch):
    def tuned(name):
        return ggufsmith.quantize(converted("deepseek-v3"), "Q4_0", tmp_path / name, effort="tuned", **SHORT).path

    whole = tuned("whole")
    monkeypatch.setattr(weights, "HELD_WEIGHTS", 5000)
    assert tuned("parts").read_bytes() == whole.read_bytes()


@pytest.mark.parametrize(
    ("preset", "effort"), [("BF16", "fast"), ("Q8_0", "fast"), ("Q4_0", "tuned"), ("Q4_0", "best")]
)
def test_mxfp4_experts_are_carried_over(checkpoint, tmp_path, preset, effort):
    whole = ggufsmith.convert(checkpoint("gpt-oss"), tmp_path / "whole").path
    file = ggufsmith.quantize(whole, preset, tmp_path / "file", effort=effort, **SHORT).path
    experts = [name for name, tensor in read_gguf(file).tensors.items() if tensor.type == Type.MXFP4]
    assert len(experts) == 6
    assert all(bytes_of(file, name) == bytes_of(whole, name) for name in experts)


def test_one_changed_code_of_a_carried_expert_fails(checkpoint, tmp_path):
    model = read_gguf(ggufsmith.convert(checkpoint("gpt-oss"), tmp_path / "whole").path)
    tensor = model.tensors[name := "blk.1.ffn_up_exps.weight"]
    data = tensor.read_all()
    data[-1, -1] ^= 1
    write_gguf(
        replace(model, tensors={**model.tensors, name: replace(tensor, read=data.__getitem__)}), tmp_path / "file"
    )
    failed = [
        check.detail
        for check in ggufsmith.verify(tmp_path / "file", tmp_path / "whole").checks
        if check.status == "failed"
    ]
    assert failed == [f"{name} is unlike its source: expert 4 is not carried over bit for bit"]


@pytest.mark.parametrize(("name", "layers"), [("qwen3.5", 4), ("qwen3-next", 4), ("deepseek-v3", 3)])
def test_a_prediction_head_is_kept_or_left_out_as_asked(checkpoint, tmp_path, name, layers):
    kept = ggufsmith.convert(checkpoint(name), tmp_path / "kept", mtp=True).path
    bare = ggufsmith.convert(checkpoint(name), tmp_path / "bare", mtp=False).path
    cut = ggufsmith.convert(kept, tmp_path / "cut", mtp=False).path
    assert [read_gguf(file).get(".block_count", int) for file in (kept, bare, cut)] == [layers + 1, layers, layers]
    assert np.array_equal(*(logits_of(read_gguf(file), np.arange(20)) for file in (kept, cut)))
    imatrix = ggufsmith.imatrix(kept, tmp_path / "imatrix", **SHORT).path
    ggufsmith.quantize(bare, "Q4_0", tmp_path / "plain", imatrix=imatrix)
    tuned = ggufsmith.quantize(kept, "Q5_0", tmp_path / "tuned", effort="best", **SHORT).path
    matrices = {key for key, t in read_gguf(tuned).tensors.items() if key.startswith(f"blk.{layers}.") and t.rows > 1}
    assert matrices - read_imatrix(imatrix).entries.keys() <= {f"blk.{layers}.nextn.embed_tokens.weight"}
    assert ggufsmith.verify(tuned, checkpoint(name)).passed
    assert ggufsmith.verify(bare, checkpoint(name)).passed


def test_a_prediction_head_is_calibrated_on_each_state_and_the_next_token(
    checkpoint, converted, text, tmp_path, fine_products
):
    imatrix = read_imatrix(
        ggufsmith.imatrix(converted("qwen3.5"), tmp_path / "imatrix", text, chunks=1, context=64).path
    )
    ids = torch.tensor([ggufsmith.tokenize(converted("qwen3.5"), text_file=text).ids[:64]])
    tensors = read_gguf(converted("qwen3.5")).tensors
    source = reference_model(checkpoint("qwen3.5")).model.language_model

    def normed(x, name):
        weight = torch.tensor(floats_of(tensors[f"blk.4.nextn.{name}.weight"]))
        return torch.nn.functional.rms_norm(x[0], (64,), weight, 1e-6)

    with torch.no_grad():
        states = normed(source(ids).last_hidden_state, "hnorm")
        joined = torch.cat([normed(source.embed_tokens(ids.roll(-1)), "enorm"), states], 1)
        inputs = joined @ torch.tensor(floats_of(tensors["blk.4.nextn.eh_proj.weight"])).T
        attended = torch.nn.functional.rms_norm(
            inputs, (64,), torch.tensor(floats_of(tensors["blk.4.attn_norm.weight"]))
        )
    for name, x in (("nextn.eh_proj", joined), ("attn_q", attended)):
        np.testing.assert_allclose(imatrix.entries[f"blk.4.{name}.weight"].sums[0], x.square().sum(0), 0.01)


@pytest.mark.parametrize("name", ["llama", "rwkv6", "qwen3.5", "gemma4-e", "gpt-oss", "deepseek-v3"])
def test_the_cache_is_the_size_that_llama_cpp_allocates(llama_cpp, converted, name):
    options = ("-c", 65536, "-n", 1, "-p", "a", "-t", 1, "-no-cnv", "--no-warmup", "-fa", "on", "-v")
    output = llama_cpp("completion", "-m", converted(name), *options, ending="buffer size")
    sizes = dict.fromkeys(re.findall(r"(?:llama_kv_cache|llama_memory_recurrent): size = +([\d.]+) MiB", output))
    cache = PeerCache.of(network_for(read_gguf(converted(name))).footprints, 65536)
    assert (65536 * cache.bytes_per_token + cache.fixed_bytes) / 2**20 == pytest.approx(
        sum(map(float, sizes)), abs=0.011
    )


def test_the_report_counts_only_attention_layers_for_each_token(checkpoint, tmp_path):
    ggufsmith.release(checkpoint("qwen3.5"), "Q8_0", tmp_path, eval_chunks=2, context=64)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["context_bytes"], report["state_bytes"]) == (2 * 2 * 2 * 64, 2 * 4 * (6 * 32 * 32 + 3 * 320))
