"""A release's folder over time: what is kept, what is done again, and what is refused."""

import itertools
import json
import shutil

import pytest
from click.testing import CliRunner

import ggufsmith
from checkpoints import edit_weights
from ggufsmith.cli import main
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.pipeline.job import Job
from ggufsmith.publishing.folder import Folder
from ggufsmith.quant.planning.presets import NAMED
from publisher import FLAGS, QUICK, assert_consistent, contents, tiny
from vocabularies import TEMPLATE, edit_json

pytestmark = pytest.mark.usefixtures("without_torch")


class Release:
    def __init__(self, home):
        self.source, self.folder, self.made = tiny(home / "tiny"), home / "out", []

    def __call__(self, presets="Q5_0", **options):
        self.made.clear()
        return ggufsmith.release(self.source, presets, self.folder, **QUICK | options)

    def keys(self, name="tiny-Q5_0.gguf"):
        return ggufsmith.inspect(self.folder / name).metadata

    def retrain(self):
        edit_weights(self.source, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].mul_(1.01))


@pytest.fixture
def release(tmp_path, monkeypatch):
    release, write = Release(tmp_path), Job.write
    monkeypatch.setattr(Job, "write", lambda job, files, limit: release.made.extend(files) or write(job, files, limit))
    return release


def test_presets_add_up_and_each_has_its_own_history(release):
    release()
    release("Q4_0", effort="fast", chunks=2)
    release.retrain()
    report = release("Q8_0")
    assert_consistent(contents(release.folder))
    histories = {f.preset: (f.effort, f.making.calibration and f.making.calibration.text.chunks) for f in report.files}
    assert histories == {"Q8_0": ("fast", None), "Q4_0": ("fast", 2), "Q5_0": ("tuned", 4)}
    assert len({file.making.source.weights_sha256 for file in report.files}) == 2


def test_only_what_decides_tensors_makes_a_file_again(release, tmp_path, monkeypatch, text):
    release("Q5_0,Q4_0")
    (template := tmp_path / "t.jinja").write_text("Fixed. " + TEMPLATE)
    for options in (
        {"eval_chunks": 3},
        {"eval_file": text},
        {"chat_template": template},
        {"override_kv": ["general.author=Me", "llama.context_length=256"]},
        {"split_max_size": "20kB"},
        {"max_kld": 1},
        {"name": "My Model"},
    ):
        assert (release(**options).passed, release.made) == (True, [])
        assert_consistent(contents(release.folder))
    for name in ("My-Model-Q5_0.gguf", "My-Model-Q4_0.gguf"):
        keys = release.keys(name)
        assert (keys["general.name"], keys["general.author"], keys["tokenizer.chat_template"][:6]) == (
            "My Model",
            "Me",
            "Fixed.",
        )

    monkeypatch.setattr("ggufsmith.pipeline.releasing.plan.__version__", "9.9")
    release.source = release.source.rename(tmp_path / "moved")
    (release.source / "chat_template.jinja").write_text("Theirs. " + TEMPLATE)
    assert (release(chat_template="", override_kv="").files[0].validation.ggufsmith_version, release.made) == (
        "9.9",
        [],
    )
    keys = release.keys("My-Model-Q5_0.gguf")
    assert (keys["tokenizer.chat_template"][:7], "general.author" in keys) == ("Theirs.", False)

    for options in (
        {"chunks": 5},
        {"text_file": text},
        {"effort": "best"},
        {"effort": "best", "tensor_type": "up=Q8_0"},
    ):
        assert (release(**options).passed, release.made) == (True, ["My-Model-Q5_0.gguf"])
    edit_json(release.source / "config.json", rms_norm_eps=0.01)
    assert (release(**options).passed, release.made) == (True, ["My-Model-Q5_0.gguf"])


def test_every_file_follows_a_fix_to_the_source_s_tokenizer(release):
    release("Q5_0,Q8_0")
    edit_json(release.source / "tokenizer_config.json", pad_token="<|turn|>")
    assert (release("Q8_0").passed, release.made) == (True, [])
    assert release.keys()["tokenizer.ggml.padding_token_id"] == 2


