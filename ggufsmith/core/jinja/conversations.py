"""The conversations that a template is tried on."""

from typing import Any

Message = dict[str, Any]

QUESTION = "What is 2 + 2?"
ANSWER = "Four."
FOLLOW_UP = "¿Y 3 × 3?"

_SYSTEM = {"role": "system", "content": "Be brief."}
_TURNS = [
    {"role": "user", "content": f" {QUESTION}\n"},
    {"role": "assistant", "content": ANSWER},
    {"role": "user", "content": FOLLOW_UP},
]
_THOUGHT = {"role": "assistant", "content": f"<think>\nAdd them.\n</think>\n\n{ANSWER}"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Such as Zürich"},
        "days": {"type": "integer", "description": "How far ahead"},
    },
    "required": ["city"],
}
_TOOL = {"type": "function", "function": {"name": "forecast", "description": "The weather", "parameters": _PARAMETERS}}
_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "forecast", "arguments": {"city": "Oslo", "days": 2}},
}
_TOOL_TURNS = [
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": "forecast", "tool_call_id": "call00001", "content": "Rain."},
]

PLAIN: dict[str, dict[str, Any]] = {
    "a question": {"messages": _TURNS[:1]},
    "three turns": {"messages": _TURNS},
    "a system message": {"messages": [_SYSTEM, *_TURNS]},
}
CONVERSATIONS: dict[str, dict[str, Any]] = PLAIN | {
    "reasoning": {"messages": [_TURNS[0], _THOUGHT, _TURNS[2]]},
    "thinking switched off": {"messages": _TURNS, "enable_thinking": False},
    "a finished answer": {"messages": _TURNS[:2], "add_generation_prompt": False},
    "tools": {"messages": [_SYSTEM, _TURNS[0]], "tools": [_TOOL]},
    "a tool call": {"messages": [_TURNS[0], *_TOOL_TURNS], "tools": [_TOOL]},
}

# What llama.cpp's user chooses, or its clock. Both sides are given the same.
CHOICES = {"enable_thinking": True, "date_string": "01 Jan 2025", "datetime": "Jan 01 2025"}


def in_parts(messages: list[Message]) -> list[Message]:
    """As templates for images want them."""
    return [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
