from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from scipy.special import softmax

import ggufsmith
from checkpoints import DECODERS, reference_logits, reference_model
from ggufsmith.cli import main
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.threads import use_threads
from ggufsmith.runtime.chat.templates import ChatTemplate
from ggufsmith.runtime.generation.batched import continuations
from ggufsmith.runtime.generation.generator import Generator, Prompt
from ggufsmith.runtime.generation.sampling import Sampler, Sampling
from ggufsmith.runtime.generation.session import Session
from ggufsmith.runtime.generation.text import TextStream
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from vocabularies import TEMPLATE

IDS = np.random.default_rng(0).integers(5, 1000, 50).tolist()


def logits_after(session, *parts):
    session.rewind([])
    return np.concatenate([session.logits(x) for part in parts for x in session.extend(part, lambda: None)])


@pytest.mark.parametrize("name", DECODERS)
def test_a_token_at_a_time_gives_the_source_s_logits(checkpoint, converted, name):
    with use_threads(2):
        session = Session(read_gguf(converted(name)), 64)
    stepped, expected = logits_after(session, IDS[:7], *([i] for i in IDS[7:])), reference_logits(checkpoint(name), IDS)
    assert np.abs(stepped - expected).max() < 1e-3 * expected.std()
    assert np.array_equal(logits_after(session, IDS), stepped)


@pytest.mark.parametrize(
    ("name", "preset"),
    [("granitemoe", "Q4_K_M"), ("qwen2-moe", "Q8_0"), ("rwkv6", "Q5_0"), ("qwen3.5-moe", "Q5_0"), ("gemma4-e", "Q8_0")],
)
def test_what_is_cached_never_changes_an_answer(converted, tmp_path, name, preset):
    model = read_gguf(ggufsmith.quantize(converted(name), preset, tmp_path / "file").path)
    prompt, used = Prompt(IDS, Sampling(seed=3), 30, ignore_eos=True), Generator(model)
    fresh = Generator(model).complete(prompt)

    def leave():
        if next(checks) == 2:
            raise KeyboardInterrupt

    used.complete(replace(prompt, ids=IDS[:30], max_tokens=1))
    first, checks = used.complete(prompt), iter(range(9))
    with pytest.raises(KeyboardInterrupt):
        used.complete(replace(prompt, ids=IDS[:20] + IDS), check=leave)
    assert first.ids == used.complete(prompt).ids == fresh.ids
    assert (first.timings.cached_tokens, fresh.timings.cached_tokens) == (30, 0)


def test_a_recurrent_model_goes_back_only_to_near_the_end_of_a_prompt(converted):
    model = read_gguf(converted("qwen3-next"))
    used = Generator(model)
    used.complete(Prompt(IDS[:30], Sampling(seed=3), 9, ignore_eos=True))
    for ids, cached in ((IDS[:27] + IDS, 22), (IDS[:27] + IDS, 69), (IDS[:25] + IDS, 22), (IDS[:10] + IDS, 0)):
        prompt = Prompt(ids, Sampling(seed=3), 9, ignore_eos=True)
        answer = used.complete(prompt)
        assert (answer.ids, answer.timings.cached_tokens) == (Generator(model).complete(prompt).ids, cached)


def test_greedy_output_is_transformers(checkpoint):
    ids = ggufsmith.tokenize(checkpoint("llama-spm"), text="The river").ids
    expected = reference_model(checkpoint("llama-spm")).generate(
        torch.tensor([ids]), attention_mask=torch.ones(1, len(ids)), max_new_tokens=64, do_sample=False
    )
    assert (
        ggufsmith.run(checkpoint("llama-spm"), "The river", max_tokens=64, temp=0).ids
        == expected[0, len(ids) :].tolist()
    )


@pytest.mark.parametrize(
    ("how", "kept"),
    [({}, 6), ({"top_k": 3}, 3), ({"top_p": 0.6}, 2), ({"min_p": 0.1}, 4), ({"temp": 0.5}, 6), ({"top_p": 0}, 1)],
    ids=str,
)
def test_samples_follow_the_cut_distribution(how, kept):
    logits, sampling = np.log(np.float32([16, 32, 1, 8, 2, 4])), replace(Sampling(1, 0, 1, 0, seed=1), **how)
    sampler = Sampler(sampling)
    expected = softmax(np.where(logits >= np.sort(logits)[-kept], logits / sampling.temp, -np.inf))
    counts = np.bincount([sampler.pick(logits, [0]) for _ in range(3000)], minlength=6)
    np.testing.assert_allclose(counts / 3000, expected, atol=0.025)
    assert not counts[expected == 0].any()


@pytest.mark.parametrize(
    ("how", "picked"),
    [
        ({}, 0),
        ({"repeat_penalty": 2}, 2),
        ({"frequency_penalty": 0.3}, 1),
        ({"presence_penalty": 0.9}, 0),
        ({"presence_penalty": 1.1}, 2),
        ({"presence_penalty": 9, "repeat_last_n": 1}, 0),
        ({"logit_bias": {3: 9}}, 3),
    ],
    ids=str,
)
def test_penalties(how, picked):
    assert Sampler(Sampling(temp=0, **how)).pick(np.float32([4, 3.8, 3, 0]), [0, 0, 1]) == picked


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_of_the_bytes_splits_a_character_or_leaks_a_stop_string(seed):
    rng, stream = np.random.default_rng(seed), TextStream(["é🙂a", "aab"])
    text = "".join(rng.choice(list("é🙂ab"), 25))
    parts = np.split(np.frombuffer(text.encode(), np.uint8), np.sort(rng.integers(0, 40, 30)))
    shown = [stream.add(part.tobytes(), index == 30) for index, part in enumerate(parts)]
    assert "".join(shown) == text.split("é🙂a")[0].split("aab")[0] or "".join(shown) == text.split("aab")[0]


