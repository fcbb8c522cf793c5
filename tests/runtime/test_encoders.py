import json
import re

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

import ggufsmith
from checkpoints import ENCODERS, reference_model
from ggufsmith.core.reader import read_gguf
from ggufsmith.runtime.evaluation.pooling import label_logits, pooled
from ggufsmith.runtime.passes.sequences import Tree
from ggufsmith.source import open_source
from vocabularies import edit_json

TEXT = "The river was measured at three points, and the tables showed it."


def our_result(file):
    model, ids = read_gguf(file), np.array([ggufsmith.tokenize(file, text=TEXT).ids])
    states = pooled(model, [Tree(ids[0].tolist())])
    return ids, (label_logits(model, states) if "cls.weight" in model.tensors else states)[0]


@pytest.mark.parametrize("name", ENCODERS)
def test_results_match_transformers_and_llama_cpp(llama_cpp, checkpoint, converted, name):
    ids, ours = our_result(converted(name))
    with torch.no_grad():
        output = reference_model(checkpoint(name))(torch.tensor(ids), output_hidden_states=True)
    expected = output.logits[0] if "reranker" in name else output.hidden_states[-1][0].mean(0)
    np.testing.assert_allclose(ours, expected, atol=1e-4)

    options = ("-p", TEXT, "--embd-normalize", -1, "--embd-output-format", "array", "-t", 1)
    output = llama_cpp("embedding", "-m", converted(name), *options, ending="]]")
    theirs = re.search(r"\[\[(.*)\]\]", output)[1].split(",")[: len(ours)]  # past a reranker's scores lies garbage
    np.testing.assert_allclose(ours, list(map(float, theirs)), atol=1e-2)


def test_pooling_follows_sentence_transformers(copy_of):
    folder, modules = copy_of("bert"), [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir()
    edit_json(folder / "1_Pooling" / "config.json", pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)
    ids, ours = our_result(ggufsmith.convert(folder, folder / "out.gguf").path)
    with torch.no_grad():
        np.testing.assert_allclose(ours, reference_model(folder)(torch.tensor(ids)).last_hidden_state[0, 0], atol=1e-4)
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "sentence_transformers.models.Dense"}]))
    with pytest.raises(ggufsmith.InputError, match="cannot run its Dense module"):
        ggufsmith.inspect(folder)


@pytest.mark.parametrize("name", ["bert", "xlm-reranker"])
def test_an_encoder_s_release_is_judged_by_cosine_and_rank(checkpoint, tmp_path, name):
    report = ggufsmith.release(checkpoint(name), "Q5_0,Q8_0", tmp_path, chunks=16, eval_chunks=40)
    coarse, fine = (file.quality for file in report.files)
    assert report.passed
    assert 0.97 < coarse.cosine < fine.cosine < 1
    assert 0.9 < coarse.rank_agreement < 1
    assert "| Cosine similarity | Rank agreement |" in str(report)
    assert ggufsmith.evaluate(tmp_path / report.files[1].file, base=checkpoint(name), chunks=40) == fine
    with pytest.raises(ggufsmith.InputError, match="has no perplexity"):
        ggufsmith.evaluate(checkpoint(name))


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_texts_of_any_lengths_embed_as_each_does_alone(checkpoint, converted, name):
    texts = [TEXT, "Short.", TEXT * 3, "a"]
    for text, ours in zip(texts, ggufsmith.embed(converted(name), texts).embeddings, strict=True):
        with torch.no_grad():
            ids = torch.tensor([ggufsmith.tokenize(converted(name), text=text).ids])
            expected = reference_model(checkpoint(name))(ids, output_hidden_states=True).hidden_states[-1][0].mean(0)
        np.testing.assert_allclose(ours, expected / expected.norm(), atol=1e-5)
    with pytest.raises(ggufsmith.InputError, match=r"input 2 has \d+ tokens"):
        ggufsmith.embed(converted(name), [TEXT, TEXT * 30])


@pytest.mark.parametrize("name", ["bert-reranker", "xlm-reranker"])
def test_pairs_score_as_in_transformers_with_one_token_type(checkpoint, converted, name):
    documents, tokenizer = [TEXT, "Short.", "The bridge"], Tokenizer.from_file(str(checkpoint(name) / "tokenizer.json"))
    with torch.no_grad():
        pairs = (torch.tensor([tokenizer.encode("Which river?", text).ids]) for text in documents)
        expected = [reference_model(checkpoint(name))(ids).logits.item() for ids in pairs]
    ours = ggufsmith.rerank(converted(name), "Which river?", documents)
    np.testing.assert_allclose(ours.scores, expected, atol=1e-4)
    assert ours.order == np.argsort(expected)[::-1].tolist()


def test_too_few_chunks_to_rank_are_refused_before_any_file_is_made(checkpoint, tmp_path, monkeypatch):
    monkeypatch.delattr("ggufsmith.pipeline.job.Job.write")
    with pytest.raises(ggufsmith.InputError, match="at least 3 chunks, and there are 2"):
        ggufsmith.release(checkpoint("bert"), "Q8_0", tmp_path, eval_chunks=2)


@pytest.mark.parametrize(("name", "status"), [("bert-reranker", "failed"), ("xlm-reranker", "passed")])
def test_a_reranker_is_judged_on_pairs_as_its_author_frames_them(programs, checkpoint, converted, name, status):
    for source in (checkpoint(name), converted(name)):
        checks = {check.name: check for check in ggufsmith.verify(converted(name), source, llama_cpp=programs).checks}
        assert (checks["pairs"].status, checks["llama.cpp"].status) == (status, "passed")
        assert ("has no token types" in checks["pairs"].detail) == (status == "failed")


def test_token_types_are_run_as_transformers_runs_them(checkpoint):
    source = open_source(checkpoint("bert-reranker"))
    ids, types = source.pair_encoder("Which river?", TEXT)
    with torch.no_grad():
        expected = reference_model(checkpoint("bert-reranker"))(
            torch.tensor([ids]), token_type_ids=torch.tensor([types])
        )
    assert types[-1] == 1
    np.testing.assert_allclose(
        label_logits(source.model, pooled(source.model, [Tree(ids, types=types)])), expected.logits, atol=1e-4
    )
