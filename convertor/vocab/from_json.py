"""Reads the tokenizers library's format, and the older files that say the same."""

from functools import partial
from pathlib import Path

from gguf import TokenType

from ggufsmith.convertor.family import Difference
from ggufsmith.convertor.vocab.settings import Json, Settings
from ggufsmith.convertor.vocab.spec import (
    PLAIN_MATCHING,
    added_tokens,
    frame_of,
    framing,
    source_encoder,
    source_pair_encoder,
)
from ggufsmith.convertor.vocab.spec_bpe import read_bpe
from ggufsmith.convertor.vocab.spec_encoders import read_unigram, read_wordpiece
from ggufsmith.convertor.vocab.splitting import QWEN2, QWEN35, byte_level_splitter
from ggufsmith.convertor.vocab.vocabulary import LEFT_OUT, Token, Vocabulary, printable, storable
from ggufsmith.core.files import read_json, read_text

_READERS = {"BPE": read_bpe, "WordPiece": read_wordpiece, "Unigram": read_unigram}


def _specials(vocab: dict[str, int], *texts: str) -> list[Json]:
    return [{"id": vocab[text], "content": text, "special": True} for text in texts if text in vocab]


def spec_from_merges(path: Path, settings: Settings) -> Json:
    """GPT-2's vocab.json and merges.txt."""
    lines = read_text(path.with_name("merges.txt")).split("\n")
    vocab = read_json(path)
    end = "<|endoftext|>"
    prefix_space = bool(settings.values.get("add_prefix_space"))
    spec: Json = {
        "model": {"type": "BPE", "vocab": vocab, "merges": [m for m in lines if m and m[:8] != "#version"]},
        "added_tokens": _specials(vocab, end),
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": prefix_space, "trim_offsets": True},
    }
    kind = str(settings.values.get("tokenizer_class"))
    if kind.startswith(("Qwen2", "Qwen3_5")):  # Qwen3.5 names the older class, and states its own pattern
        pattern = settings.values.get("pretokenize_regex") or (QWEN2 if kind.startswith("Qwen2") else QWEN35)
        spec |= {"normalizer": {"type": "NFC"}, "pre_tokenizer": byte_level_splitter([pattern])}
    elif kind.startswith("Roberta") or {"<s>", "</s>", "<mask>"} <= vocab.keys():
        spec["added_tokens"] = _specials(vocab, "<s>", "</s>", "<unk>", "<pad>", "<mask>")
        spec["post_processor"] = _framing(vocab, "<s>", "</s>")
    return spec


