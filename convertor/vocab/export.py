"""The `tokenizer.*` keys."""

import logging
import re

import numpy as np
from gguf import TokenType

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Keys
from ggufsmith.convertor.vocab.settings import Settings
from ggufsmith.convertor.vocab.vocabulary import Token, Vocabulary
from ggufsmith.core.vocabulary import END_SPELLINGS, INFILL_SPELLINGS, KEY, TEMPLATE_KEY

log = logging.getLogger(__name__)

_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_MAX_ROWS = 1 << 24


def tokenizer_keys(vocabulary: Vocabulary, settings: Settings, config: Config, stops: list[int], rows: int) -> Keys:
    """llama.cpp wants exactly one token for each of the embedding's `rows`."""
    if rows > _MAX_ROWS:
        config.refuse(f"vocab_size is {rows}, and the limit is {_MAX_ROWS}")

    def filler(index: int) -> Token:
        text = f"[PAD{index}]"
        while text in vocabulary.ids:
            text += "]"
        return Token(text, TokenType.UNUSED, -1e9)

    texts, types, scores = zip(*(vocabulary.tokens.get(i) or filler(i) for i in range(rows)), strict=True)
    keys: Keys = {"model": vocabulary.model, "pre": "default", "tokens": list(texts), **vocabulary.keys}
    keys["token_type"] = np.array(types, np.int32)
    if vocabulary.model in ("llama", "t5"):
        keys["scores"] = np.array(scores, np.float32)
    keys |= {f"{role}_token_id": i for role, i in _roles(vocabulary, settings, config, stops).items()}
    keys["add_bos_token"] = vocabulary.bos is not None
    keys["add_eos_token"] = vocabulary.eos is not None
    if config.get("type_vocab_size"):
        # Between the texts of a pair llama.cpp puts EOS and then SEP, and WordPiece has only one separator there.
        keys |= {"token_type_count": config.size("type_vocab_size"), "add_sep_token": vocabulary.model != "bert"}
    return {KEY + key: value for key, value in keys.items()}


def _roles(vocabulary: Vocabulary, settings: Settings, config: Config, stops: list[int]) -> dict[str, int]:
    """The id for each role. What the tokenizer does comes first, then what it names, then the config."""
    ids = vocabulary.ids
    roles = {}
    if lost := {vocabulary.bos, vocabulary.eos} - {None, *vocabulary.tokens}:
        config.refuse(f"the tokenizer adds the token {lost.pop()} to every text, and it has no embedding row")
    done = {**vocabulary.roles, "eos": next(iter(stops), None)}
    done |= {role: i for role, i in (("bos", vocabulary.bos), ("sep", vocabulary.eos)) if i is not None}
    for role, key in _ROLE_KEYS.items():
        found = (done.get(role), ids.get(settings.roles.get(role, "")), config.get(f"{role}_token_id"))
        if usable := [i for i in found if type(i) is int and i in vocabulary.tokens]:
            roles[key] = usable[0]

    # No key holds a list of stop tokens. Two more fit in other roles, and known spellings need none.
    unnamed = [i for i in stops[1:] if vocabulary.tokens[i].text not in END_SPELLINGS]
    roles |= dict(zip(("eot", "eom"), unnamed, strict=False))
    if unnamed[2:]:
        log.warning("%s: llama.cpp will not stop on the tokens %s", config.source, unnamed[2:])

    for role, spellings in INFILL_SPELLINGS.items():
        if spelled := [ids[spelling] for spelling in spellings if spelling in ids]:
            roles[role] = spelled[0]
    return roles


def template_keys(templates: dict[str, str]) -> Keys:
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in templates.items()}
    keys: Keys = {TEMPLATE_KEY: named.pop("default")} if "default" in named else {}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"{TEMPLATE_KEY}.{name}": text for name, text in named.items()}
