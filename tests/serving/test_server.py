"""The official client against a real server process."""

import http.client
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import openai
import pytest
from scipy.special import log_softmax

import ggufsmith
from checkpoints import reference_logits
from vocabularies import VOCAB

HELLO = [{"role": "user", "content": "Hello"}]


@contextmanager
def serving(model, *options):
    command = [sys.executable, "-m", "ggufsmith", "serve", model, "--port", "0", "-j", "1", *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = int(re.search(r"at http://127.0.0.1:(\d+)", process.stderr.readline())[1])
            with openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="secret", max_retries=0, timeout=60
            ) as client:
                yield client
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()


@pytest.fixture(scope="module")
def client(chat_model):
    with serving(chat_model, "-c", "200000") as client:
        yield client


def send(client, path, body=None, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def post(client, path, body=None, **headers):
    with (connection := send(client, path, body, **headers)).getresponse() as response:
        result = response.status, json.loads(response.read())
    connection.close()
    return result


def test_chat_whole_and_streamed(client, chat_model):
    assert [model.id for model in client.models.list()] == ["chatty"]
    options = {"model": "any", "messages": HELLO, "max_tokens": 30, "seed": 5, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**options)
    *chunks, last = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    (choice,) = whole.choices
    assert choice.message.content == ggufsmith.chat(chat_model, "Hello", max_tokens=30, seed=5).answers[0].text
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert [t for chunk in chunks for t in chunk.choices[0].logprobs.content] == choice.logprobs.content
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.completion_tokens == 30
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_echoed_log_probabilities_are_the_source_s(client, checkpoint):
    prompts = [[5, 900, 17, 44], list(range(300, 600))]
    result = client.completions.create(model="any", prompt=prompts, echo=True, max_tokens=0, logprobs=1)
    for ids, choice in zip(prompts, result.choices, strict=True):
        expected = log_softmax(reference_logits(checkpoint("llama"), ids), axis=1)[:-1]
        assert choice.logprobs.token_logprobs[0] is None
        np.testing.assert_allclose(
            choice.logprobs.token_logprobs[1:], expected[range(len(expected)), ids[1:]], atol=1e-3
        )
        np.testing.assert_allclose(
            [max(top.values()) for top in choice.logprobs.top_logprobs[1:]], expected.max(1), atol=1e-3
        )


def test_sixteen_clients_get_what_each_would_alone(client):
    def ask(number):
        options = {"model": "any", "prompt": "A shared start, " * (1 + number % 3) + str(number), "seed": number}
        return "".join(
            part.choices[0].text for part in client.completions.create(**options, max_tokens=40, stream=True)
        )

    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(ask, range(16)))
    assert together == [ask(number) for number in range(16)]
    assert len(set(together)) == 16


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_a_client_leaves_and_the_queue_is_bounded(client, stream):
    endless = {"prompt": "a", "ignore_eos": True, "stream": stream}
    connections = [send(client, "/completion", endless) for _ in range(70)]
    assert post(client, "/health") == (200, {"status": "ok"})
    status, body = post(client, "/completion", endless)
    assert (status, body["error"]["type"]) == (429, "rate_limit_error")
    for connection in connections:
        connection.close()
    while (result := post(client, "/completion", endless | {"n_predict": 2, "stream": False}))[0] == 429:
        pass
    assert result[1]["tokens_predicted"] == 2


