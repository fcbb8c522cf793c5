"""Exported tokenizers, run by our runtime, against their sources and against llama.cpp."""

import functools
import json
import random
import re
from dataclasses import replace

import pytest
import regex
import sentencepiece
import tiktoken
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

import ggufsmith
import vocabularies
from ggufsmith.checks.programs import Programs
from ggufsmith.checks.tokens import AWKWARD_TEXTS, check_tokens
from ggufsmith.convertor.vocab import splitting
from ggufsmith.core.writer import write_gguf
from ggufsmith.runtime.chat.templates import ChatTemplate
from ggufsmith.runtime.tokenizers.pretokenizers import PRETOKENIZERS
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import open_source
from vocabularies import (
    TEKKEN_PATTERN,
    TEMPLATE,
    VOCAB,
    byte_ranks,
    edit_json,
    sentencepiece_model,
    split_by,
    tekken,
    unigram_model,
)

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def jumbles(*extra, count=150):
    rng = random.Random(0)
    parts = [*re.findall(r"(?s)\w{1,6}|.", "".join(AWKWARD_TEXTS[:-1]) + "the of and"), *[" ", "\n", *extra] * 20]
    return ["".join(rng.choices(parts, k=rng.randrange(1, 25))) for _ in range(count)]


def edit_tokenizer(folder, **stages):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for stage, value in stages.items():
        value(tokenizer) if stage == "edit" else setattr(tokenizer, stage, value)
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


