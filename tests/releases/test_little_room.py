"""Releases that the disk cannot hold, of models that are never stored, and on a cluster."""

import json
import re
import struct

import pytest
from distributed import LocalCluster

import ggufsmith
from publisher import FLAGS, QUICK, Publisher, assert_consistent, contents, tiny

REPO = "me/tiny-GGUF"
PRESETS = "Q4_0,Q4_1,Q5_0,Q5_1,Q8_0"


@pytest.fixture
def me(hub, tmp_path):
    publisher = Publisher(hub)
    hub.add("acme/tiny", tiny(tmp_path / "tiny"))

    def release(machine, *more, presets=PRESETS, **options):
        arguments = ("release", "acme/tiny", "-t", presets, "-o", tmp_path / machine, *FLAGS, *more)
        return publisher.run(*arguments, home=tmp_path / f"{machine}-home", **options)

    publisher.release = release
    return publisher


def models(files):
    return {name: data for name, data in files.items() if name.endswith((".gguf", ".imatrix"))}


def stored_weights(home):
    return list(home.rglob("*.safetensors"))


def room_for_two(me):
    return json.loads(me.release("plan", "--dry-run", "--json", "-q", presets="Q5_0,Q5_1"))["estimate"]["disk"] + 50_000


def test_files_take_turns_on_a_small_disk(me, hub, tmp_path):
    me.release("roomy")
    most = room_for_two(me)
    sizes = []
    hub.on_commit = lambda: sizes.append(sum(p.stat().st_size for p in (tmp_path / "a").rglob("*") if p.is_file()))
    me.release("a", "--upload", REPO, "--max-disk", most)
    there = hub.repos[REPO]
    assert len(sizes) > 1
    assert max(sizes) <= most
    assert models(there) == models(contents(tmp_path / "roomy"))
    assert_consistent(there)
    report = json.loads(there["report.json"])
    assert (report["passed"], ",".join(file["preset"] for file in report["files"])) == (True, PRESETS)
    assert not list((tmp_path / "a").rglob("*.gguf"))

    me.tuned.clear()
    me.release("a", "--upload", REPO, "--max-disk", most)
    assert me.tuned == []


@pytest.mark.parametrize("place", ["folder:Folder.free", "repository:Repository.commit"])
def test_turns_go_on_after_a_kill(me, hub, tmp_path, place):
    arguments = ("a", "--upload", REPO, "--max-disk", room_for_two(me))
    me.release(*arguments, kill_in=f"ggufsmith.publishing.{place}")
    me.release(*arguments)
    assert sorted(me.tuned) == PRESETS.split(",")[:-1]
    assert len(models(hub.repos[REPO])) == 6
    assert_consistent(hub.repos[REPO])


def test_a_disk_too_small_is_refused_before_any_work(me, hub, tmp_path):
    assert "unless --upload is given" in me.release("a", "--max-disk", room_for_two(me), status=2)
    assert "alone needs" in me.release("a", "--upload", REPO, "--max-disk", "10kB", status=2)
    assert (me.tuned, (tmp_path / "a").exists(), REPO in hub.repos) == ([], False, False)


def test_a_streamed_model_gives_the_same_files_and_is_not_stored(me, hub, tmp_path):
    me.release("stored", presets="Q4_0,Q8_0")
    hub.signs_addresses = True
    hub.busy.add("/acme/tiny/resolve/" + hub.commit_of("acme/tiny") + "/model.safetensors")
    me.release("streamed", "--stream", presets="Q4_0,Q8_0")
    assert models(contents(tmp_path / "streamed")) == models(contents(tmp_path / "stored"))
    assert stored_weights(tmp_path / "stored-home")
    assert not stored_weights(tmp_path / "streamed-home")
    assert hub.signed_requests == [None, None]  # one that had expired, and one more; neither has the token


def test_a_batch_streams(me, tmp_path):
    me.run("batch", "acme/tiny", "-t", "Q8_0", "-o", tmp_path / "out", "--stream", *FLAGS, home=tmp_path / "own")
    assert (tmp_path / "out" / "tiny" / "tiny-Q8_0.gguf").exists()
    assert not stored_weights(tmp_path)[1:]


def test_shards_are_streamed_across_blocks(me, hub, checkpoint, tmp_path):
    from checkpoints import reference_model

    reference_model(folder := checkpoint("llama")).save_pretrained(tmp_path / "llama", max_shard_size="2MB")
    hub.add("acme/llama", tmp_path / "llama")
    hub.repos["acme/llama"] |= {path.name: path.read_bytes() for path in folder.glob("*token*")}
    me.patches = "import ggufsmith.core.hub_ranges as ranges; ranges.BLOCK = 300_007"
    me.run("convert", "acme/llama", "-o", tmp_path / "streamed.gguf", "--stream")
    assert not stored_weights(tmp_path / "home")
    me.run("convert", "acme/llama", "-o", tmp_path / "stored.gguf")
    assert len(stored_weights(tmp_path / "home")) > 1
    assert (tmp_path / "streamed.gguf").read_bytes() == (tmp_path / "stored.gguf").read_bytes()


def shifted(data):
    return re.sub(rb'"data_offsets":\[0,', b'"data_offsets":[4,', data, count=1)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:5], lambda data: struct.pack("<Q", 1 << 60) + data, shifted]
)
def test_a_damaged_file_is_not_streamed(me, hub, tmp_path, damage):
    files = hub.repos["acme/tiny"]
    files["model.safetensors"] = damage(files["model.safetensors"])
    said = me.run("convert", "acme/tiny", "-o", tmp_path / "out.gguf", "--stream", status=2)
    assert re.fullmatch(r"error: acme/tiny/model.safetensors: .*truncated.*\n", said)


def test_what_cannot_be_streamed_says_so(me, hub, tmp_path):
    def refusal():
        return me.run("convert", "acme/tiny", "-o", tmp_path / "out.gguf", "--stream", status=2)

    me.patches = "import ggufsmith.core.hub_ranges as ranges; ranges.BLOCK = 10_000"
    hub.gives_ranges = False
    assert "does not give it by ranges" in refusal()
    hub.repos["acme/tiny"]["pytorch_model.bin"] = hub.repos["acme/tiny"].pop("model.safetensors")
    assert "no safetensors files" in refusal()


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_presets_that_are_spread_over_a_cluster_give_the_same_release(converted, tmp_path, effort):
    options = QUICK | {"effort": effort, "name": "Mine", "override_kv": "general.author=Me", "max_kld": 1}
    ggufsmith.release(converted("qwen3"), PRESETS, tmp_path / "alone", **options)
    workers = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(**workers) as cluster, cluster.get_client() as client:
        ggufsmith.release(
            converted("qwen3"), PRESETS, tmp_path / "spread", scheduler=cluster.scheduler_address, threads=1, **options
        )
        assert list(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) == [1, 1]
    assert contents(tmp_path / "spread") == contents(tmp_path / "alone")
    assert not list(tmp_path.rglob("*.part"))