def test_a_relabelled_file_is_the_one_that_a_fresh_run_makes(release, tmp_path):
    release()
    for folder in (release.folder, tmp_path / "fresh"):
        release.folder = folder
        release(name="New", override_kv="general.author=Me")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("lesser", [{"effort": "fast"}, {"chunks": 2}], ids=str)
def test_a_better_file_is_replaced_only_by_force(release, lesser):
    better = release().files
    assert (release(**lesser).files, release.made) == (better, [])
    with pytest.raises(ggufsmith.InputError, match="it has the effort tuned; say --force"):
        release(effort="fast", tensor_type="up=Q8_0")
    assert release(**lesser, force=True).files[0].sha256 != better[0].sha256


@pytest.mark.parametrize("name", ["tiny-Q5_0.gguf", "tiny.imatrix", "README.md", "SHA256SUMS", "report.json"])
def test_a_file_that_we_did_not_write_is_replaced_only_by_force(release, name):
    release.folder.mkdir()
    (release.folder / name).write_text("{}")
    with pytest.raises(ggufsmith.InputError, match=f"{name}: not "):
        release()
    assert (release.made, list(release.folder.iterdir())) == ([], [release.folder / name])
    release(force=True)
    assert_consistent(contents(release.folder))


def test_a_file_of_ours_is_made_again_if_damaged_but_not_if_edited(release, tmp_path):
    release()
    sound = (path := release.folder / "tiny-Q5_0.gguf").read_bytes()
    for damaged in (sound[:-9], sound[:-9] + b"123456789", b""):
        path.write_bytes(damaged)
        assert (release().passed, path.read_bytes()) == (True, sound)
    shutil.copy(ggufsmith.edit(path, tmp_path / "mine.gguf", override_kv="general.name=Mine").path, path)
    with pytest.raises(ggufsmith.InputError, match="not from this release"):
        release()
    release("Q8_0")
    assert release.keys()["general.name"] == "Mine"


def test_a_changed_source_that_fails_leaves_no_old_file_under_the_good_name(release):
    release()
    old = (release.folder / "tiny-Q5_0.gguf").read_bytes()
    release.retrain()
    (release.source / "chat_template.jinja").write_text("{{ 7 // 2 }}" + TEMPLATE)
    assert not release().passed
    now = contents(release.folder)
    assert ({name for name in now if ".gguf" in name}, now["tiny-Q5_0.gguf.stale"]) == (
        {"tiny-Q5_0.gguf.failed", "tiny-Q5_0.gguf.stale"},
        old,
    )
    assert b".gguf" not in now["SHA256SUMS"] + now["README.md"]
    (release.source / "chat_template.jinja").unlink()
    assert (release().passed, release.made) == (True, [])
    assert_consistent(contents(release.folder), ["tiny-Q5_0.gguf.stale"])


def test_an_attempt_that_fails_leaves_the_good_file_of_the_same_source(release, tmp_path):
    release()
    before = contents(release.folder)
    (tmp_path / "t.jinja").write_text("{{ 7 // 2 }}" + TEMPLATE)
    assert [file.passed for file in release(chat_template=tmp_path / "t.jinja").files] == [False, True]
    assert_consistent(contents(release.folder), ["tiny-Q5_0.gguf.failed"])
    assert (release().passed, contents(release.folder)) == (True, before)


def test_another_model_is_refused(release, tmp_path):
    release()
    release.retrain()
    release.source = release.source.rename(tmp_path / "other")
    with pytest.raises(ggufsmith.InputError, match="the release is of tiny, another model; give --name tiny"):
        release()
    assert (release(name="tiny").passed, release.made) == (True, ["tiny-Q5_0.gguf"])