def spec_from_word_list(path: Path, settings: Settings) -> Json:
    """BERT's vocab.txt."""
    vocab = {text: index for index, text in enumerate(read_text(path).removesuffix("\n").split("\n"))}
    normalizer = {"clean_text": True, "handle_chinese_chars": True, "lowercase": True}
    model = {"vocab": vocab, "unk_token": "[UNK]", "continuing_subword_prefix": "##", "max_input_chars_per_word": 100}
    return {
        "model": {"type": "WordPiece", **model},
        "added_tokens": _specials(vocab, "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
        "normalizer": {"type": "BertNormalizer", "strip_accents": settings.values.get("strip_accents"), **normalizer},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": _framing(vocab, "[CLS]", "[SEP]"),
    }


def _framing(vocab: dict[str, int], first: str, last: str) -> Json:
    return {"type": "BertProcessing", "cls": [first, vocab[first]], "sep": [last, vocab[last]]}


def vocabulary_from_spec(spec: Json, path: Path, settings: Settings, rows: int) -> Vocabulary:
    model = spec["model"]
    kind = model.get("type") or ("BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece")
    if kind not in _READERS:
        raise ValueError(f"llama.cpp has no {kind} tokenizer")
    reading = _READERS[kind](spec, settings)
    ids = {text: i for i, (text, _) in enumerate(model["vocab"])} if kind == "Unigram" else model["vocab"]
    added = added_tokens(spec, settings, ids, reading.unknown)
    limits = dict(reading.limits)
    keys = dict(reading.keys)
    if reading.model == "llama":
        space_prefix = bool(keys["add_space_prefix"])
        spelled = added
        added = {index: printable(token, reading.tokens.get(index), space_prefix) for index, token in spelled.items()}
        if changed := {index: token for index, token in added.items() if token != spelled[index]}:
            limits = {"added tokens that spell a space as \u2581": partial(_respell, changed), **limits}
    added |= {i: Token(token.text, TokenType.USER_DEFINED) for i, token in added.items() if token.text in reading.shown}
    every_token = reading.tokens | added
    tokens = storable(every_token, rows, path)
    differences = _reframe(spec, settings, ids) if kind == "BPE" else []

    merges = model.get("merges", [])
    if len(tokens) < len(every_token):
        limits = {LEFT_OUT: partial(_keep_only, tokens), **limits}
        merges = _merges_within(merges, tokens)
    if reading.model in ("gpt2", "gemma4"):
        keys["merges"] = [f"{left} {right}" for left, right in merges]
    if any(token[flag] for token in spec["added_tokens"] for flag in PLAIN_MATCHING):
        limits["added tokens that take the spaces beside them, or match only whole or normalised words"] = lambda s: [
            token.update(PLAIN_MATCHING) for token in s["added_tokens"]
        ]
    before, after = frame_of(spec)
    if len(before) > 1 or len(after) > 1:
        limits["several tokens put before every text, which only the chat template gives"] = lambda s: s.update(
            post_processor=None
        )
        before = after = []
    if reading.forced_bos is not None and not before:
        before = [reading.forced_bos]
        limits["a text with no BOS before it"] = lambda s: s.update(post_processor=framing(before, after))
    bos, eos = (next(iter(side), None) for side in (before, after))
    roles = {} if reading.unknown is None else {"unk": reading.unknown}
    encoder = partial(source_encoder, path, spec, limits)
    pairs = partial(source_pair_encoder, path, spec, limits, ())
    return Vocabulary(reading.model, tokens, keys, bos, eos, list(limits), encoder, roles, pairs, differences)


def _reframe(spec: Json, settings: Settings, ids: dict[str, int]) -> list[Difference]:
    """Where tokenizer_config.json says otherwise than the post-processor, it is what the author edited.

    A `false` counts only for BOS, and not under a class that no version of transformers lets it act on.
    """
    sides = dict(zip(("bos", "eos"), frame_of(spec), strict=True))
    differences = []
    is_generic = str(settings.values.get("tokenizer_class")).startswith(("PreTrainedTokenizer", "TokenizersBackend"))
    for role, side in sides.items():
        flag = settings.values.get(f"add_{role}_token")
        index = ids.get(settings.roles.get(role, "<|endoftext|>" if "post_processor" not in spec else ""))
        if flag is True and not side and index is not None:
            side.append(index)
        elif flag is False and role == "bos" and len(side) == 1 and not is_generic:
            side.clear()
        else:
            continue
        text = f"add_{role}_token is {str(flag).lower()} in tokenizer_config.json alone, and the file follows that"
        differences.append(Difference(text))
    stated = "post_processor" in spec
    if differences:
        spec["post_processor"] = framing(*sides.values())
    return differences if stated else []


def _respell(changed: dict[int, Token], spec: Json) -> None:
    added = {token["id"]: token for token in spec["added_tokens"]}
    for index, token in changed.items():
        if token.type == TokenType.NORMAL:
            del added[index]
        else:
            spec["model"]["vocab"][token.text] = index
            added[index] |= {"content": token.text, **PLAIN_MATCHING}
    spec["added_tokens"] = list(added.values())


def _merges_within(merges: list[list[str]], tokens: dict[int, Token]) -> list[list[str]]:
    texts = {token.text for token in tokens.values()}
    return [[left, right] for left, right in merges if left in texts and right in texts and left + right in texts]


def _keep_only(tokens: dict[int, Token], spec: Json) -> None:
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {text: index for text, index in model["vocab"].items() if index in tokens}
    else:
        model["vocab"] = [
            piece if i in tokens else [f"<left out {i}>", piece[1]] for i, piece in enumerate(model["vocab"])
        ]
    if "merges" in model:
        model["merges"] = _merges_within(model["merges"], tokens)
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] in tokens]
