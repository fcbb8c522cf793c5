"""The tokens on which generation ends."""

import re
from os.path import commonprefix

from gguf import TokenType

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference
from ggufsmith.convertor.vocab.settings import Json, Settings
from ggufsmith.convertor.vocab.vocabulary import Vocabulary
from ggufsmith.core.vocabulary import END_SPELLINGS, exempt_ends

_INFILL_END = "\u2581<EOT>"  # Code Llama's
_ADDED = (TokenType.CONTROL, TokenType.USER_DEFINED)


def stop_ids(
    vocabulary: Vocabulary, settings: Settings, config: Config, generation: Json, endings: tuple[str, str]
) -> tuple[list[int], list[Difference]]:
    """The tokenizer's own end of text comes first. `endings` is what the template puts after an answer."""
    ids = vocabulary.ids
    tokens = vocabulary.tokens

    def known(*found: object) -> list[int]:
        return list(dict.fromkeys(i for i in found if type(i) is int and i in tokens))

    own = known(vocabulary.eos, vocabulary.roles.get("eos"), ids.get(settings.roles.get("eos", "")))
    stated = [generation.get("eos_token_id"), config.get("eos_token_id")]
    listed = next((known(*(i if isinstance(i, list) else [i])) for i in stated if i is not None), [])
    # Such an id is left over from another tokenizer, or is a class's default.
    words = [i for i in listed if tokens[i].type not in _ADDED and tokens[i].text not in END_SPELLINGS and i not in own]
    stops = known(*own, *(i for i in listed if i not in words), *map(ids.get, (*settings.dialect.stops, _INFILL_END)))
    differences = [
        Difference(f"the config's EOS {tokens[i].text!r} is an ordinary token, and is left out of the stop tokens")
        for i in words
        if i not in stops
    ]
    end = _turn_end(vocabulary, stops, *endings)
    if end is not None and end not in stops:
        differences.append(Difference(f"{tokens[end].text} ends a turn in the template, and is made a stop token"))
    return known(*stops[:1], end, *stops[1:]), differences


def _turn_end(vocabulary: Vocabulary, stops: list[int], last: str, inner: str) -> int | None:
    """A template that closes no turn has the next one's opening tag to end it."""
    tokens = vocabulary.tokens
    added = {token.text for token in tokens.values() if token.type in _ADDED and token.text.strip()}
    added -= exempt_ends(vocabulary.ids).keys()
    present = sorted((text for text in added if text in last or text in inner), key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, present)) or r"\Z.")
    closing = pattern.findall(commonprefix([last, inner])) or pattern.findall(last)  # noqa: RUF071
    if not closing and (opening := pattern.match(inner.lstrip())):
        closing = [opening[0]]
    candidates = [vocabulary.ids[text] for text in closing]
    return min(candidates, key=lambda i: (i not in stops, tokens[i].type != TokenType.CONTROL), default=None)
