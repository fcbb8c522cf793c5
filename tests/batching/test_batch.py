import importlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import yaml
from distributed import LocalCluster

import ggufsmith
from hub import TOKEN
from vocabularies import edit_json

QUICK = {"presets": "Q4_0,Q8_0", "chunks": 4, "eval_chunks": 2, "context": 64, "max_kld": 0.2}
FLAGS = ["-t", "Q4_0,Q8_0", "--chunks", "4", "--eval-chunks", "2", "-c", "64", "--max-kld", "0.2"]
NAMES = ("granite", "llama-spm", "qwen3")


@pytest.fixture(scope="module")
def sources(converted, tmp_path_factory):
    """GGUF files, which no worker needs torch to check."""
    folder = tmp_path_factory.mktemp("sources")
    for name in NAMES:
        shutil.copy(converted(name), folder)
    return folder


@pytest.fixture(scope="module")
def expected(sources, tmp_path_factory):
    for name in NAMES:
        ggufsmith.release(
            sources / f"{name}.gguf", output=(folder := tmp_path_factory.getbasetemp() / "alone") / name, **QUICK
        )
    return contents(folder)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("[!.]*/[!.]*")}


def start(*arguments, hub=None):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    environment |= {"NO_PROXY": "127.0.0.1", **(hub.environment if hub else {"HF_HUB_OFFLINE": "1"})}
    command = [sys.executable, "-m", "ggufsmith", *map(str, arguments), *FLAGS, "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=environment)


def states(process):
    output, log = process.communicate(timeout=300)
    assert "Traceback" not in log
    assert TOKEN not in log + output
    found = {os.path.basename(m["model"]): m["state"] for m in json.loads(output)["models"]}  # noqa: PTH119
    assert process.returncode == (not set(found.values()) <= {"done", "unchanged"}), log
    return found


def wait_for(folder, pattern):
    deadline = time.monotonic() + 120
    while not any(folder.glob(pattern)):
        assert time.monotonic() < deadline
        time.sleep(0.002)


def test_a_rerun_does_only_what_is_missing_or_stale(sources, expected, tmp_path):
    def run(**changes):
        return [model.state for model in ggufsmith.batch(copies, out, workers=1, **QUICK | changes).models]

    copies, out = shutil.copytree(sources, tmp_path / "in"), tmp_path / "out"
    assert (run(), run()) == (["done"] * 3, ["unchanged"] * 3)
    kept, damaged = (out / "granite" / f"granite-{preset}.gguf" for preset in ("Q4_0", "Q8_0"))
    damaged.write_bytes(damaged.read_bytes()[::-1])
    (out / "qwen3" / "README.md").unlink()
    stamp = kept.stat().st_mtime_ns
    assert run() == ["done", "unchanged", "done"]
    assert (contents(out), kept.stat().st_mtime_ns) == (expected, stamp)
    shutil.copy(copies / "qwen3.gguf", copies / "granite.gguf")
    assert run() == ["done", "unchanged", "unchanged"]
    assert ggufsmith.inspect(kept).metadata["general.architecture"] == "qwen3"
    assert run(effort="fast") == ["done"] * 3


def test_a_hub_s_models_are_sorted_out_released_and_uploaded(hub, checkpoint, tmp_path):
    for name in ("small", "gated", "truncated", "mamba"):
        hub.add(f"acme/{name}", checkpoint("granite"))
    hub.repos["acme/small"] |= {"pytorch_model.bin": b"", "model.onnx": b"", "README.md": b"---\nlicense: mit\n---\n"}
    hub.repos["acme/truncated"]["model.safetensors"] = b"short"
    hub.repos["acme/mamba"]["config.json"] = b'{"model_type": "mamba"}'
    hub.repos["acme/empty"] = {"README.md": b""}
    hub.gated.add("acme/gated")
    hub.busy |= {"/api/models/acme/small", "/api/repos/create", "/api/models/me/small-GGUF/commit/main"}
    arguments = ("batch", "org:acme", "other/absent", "collection:acme/best-1", "-o", tmp_path / "out", "--workers", 1)
    arguments += ("--upload", "me/{name}-GGUF", "--drop-sources")
    others = {
        "gated": "gated",
        "truncated": "failed",
        "mamba": "unsupported",
        "empty": "unsupported",
        "absent": "missing",
    }
    assert states(start(*arguments, hub=hub)) == {"small": "done", **others}
    weights = {path for path in hub.downloads if path.endswith((".safetensors", ".bin", ".onnx"))}
    assert (weights, hub.busy) == ({"acme/small/model.safetensors", "acme/truncated/model.safetensors"}, set())
    assert not list(tmp_path.rglob("model.safetensors"))

    sent, local = hub.repos["me/small-GGUF"], {path.name: data for path, data in contents(tmp_path / "out").items()}
    assert hub.private["me/small-GGUF"]
    assert sent == local
    assert b"ollama run hf.co/me/small-GGUF:Q" in sent["README.md"]
    front = yaml.safe_load(sent["README.md"].split(b"---\n")[1])
    assert (front["base_model"], front["license"]) == ("acme/small", "mit")
    assert json.loads(sent["report.json"])["revision"] == hub.commit_of("acme/small")
    assert not any(secret.encode() in data for data in sent.values() for secret in (TOKEN, str(tmp_path)))
    hub.downloads.clear()
    assert states(start("batch", "acme/sm*", *arguments[4:], hub=hub)) == {"small": "unchanged"}
    assert not hub.downloads


def test_a_public_repository_must_be_asked_for(hub, sources, tmp_path):
    hub.repos["me/open"] = {}
    arguments = ("release", sources / "granite.gguf", "-o", tmp_path / "out", "--upload", "me/open")
    assert "is public; say --public" in start(*arguments, hub=hub).communicate()[1]
    assert not hub.repos["me/open"]
    start(*arguments, "--public", hub=hub).communicate()
    assert "granite-Q4_0.gguf" in hub.repos["me/open"]


def test_a_job_file(sources, copy_of, tmp_path):
    edit_json(copy_of("granite") / "config.json", hidden_act="relu")
    shutil.copy(sources / "granite.gguf", tmp_path)
    jobs = """
        [Defaults]
        Type = "q8_0"
        eval-chunks = 1
        context = 64
        [[models]]
        model = "granite"
        [[models]]
        model = "granite.gguf"
        presets = ["Q5_0"]
        effort = "FAST"
    """
    (path := tmp_path / "jobs.TOML").write_text(jobs, "utf-8-sig", newline="\r\n")
    broken, good = ggufsmith.batch(path, tmp_path / "out", chunks=1).models
    assert (broken.state, broken.reason.split(",")[0]) == ("unsupported", "config.json: hidden_act is 'relu'")
    assert (good.state, good.reason, good.folder) == ("done", "Q5_0", f"{tmp_path.name}--granite")
    for line, cause in (
        ("chunk = 3", "unknown setting"),
        ("chunks = '3'", "cannot be"),
        ("name = '../x'", "not a plain"),
    ):
        path.write_text(jobs + line)
        with pytest.raises(ggufsmith.InputError, match=rf"jobs\.TOML, model 2: .*{cause}"):
            ggufsmith.batch(path, tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("victim", ["worker", "batch", "Ctrl-C"])
def test_nothing_is_lost_to_a_kill(sources, expected, tmp_path, victim):
    process = start("batch", sources, "-o", tmp_path, "--workers", 1)
    wait_for(tmp_path, "*/.release.part/.layers")
    workers = [child for child in psutil.Process(process.pid).children() if "popen_loky" in " ".join(child.cmdline())]
    if victim == "worker":
        workers[0].kill()
    else:
        process.send_signal(signal.SIGKILL if victim == "batch" else signal.SIGINT)
        process.communicate(timeout=30)
        assert contents(tmp_path).items() <= expected.items()
        process = start("batch", sources, "-o", tmp_path, "--workers", 1)
    assert set(states(process).values()) <= {"done", "unchanged"}
    assert contents(tmp_path) == expected


def test_two_batches_share_a_folder(sources, expected, tmp_path):
    for process in [start("batch", sources, "-o", tmp_path, "--workers", 1) for _ in range(2)]:
        assert set(states(process).values()) <= {"done", "unchanged"}
    assert contents(tmp_path) == expected


def test_a_cluster_that_loses_a_worker_gives_the_same_bytes(sources, expected, tmp_path):
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, cluster.get_client() as client, ThreadPoolExecutor() as pool:
        pids = client.run(os.getpid)
        summary = pool.submit(
            ggufsmith.batch, sources, tmp_path, scheduler=cluster.scheduler_address, threads=1, **QUICK
        )
        wait_for(tmp_path, "*/.release.part/.job")
        os.kill(next(pids[worker] for worker, tasks in client.processing().items() if tasks), signal.SIGKILL)
        assert [model.state for model in summary.result(300).models] == ["done"] * 3
    assert contents(tmp_path) == expected


def test_a_worker_that_joins_late_is_used(sources, expected, tmp_path, monkeypatch):
    """Each release waits for another to start, which takes a second worker."""

    def meet(source, folder, settings, threads):
        (started / Path(folder).name).touch()
        deadline = time.monotonic() + 60
        while len(list(started.iterdir())) < 2:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        ggufsmith.release(source, output=folder, threads=threads, **settings)

    (started := tmp_path / "started").mkdir()
    monkeypatch.setattr(importlib.import_module("ggufsmith.batching.batch"), "run_release", meet)
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**options) as cluster, ThreadPoolExecutor() as pool:
        summary = pool.submit(
            ggufsmith.batch, sources, tmp_path / "out", scheduler=cluster.scheduler_address, threads=1, **QUICK
        )
        wait_for(started, "*")
        cluster.scale(2)
        assert [model.state for model in summary.result(300).models] == ["done"] * 3
    assert contents(tmp_path / "out") == expected
