"""Calibration data as JSON: a record on each line, or an array of them, in the forms that data sets have."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.core.errors import MALFORMED, InputError, blame

_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant", "developer": "system"}
_ROLES |= {"observation": "tool", "function": "tool", "function_call": "assistant"}
_FORMS = '"messages", "conversations", "text", "prompt" and "completion", or "instruction" and "output"'


@dataclass(frozen=True)
class Record:
    where: str  # what an error names
    text: str = ""
    messages: list[dict[str, Any]] | None = None
    tools: Any = None


def read_records(path: Path, content: str) -> list[Record] | None:
    """None for plain text. A file under another suffix holds records if it can be read as such."""
    is_json = path.suffix.lower() in _SUFFIXES
    if not (is_json or content.lstrip()[:1] in ("{", "[")):
        return None
    try:
        return [_record(where, value) for where, value in _values(path, content)]
    except InputError:
        if is_json:
            raise
        return None


def _values(path: Path, content: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder()
    start = 0
    line = 1
    while (at := json.decoder.WHITESPACE.match(content, start).end()) < len(content):  # type: ignore[attr-defined]
        line += content.count("\n", start, at)
        with blame(where := f"{path}, line {line}", ValueError, RecursionError):
            value, start = decoder.raw_decode(content, at)
            json.dumps(value, ensure_ascii=False).encode()  # JSON can spell half a character
        line += content.count("\n", at, start)
        if isinstance(value, list) and not _are_turns(value):
            yield from ((f"{path}, record {number}", item) for number, item in enumerate(value, 1))
        else:
            yield where, value


def _are_turns(items: list[Any]) -> bool:
    return bool(items) and isinstance(items[0], dict) and ("role" in items[0] or "from" in items[0])


def _record(where: str, value: Any) -> Record:
    with blame(where, *MALFORMED):
        if turns := _turns(value):
            fields = value if isinstance(value, dict) else {}
            system = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
            tools = json.loads(tools) if (tools := fields.get("tools")) and isinstance(tools, str) else tools
            return Record(where, messages=[_message(turn) for turn in (*system, *turns)], tools=tools or None)
    match value:
        case {"text": str(text)} | str(text):
            return Record(where, text)
    raise InputError(f"{where}: expected an object with {_FORMS}")


def _turns(value: Any) -> list[Any] | None:
    match value:
        case {"messages": [*turns]} | {"conversations": [*turns]} | {"conversation": [*turns]} | [*turns]:
            return turns
        case {"prompt": [*prompt], "completion": [*completion]}:
            return prompt + completion
        case {"prompt": str(question), "completion": str(answer)} | {
            "instruction": str(question),
            "output": str(answer),
        }:
            question = "\n".join(filter(None, (question, value.get("input"))))
            return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return None


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    role = str(turn["from" if "from" in turn else "role"]).lower()
    content = turn.get("content", turn.get("value"))
    if isinstance(content, list):
        content = "\n".join(map(_part, content))
    if not (isinstance(content, str) or (content is None and turn.get("tool_calls"))):
        raise ValueError(f"a turn of {role!r} has no text")
    rest = {key: item for key, item in turn.items() if key not in ("from", "value") and item is not None}
    return rest | {"role": _ROLES.get(role, role), "content": content or ""}


def _part(part: Any) -> str:
    match part:
        case {"text": str(text)} | str(text):
            return text
    raise ValueError(f"a part of a turn is {part.get('type')!r}, and only text can calibrate")
