"""Kills, full disks and short memory lose nothing, and change no result."""

import itertools
import resource
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import ggufsmith
from ggufsmith.core.reader import read_gguf
from ggufsmith.pipeline import job, saved
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.passes import layers as passes
from ggufsmith.runtime.passes import logits
from ggufsmith.tuning import lockstep, resources

CALIBRATION = ["--chunks", "24", "-c", "64"]
COMMANDS = {
    "convert": ["-t", "F16"],
    "quantize": ["-t", "Q4_0", "--effort", "tuned", "--split-max-size", "1MB", *CALIBRATION],
    "imatrix": CALIBRATION,
    "edit": ["--set", "general.name=Other"],
    "split": ["--split-max-tensors", "6"],
    "merge": [],
    "release": ["-t", "Q4_0,Q8_0", "--eval-chunks", "2", "--max-kld", "1", *CALIBRATION],
}


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder): path.read_bytes() for path in files if ".part" not in str(path.relative_to(folder))
    }


def start(command, model, folder, **options):
    arguments = [sys.executable, "-m", "ggufsmith", command, model, "-o", folder / "out", *COMMANDS[command], "-q"]
    return subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, **options)


def finish(process):
    log = process.communicate(timeout=120)[1]
    assert "Traceback" not in log
    return process.returncode, log


@pytest.mark.parametrize("command", COMMANDS)
def test_a_kill_or_a_full_disk_loses_nothing_and_a_rerun_finishes(converted, tmp_path, command):
    model, rng = converted("granitemoe"), np.random.default_rng(0)
    before, folder = model.read_bytes(), tmp_path / "faulty"
    assert finish(start(command, model, tmp_path / "clean")) == (0, "")
    expected = contents(tmp_path / "clean")
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        process, begun = start(command, model, folder), time.time_ns()
        while process.poll() is None and not any(_is_newer(path, begun) for path in folder.glob("**/*.part/.job")):
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.6 if command in ("quantize", "release") else 0.01))
        process.send_signal(number)
        process.communicate(timeout=120)
        assert contents(folder).items() <= expected.items()
    assert finish(start(command, model, folder)) == (0, "")
    assert (contents(folder), list(folder.rglob("*.part"))) == (expected, [])

    if command == "release":
        (folder / "out" / "granitemoe-Q8_0.gguf").unlink()
    earlier = contents(folder)
    status, log = finish(
        start(command, model, folder, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999,) * 2))
    )
    assert (status, log.count("\n"), "File too large" in log) == (2, 1, True)
    assert (contents(folder), model.read_bytes()) == (earlier, before)


def _is_newer(path, moment):
    try:
        return path.stat().st_mtime_ns > moment or path.with_name(".saved").exists()
    except FileNotFoundError:
        return False


def interrupting(monkeypatch, owner, name, after):
    """Returns a counter of the calls, of which the one numbered `after` is Ctrl-C."""
    original, calls = getattr(owner, name), itertools.count()

    def counted(*arguments, **named):
        if next(calls) == after:
            raise KeyboardInterrupt
        return original(*arguments, **named)

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize(("name", "effort"), [("gemma4-e", "tuned"), ("qwen2-moe", "best")])
def test_tuning_goes_on_from_the_last_finished_layer(converted, tmp_path, monkeypatch, name, effort):
    def release(folder):
        ggufsmith.release(converted(name), "Q4_0,Q5_0", folder, effort=effort, chunks=8, eval_chunks=1, context=64)

    release(tmp_path / "whole")
    layers = read_gguf(converted(name)).get(".block_count", int)
    calls = interrupting(monkeypatch, lockstep.Lockstep, "tune_layer", layers - 1)
    with pytest.raises(KeyboardInterrupt):
        release(tmp_path / "resumed")
    assert not contents(tmp_path / "resumed")
    release(tmp_path / "resumed")
    assert (next(calls), contents(tmp_path / "resumed")) == (layers + 2, contents(tmp_path / "whole"))


