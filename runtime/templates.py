"""A file's chat template, rendered in a sandbox."""

import atexit
import json
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

TEMPLATE_KEY = "tokenizer.chat_template"
RUNAWAY = "it takes too much time or memory"
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}
_FIXED_DATE = datetime(2025, 1, 1)  # so that calibration and checks give the same result every day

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
        """`prompt` adds the start of the assistant's turn."""
        if not self.text:
            raise InputError(f"{self.source}: has no chat template")
        names: dict[str, Any] = {
            "tools": None,
            "documents": None,
            **{f"{role}_token": text for role, text in self.roles.items()},
        }
        names |= {**(variables or {}), "messages": list(messages), "add_generation_prompt": prompt}
        return _renderer.ask(self.source, self.text, names, date)


def check_syntax(template: str, source: str) -> None:
    _renderer.ask(source, template, None, _FIXED_DATE)


class _Renderer:
    """The process that `renderer.py` runs in, started on first use and again if a template kills it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        atexit.register(self._stop)

    def ask(self, source: str, template: str, variables: Mapping[str, Any] | None, date: datetime) -> str:
        request, line = json.dumps([template, variables, date.isoformat()]).encode() + b"\n", b""
        with self._lock, suppress(BrokenPipeError):
            if self._process is None or self._process.poll() is not None:
                command, pipe = [sys.executable, "-P", Path(__file__).with_name("renderer.py")], subprocess.PIPE
                self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL)  # type: ignore[arg-type]
            assert self._process.stdin and self._process.stdout
            try:
                self._process.stdin.write(request)
                self._process.stdin.flush()
                line = self._process.stdout.readline()
            finally:
                if not line.endswith(b"\n"):
                    self._stop()
        answer = json.loads(line) if line.endswith(b"\n") else {"error": RUNAWAY}
        if "error" in answer:
            raise InputError(f"{source}: the chat template fails: {' '.join(answer['error'].split())}")
        return str(answer["text"])

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(OSError), process:
                process.kill()


_renderer = _Renderer()
