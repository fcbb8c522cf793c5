"""Prompts for any model that generates, with or without a template."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.runtime.chat.templates import ChatTemplate, Message
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

Tools = Sequence[Mapping[str, Any]]

# A template's own system message can take hundreds of tokens, which are the same in every prompt.
_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}


class Prompter:
    def __init__(self, model: Model) -> None:
        self.tokenizer = Tokenizer(model)
        self._template = ChatTemplate.of(model, self.tokenizer)

    def opening(self, text: str) -> list[int]:
        return [*self.tokenizer.prefix, *self.tokenizer.encode(text, False, False)]

    def question(self, text: str, thinks: bool = False, tools: Tools = ()) -> list[int]:
        """Where no template takes it, it is asked in plain text."""
        asked = self.conversation([{"role": "user", "content": text}], True, thinks, tools)
        return asked or self.opening(f"Question: {text}\n\nAnswer:")

    def takes(self, tools: Tools) -> bool:
        """Whether the template shows the model its tools."""
        asked = self.conversation([{"role": "user", "content": "Hello."}], True, tools=tools)
        return str(tools[0]["function"]["name"]) in self.tokenizer.decode(asked)

    def conversation(
        self, turns: Sequence[Message], prompt: bool, thinks: bool = False, tools: Tools = ()
    ) -> list[int]:
        """Empty if there is no template, or it refuses these turns."""
        prefix = self.tokenizer.prefix
        variables = {"enable_thinking": thinks, "tools": list(tools) or None}
        for messages in ([_SYSTEM, *turns], turns):
            with suppress(InputError):
                ids = self.tokenizer.encode(self._template.render(messages, prompt, variables=variables), False)
                return ids if ids[: len(prefix)] == prefix else prefix + ids
        return []
