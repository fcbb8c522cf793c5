"""Divergence by kind of text, and greedy agreement."""

import tomllib
from dataclasses import replace

import numpy as np
import pytest
from click.testing import CliRunner
from scipy.special import log_softmax

import ggufsmith
from checkpoints import edit_weights, reference_logits
from ggufsmith.cli import main
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.core.writer import write_gguf
from ggufsmith.data import KINDS
from ggufsmith.publishing.stored import read_report
from ggufsmith.runtime.chat.prompts import Prompter
from ggufsmith.runtime.generation.generator import Generator, Prompt
from ggufsmith.runtime.generation.sampling import Sampling
from vocabularies import TEMPLATE

BOOK = tomllib.loads(KINDS.read_text("utf-8"))


def test_a_kind_s_divergence_is_that_of_transformers_logits(checkpoint, converted, copy_of):
    edit_weights(other := copy_of("llama"), lambda weights: weights["model.layers.1.mlp.down_proj.weight"].mul_(0.8))
    found = ggufsmith.evaluate(other, base=converted("llama"), chunks=1, kinds=True).kinds
    klds = []
    for ids in map(Prompter(read_gguf(converted("llama"))).opening, BOOK["passages"]["code"]):
        ours, base = (
            log_softmax(reference_logits(folder, ids), axis=1)[7:-1] for folder in (other, checkpoint("llama"))
        )
        klds += list((np.exp(base) * (base - ours)).sum(axis=1))
    assert found["code"] == pytest.approx(np.mean(klds), rel=0.02)


def test_greedy_agreement_is_what_generating_with_both_files_gives(chat_model, tmp_path):
    file = ggufsmith.quantize(chat_model, "Q8_0", tmp_path / "file.gguf").path
    result = ggufsmith.evaluate(file, base=chat_model, chunks=1, kinds=True)
    prompter = Prompter(read_gguf(chat_model))
    prompts = [*map(prompter.opening, BOOK["openings"]), *map(prompter.question, BOOK["questions"])]
    generators = [Generator(read_gguf(path)) for path in (chat_model, file)]
    pairs = [[generator.complete(Prompt(ids, Sampling(0), 32)).ids for generator in generators] for ids in prompts]
    runs = [np.cumprod([a == b for a, b in zip(*pair, strict=False)]).sum() for pair in pairs]
    assert 0 < result.greedy < 1
    assert result.greedy == pytest.approx(np.mean([a == b for a, b in pairs]), abs=0.1)  # near ties may fall either way
    assert result.greedy_tokens == pytest.approx(np.mean(runs), abs=2)


def test_a_release_reports_every_kind_that_its_model_can_take(chat_model, tmp_path, text):
    model = read_gguf(chat_model)
    keys = {TEMPLATE_KEY: "{{ tools | tojson if tools }}" + TEMPLATE, "llama.context_length": 4096}
    write_gguf(replace(model, metadata=model.metadata | keys), able := tmp_path / "able.gguf")
    report = ggufsmith.release(able, "Q4_0,Q8_0", tmp_path / "out", effort="fast", chunks=1, eval_file=text)
    coarse, fine = (file.quality for file in report.files)
    assert list(fine.kinds) == ["prose", "code", "other languages", "chat with tools", "long context"]
    assert all(coarse.kinds[kind] > 10 * kld > 0 for kind, kld in fine.kinds.items())
    assert coarse.greedy_tokens < fine.greedy_tokens
    assert read_report(tmp_path / "out" / "report.json") == report
    for shown in (str(report), (tmp_path / "out" / "README.md").read_text("utf-8")):
        assert "| Chat with tools | Long context | Greedy agreement" in shown


def test_eval_measures_the_kinds_unless_it_is_given_a_text_or_a_length(converted):
    def printed(*options):
        return CliRunner().invoke(main, ["eval", *map(str, (converted("gpt2"), *options))]).output

    base = ("--base", converted("gpt2"))
    assert "greedy agreement 100%" in printed(*base)
    assert "greedy" not in printed(*base, "--chunks", 1) + printed(*base, "--no-kinds")
    assert "give one" in printed("--kinds")