@pytest.mark.parametrize("name", ["llama", "llama-spm", "rwkv6"])
def test_ids_decode_to_their_text(converted, name):
    tokenizer, text = Tokenizer(read_gguf(converted(name))), "Ein Bär\tsagt:  你好 🙂\n"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_limits_and_stops(chat_model):
    whole = ggufsmith.run(chat_model, "Once", seed=1, context=40)
    assert (whole.finish, whole.timings.prompt_tokens + len(whole.ids)) == ("length", 41)
    stopped = ggufsmith.run(chat_model, "Once", seed=1, stop=whole.text[20:27])
    assert (stopped.text, stopped.finish) == (whole.text[:20], "string")
    for token in (0, 2):  # the end of a text, and of a file
        ended = ggufsmith.run(chat_model, "Once", logit_bias={token: 99})
        assert (ended.text, ended.ids, ended.finish) == ("", [token], "token")
    with pytest.raises(ggufsmith.InputError, match=r"the prompt has \d+ tokens, and the context holds 8"):
        ggufsmith.run(chat_model, "word " * 20, context=8)


def test_the_commands_stream_what_the_functions_return(chat_model):
    options = ["-n", "9", "--seed", "4", "-q"]
    result = CliRunner().invoke(main, ["run", str(chat_model), "-p", "Hi", *options])
    assert result.stdout == ggufsmith.run(chat_model, "Hi", max_tokens=9, seed=4).text + "\n"
    result = CliRunner().invoke(main, ["chat", str(chat_model), *options], input="One\r\n\nTwo\n")
    talk = ggufsmith.chat(chat_model, ["One", "Two"], max_tokens=9, seed=4)
    assert result.stdout == "".join(answer.text + "\n" for answer in talk.answers)
    assert talk.answers[1].timings.cached_tokens >= talk.answers[0].timings.prompt_tokens


GLM = "[gMASK]<sop>{% for m in messages %}<|{{ m['role'] }}|>\n{{ m['content'] }}{% endfor %}<|assistant|>"
TOOLS = "{{ {'é': messages} | tojson(indent=1) }}{% generation %}{{ tools is none }}{% endgeneration %}{{ unk_token }}"


@pytest.mark.parametrize("template", [TEMPLATE, GLM, TOOLS])
def test_chat_ids_are_transformers(copy_of, template):
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder := copy_of("glm4"))
    theirs.add_special_tokens({"additional_special_tokens": ["[gMASK]", "<sop>", "<|user|>", "<|assistant|>"]})
    theirs.chat_template = template
    theirs.save_pretrained(folder)
    model = read_gguf(ggufsmith.convert(folder, folder / "out.gguf").path)
    tokenizer, turns = (
        Tokenizer(model),
        [{"role": "user", "content": " ¿Qué <b>?\n"}, {"role": "assistant", "content": "x"}],
    )
    ours = tokenizer.encode(ChatTemplate.of(model, tokenizer).render(turns), add_special=False)
    assert ours == theirs.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


@pytest.mark.parametrize(
    "template",
    [
        "{{ cycler.__init__.__globals__.os.system('true') }}",
        "{% include '/etc/hostname' %}",
        "{{ 'a' * 10 ** 10 }}",
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
    ],
)
def test_a_hostile_template_is_an_error_and_the_next_one_works(template):
    with pytest.raises(ggufsmith.InputError, match="the chat template fails"):
        ChatTemplate(template, {}).render([])
    assert ChatTemplate("{{ messages | length }}", {}).render([{}]) == "1"


@pytest.mark.parametrize("name", DECODERS)
def test_prompts_side_by_side_are_continued_greedily_as_the_source_would(checkpoint, converted, name):
    prompts = [IDS[:1], IDS[3:20], IDS[20:26]]
    with use_threads(2):
        answers = continuations(read_gguf(converted(name)), prompts, 6, Sampling(0), lambda token: False)
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = reference_logits(checkpoint(name), prompt + answer)[len(prompt) - 1 : -1]
        assert len(answer) == 6
        assert (logits.max(axis=1) - logits[range(6), answer]).max() < 0.01 * logits.std()


@pytest.mark.parametrize("name", ["granitemoe", "qwen3.5-moe", "gemma4-e"])
def test_sampled_continuations_do_not_depend_on_memory_or_threads(converted, monkeypatch, name):
    model = read_gguf(converted(name))
    arguments = model, [IDS[: 3 * n + 1] for n in range(8)] + [IDS * 11], 12, Sampling(1), lambda token: token % 9 == 0
    with use_threads(3):
        together = continuations(*arguments)
    monkeypatch.setattr("ggufsmith.runtime.generation.batched.available_memory", lambda: 0)
    assert continuations(*arguments) == together
    assert all(token % 9 for answer in together for token in answer[:-1])
    assert all(len(answer) == 12 or answer[-1] % 9 == 0 for answer in together)
    assert min(map(len, together)) < 12
