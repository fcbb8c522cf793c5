import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import ggufsmith
from checkpoints import edit_weights
from ggufsmith.cli import main
from ggufsmith.core.model import Tensor
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import write_gguf
from vocabularies import edit_json


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def run_json(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_commands_chain(checkpoint, text, tmp_path):
    folder, base, imatrix, file = checkpoint("llama"), *(tmp_path / f"{n}.gguf" for n in ("base", "imatrix", "file"))
    calibration = ("-f", text, "-c", 64, "--chunks", 3)
    assert run_json("convert", folder, "-o", base)["bytes"] == base.stat().st_size
    assert run_json("imatrix", base, "-o", imatrix, *calibration)["tokens"] == 192
    assert run_json("quantize", base, "-t", "q5_k_m", "-o", file, "--imatrix", imatrix)["preset"] == "Q5_K_M"
    scores = run_json("eval", file, "--base", folder, *calibration)
    assert scores["tokens"] == 93
    assert 0 < scores["kld"] < scores["kld_p99"] < scores["top1"] <= 1
    assert run_json("tokenize", file, "-f", text) == run_json("tokenize", folder, "-p", text.read_text("utf-8"))
    assert run_json("inspect", file)["metadata"]["quantize.imatrix.file"] == "imatrix.gguf"
    assert "| blk.1.ffn_down.weight " in run("inspect", file).stdout

    run_json("quantize", folder, "-t", "Q5_K_M", "-o", tmp_path / "direct.gguf", *calibration)
    assert run_json("eval", tmp_path / "direct.gguf", "--base", file, *calibration)["kld"] == 0


def test_a_text_saved_on_windows_scores_the_same(converted, text, tmp_path):
    (tmp_path / "windows.txt").write_text(text.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    scores = [ggufsmith.evaluate(converted("gpt2"), path) for path in (text, tmp_path / "windows.txt")]
    assert scores[0] == scores[1]


def cut(path, size):
    path.write_bytes(path.read_bytes()[:size])


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def weights(edit):
    return lambda folder: edit_weights(folder, edit)


UP = "model.layers.1.mlp.up_proj.weight"
BAD_CHECKPOINTS = {
    "unknown architecture MambaForCausalLM": config(model_type="mamba", architectures=["MambaForCausalLM"]),
    "unknown architecture GraniteForTokenClassification": config(architectures=["GraniteForTokenClassification"]),
    "hidden_act is 'relu'": config(hidden_act="relu"),
    "no 'spiral' rope scaling": config(rope_scaling={"type": "spiral", "factor": 2.0}),
    "already quantized": weights(lambda w: w.update({UP.replace(".weight", ".qweight"): w.pop(UP).int()})),
    "hidden_size is 'wide'": config(hidden_size="wide"),
    "the config implies (128, 64)": config(intermediate_size=128),
    "config.json: not valid JSON": lambda folder: cut(folder / "config.json", 50),
    "config.json: No such file": lambda folder: (folder / "config.json").unlink(),
    "model.safetensors: truncated": lambda folder: cut(folder / "model.safetensors", -10),
    "model.safetensors: the file is missing": lambda folder: (folder / "model.safetensors").unlink(),
    "the tokenizer is missing": lambda folder: (folder / "tokenizer.json").unlink(),
    "tokenizer.json: 'vocab' is missing": lambda folder: edit_json(folder / "tokenizer.json", model={"merges": []}),
    "blk.1.ffn_up.weight holds NaN": weights(lambda w: w[UP][5].fill_(torch.nan)),
    "output.weight holds NaN or infinite": weights(lambda w: w["lm_head.weight"][5].fill_(-torch.inf)),
    "up_proj.weight is missing": weights(lambda w: w.pop(UP)),
    "up_proj.weight is I8": weights(lambda w: w.update({UP: w[UP].to(torch.int8)})),
    "score.weight has no place": weights(lambda w: w.update({"score.weight": torch.ones(2)})),
}


def assert_refused(result, cause):
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("cause", BAD_CHECKPOINTS)
@pytest.mark.parametrize("command", [["convert"], ["release", "-c", 64, "--chunks", 1, "-t", "Q4_0"]], ids=str)
def test_a_bad_checkpoint_gets_one_line_and_no_output(copy_of, tmp_path, command, cause):
    folder = copy_of("granite")
    BAD_CHECKPOINTS[cause](folder)
    assert_refused(run(*command, folder, "-q", "-o", tmp_path / "out"), cause)
    assert list(tmp_path.iterdir()) == [folder]


def test_other_bad_input(converted, text, tmp_path):
    model, out, short = converted("granite"), tmp_path / "out", tmp_path / "short.txt"
    short.write_text("Too short.")
    (tmp_path / "latin.txt").write_bytes(b"caf\xe9")
    foreign = ggufsmith.imatrix(converted("llama"), tmp_path / "foreign.gguf", text, chunks=1, context=32).path
    quantized, before = ggufsmith.quantize(model, "Q8_0", tmp_path / "q.gguf").path, model.read_bytes()
    for cause, arguments in {
        "short.txt: the text is too short": ["release", model, "--eval-file", short, "-o", out],
        "latin.txt: not UTF-8": ["eval", model, "-f", tmp_path / "latin.txt"],
        "none.gguf: No such file": ["eval", tmp_path / "none.gguf"],
        "none: no such file or folder": ["eval", tmp_path / "none"],
        "short.txt: not a GGUF file": ["inspect", short],
        "holds no model weights": ["convert", foreign, "-o", out],
        "made for another model": ["quantize", model, "-t", "Q4_0", "--imatrix", foreign, "-o", out],
        "not an imatrix file": ["quantize", model, "-t", "Q4_0", "--imatrix", model, "-o", out],
        "already quantized": ["quantize", quantized, "-t", "Q4_0", "-o", out],
        "would overwrite an input": ["convert", model, "-o", model],
        "not a regular file": ["convert", model, "-o", tmp_path],
        "has positions for 128 tokens": ["eval", converted("gpt2"), "-c", 129],
        "not that of the base model": ["eval", model, "--base", converted("llama-spm")],
        "thread count": ["eval", model, "-j", 0],
        "number of chunks": ["eval", model, "--chunks", 0],
    }.items():
        assert_refused(run(*arguments, "-q"), cause)
    assert not out.exists()
    assert model.read_bytes() == before


def test_a_release_needs_neither_torch_nor_transformers(checkpoint, tmp_path):
    script = (
        "import sys; sys.modules.update(torch=None, transformers=None); from ggufsmith.cli import main;"
        "assert 'numpy' not in sys.modules; main()"
    )
    arguments = ["release", checkpoint("llama-spm"), "-t", "Q4_0", "-c", "64", "--chunks", "2", "--eval-chunks", "2"]
    arguments += ["--max-kld", "1"]
    done = subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, check=True)
    assert b"| Q4_0 " in done.stdout
    assert (tmp_path / "llama-spm-GGUF" / "llama-spm-Q4_0.gguf").exists()


def test_gaps_in_an_imatrix_get_a_default_and_are_reported(converted, text, tmp_path, caplog):
    model = converted("granitemoe")
    whole = read_gguf(ggufsmith.imatrix(model, tmp_path / "whole.gguf", text, chunks=1, context=4).path)
    tensors = {name: tensor for name, tensor in whole.tensors.items() if not name.startswith("blk.0.attn_q.")}
    tensors["blk.1.ffn_up_exps.weight.counts"] = Tensor.from_floats(np.zeros((5, 1)))
    write_gguf(replace(whole, tensors=tensors), tmp_path / "gaps.gguf")
    with caplog.at_level("WARNING", "ggufsmith"):
        guided = ggufsmith.quantize(model, "Q4_1", tmp_path / "guided.gguf", imatrix=tmp_path / "gaps.gguf").path
    assert "such as blk.0.attn_q.weight" in caplog.text
    assert "saw no token" in caplog.text
    files = read_gguf(guided), read_gguf(ggufsmith.quantize(model, "Q4_1", tmp_path / "plain.gguf").path)
    for name, same in (("0.attn_q", True), ("1.ffn_up_exps", True), ("1.attn_q", False)):
        assert np.array_equal(*(file.tensors[f"blk.{name}.weight"].read_all() for file in files)) == same
