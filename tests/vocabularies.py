"""Small tokenizers, trained on the bundled text and saved in each form that publishers use."""

import base64
import functools
import io
import json

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from ggufsmith.convertor.vocab import splitting
from ggufsmith.core.vocabulary import BYTE_CHARACTERS, SPACE
from ggufsmith.data import CALIBRATION_TEXT

VOCAB = 1500
GLM_TOKENS = ["<|endoftext|>", "[gMASK]", "<sop>", "<|user|>", "<|assistant|>"]
DEEPSEEK_BOS = "<｜begin▁of▁sentence｜>"
DEEPSEEK_EOS = "<｜end▁of▁sentence｜>"
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}\n<|turn|>{{ message.role }}\n{{ message.content | trim }}"
    "{{ eos_token }}\n{% endfor %}\n{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)


def edit_json(path, **changes):
    values = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def lines():
    return CALIBRATION_TEXT.read_text("utf-8").splitlines(keepends=True)


@functools.cache
def byte_level_json(specials=("<|endoftext|>", "<|begin|>", "<|turn|>"), patterns=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = split_by(*patterns) if patterns else pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": list(specials), "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(lines(), trainers.BpeTrainer(vocab_size=VOCAB, **options))
    return tokenizer.to_str()


@functools.cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    plain = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines()),
        model_writer=model,
        vocab_size=VOCAB,
        character_coverage=0.99,
        minloglevel=2,
        num_threads=1,
        **{"model_type": "bpe", "byte_fallback": True, "allow_whitespace_only_pieces": True, **plain, **options},
    )
    return model.getvalue()


def byte_ranks():
    to_byte = {character: byte for byte, character in BYTE_CHARACTERS.items()}
    return {
        bytes(map(to_byte.get, text)): rank for text, rank in json.loads(byte_level_json(()))["model"]["vocab"].items()
    }


def byte_level(folder):
    (folder / "tokenizer.json").write_text(byte_level_json(), "utf-8")
    edit_json(folder / "tokenizer_config.json", bos_token="<|begin|>", eos_token="<|endoftext|>")


def split_by(*patterns):
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    return pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


def styled(splitting_name, specials, printed=()):
    """A byte-level tokenizer whose first ids are the `specials`, and then the `printed` tokens that are not special."""
    patterns = next(patterns for patterns, name in splitting.NAMES.items() if name == splitting_name)
    spec = json.loads(byte_level_json((*specials, *printed), patterns))
    for token in spec["added_tokens"]:
        token["special"] = token["content"] in specials
    return Tokenizer.from_str(json.dumps(spec))


def publish(folder, tokenizer, stops, **settings):
    """The first of the `stops` is the tokenizer's own EOS."""
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", eos_token=stops[0], **settings)
    edit_json(folder / "generation_config.json", eos_token_id=[tokenizer.token_to_id(text) for text in stops])


def qwen35(folder):
    tokenizer = styled("qwen35", ("<|endoftext|>", "<|im_start|>", "<|im_end|>"), ("<think>", "</think>"))
    tokenizer.normalizer = normalizers.NFC()
    publish(folder, tokenizer, ["<|im_end|>", "<|endoftext|>"], bos_token=None, pad_token="<|endoftext|>")


def harmony(folder):
    """As gpt-oss's."""
    tags = ("<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|constrain|>", "<|message|>")
    tokenizer = styled("gpt-4o", ("<|endoftext|>", "<|startoftext|>", "<|return|>", *tags))
    tokenizer.model.ignore_merges = True
    publish(folder, tokenizer, ["<|return|>", "<|endoftext|>", "<|call|>"], bos_token="<|startoftext|>")


def deepseek_v2(folder):
    tokenizer = styled("deepseek-llm", ("<｜▁pad▁｜>", DEEPSEEK_BOS, DEEPSEEK_EOS))
    publish(folder, tokenizer, [DEEPSEEK_EOS], bos_token=DEEPSEEK_BOS, add_bos_token=True)


def deepseek_v3(folder):
    tokenizer = styled("deepseek-v3", ("<｜▁pad▁｜>", DEEPSEEK_BOS, DEEPSEEK_EOS), ("<｜User｜>", "<｜Assistant｜>"))
    publish(folder, tokenizer, [DEEPSEEK_EOS], bos_token=DEEPSEEK_BOS, add_bos_token=True)