def test_llama_cpp_s_own_endpoints(client, chat_model):
    def ids(text):
        return post(client, "/tokenize", {"content": text})[1]["tokens"]

    assert post(client, "/detokenize", {"tokens": ids("é<|turn|> 你")})[1] == {"content": "é<|turn|> 你"}
    before, after, middle, greedy = VOCAB, VOCAB + 1, VOCAB + 2, {"n_predict": 8, "temperature": 0}
    laid_out = [1, *ids("myproject\n"), 2, *ids("a.py\n"), *ids("x = 1"), 2, *ids("filename\n")]
    laid_out += [before, *ids("def f("), after, *ids("):"), middle]
    parts = {"input_prefix": "def f(", "input_suffix": "):", "input_extra": [{"filename": "a.py", "text": "x = 1"}]}
    filled, expected = (
        post(client, "/infill", parts | greedy)[1],
        post(client, "/completion", {"prompt": laid_out} | greedy)[1],
    )
    assert (filled["tokens"], filled["tokens_evaluated"], filled["stop_type"]) == (
        expected["tokens"],
        len(laid_out),
        "limit",
    )
    assert expected["timings"]["prompt_n"] == 1
    assert (
        ggufsmith.run(chat_model, "def f(", suffix="):", extra={"a.py": "x = 1"}, max_tokens=8, temp=0).text
        == filled["content"]
    )


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        ("/v1/completions", "{", {}, 400),
        ("/v1/completions", "[" * 100000, {}, 400),
        ("/v1/completions", {"prompt": [10**9]}, {}, 400),
        ("/v1/completions", {"prompt": []}, {}, 400),
        ("/v1/completions", {"prompt": [7] * 200001, "stream": True}, {}, 400),
        ("/v1/completions", {"prompt": "a", "temperature": -1}, {}, 400),
        ("/v1/completions", {"prompt": "\ud800"}, {}, 400),
        ("/v1/chat/completions", {"messages": []}, {}, 400),
        ("/v1/chat/completions", {"messages": HELLO, "response_format": {"type": "json_object"}}, {}, 400),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, {}, 400),
        ("/detokenize", {"tokens": [-1]}, {}, 400),
        ("/tokenize", " " * ((4 << 20) + 1), {}, 413),
        ("/tokenize", {}, {"Origin": "https://page.invalid"}, 403),
        ("/v1/models", None, {"Host": "page.invalid"}, 403),
        ("/nothing", None, {}, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors_have_openai_s_shape(client, path, body, headers, status):
    found, result = post(client, path, body, **headers)
    assert (found, list(result["error"])) == (status, ["message", "type", "param", "code"])


def test_encoders_behind_a_key(converted):
    texts = ["The river", "A longer text about a bridge"]
    with serving(converted("bert"), "--api-key", "secret") as client:
        result = client.embeddings.create(model="any", input=texts)
        np.testing.assert_allclose(
            [row.embedding for row in result.data], ggufsmith.embed(converted("bert"), texts).embeddings
        )
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.BadRequestError, match="cannot generate"):
            client.completions.create(model="any", prompt="a")
    with serving(converted("bert-reranker")) as client:
        (best,) = post(client, "/v1/rerank", {"query": "river", "documents": texts, "top_n": 1})[1]["results"]
        expected = ggufsmith.rerank(converted("bert-reranker"), "river", texts)
        assert best == {"index": expected.order[0], "relevance_score": max(expected.scores)}


def test_another_address_is_refused_without_a_key(tmp_path, monkeypatch):
    monkeypatch.delenv("GGUFSMITH_API_KEY", raising=False)
    with pytest.raises(ggufsmith.InputError, match="needs --api-key"):
        ggufsmith.serve(tmp_path / "none.gguf", host="0.0.0.0")


def test_a_tool_call_s_arguments_reach_the_template_parsed(converted, tmp_path):
    template = (
        "tokenizer.chat_template={% for c in messages[-1].tool_calls %}{{ c.function.arguments.city }}{% endfor %}"
    )
    file = ggufsmith.edit(converted("llama"), tmp_path / "tools.gguf", override_kv=template).path

    def ask(arguments):
        calls = [{"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}]
        return client.chat.completions.create(
            model="", messages=[{"role": "assistant", "tool_calls": calls}], max_tokens=1
        )

    with serving(file) as client:
        assert ask('{"city": "Ulan Bator"}').usage.prompt_tokens == len(ggufsmith.tokenize(file, text="Ulan Bator").ids)
        with pytest.raises(openai.BadRequestError, match="arguments are not JSON"):
            ask("{city")


def test_a_recurrent_model_answers_as_if_afresh_when_a_prompt_goes_back(converted):
    model, start = converted("qwen3.5-moe"), "The old bridge, not the weir, held the water back for many years, and "
    with serving(model) as client:
        for prompt in (start + "then it fell into the river", start + "so", start[:20], start + "so"):
            served = client.completions.create(model="any", prompt=prompt, max_tokens=12, temperature=0)
            assert served.choices[0].text == ggufsmith.run(model, prompt, max_tokens=12, temp=0).text