@functools.cache
def revealing_json():
    """Trained on the jumbles with no splitting at all, so that a cut in the wrong place changes their ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = split_by()
    specials = ["<|endoftext|>", "<|begin|>", "<|turn|>"]
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "max_token_length": 4, "show_progress": False}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCAB, special_tokens=specials, **options)
    tokenizer.train_from_iterator([*AWKWARD_TEXTS * 9, *jumbles()], trainer)
    return tokenizer.to_str()


def ours(folder):
    return Tokenizer(open_source(folder).model).encode


def token_check(folder):
    source = open_source(folder)
    return check_tokens(Tokenizer(source.model), source)


def assert_llama_cpp_agrees(llama_cpp, folder, text):
    file = ggufsmith.convert(folder, folder / "out.gguf").path
    text = text.replace("\0", "") + "."
    (folder / "text.txt").write_bytes(text.encode())
    for flags in ([], ["--no-parse-special"]):
        output = llama_cpp("tokenize", "-m", file, "-f", folder / "text.txt", "--ids", "--no-escape", *flags)
        expected = json.loads(re.search(r"(?m)^\[[\d, ]*\]", output)[0])
        assert ggufsmith.tokenize(file, folder / "text.txt", parse_special=not flags).ids == expected


@pytest.mark.parametrize(("patterns", "name"), splitting.NAMES.items(), ids=splitting.NAMES.values())
def test_each_known_way_to_split_words(llama_cpp, copy_of, patterns, name):
    folder = copy_of("granite")
    (folder / "tokenizer.json").write_text(revealing_json(), "utf-8")
    edit_tokenizer(folder, pre_tokenizer=split_by(*patterns), edit=lambda t: t.add_tokens(["<think>", "   "]))
    assert ggufsmith.inspect(folder).metadata["tokenizer.ggml.pre"] == name
    assert token_check(folder)[0].status == "passed"
    assert_llama_cpp_agrees(llama_cpp, folder, "".join([*AWKWARD_TEXTS, *jumbles("<|turn|>", "<think>")]))


@pytest.mark.parametrize("character", " \nA~\u0301")
def test_a_long_run_is_split_in_one_pass(character):
    """A pattern that scanned the rest of the run from each of its characters would run out of time."""
    text = character * 100_000 + "1"
    for pattern in {pattern for rules in PRETOKENIZERS.values() for pattern in rules.patterns}:
        assert "".join(regex.split(f"({pattern})", text, timeout=5)) == text


def test_llama_3_s_tokenizer_adds_bos_and_keeps_whole_words(copy_of):
    folder = copy_of("granite")
    source = edit_tokenizer(
        folder,
        pre_tokenizer=split_by(LLAMA3_PATTERN),
        post_processor=processors.TemplateProcessing("<|turn|> $A", special_tokens=[("<|turn|>", 2)]),
        edit=lambda tokenizer: setattr(tokenizer.model, "ignore_merges", True),
    )
    keys, encode = ggufsmith.inspect(folder).metadata, ours(folder)
    assert (keys["tokenizer.ggml.pre"], keys["tokenizer.ggml.bos_token_id"]) == ("llama-bpe", 2)
    for text in jumbles("<|begin|>"):
        assert encode(text) == source.encode(text).ids


def test_vocab_and_merges_files_give_the_same_ids(copy_of):
    folder = copy_of("gpt2")
    source = edit_tokenizer(folder)
    source.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    encode = ours(folder)
    for text in jumbles("<|endoftext|>"):
        assert encode(text) == source.encode(text).ids


@pytest.mark.parametrize("options", [{}, {"split_by_whitespace": False}, {"add_dummy_prefix": False}], ids=str)
def test_a_sentencepiece_model(llama_cpp, copy_of, options):
    folder = copy_of("llama-spm")
    (folder / "tokenizer.model").write_bytes(model := sentencepiece_model(**options))
    source, encode = sentencepiece.SentencePieceProcessor(model_proto=model), ours(folder)
    for text in jumbles():
        assert encode(text) == [1, *source.encode(text)]
    edit_json(folder / "added_tokens.json", **{"<tool>": VOCAB + 1})
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    assert ours(folder)("<tool></s>") == [VOCAB + 1, 2]
    assert [(check.status, differences) for check, differences in [token_check(folder)]] == [("passed", [])]
    assert_llama_cpp_agrees(llama_cpp, folder, "".join(jumbles("</s>", "<tool>")))


def test_sentencepiece_with_only_tokenizer_json(llama_cpp, copy_of):
    folder = copy_of("llama-spm")
    source = transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True)
    source.save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    encode = ours(folder)
    for text in jumbles():
        assert encode("a" + text) == source.encode("a" + text)
    check, differences = token_check(folder)
    assert check.status == "passed"
    assert [difference.split()[0] for difference in differences] == ["Metaspace's"]
    assert_llama_cpp_agrees(llama_cpp, folder, "".join(jumbles("</s>")))


INEXPRESSIBLE = {
    "NFC normalisation": {"normalizer": normalizers.NFC()},
    "a space put before": {"pre_tokenizer": pre_tokenizers.ByteLevel(add_prefix_space=True)},
    "take the spaces": {"edit": lambda t: t.add_tokens([tokenizers.AddedToken("<x>", rstrip=True)])},
    "cannot hold": {"edit": lambda t: t.add_tokens([f"<extra{i}>" for i in range(5)] + ["the end"] + ["and"])},
}


@pytest.mark.parametrize("name", INEXPRESSIBLE)
def test_what_gguf_cannot_express_is_named_and_passes(copy_of, name):
    folder = copy_of("granite")
    edit_tokenizer(folder, **INEXPRESSIBLE[name])
    check, differences = token_check(folder)
    assert check.status == "passed"
    assert [name in difference for difference in differences] == [True]


def test_sentencepiece_s_own_normalisation_is_named(copy_of):
    folder = copy_of("llama-spm")
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(normalization_rule_name="nmt_nfkc"))
    check, differences = token_check(folder)
    assert check.status == "passed"
    assert ["normalisation" in difference for difference in differences] == [True]


@pytest.mark.parametrize("fault", [{"pre": "falcon"}, {"add_bos_token": True}, {"merges": ["a b"]}], ids=str)
def test_any_other_difference_fails_even_beside_a_named_one(copy_of, fault):
    folder = copy_of("granite")
    edit_tokenizer(folder, normalizer=normalizers.NFC())
    source = open_source(folder)
    source.model.metadata.update({f"tokenizer.ggml.{key}": value for key, value in fault.items()})
    assert "token ids differ" in check_tokens(Tokenizer(source.model), source)[0].detail


def test_an_unknown_pre_tokenizer_is_refused(copy_of):
    folder = copy_of("granite")
    edit_tokenizer(folder, pre_tokenizer=split_by(r"\w+"))
    with pytest.raises(ggufsmith.InputError, match=r"tokenizer\.json: its pre-tokenizer matches none"):
        open_source(folder)


def test_stop_tokens_and_chat_templates(copy_of):
    folder = copy_of("granite")
    edit_json(folder / "generation_config.json", eos_token_id=[0, 2])
    named = [{"name": "default", "template": "a"}, {"name": "tool-use", "template": "b"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    keys = ggufsmith.inspect(folder).metadata
    assert (keys["tokenizer.ggml.eos_token_id"], keys["tokenizer.ggml.eot_token_id"]) == (0, 2)
    assert (keys["tokenizer.chat_template"], keys["tokenizer.chat_template.tool_use"]) == ("a", "b")
    (folder / "chat_template.jinja").write_text("{{ c }}\r\n", "utf-8-sig", newline="")
    assert ggufsmith.inspect(folder).metadata["tokenizer.chat_template"] == "{{ c }}\n"


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "rwkv6", "glm-4-9b", "chatglm3", "internlm2", "falcon-7b"])
def test_other_families_agree_with_their_source_and_llama_cpp(llama_cpp, copy_of, name):
    source, encode = open_source(folder := copy_of(name)), ours(folder)
    vocabulary = source.conversion.tokenizer.vocabulary
    expected = vocabulary.encoder(vocabulary.limits)
    for text in jumbles():
        assert encode(text) == expected(text)
    # Older builds of llama.cpp keep WordPiece's combining marks.
    text = regex.sub(r"\p{M}", "", "".join(jumbles())) if name == "bert" else "".join(jumbles())
    assert_llama_cpp_agrees(llama_cpp, folder, text)


@pytest.mark.parametrize("name", ["bert", "xlm-roberta", "falcon-7b"])
def test_ordinary_text_gets_exactly_the_source_s_ids(checkpoint, name):
    source, encode = tokenizers.Tokenizer.from_file(str(checkpoint(name) / "tokenizer.json")), ours(checkpoint(name))
    for text in ("Café au lait,  twice.\nThen: tea?", "日本 ёж"):
        assert encode(text) == source.encode(text).ids


def test_a_word_list_gives_the_same_file_as_tokenizer_json(copy_of, converted):
    edit_tokenizer(folder := copy_of("bert")).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    assert ggufsmith.convert(folder, folder / "out.gguf", "F32").path.read_bytes() == converted("bert").read_bytes()


def test_tiktoken_ranks_give_tiktoken_s_ids(checkpoint):
    source = tiktoken.Encoding("test", pat_str=LLAMA3_PATTERN, mergeable_ranks=byte_ranks(), special_tokens={})
    encode = ours(checkpoint("glm-4-9b"))
    for text in jumbles():
        assert encode(text) == source.encode(text)


@pytest.mark.parametrize(
    ("name", "prefix", "ids", "user"),
    [
        ("glm-4-9b", "[gMASK]<sop>", [VOCAB + 1, VOCAB + 2], VOCAB + 3),
        ("chatglm3", "[gMASK]sop", [VOCAB + 1, VOCAB + 3], VOCAB + 6),
    ],
)
def test_glm_s_prefix_comes_from_the_template_and_the_user_tag_ends_a_turn(converted, name, prefix, ids, user):
    keys = ggufsmith.inspect(converted(name)).metadata
    assert keys["tokenizer.chat_template"].startswith(prefix)
    assert ggufsmith.tokenize(converted(name), text=prefix + "<|user|>").ids == [*ids, user]
    assert keys["tokenizer.ggml.eot_token_id"] == user


def test_code_llama_s_infill_tokens(copy_of):
    folder, pieces = copy_of("llama-spm"), ("▁<PRE>", "▁<MID>", "▁<SUF>", "▁<EOT>")
    added = {VOCAB - 1 + i: {"content": piece, "special": True} for i, piece in enumerate(pieces)}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    keys = ggufsmith.inspect(folder).metadata
    assert [keys[f"tokenizer.ggml.{role}_token_id"] for role in ("fim_pre", "fim_mid", "fim_suf", "eot")] == list(added)


def test_xlm_roberta_s_own_model_file_gives_sentencepiece_s_ids(copy_of):
    (copy := copy_of("xlm-roberta") / "tokenizer.json").unlink()
    copy.with_name("sentencepiece.bpe.model").write_bytes(unigram_model())
    source, encode = sentencepiece.SentencePieceProcessor(model_proto=unigram_model()), ours(copy.parent)
    for text in jumbles():  # sorted, since SentencePiece's F32 sums break ties between orders of the same pieces
        assert sorted(encode(text)) == sorted([0, *(index + 1 if index else 3 for index in source.encode(text)), 2])
    assert token_check(copy.parent)[0].status == "passed"


RUNS = tuple("\u2581" * length for length in range(2, 9))
INDENTED = "if x:\n    y  =  1\n           z"


@pytest.mark.parametrize("prefix", [False, True])
@pytest.mark.parametrize("form", ["model", "listed", "json"])
def test_runs_of_spaces_print_as_spaces(llama_cpp, copy_of, form, prefix):
    folder = copy_of("llama-spm")
    (folder / "tokenizer.model").write_bytes(
        model := sentencepiece_model(user_defined_symbols=",".join(RUNS), add_dummy_prefix=prefix)
    )
    source = sentencepiece.SentencePieceProcessor(model_proto=model)
    if form != "model":  # as Gemma 3 has them
        added = {source.piece_to_id(run): {"content": run, "special": False, "normalized": False} for run in RUNS}
        edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added)
    expected = source.encode(INDENTED)
    if form == "json":
        (saved := transformers.LlamaTokenizer.from_pretrained(folder, add_prefix_space=prefix)).save_pretrained(folder)
        expected = saved.encode(INDENTED, add_special_tokens=False) if prefix else expected
    file = ggufsmith.convert(folder, folder / "out.gguf").path
    ids = ggufsmith.tokenize(file, text=INDENTED, add_special=False).ids
    assert ids == expected
    assert Tokenizer(open_source(file).model).decode(ids) == INDENTED
    result = ggufsmith.verify(file, folder)
    assert result.passed
    if form == "json" and not prefix:  # runs are matched whole, as in SentencePiece, where this file merges them
        assert "added tokens that spell a space" in str(result)
    assert "'    '" in llama_cpp("tokenize", "-m", file, "-p", INDENTED)


BOS_FIRST = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 1)])
EOS_LAST = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)])


@pytest.mark.parametrize(
    ("processor", "settings", "frame", "note"),
    [
        (None, {"add_bos_token": True}, [1], "add_bos_token is true"),
        (BOS_FIRST, {"add_bos_token": False}, [], "add_bos_token is false"),
        (BOS_FIRST, {"add_bos_token": False, "tokenizer_class": "PreTrainedTokenizerFast"}, [1], ""),
        (EOS_LAST, {}, [], "puts EOS after every text"),
        (None, {"add_eos_token": True}, [], "puts EOS after every text"),
    ],
)
def test_what_is_put_around_a_text(programs, copy_of, processor, settings, frame, note):
    folder = copy_of("granite")
    if processor:
        edit_tokenizer(folder, post_processor=processor)
    edit_json(folder / "tokenizer_config.json", **settings)
    file = ggufsmith.convert(folder, folder / "out.gguf").path
    result = ggufsmith.verify(file, folder, llama_cpp=programs)
    assert (ggufsmith.tokenize(file, text="").ids, result.passed, note in str(result)) == (frame, True, True)


def test_sentencepiece_s_eos_is_not_put_after_a_generative_model_s_text(copy_of):
    edit_json((folder := copy_of("llama-spm")) / "tokenizer_config.json", add_eos_token=True)
    assert (ours(folder)(""), token_check(folder)[0].status) == ([1], "passed")


@pytest.mark.parametrize(
    ("template", "stops"),
    [
        (TEMPLATE, {0}),
        (TEMPLATE.replace("{{ eos_token }}", "<|over|>"), {0, VOCAB}),
        (
            TEMPLATE.replace("{{ eos_token }}", " </answer><|over|>") + "{{ eos_token if not add_generation_prompt }}",
            {0, VOCAB},
        ),
        (TEMPLATE.replace("{{ eos_token }}", ""), {0, 2}),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", {0}),
    ],
)
def test_the_token_that_ends_a_turn_stops_generation(copy_of, template, stops):
    folder = copy_of("granite")
    edit_tokenizer(folder, edit=lambda t: (t.add_special_tokens(["<|over|>"]), t.add_tokens(["</answer>"])))
    edit_json(folder / "generation_config.json", eos_token_id=[0, 700])  # the second is an ordinary token
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    assert Tokenizer(open_source(folder).model).stops == stops


def test_tekken_json_alone(llama_cpp, copy_of):
    folder = copy_of("mistral")
    for name in ("tokenizer.model", "tokenizer_config.json"):
        (folder / name).unlink()
    tekken(folder)
    ranks = {token: rank for token, rank in byte_ranks().items() if rank < VOCAB - 20}
    source = tiktoken.Encoding("test", pat_str=TEKKEN_PATTERN, mergeable_ranks=ranks, special_tokens={})
    tokenizer = Tokenizer(model := open_source(folder).model)
    for text in filter(str.isascii, jumbles()):
        assert tokenizer.encode(text) == [1, *(rank + 20 for rank in source.encode(text))]
    turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
    assert ChatTemplate.of(model, tokenizer).render(turns) == "<s>[INST]u[/INST]a</s>[INST]s\n\nu[/INST]"
    assert_llama_cpp_agrees(llama_cpp, folder, "".join(jumbles("[INST]")))
    assert ggufsmith.verify(folder / "out.gguf", folder).passed


# For each builder: its `model` and `pre`, the added tokens that end an answer, and those that an answer prints.
STYLES = {
    "qwen35": ("gpt2", "qwen35", "<|endoftext|> <|im_end|>", "<think> </think>"),
    "harmony": (
        "gpt2",
        "gpt-4o",
        "<|endoftext|> <|return|> <|call|>",
        "<|start|> <|end|> <|channel|> <|constrain|> <|message|>",
    ),
    "deepseek_v2": ("gpt2", "deepseek-llm", vocabularies.DEEPSEEK_EOS, ""),
    "deepseek_v3": ("gpt2", "deepseek-v3", vocabularies.DEEPSEEK_EOS, "<｜User｜> <｜Assistant｜>"),
    "glm47": (
        "gpt2",
        "llama-bpe",
        "<|endoftext|> <|user|> <|observation|>",
        "<|code_prefix|> <|code_middle|> <|code_suffix|> <think> </think>",
    ),
    "gemma4": (
        "gemma4",
        "gemma4",
        "<eos> <turn|> <|tool_response>",
        '<|channel> <channel|> <|tool_call> <tool_call|> <tool_response|> <|"|> </s>',
    ),
}


@pytest.fixture
def in_style(copy_of):
    def build(style):
        folder = copy_of("granite")
        getattr(vocabularies, style)(folder)
        return folder

    return build


def tags_of(folder):
    """The added tokens, and any ordinary one that is spelled like an end."""
    source = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [*(token.content for token in source.get_added_tokens_decoder().values()), "</s>"]
    return {text: index for text in texts if (index := source.token_to_id(text)) is not None}


@pytest.mark.parametrize("style", STYLES)
def test_each_style_of_tokenizer_gives_the_library_s_ids_and_llama_cpp_s(llama_cpp, without_torch, in_style, style):
    folder = in_style(style)
    keys = ggufsmith.inspect(folder).metadata
    assert (keys["tokenizer.ggml.model"], keys["tokenizer.ggml.pre"]) == STYLES[style][:2]
    source = edit_tokenizer(folder)
    encode = ours(folder)
    texts = jumbles(*tags_of(folder), "\n" * 3, "\n" * 11, "> </")
    for text in filter(str.isascii, texts) if style != "gemma4" else texts:
        assert encode(text, False) == source.encode(text, add_special_tokens=False).ids
    assert_llama_cpp_agrees(llama_cpp, folder, "".join(texts))
    assert ggufsmith.verify(folder / "out.gguf", folder).passed


@pytest.mark.parametrize("style", STYLES)
def test_the_tokens_that_stop_or_print_are_llama_server_s(programs, in_style, style):
    folder = in_style(style)
    file = ggufsmith.convert(folder, folder / "out.gguf").path
    tokenizer = Tokenizer(open_source(file).model)
    stops, printed = map(str.split, STYLES[style][2:])
    with Programs.find(programs).serving(file, "-c", 256) as ask:
        for text, index in tags_of(folder).items():
            expected = (text in stops, text if text in printed else "")
            assert (index in tokenizer.stops, tokenizer.piece(index).decode()) == expected
            forced = {"prompt": "a", "n_predict": 2, "temperature": 0, "logit_bias": [[index, 1000]]}
            answer = ask("/completion", forced)
            assert (answer["stop_type"] == "eos", answer["content"]) == (expected[0], expected[1] * 2), text


def test_harmony_s_end_of_a_message_is_not_taken_for_the_end_of_a_turn(in_style):
    folder = in_style("harmony")
    edit_json(folder / "tokenizer_config.json", chat_template=TEMPLATE.replace("{{ eos_token }}", "<|end|>"))
    assert tags_of(folder)["<|end|>"] not in open_source(folder).conversion.tokenizer.stops


def test_without_harmony_s_other_tags_its_end_stops_generation(copy_of):
    folder = copy_of("granite")
    edit_tokenizer(folder, edit=lambda tokenizer: tokenizer.add_special_tokens(["<|end|>", "<|call|>"]))
    assert Tokenizer(open_source(folder).model).stops >= {VOCAB, VOCAB + 1}


def test_gemma_4_gets_bos_even_where_its_source_adds_none(llama_cpp, in_style):
    folder = in_style("gemma4")
    edit_tokenizer(folder, post_processor=processors.TemplateProcessing("$A"))
    check, differences = token_check(folder)
    assert (check.status, differences) == ("passed", ["a text with no BOS before it"])
    file = ggufsmith.convert(folder, folder / "out.gguf").path
    model = open_source(file).model
    write_gguf(replace(model, metadata={**model.metadata, "tokenizer.ggml.add_bos_token": False}), folder / "no.gguf")
    assert ggufsmith.tokenize(folder / "no.gguf", text="\n").ids == [2, 13]
    assert "[2, 13]" in llama_cpp("tokenize", "-m", folder / "no.gguf", "-p", "\n", "--ids")


def test_gemma_4_s_merges_stop_at_the_edge_of_a_line(llama_cpp, in_style):
    folder = in_style("gemma4")
    model = json.loads((folder / "tokenizer.json").read_bytes())["model"]
    model["vocab"][".\n"] = VOCAB
    model["merges"].insert(0, [".", "\n"])
    edit_json(folder / "tokenizer.json", model=model)
    check, differences = token_check(folder)
    assert (check.status, differences) == ("passed", ["merges across the edge of a line"])
    assert_llama_cpp_agrees(llama_cpp, folder, "One.\nTwo.\n\n")


@pytest.mark.parametrize(
    "settings",
    [
        {"tokenizer_class": "Qwen2Tokenizer", "pretokenize_regex": splitting.QWEN35},
        {"tokenizer_class": "Qwen3_5Tokenizer"},
    ],
)
def test_qwen_3_5_s_vocab_and_merges_files_keep_its_splitting(in_style, settings):
    folder = in_style("qwen35")
    edit_tokenizer(folder).model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", **settings)
    assert ggufsmith.inspect(folder).metadata["tokenizer.ggml.pre"] == "qwen35"
