import json

import numpy as np
import pytest

import ggufsmith
from ggufsmith.core.reader import read_gguf
from ggufsmith.runtime.chat.templates import ChatTemplate
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import calibration_chunks

PAIRS = [(f"What is {n} + {n}?", f"It is {2 * n}, «of course».") for n in range(30)]


def turns(question, answer, content=str):
    return [{"role": "user", "content": content(question)}, {"role": "assistant", "content": content(answer)}]


def sharegpt(question, answer):
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


RECORDS = {
    "bare turns": turns,
    "parts": lambda *pair: {"messages": turns(*pair, lambda text: [{"type": "text", "text": text}])},
    "ShareGPT": sharegpt,
    "ShareGPT under messages": lambda *pair: {"messages": sharegpt(*pair)["conversations"]},
    "conversation": lambda *pair: {"id": 1, "conversation": turns(*pair)},
    "prompt": lambda question, answer: {"prompt": question, "completion": answer},
    "Alpaca": lambda question, answer: {"instruction": question, "input": "", "output": answer},
}
FILES = {
    "lines.jsonl": lambda records: "\r\n".join(map(json.dumps, records)),
    "lines.json": lambda records: "\n\n".join(map(json.dumps, records)),
    "array.JSON": lambda records: json.dumps(records, indent=2),
    "array.jsonl": json.dumps,
    "lines.txt": lambda records: "\n".join(map(json.dumps, records)),
}


def chunks_of(model, path, text):
    path.write_text(text, "utf-8-sig", newline="")
    return calibration_chunks(read_gguf(model), path, 32, None, False)


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("form", RECORDS)
def test_every_form_of_chat_records_gives_the_same_tokens(chat_model, tmp_path, form, file):
    plain = "\n".join(json.dumps({"messages": turns(*pair)}) for pair in PAIRS)
    found = chunks_of(chat_model, tmp_path / file, FILES[file]([RECORDS[form](*pair) for pair in PAIRS]))
    assert np.array_equal(found, chunks_of(chat_model, tmp_path / "plain.jsonl", plain))


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "user", "text": "a"}]}, "has no text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url', and only text"),
        ({"messages": [{"content": "a"}]}, "'role' is missing"),
        ({"question": "a"}, "expected an object with"),
    ],
)
def test_a_record_that_cannot_be_read_is_named(chat_model, tmp_path, record, cause):
    with pytest.raises(ggufsmith.InputError, match=rf"a\.jsonl, line 3: .*{cause}"):
        chunks_of(chat_model, tmp_path / "a.jsonl", '{"text": "a"}\n\n' + json.dumps(record))


@pytest.mark.parametrize("name", ["long.txt", "long.jsonl"])
@pytest.mark.parametrize("length", [3000, 60_000])
def test_a_long_text_is_sampled_from_start_to_end_within_the_budget(chat_model, tmp_path, monkeypatch, name, length):
    monkeypatch.setattr("ggufsmith.source.CALIBRATION_TOKENS", 8192)
    lines = [f"{word} and so on" for word in ("first", "middle", "last") for _ in range(length // 3)]
    text = "\n".join(lines if name.endswith("txt") else (json.dumps({"text": line}) for line in lines))
    chunks, model = chunks_of(chat_model, tmp_path / name, text), read_gguf(chat_model)
    printed = Tokenizer(model).decode(chunks.ravel().tolist())
    counts = [printed.count(word) for word in ("first", "middle", "last")]
    assert (chunks.size, max(counts) < 2 * min(counts)) == (8192, True)
    assert len(calibration_chunks(model, tmp_path / name, 32, 300, False)) == 300


CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": "é"}'}}]}


@pytest.mark.parametrize(
    "use",
    ["{{ arguments | tojson }}", "{{ '' + arguments }}", "{{ arguments }}", '{"a": "{{ arguments.a }}"}'],
)
def test_a_tool_call_s_arguments_reach_a_template_in_the_form_that_it_takes(use):
    template = ChatTemplate("{% set arguments = messages[0].tool_calls[0].function.arguments %}" + use, {})
    assert template.render([CALL]) == '{"a": "é"}'
