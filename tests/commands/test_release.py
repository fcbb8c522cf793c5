import hashlib
import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

import ggufsmith
from ggufsmith.checks.smoke import CITIES, QUESTIONS, SmokeTest
from ggufsmith.cli import main
from ggufsmith.core.model import Tensor
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.data import CALIBRATION_TEXT, EVALUATION_TEXT
from ggufsmith.pipeline.job import Job
from ggufsmith.publishing.stored import read_report
from ggufsmith.quant.tensors import floats_of
from ggufsmith.runtime.generation.generator import Completion, Generator

DOCUMENTS = ("README.md", "report.json", "SHA256SUMS", "divergence.svg")
TEXT = f"evaluation-{hashlib.sha256(EVALUATION_TEXT.read_bytes()).hexdigest()[:8]}.txt"
QUICK = {"chunks": 4, "eval_chunks": 24, "context": 64, "max_kld": 0.2}


@pytest.mark.parametrize("name", ["llama-spm", "gpt2", "granitemoe"])
def test_a_release_runs_in_llama_cpp(llama_cpp, checkpoint, tmp_path, name):
    report = ggufsmith.release(checkpoint(name), output=tmp_path, **QUICK)
    files = [f"{name}-{preset}.gguf" for preset in ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")]
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted([*files, f"{name}.imatrix", TEXT, *DOCUMENTS])
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored["passed"]
    assert [(f["file"], f["bytes"]) for f in stored["files"]] == [(f, (tmp_path / f).stat().st_size) for f in files]
    assert report.files[0].quality.kld > report.files[1].quality.kld > report.files[3].quality.kld > 0
    for file in report.files:
        options = ("-f", EVALUATION_TEXT, "-c", 64, "--chunks", 24, "-t", 1, "-ub", 16)
        output = llama_cpp("perplexity", "-m", tmp_path / file.file, *options, ending="PPL =")
        assert float(output.split("PPL = ")[1].split()[0]) == pytest.approx(file.quality.perplexity, 5e-3)
    assert read_gguf(tmp_path / files[0]).metadata["quantize.imatrix.dataset"] == "calibration.txt"
    for path in tmp_path.iterdir():
        assert str(checkpoint(name).parent).encode() not in path.read_bytes()


def test_bytes_do_not_depend_on_the_thread_count(checkpoint, tmp_path):
    for threads in (1, 5):
        ggufsmith.release(checkpoint("granitemoe"), "q4_k_m", tmp_path / str(threads), chunks=50, eval_chunks=6,
                          context=64, threads=threads)  # fmt: skip
    for path in (tmp_path / "1").iterdir():
        assert path.read_bytes() == (tmp_path / "5" / path.name).read_bytes()


def shuffled(data):
    return np.random.default_rng(0).permutation(data)


def poisoned(data):
    data[0, :2] = 0xFF
    return data


def one_expert_shuffled(data):
    data[:256] = shuffled(data[:256])
    return data


@pytest.mark.parametrize(
    ("tensor", "damage", "cause"),
    [
        ("blk.1.attn_k.weight", shuffled, "blk.1.attn_k.weight is unlike its source"),
        ("blk.1.ffn_up_exps.weight", one_expert_shuffled, "blk.1.ffn_up_exps.weight is unlike its source: in expert 0"),
        ("blk.0.attn_q.weight", poisoned, "blk.0.attn_q.weight holds NaN"),
        ("output_norm.weight", lambda data: (data.view(np.float32) * 5).view(np.uint8), "output_norm.weight is unlike"),
    ],
)
def test_a_file_damaged_on_disk_fails_and_does_not_get_its_name(
    checkpoint, tmp_path, monkeypatch, tensor, damage, cause
):
    write = Job.write

    def write_then_damage(*arguments):
        for finished in write(*arguments):
            for path in finished.get("granitemoe-Q4_K_M.gguf", []):
                stored = read_gguf(path).tensors[tensor].read_all()
                path.write_bytes(path.read_bytes().replace(stored.tobytes(), damage(stored).tobytes()))
            yield finished

    monkeypatch.setattr(Job, "write", write_then_damage)
    options = ["-t", "Q4_K_M,Q8_0", "-o", str(tmp_path), "-c", "64", "--chunks", "4", "--eval-chunks", "2"]
    result = CliRunner().invoke(main, ["release", str(checkpoint("granitemoe")), *options])
    assert result.exit_code == 1
    assert f"Q4_K_M failed: {cause}" in result.stdout
    assert {path.name for path in tmp_path.iterdir()} == {
        "granitemoe-Q4_K_M.gguf.failed",
        "granitemoe-Q8_0.gguf",
        "granitemoe.imatrix",
        TEXT,
        *DOCUMENTS,
    }
    assert [file["passed"] for file in json.loads((tmp_path / "report.json").read_text())["files"]] == [False, True]


def test_a_hostile_name_and_licence_stay_text(converted, tmp_path):
    from ggufsmith.core.writer import write_gguf

    model, licence = read_gguf(converted("granite")), "mit\n---\n<script>"
    write_gguf(replace(model, metadata={**model.metadata, "general.license": licence}), tmp_path / "a `b`;c-F32.gguf")
    report = ggufsmith.release(tmp_path / "a `b`;c-F32.gguf", "Q8_0", tmp_path / "out", **QUICK)
    assert report.files[0].file == "a-b-c-Q8_0.gguf"
    front = yaml.safe_load((tmp_path / "out" / "README.md").read_text("utf-8").split("---\n")[1])
    assert front["license"] == r"mit\n---\n<script>"


def test_the_bundled_texts_share_no_passage():
    def passages(path):
        words = path.read_text("utf-8").split()
        return [tuple(words[i : i + 10]) for i in range(len(words) - 10)]

    calibration, evaluation = passages(CALIBRATION_TEXT), passages(EVALUATION_TEXT)
    assert not set(calibration) & set(evaluation)
    assert len(set(calibration)) > 0.99 * len(calibration) > 20_000


def test_a_release_is_ready_to_publish(llama_cpp, converted, tmp_path):
    ggufsmith.release(converted("llama"), "Q4_0,Q8_0", tmp_path, split_max_size="700kB", effort="fast", **QUICK)
    report = ggufsmith.release(converted("llama"), "Q4_0,Q8_0", tmp_path, split_max_size="1.2MB", **QUICK)
    listed = dict(line.split("  ")[::-1] for line in (tmp_path / "SHA256SUMS").read_text().splitlines())
    assert listed == {
        p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in tmp_path.iterdir() if p.name not in DOCUMENTS
    }
    assert list(listed) == [
        TEXT,
        "llama-Q4_0.gguf",
        *(f"llama-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)),
        "llama.imatrix",
    ]
    assert read_report(tmp_path / "report.json") == report
    assert {"Q4_0", "Q8_0"} < {node.text for node in ElementTree.parse(tmp_path / "divergence.svg").iter()}
    assert "| 1 GiB | [Q8_0](llama-Q8_0-00001-of-00002.gguf) |" in (tmp_path / "README.md").read_text("utf-8")

    alone = ggufsmith.imatrix(converted("llama"), tmp_path / "alone", chunks=4, context=64).path
    assert alone.read_bytes() == (tmp_path / "llama.imatrix").read_bytes()
    llama_cpp("quantize", "--imatrix", tmp_path / "llama.imatrix", converted("llama"), tmp_path / "theirs", "Q4_0")
    files = [tmp_path / "theirs", *(tmp_path / file.file for file in report.files)]
    ranking = ggufsmith.evaluate(files, base=converted("llama"), chunks=24, context=64)
    assert [entry.model for entry in ranking.files] == list(map(str, files[::-1]))
    assert ranking.files[1].result == report.files[0].quality


def test_the_smoke_test_fails_a_file_that_runs_on_where_its_source_stops(chat_model):
    endless = read_gguf(chat_model)
    first = ggufsmith.chat(chat_model, QUESTIONS[0], temp=0, max_tokens=3).answers[0].ids[-1]
    stopping = replace(endless, metadata={**endless.metadata, "tokenizer.ggml.eot_token_id": first})
    muted = floats_of(endless.tensors["output.weight"]).copy()
    muted[[0, 1, 2]] = 0  # so that sampling never meets a stop token
    endless = replace(endless, tensors={**endless.tensors, "output.weight": Tensor.from_floats(muted)})
    check, answers = SmokeTest(stopping).run(stopping)
    assert (check.status, answers[0].stopped) == ("passed", True)
    assert SmokeTest(stopping).run(endless)[0].status == "failed"
    assert SmokeTest(endless).run(endless)[0].status == "skipped"


@pytest.mark.parametrize(
    ("file_calls", "source_calls", "status", "detail"),
    [
        (CITIES[2:], (), "passed", "it calls a tool"),
        ((), CITIES[:2], "passed", "it calls no tool"),
        ((), CITIES, "failed", "for none of 3 questions"),
    ],
)
def test_the_smoke_test_fails_a_file_that_has_lost_its_tools(
    chat_model, monkeypatch, file_calls, source_calls, status, detail
):
    model = read_gguf(chat_model)
    model.metadata[TEMPLATE_KEY] = "{{ tools | tojson if tools }}" + model.metadata[TEMPLATE_KEY]
    file = replace(model, source="file")

    def scripted(generator, prompt):
        asked = generator.tokenizer.decode(prompt.ids)
        cities = [city for city in (file_calls if generator.model is file else source_calls) if city in asked]
        text = json.dumps({"name": "get_weather", "arguments": {"city": cities[0]}}) if cities else "It may rain."
        return Completion(text, generator.tokenizer.encode(text, False), "token", None, None)

    monkeypatch.setattr(Generator, "complete", scripted)
    check, answers = SmokeTest(model).run(file)
    assert (check.status, detail in check.detail) == (status, True)
    assert CITIES[2] in answers[-1].question