def glm47(folder):
    printed = ("<|code_prefix|>", "<|code_middle|>", "<|code_suffix|>", "<think>", "</think>")
    tokenizer = styled("dbrx", (*GLM_TOKENS, "<|observation|>"), printed)
    tokenizer.model.ignore_merges = True
    publish(folder, tokenizer, ["<|endoftext|>", "<|user|>", "<|observation|>"])


def gemma4(folder):
    """SentencePiece's pieces, where any two that spell a third are a merge. `</s>` is an ordinary one."""
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|channel>", "<channel|>"]
    specials += ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>']
    runs = [character * length for character in ("\n", SPACE) for length in range(1, 5)]
    markup = ["<", "/", ">", "</", "s>", "</s>", f">{SPACE}", f">{SPACE}</"]
    trained = [piece.piece for piece in ModelProto.FromString(sentencepiece_model()).pieces[3:]]
    characters = [piece for piece in trained if len(piece) == 1]
    pieces = list(dict.fromkeys([*specials, *runs, *markup, *characters, *trained]))[:VOCAB]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", vocab["<bos>"])])
    publish(folder, tokenizer, ["<eos>", "<turn|>", "<|tool_response>"], bos_token="<bos>", pad_token="<pad>")


def falcon(folder):
    tokenizer = Tokenizer.from_str(byte_level_json())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([
        pre_tokenizers.Punctuation("contiguous"), tokenizer.pre_tokenizer, pre_tokenizers.Digits(),
        pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated"),
    ])  # fmt: skip
    tokenizer.save(str(folder / "tokenizer.json"))


def spm(folder):
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def tekken(folder, specials=20):
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for token, rank in byte_ranks().items()]
    config = {"pattern": TEKKEN_PATTERN, "default_vocab_size": VOCAB, "default_num_special_tokens": specials}
    edit_json(folder / "tekken.json", config=config | {"version": "v3"}, vocab=sorted(vocab, key=lambda t: t["rank"]))


def spm_with_nul(folder):
    """As InternLM2's, whose last unused piece is also renamed."""
    proto = ModelProto.FromString(sentencepiece_model())
    proto.pieces[-1].piece, proto.pieces[-2].piece = "\0", "[UNUSED_TOKEN_0]"
    (folder / "tokenizer.model").write_bytes(proto.SerializeToString())
    edit_json(
        folder / "tokenizer_config.json", added_tokens_decoder={VOCAB - 2: {"content": "<|im_end|>", "special": True}}
    )


def tiktoken_ranks(folder):
    rows = (f"{base64.b64encode(token).decode()} {rank}\n" for token, rank in byte_ranks().items())
    (folder / "tokenizer.model").write_text("".join(rows))
    added = {VOCAB + i: {"content": text, "special": True} for i, text in enumerate(GLM_TOKENS)}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added, eos_token=GLM_TOKENS[0])


def world(folder):
    def literal(token):
        return repr(token.decode()) if token.decode(errors="ignore").encode() == token else repr(token)

    tokens = dict.fromkeys([*(bytes([byte]) for byte in range(256)), b"\n\n", *byte_ranks()])
    rows = (f"{index} {literal(token)} {len(token)}\n" for index, token in enumerate(tokens, 1))
    (folder / "rwkv_vocab_v20230424.txt").write_text("".join(rows), "utf-8")


def wordpiece(folder):
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    # The trainer breaks ties at random, so the pieces come from the byte-level vocabulary.
    words = {token.decode() for token in byte_ranks() if token.isascii() and token.lower() == token}
    pieces = sorted(
        {w.strip() for w in words if w.strip().isprintable()} - {""} | {"##" + w for w in words if w.isalnum()}
    )
    specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocab = {text: index for index, text in enumerate([*specials, *"你好ᄋ", *pieces][:VOCAB])}
    tokenizer.model = models.WordPiece(vocab, unk_token="[UNK]")
    tokenizer.add_special_tokens(specials)
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.save(str(folder / "tokenizer.json"))


def unigram_model():
    options = {"model_type": "unigram", "byte_fallback": False, "normalization_rule_name": "nmt_nfkc"}
    return sentencepiece_model(**options, allow_whitespace_only_pieces=False, remove_extra_whitespaces=True)


def unigram(folder):
    proto = ModelProto.FromString(unigram_model())
    specials = ["<s>", "<pad>", "</s>", "<unk>"]
    tokenizer = Tokenizer(
        models.Unigram([*((s, 0) for s in specials), *((p.piece, p.score) for p in proto.pieces[3:])], 3)
    )
    tokenizer.add_special_tokens(specials)
    tokenizer.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    tokenizer.save(str(folder / "tokenizer.json"))
