"""The `tokenizer.*` keys."""

import logging
import re
from typing import Any

import numpy as np
from gguf import TokenType

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Keys
from ggufsmith.convertor.vocab.settings import Json, Settings
from ggufsmith.convertor.vocab.vocabulary import Token, Vocabulary
from ggufsmith.core.vocabulary import END_SPELLINGS, INFILL_SPELLINGS, KEY

log = logging.getLogger(__name__)

_ROLE_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator", "mask": "mask"}
_MAX_ROWS = 1 << 24


def tokenizer_keys(vocabulary: Vocabulary, settings: Settings, config: Config, generation: Json, rows: int) -> Keys:
    """llama.cpp wants exactly one token for each of the embedding's `rows`."""
    if rows > _MAX_ROWS:
        config.refuse(f"vocab_size is {rows}, and the limit is {_MAX_ROWS}")
    ids = {token.text: index for index, token in vocabulary.tokens.items()}

    def filler(index: int) -> Token:
        text = f"[PAD{index}]"
        while text in ids:
            text += "]"
        return Token(text, TokenType.UNUSED, -1e9)

    texts, types, scores = zip(*(vocabulary.tokens.get(i) or filler(i) for i in range(rows)), strict=True)
    keys: Keys = {"model": vocabulary.model, "pre": vocabulary.pre, "tokens": list(texts)}
    keys["token_type"] = np.array(types, np.int32)
    if vocabulary.model == "gpt2":
        keys["merges"] = vocabulary.merges
    else:
        keys["scores"] = np.array(scores, np.float32)
    keys |= {f"{role}_token_id": i for role, i in _roles(vocabulary, settings, config, generation, ids).items()}
    keys["add_bos_token"] = vocabulary.bos is not None
    keys["add_eos_token"] = vocabulary.eos is not None
    keys["add_space_prefix"] = vocabulary.space_prefix
    return {KEY + key: value for key, value in keys.items()} | _template_keys(settings.templates)


def _roles(
    vocabulary: Vocabulary, settings: Settings, config: Config, generation: Json, ids: dict[str, int]
) -> dict[str, int]:
    """The id for each role. What the tokenizer does comes first, then what it names, then the configs."""

    def candidates(role: str) -> list[int]:
        done = {"bos": vocabulary.bos, "eos": vocabulary.eos}.get(role)
        if done is not None and done not in vocabulary.tokens:
            config.refuse(f"the tokenizer adds the token {done} to every text, and it has no embedding row")
        found = [done, ids.get(settings.roles.get(role, ""))]
        for stated in (generation.get(f"{role}_token_id"), config.get(f"{role}_token_id")):
            found += _listed(stated)
        return list(dict.fromkeys(i for i in found if type(i) is int and i in vocabulary.tokens))

    roles = {key: found[0] for role, key in _ROLE_KEYS.items() if (found := candidates(role))}

    # No key holds a list of stop tokens. Two more fit in other roles, and known spellings need none.
    stops = _listed(generation.get("eos_token_id", config.get("eos_token_id")))
    unnamed = [i for i in candidates("eos")[1:] if i in stops and vocabulary.tokens[i].text not in END_SPELLINGS]
    roles |= dict(zip(("eot", "eom"), unnamed, strict=False))
    if unnamed[2:]:
        log.warning("%s: llama.cpp will not stop on the tokens %s", config.source, unnamed[2:])

    for role, spellings in INFILL_SPELLINGS.items():
        if found := [ids[spelling] for spelling in spellings if spelling in ids]:
            roles[role] = found[0]
    return roles


def _listed(ids: Any) -> list[Any]:
    return ids if isinstance(ids, list) else [ids]


def _template_keys(templates: dict[str, str]) -> Keys:
    named = {re.sub(r"\W", "_", name, flags=re.ASCII): text for name, text in templates.items()}
    keys: Keys = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"tokenizer.chat_template.{name}": text for name, text in named.items()}