def test_an_interruption_at_any_write_of_the_record_loses_no_tuning(release, tmp_path, monkeypatch):
    release("Q5_0,Q8_0", split_max_size="20kB")
    start, save = release.folder, Folder.save
    release.folder = shutil.copytree(start, tmp_path / "clean")
    release("Q5_0,Q4_0", name="New")
    for moment in range(100):
        release.folder, calls = shutil.copytree(start, tmp_path / str(moment)), iter(range(100))

        def failing(folder, report, calls=calls, moment=moment):
            for action in (lambda: save(folder, report), lambda: None):
                if next(calls) == moment:
                    raise KeyboardInterrupt
                action()

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "save", failing)
            try:
                release("Q5_0,Q4_0", name="New")
                break
            except KeyboardInterrupt:
                pass
        release("Q5_0,Q4_0", name="New")
        assert (release.made, contents(release.folder)) == (
            ["New-Q4_0.gguf"] * (moment == 0),
            contents(tmp_path / "clean"),
        )
    assert 10 < moment < 99


def test_what_t_takes(converted, tmp_path):
    def planned(*arguments):
        result = CliRunner().invoke(
            main, ["release", str(converted("llama")), "-o", str(tmp_path / "out"), *arguments, "--json"]
        )
        assert result.exit_code == 0, result.output
        return {file["preset"]: file for file in json.loads(result.stdout)["files"]}

    assert list(planned("-t", "q4_k", "-t", "Q8_0,Q4_K_M", "--dry-run")) == ["Q4_K_M", "Q8_0"]
    ladder = planned("-t", "all", "--dry-run")
    sizes = [file["bytes"] for file in ladder.values()]
    assert {"Q4_K_M", "Q6_K", "Q8_0"} < ladder.keys() and "IQ1_S" not in ladder
    assert all(larger > 1.025 * smaller for smaller, larger in itertools.pairwise(sizes))
    assert not (tmp_path / "out").exists()

    files = planned("-t", "1.1 mb", "-t", "Q4_K_L", "--effort", "fast", "--max-kld", "1", *FLAGS)
    assert 1_050_000 < (tmp_path / "out" / "llama-1.1MB.gguf").stat().st_size <= 1_100_000
    types = {
        tensor.name: tensor.type for tensor in ggufsmith.inspect(tmp_path / "out" / files["Q4_K_L"]["file"]).tensors
    }
    assert (types["token_embd.weight"], types["output.weight"], types["blk.0.attn_q.weight"]) == (
        "Q8_0",
        "Q8_0",
        "Q4_K",
    )
    with pytest.raises(ggufsmith.InputError, match="the smallest possible file"):
        ggufsmith.release(converted("llama"), "1kB", tmp_path / "out", dry_run=True)
    words = CliRunner().invoke(main, ["batch", "--help"]).output.replace(",", " ").replace(".", " ").split()
    assert {*NAMED, "Q4_K_L", "`all`", "12GB"} <= set(words)


def test_an_imatrix_and_a_recipe(release, tmp_path):
    given = ggufsmith.imatrix(release.source, tmp_path / "mine.dat", CALIBRATION_TEXT, chunks=9, context=64).path
    (recipe := tmp_path / "lean.txt").write_text("ffn=Q4_0\n.=Q8_0\n")
    (file,) = release(None, imatrix=given, recipe=recipe).files
    assert (file.file, file.effort, file.tensor_types["Q4_0"]) == ("tiny-lean.gguf", "fast", 3)
    assert release.keys(file.file)["quantize.imatrix.chunks_count"] == 9
    assert release("Q4_0", imatrix=release.folder / "tiny.imatrix").passed
    assert_consistent(contents(release.folder))
    assert not any(str(tmp_path).encode() in data for data in contents(release.folder).values())


def test_a_batch_takes_the_same_options(release, tmp_path):
    options = {"presets": ["Q8_0", "Q5_0"], "name": "{name}-v2", "override_kv": "general.author=Me", **QUICK}
    (planned,) = ggufsmith.batch(release.source, tmp_path / "all", dry_run=True, **options).models
    assert (planned.reason, (tmp_path / "all").exists()) == ("make Q8_0, make Q5_0", False)
    assert ggufsmith.batch(release.source, tmp_path / "all", **options).passed
    assert ggufsmith.inspect(tmp_path / "all" / "tiny-v2" / "tiny-v2-Q8_0.gguf").metadata["general.author"] == "Me"
