from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.pipeline.loading import load
from ggufsmith.pipeline.output import listed
from ggufsmith.runtime.chat.templates import Message
from ggufsmith.runtime.generation.generator import Completion, Prompt
from ggufsmith.runtime.generation.sampling import Sampling
from ggufsmith.source import AnyModel


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    answers: list[Completion]

    def __str__(self) -> str:
        return "\n\n".join(answer.text for answer in self.answers)


def chat(
    model: AnyModel,
    turns: str | Iterable[str],
    *,
    system: str | None = None,
    max_tokens: int | None = None,
    stop: str | Sequence[str] = (),
    context: int | None = None,
    on_text: Callable[[str], object] = len,
    on_answer: Callable[[Completion], object] = id,
    adapter_base: StrPath | None = None,
    device: str = "cpu",
    threads: int | None = None,
    **sampling: Any,
) -> Chat:
    """Answer the user's turns in order, through the model's own template. `sampling` is as in `run`.

    Each turn is taken only once the one before is answered, so `turns` may be a generator.
    """
    generator = load(model, context, adapter_base, device, threads)
    if not generator.template.text:
        raise InputError(f"{model}: has no chat template; use run for a base model")
    how = Sampling.of(generator.model, **sampling)
    result = Chat([], [])
    if system is not None:
        result.messages.append({"role": "system", "content": system})
    for turn in [turns] if isinstance(turns, str) else turns:
        result.messages.append({"role": "user", "content": turn})
        ids = generator.tokenizer.encode(generator.template.render(result.messages, date=datetime.now()), False)
        answer = generator.complete(Prompt(ids, how, max_tokens, listed(stop)), lambda piece, tokens: on_text(piece))
        result.messages.append({"role": "assistant", "content": answer.text})
        result.answers.append(answer)
        on_answer(answer)
    return result
