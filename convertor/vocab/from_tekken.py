"""Reads Mistral's tekken.json: tiktoken's ranks, after a block of special tokens."""

import base64
from pathlib import Path

from ggufsmith.convertor.vocab.from_ranks import spec_of_ranks
from ggufsmith.convertor.vocab.settings import Json
from ggufsmith.convertor.vocab.spec import framing
from ggufsmith.core.files import read_json

# The files up to version 7 do not list their special tokens.
_UNLISTED = (
    "<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]",
    "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]",
    "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
)  # fmt: skip
_MOST_SPECIALS = 1 << 16

# Mistral's library builds a chat's tokens itself. These give the same, for turns of text.
_TURNS = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}{{ m.content.rstrip(' ') + eos_token }}"
    "{% elif m.role == 'user' %}[INST]OPENING{{ m.content }}[/INST]{% elif m.role == 'system' %}SYSTEM"
    "{% else %}{{ raise_exception('this template has no tools') }}{% endif %}{% endfor %}"
)
_SYSTEM_IN_LAST_TURN = (
    "{% if messages[0].role == 'system' and 'user' not in messages[loop.index:] | map(attribute='role') | list %}"
    "{{ messages[0].content + '\\n\\n' }}{% endif %}"
)
_TEMPLATE_3 = _TURNS.replace("OPENING", _SYSTEM_IN_LAST_TURN).replace("SYSTEM", "")
_TEMPLATE_7 = _TURNS.replace("OPENING", "").replace("SYSTEM", "[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]")


def spec_from_tekken(path: Path) -> tuple[Json, str]:
    """With its chat template."""
    stored = read_json(path)
    config = stored["config"]
    first = int(config["default_num_special_tokens"])
    end = int(config["default_vocab_size"])
    if first > _MOST_SPECIALS:
        raise ValueError(f"it claims {first} special tokens")
    listed = {entry["rank"]: entry["token_str"] for entry in stored.get("special_tokens") or ()}
    named = listed or dict(enumerate(_UNLISTED))
    specials = {named.get(index, f"<SPECIAL_{index}>"): index for index in range(first)}
    ranks = {base64.b64decode(entry["token_bytes"]): first + entry["rank"] for entry in stored["vocab"][: end - first]}
    spec = spec_of_ranks(ranks, config["pattern"]) | {
        "added_tokens": [{"id": index, "content": text, "special": True} for text, index in specials.items()],
        "post_processor": framing([specials["<s>"]], []),
    }
    return spec, _TEMPLATE_3 if config.get("version", "v3") == "v3" else _TEMPLATE_7
