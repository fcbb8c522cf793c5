"""Exported tokenizers, run by our runtime, against their sources and against llama.cpp."""

import json
import random
import re

import pytest
import regex
import sentencepiece
import tiktoken
import tokenizers
import transformers
from tokenizers import normalizers, pre_tokenizers, processors

import ggufsmith
from ggufsmith.checks.tokens import AWKWARD_TEXTS, check_tokens
from ggufsmith.convertor.vocab import splitting
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import open_source
from vocabularies import VOCAB, byte_ranks, edit_json, sentencepiece_model, unigram_model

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


def split_by(*patterns):
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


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
    edit_tokenizer(folder, pre_tokenizer=split_by(*patterns), edit=lambda t: t.add_tokens(["<think>", "   "]))
    assert ggufsmith.inspect(folder).metadata["tokenizer.ggml.pre"] == name
    assert token_check(folder)[0].status == "passed"
    assert_llama_cpp_agrees(llama_cpp, folder, "".join(jumbles("<|turn|>", "<think>")))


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
    vocabulary = source.conversion.vocabulary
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
