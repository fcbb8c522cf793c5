"""A file's chat template, rendered in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.jinja import sandbox
from ggufsmith.core.jinja.conversations import in_parts
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_FIXED_DATE = datetime(2025, 1, 1)  # so that calibration and checks give the same result every day
_HARMONY_CHANNEL = "<|channel|>"
_HARMONY_MESSAGE = re.compile(
    r"<\|channel\|>(\w*+)[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>(.*?)(?:<\|end\|>|\Z)", re.DOTALL
)

Message = Mapping[str, Any]


@dataclass(frozen=True)
class ChatTemplate:
    text: str
    roles: Mapping[str, str]  # the texts of special tokens, such as `bos`
    source: str = "the model"

    @staticmethod
    def of(model: Model, tokenizer: Tokenizer) -> "ChatTemplate":
        roles = {name: tokenizer.tokens[index] for name, role in _ROLES.items() for index in tokenizer.role(role)}
        return ChatTemplate(model.get(TEMPLATE_KEY, str, ""), roles, model.source)

    def render(
        self,
        messages: Sequence[Message],
        prompt: bool = True,
        date: datetime = _FIXED_DATE,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """`prompt` adds the start of the assistant's turn.

        Like llama-server, it gives messages the form that the template takes: a tool call's arguments as an object
        or else as JSON text, and content as text or else as a list of parts. An answer in gpt-oss's harmony format
        is taken apart, since its template refuses the tags that the model writes.
        """
        if not self.text:
            raise InputError(f"{self.source}: has no chat template")
        names = {f"{role}_token": text for role, text in self.roles.items()} | dict(variables or {})

        def rendered(turns: Sequence[Message]) -> str:
            given = names | {"messages": list(turns), "add_generation_prompt": prompt}
            return sandbox.render(self.source, self.text, given, date)

        if _HARMONY_CHANNEL in self.text:
            messages = list(map(_without_channels, messages))
        parsed = [_with_arguments(message, as_text=False) for message in messages]
        forms: list[Sequence[Message]] = [parsed]
        if any(map(_arguments_of, parsed)):
            forms.append([_with_arguments(message, as_text=True) for message in messages])
        if all(isinstance(message.get("content"), str) for message in parsed):
            forms.append(in_parts(parsed))
        for form in forms:
            try:
                if _shows(text := rendered(form), parsed):
                    return text
            except InputError as error:
                if str(error).endswith(sandbox.RUNAWAY):
                    raise
        return rendered(parsed)


def _without_channels(message: Message) -> Message:
    content = message.get("content")
    if message.get("role") != "assistant" or not isinstance(content, str) or not content.startswith(_HARMONY_CHANNEL):
        return message
    parts = _HARMONY_MESSAGE.findall(content)
    thinking = "\n".join(text for channel, text in parts if channel == "analysis")
    answer = "\n".join(text for channel, text in parts if channel != "analysis")
    return {**message, "content": answer, **({"thinking": thinking} if thinking else {})}


def _arguments_of(message: Message) -> list[Any]:
    with suppress(TypeError, KeyError):
        return [call["function"]["arguments"] for call in message["tool_calls"]]
    return []


def _with_arguments(message: Message, as_text: bool) -> dict[str, Any]:
    def changed(call: Message) -> Message:
        arguments = call["function"]["arguments"]
        if as_text and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        elif not as_text and isinstance(arguments, str):
            with blame("a tool call's arguments are not JSON", ValueError, RecursionError):
                arguments = json.loads(arguments or "{}")
        return {**call, "function": {**call["function"], "arguments": arguments}}

    calls = {"tool_calls": list(map(changed, message["tool_calls"]))} if _arguments_of(message) else {}
    return {**message, **calls}


def _shows(prompt: str, messages: Sequence[Message]) -> bool:
    """Whether the prompt has the last question, and no arguments printed as Python would."""
    questions = [m["content"] for m in messages if m.get("role") == "user" and isinstance(m.get("content"), str)]
    words = questions[-1].split() if questions else []
    printed = (repr(arguments) for message in messages for arguments in _arguments_of(message) if arguments)
    return all(word in prompt for word in words[:3]) and not any(text in prompt for text in printed)
