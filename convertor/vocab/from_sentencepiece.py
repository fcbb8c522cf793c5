"""Reads SentencePiece's own model file."""

import base64
import copy
import re
from collections.abc import Collection
from pathlib import Path

from gguf import TokenType
from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec

from ggufsmith.convertor.vocab.settings import Json, Settings
from ggufsmith.convertor.vocab.vocabulary import LEFT_OUT, Encoder, Token, Vocabulary, printable, storable
from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.vocabulary import SPACE

_NORMALISATION = "SentencePiece's normalisation of characters and runs of spaces"
_PREFIX = "no space prefix after a user-defined piece"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)


def _read(path: Path) -> ModelProto:
    with blame(f"{path}: not a SentencePiece model", DecodeError):
        return ModelProto.FromString(path.read_bytes())


def spec_from_fairseq(path: Path) -> Json:
    """XLM-RoBERTa's Unigram model. fairseq puts four specials in place of its three, and a mask after the rest."""
    proto = _read(path)
    first = ["<s>", "<pad>", "</s>", "<unk>"]
    if proto.trainer_spec.model_type != TrainerSpec.UNIGRAM:
        raise InputError(f"{path}: only a Unigram model is supported under this name")
    vocab = [*([text, 0.0] for text in first), *([p.piece, p.score] for p in proto.pieces[3:]), ["<mask>", 0.0]]
    table = base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()
    return {
        "model": {"type": "Unigram", "vocab": vocab, "unk_id": 3},
        "added_tokens": [{"id": i, "content": vocab[i][0], "special": True} for i in (0, 1, 2, 3, len(vocab) - 1)],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table} if table else None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": SPACE, "prepend_scheme": "always"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 0], "sep": ["</s>", 2]},
    }


def vocabulary_from_model(path: Path, settings: Settings, rows: int) -> Vocabulary:
    proto = _read(path)
    trainer = proto.trainer_spec
    normalizer = proto.normalizer_spec
    if trainer.model_type != TrainerSpec.BPE or not trainer.byte_fallback:
        raise InputError(f"{path}: only SentencePiece's BPE model with byte fallback is supported")

    # SentencePiece numbers the types of its pieces as GGUF does.
    every_token = {i: Token(p.piece, TokenType(p.type), p.score) for i, p in enumerate(proto.pieces)}
    pieces = dict(every_token)
    space_prefix = bool(normalizer.add_dummy_prefix) and settings.values.get("add_prefix_space") is not False
    for index, token in settings.added.items():
        text = token["content"]
        if index not in every_token or every_token[index].type != TokenType.UNKNOWN:
            special = token.get("special", text in settings.special)
            every_token[index] = Token(text, TokenType.CONTROL if special else TokenType.USER_DEFINED)
    every_token |= {
        i: Token(text, TokenType.CONTROL) for i, text in enumerate(settings.dialect.after_pieces, len(proto.pieces))
    }
    ids = {token.text: index for index, token in every_token.items()}
    every_token = {index: printable(token, pieces.get(index), space_prefix) for index, token in every_token.items()}
    tokens = storable(every_token, rows, path)

    def added(role: str, by_default: bool, own: int) -> int | None:
        index = ids.get(settings.roles.get(role, ""), own)
        return index if settings.values.get(f"add_{role}_token", by_default) and index >= 0 else None

    bos = added("bos", settings.dialect.add_bos, trainer.bos_id)
    eos = added("eos", False, trainer.eos_id)

    def encoder(without: Collection[str]) -> Encoder:
        edited = copy.deepcopy(proto)
        kept = tokens if LEFT_OUT in without else every_token
        edited.normalizer_spec.add_dummy_prefix = space_prefix
        if _NORMALISATION in without:
            edited.normalizer_spec.precompiled_charsmap = b""
            edited.normalizer_spec.remove_extra_whitespaces = False
        for index, piece in enumerate(edited.pieces):
            if index not in kept:
                piece.piece = f"<left out {index}>"
        with blame(path, RuntimeError):
            processor = SentencePieceProcessor(model_proto=edited.SerializeToString())
        # transformers cuts the added tokens out before SentencePiece sees the text.
        kinds = (*_SPECIAL, TokenType.USER_DEFINED) if _PREFIX in without else _SPECIAL
        added_ids = {i for i in settings.added if i in kept and kept[i].type != TokenType.NORMAL}
        cut = {token.text: i for i, token in kept.items() if token.type in kinds or i in added_ids}
        pattern = re.compile(f"({'|'.join(map(re.escape, sorted(cut, key=len, reverse=True)))})")

        def encode(text: str) -> list[int]:
            body = [i for part in pattern.split(text) for i in ([cut[part]] if part in cut else processor.encode(part))]
            return [index for index in (bos, *body, eos) if index is not None]

        return encode

    present = {
        LEFT_OUT: len(tokens) < len(every_token),
        _NORMALISATION: normalizer.precompiled_charsmap or normalizer.remove_extra_whitespaces,
        _PREFIX: space_prefix and any(piece.type == TokenType.USER_DEFINED for piece in proto.pieces),
    }
    limits = [name for name, applies in present.items() if applies]
    return Vocabulary(
        "llama", tokens, {"add_space_prefix": space_prefix}, bos, eos, limits, encoder, {"unk": trainer.unk_id}
    )
