import itertools
import json
import random
import re
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import yaml

import ggufsmith
from ggufsmith.publishing.labels import place_labels
from ggufsmith.publishing.merging import Card, merged
from ggufsmith.publishing.plot import plot_svg
from ggufsmith.quant.planning.presets import PRESETS
from publisher import QUICK, tiny
from vocabularies import TEMPLATE, edit_json

pytestmark = pytest.mark.usefixtures("without_torch")


def card_in(folder):
    return (folder / "README.md").read_text("utf-8")


def test_what_a_card_says(tmp_path):
    source, out = tiny(tmp_path / "tiny"), tmp_path / "out"
    (source / "README.md").write_text(
        "---\nlicense: other\nlicense_link: TERMS.md\nlanguage: [en]\ntags: [pytorch, x]\n---\n"
    )
    (source / "TERMS.md").write_text("The terms.")
    (tmp_path / "secret").write_text("Not for release.")
    (source / "LICENSE").symlink_to(tmp_path / "secret")
    files = {file.preset: file for file in ggufsmith.release(source, "Q8_0,Q4_K_M,Q4_0", out, **QUICK).files}
    card = card_in(out)
    assert yaml.safe_load(card.split("---\n")[1]) == {
        "license": "other",
        "license_link": "TERMS.md",
        "pipeline_tag": "text-generation",
        "library_name": "gguf",
        "language": ["en"],
        "tags": ["gguf", "ggufsmith", "imatrix", "conversational", "x"],
    }
    assert ((out / "TERMS.md").read_text(), (out / "LICENSE").exists()) == ("The terms.", False)

    rows = {preset: cells.split(" | ") for preset, cells in re.findall(r"(?m)^\| \[(\w+)\]\(.*?\| (.*) \|$", card)}
    assert list(rows) == ["Q4_0", "Q4_K_M", "Q8_0"]
    fast = ggufsmith.release(source, "Q4_0", tmp_path / "fast", effort="fast", **QUICK).files[0].quality.kld
    quality, row = files["Q4_0"].quality, rows["Q4_0"]
    shown = [float(figure) for figure in (*row[2].split(" ± "), row[3], row[6])]
    assert shown == pytest.approx([quality.kld, quality.kld_stderr, quality.kld_p99, fast], rel=0.05)
    assert (
        "take [Q4_0]" in card and "llama-cli -m tiny-Q4_0.gguf" in card and "lms import --copy tiny-Q4_0.gguf" in card
    )
    assert "<|turn|>user\n{prompt}<|endoftext|>" in card
    assert re.search(r"\| Q4_K_M \| .* \| 4 × 64 tokens of .* \| \*\*Q5_0 × ", card)


def test_an_embedder_s_and_a_reranker_s_cards(copy_of, checkpoint, tmp_path):
    source = copy_of("bert")
    (source / "modules.json").write_text(json.dumps([{"type": "Transformer"}]))
    edit_json(source / "config_sentence_transformers.json", prompts={"query": "query: ```"})
    ggufsmith.release(source, "Q8_0", tmp_path / "a", chunks=1, eval_chunks=4, context=32)
    card = card_in(tmp_path / "a")
    assert '````\n"query: ```"\n````' in card and "--embeddings" in card and "llama-cli" not in card
    assert "pipeline_tag: feature-extraction" in card
    assert ggufsmith.release(
        checkpoint("xlm-reranker"), "Q8_0", tmp_path / "b", chunks=1, eval_chunks=4, context=32
    ).passed
    assert "--reranking" in card_in(tmp_path / "b") and "ollama run" not in card_in(tmp_path / "b")


def test_a_template_replaces_the_card_and_is_remembered(tmp_path):
    source, template = tiny(tmp_path / "tiny"), tmp_path / "card.jinja"
    template.write_text("{% if %}")
    with pytest.raises(ggufsmith.InputError, match=r"card\.jinja: "):
        ggufsmith.release(source, "Q8_0", tmp_path / "out", card_template=template, **QUICK)
    template.write_text("# {{ name }}\n{% for file in files %}\n- {{ file.preset }}\n{% endfor %}\n")
    ggufsmith.release(source, "Q8_0", tmp_path / "out", card_template=template, **QUICK)
    ggufsmith.release(source, "Q4_0", tmp_path / "out", **QUICK)
    assert card_in(tmp_path / "out") == "# tiny\n- Q4_0\n- Q8_0\n"


def test_edits_survive_reruns(tmp_path):
    source, out = tiny(tmp_path / "tiny"), tmp_path / "out"
    ggufsmith.release(source, "Q5_0", out, **QUICK)
    card = card_in(out).replace("# tiny in GGUF", "# My title").replace("license: mit", "license: gpl  # really")
    card = re.sub(r"(?s)## Which file fits.*?(?=## Run it)", "", card).replace("gguf) ★ |", "gguf) ★ (my pick) |")
    (out / "README.md").write_text(card + "\nThe end.\n", "utf-8-sig", newline="\r\n")
    (tmp_path / "t.jinja").write_text("Fixed. " + TEMPLATE)
    for options in ({}, {"name": "New", "eval_chunks": 3}, {"chat_template": tmp_path / "t.jinja", "eval_chunks": 3}):
        ggufsmith.release(source, "Q4_0,Q5_0,Q8_0", out, **QUICK | options)
        card = card_in(out)
        counts = [
            card.count(text) for text in ("\n# My title", "license: gpl", "(my pick)", "The end.", "GiB", "| [Q5_0]")
        ]
        assert counts == [1, 1, 1, 1, 0, 1]
    assert "tiny-Q" not in card and "Fixed. " in card
    (out / "README.md").write_text("My notes\n")
    ggufsmith.release(source, "Q5_1", out, **QUICK)
    assert card_in(out) == "My notes\n"


def test_a_merge_loses_no_added_line():
    rng = random.Random(0)

    def changed(lines, mark):
        lines = [line for line in lines if rng.random() > 0.2]
        for index in range(rng.randrange(4)):
            lines.insert(rng.randint(0, len(lines)), f"{mark}{index} added{mark}{index}")
        return Card("", "".join(line + "\n" for line in lines))

    for _ in range(300):
        lines = [rng.choice(["", "```", f"line{index} of the card"]) for index in range(rng.randrange(12))]
        ours, theirs = changed(lines, "ours"), changed(lines, "theirs")
        result = merged(Card("", "".join(line + "\n" for line in lines)), ours, theirs, keep_both=True).body
        assert sorted(re.findall(r"added\w+", result)) == sorted(re.findall(r"added\w+", ours.body + theirs.body))


def test_25_presets_have_labels_that_cover_nothing(tmp_path):
    rng, names = random.Random(0), list(PRESETS)[:25]
    for spread in (8, 30, 100):
        points = [
            (150 + 150 * (i % 4) + rng.gauss(0, spread), 120 + 80 * (i % 4) + rng.gauss(0, spread / 4))
            for i in range(25)
        ]
        boxes = place_labels(points, names, [], (0, 0, 860, 540))
        assert not any(a.meets(b) for a, b in itertools.combinations(boxes, 2))
        assert not any(box.nearest(*point) == point for box in boxes for point in points)
    (file,) = ggufsmith.release(tiny(tmp_path / "tiny"), "Q4_0", tmp_path / "out", **QUICK).files
    plot = ElementTree.fromstring(plot_svg([replace(file, preset=name, bytes=999 + i) for i, name in enumerate(names)]))
    assert set(names) < {node.text for node in plot.iter()}
