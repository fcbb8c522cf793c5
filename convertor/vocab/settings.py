"""What transformers keeps beside a vocabulary: added and special tokens, and chat templates."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.core.errors import blame
from ggufsmith.core.files import read_optional_json, read_text

Json = dict[str, Any]
MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)
_ROLES = ("bos", "eos", "unk", "pad", "sep", "mask")


@dataclass(frozen=True)
class Dialect:
    """What a family's own tokenizer code does, and its files do not say."""

    pre: str | None = None  # the family's name for Llama 3's word splitting
    add_bos: bool = True  # with a SentencePiece model
    after_pieces: tuple[str, ...] = ()  # control tokens that follow a SentencePiece model's own
    stops: tuple[str, ...] = ()
    # For a checkpoint without a chat template: the first prefix that the vocabulary can spell, then the turns.
    prefixes: tuple[tuple[str, ...], ...] = ()
    turns: str = ""


@dataclass(frozen=True)
class Settings:
    values: Json  # tokenizer_config.json
    added: dict[int, Json]  # each with at least "content"
    roles: dict[str, str]  # such as "eos": "</s>"
    special: set[str]
    templates: dict[str, str]
    dialect: Dialect

    @staticmethod
    def read(folder: Path, dialect: Dialect) -> "Settings":
        path = folder / "tokenizer_config.json"
        values = read_optional_json(path)
        with blame(path, *MALFORMED):
            added = {int(index): dict(token) for index, token in values.get("added_tokens_decoder", {}).items()}
            if "added_tokens_decoder" not in values:  # the older files count only in its absence
                values |= read_optional_json(folder / "special_tokens_map.json")
                older = read_optional_json(folder / "added_tokens.json")
                added = {int(index): {"content": text} for text, index in older.items()}
            roles = {role: _text(values[f"{role}_token"]) for role in _ROLES if values.get(f"{role}_token")}
            special = set(roles.values())
            for key in ("additional_special_tokens", "extra_special_tokens"):
                more = values.get(key) or []
                special.update(map(_text, more.values() if isinstance(more, dict) else more))
            return Settings(values, added, roles, special, _templates(folder, values), dialect)


def _text(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _templates(folder: Path, values: Json) -> dict[str, str]:
    """By name. Templates in files of their own replace those in the config."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    stored = values.get("chat_template") or read_optional_json(folder / "chat_template.json").get("chat_template")
    if isinstance(stored, list):
        return {str(entry["name"]): str(entry["template"]) for entry in stored}
    if isinstance(stored, dict):
        return {name: str(template) for name, template in stored.items()}
    return {"default": str(stored)} if stored else {}
