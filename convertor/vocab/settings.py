"""What transformers keeps beside a vocabulary: added and special tokens, and chat templates."""

from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.convertor.folders import Folders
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

    def template(self, tokens: Container[str]) -> str | None:
        spelled = (prefix for prefix in self.prefixes if all(token in tokens for token in prefix))
        return next(("".join(prefix) + self.turns for prefix in spelled), None)


@dataclass(frozen=True)
class Settings:
    values: Json  # tokenizer_config.json
    added: dict[int, Json]  # each with at least "content"
    roles: dict[str, str]  # such as "eos": "</s>"
    special: set[str]
    templates: dict[str, str]
    variables: dict[str, str]  # the special tokens, as transformers gives them to a template
    dialect: Dialect
    lowercase: bool = False  # whatever the tokenizer's own files say

    @staticmethod
    def read(folders: Folders, dialect: Dialect, lowercase: bool) -> "Settings":
        path = folders.file("tokenizer_config.json")
        values = folders.merged_json(path.name)
        with blame(path, *MALFORMED):
            added = {int(index): dict(token) for index, token in values.get("added_tokens_decoder", {}).items()}
            if "added_tokens_decoder" not in values:  # the older files count only in its absence
                values |= read_optional_json(path.with_name("special_tokens_map.json"))
                older = folders.merged_json("added_tokens.json")
                added = {int(index): {"content": text} for text, index in older.items()}
            roles = {role: _text(values[f"{role}_token"]) for role in _ROLES if values.get(f"{role}_token")}
            special = set(roles.values())
            variables = _variables(values)
            for key in ("additional_special_tokens", "extra_special_tokens"):
                more = values.get(key) or []
                special.update(map(_text, more.values() if isinstance(more, dict) else more))
            templates = next(filter(None, map(_templates, folders.paths)), {})
            return Settings(values, added, roles, special, templates, variables, dialect, lowercase)


def _variables(values: Json) -> dict[str, str]:
    named = [values.get(key) for key in ("extra_special_tokens", "model_specific_special_tokens")]
    fields = values | {key: token for more in named if isinstance(more, dict) for key, token in more.items()}
    tokens = {key: token for key, token in fields.items() if key.endswith("_token") and isinstance(token, str | dict)}
    absent = {key: "" for key in ("bos_token", "eos_token") if key in fields and fields[key] is None}
    return absent | {key: _text(token) for key, token in tokens.items() if key.isidentifier()}


def _text(token: str | Json) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _templates(folder: Path) -> dict[str, str]:
    """By name. Templates in files of their own replace those in the config."""
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: read_text(path) for name, path in files.items()}
    places = (read_optional_json(folder / name) for name in ("tokenizer_config.json", "chat_template.json"))
    stored = next(filter(None, (values.get("chat_template") for values in places)), None)
    if isinstance(stored, list):
        return {str(entry["name"]): str(entry["template"]) for entry in stored}
    if isinstance(stored, dict):
        return {name: str(template) for name, template in stored.items()}
    return {"default": str(stored)} if stored else {}