def test_a_release_keeps_its_finished_files_and_other_settings_start_afresh(converted, tmp_path, monkeypatch):
    def release(chunks):
        ggufsmith.release(
            converted("qwen3"), "Q4_0,Q5_0", tmp_path, effort="fast", chunks=chunks, eval_chunks=1, context=64
        )

    for first, second, written in ((2, 2, ["Q5_0"]), (3, 4, ["Q4_0", "Q5_0"])):
        with monkeypatch.context() as patch:
            interrupting(patch, job, "with_types", 1)
            with pytest.raises(KeyboardInterrupt):
                release(first)
            calls = interrupting(patch, job, "with_types", None)
            release(second)
            assert next(calls) == len(written)


def test_an_imatrix_goes_on_from_its_last_pass(converted, tmp_path, monkeypatch):
    whole = ggufsmith.imatrix(converted("mixtral"), tmp_path / "whole", chunks=64, context=64)
    monkeypatch.setattr(passes, "PASS_TOKENS", 1024)
    calls = interrupting(monkeypatch, passes, "Weights", 5)
    with pytest.raises(KeyboardInterrupt):
        ggufsmith.imatrix(converted("mixtral"), tmp_path / "resumed", chunks=64, context=64, threads=1)
    resumed = ggufsmith.imatrix(converted("mixtral"), tmp_path / "resumed", chunks=64, context=64, threads=1)
    assert (next(calls), resumed.path.read_bytes()) == (6 + 9, whole.path.read_bytes())


def test_activations_on_disk_give_the_same_bytes(converted, tmp_path, monkeypatch):
    options = {"effort": "best", "chunks": 16, "context": 64}
    roomy = ggufsmith.quantize(converted("granitemoe"), "Q3_K_M", tmp_path / "roomy", **options)
    monkeypatch.setattr(resources, "available_memory", lambda: 0)
    slabs = interrupting(monkeypatch, sys.modules["mmap"], "mmap", None)
    cramped = ggufsmith.quantize(converted("granitemoe"), "Q3_K_M", tmp_path / "cramped", **options)
    assert cramped.path.read_bytes() == roomy.path.read_bytes()
    assert next(slabs) > 3  # the model and the unfinished file are mapped once each


def test_saved_layers_do_not_outlive_the_files_that_they_describe(converted, tmp_path, monkeypatch):
    def release(presets, folder):
        ggufsmith.release(converted("gemma3"), presets, folder, chunks=8, eval_chunks=1, context=64)

    release("Q4_0,Q5_0", tmp_path / "clean")
    for presets, layer in (("Q4_0,Q5_0", 3), ("Q4_0", 0)):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            interrupting(patch, lockstep.Lockstep, "tune_layer", layer)
            release(presets, tmp_path / "resumed")
    release("Q4_0,Q5_0", tmp_path / "resumed")
    assert contents(tmp_path / "resumed") == contents(tmp_path / "clean")


def test_short_memory_changes_no_byte_and_no_figure(converted, tmp_path, monkeypatch):
    """Neither a layer nor the output matrix is held, and few logits are."""

    def release(folder):
        ggufsmith.release(
            converted("qwen2-moe"), "Q4_0,Q8_0", folder, effort="best", chunks=8, eval_chunks=9, context=64
        )
        return contents(folder)

    monkeypatch.setattr(logits, "PIECE_WEIGHTS", 1)
    roomy = release(tmp_path / "roomy")
    monkeypatch.setattr(cpu, "free_memory", lambda: 0)
    monkeypatch.setattr(logits, "HELD_LOGITS", 1)
    assert release(tmp_path / "cramped") == roomy


def test_slow_saves_are_made_less_often_and_lose_nothing(converted, tmp_path, monkeypatch):
    def quantize(name):
        options = {"effort": "tuned", "chunks": 8, "context": 64}
        return ggufsmith.quantize(converted("gemma4-e"), "Q4_0", tmp_path / name, **options).path.read_bytes()

    whole = quantize("whole")
    layers = read_gguf(converted("gemma4-e")).get(".block_count", int)
    monkeypatch.setattr(saved, "_QUICK_SAVE", 0)
    monkeypatch.setattr(saved, "_WORK_BETWEEN_SAVES", 1e9)
    calls = interrupting(monkeypatch, lockstep.Lockstep, "tune_layer", layers - 1)
    with pytest.raises(KeyboardInterrupt):
        quantize("resumed")
    assert (quantize("resumed"), next(calls)) == (whole, 2 * layers)
