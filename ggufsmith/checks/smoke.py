"""Does a chat model, asked something short, come to an end? And does it still call a tool?"""

import re
import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from ggufsmith.checks.check import Check
from ggufsmith.core.errors import InputError
from ggufsmith.core.files import read_text
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.data import KINDS
from ggufsmith.runtime.architectures import generates
from ggufsmith.runtime.chat.prompts import Prompter
from ggufsmith.runtime.generation.generator import Completion, Generator, Prompt
from ggufsmith.runtime.generation.sampling import Sampling
from ggufsmith.runtime.generation.session import TooLarge

QUESTIONS = ("What is the capital of France? Answer in one word.", "Say hello.", "What is 2 + 3? Answer briefly.")
CITIES = ("Lisbon", "Tokyo", "Chicago")
_CONTEXT = 2048
_LIMIT = 384  # tokens, which is enough for a model that reasons first


@dataclass(frozen=True)
class Answer:
    question: str
    text: str
    stopped: bool  # on a stop token


class SmokeTest:
    """A file fails only on a question that its source does finish. The source runs only if a file runs on."""

    def __init__(self, source: Model) -> None:
        self._source = source
        self._source_lengths: dict[str, int | None] = {}

    def run(self, file: Model) -> tuple[Check, list[Answer]]:
        if not file.get(TEMPLATE_KEY, str, "") or not generates(file):
            return Check("smoke test", "skipped", "not a chat model"), []
        try:
            answers = self._answers(file)
            is_call, tool_answer = _tool_call(file, until=True)
            has_lost_tools = tool_answer and not is_call and self._source_calls
        except InputError as error:
            cause = "the model does not fit in memory" if isinstance(error, TooLarge) else str(error).partition(": ")[2]
            return Check("smoke test", "skipped", cause), []
        if endless := [a.question for a in answers if not a.stopped and self._source_lengths[a.question]]:
            return Check("smoke test", "failed", f"it does not stop on {endless[0]!r}, and its source does"), answers
        with_call = [*answers, tool_answer] if tool_answer else answers
        if has_lost_tools:
            detail = f"it calls its tool for none of {len(CITIES)} questions, and its source does for each"
            return Check("smoke test", "failed", detail), with_call
        if not (stopped := sum(answer.stopped for answer in answers)):
            return Check("smoke test", "skipped", f"the source does not stop within {_LIMIT} tokens either"), answers
        detail = f"{stopped} of {len(answers)} answers end on a stop token"
        if tool_answer:
            detail += "; it calls a tool" if is_call else "; it calls no tool, and its source does not always"
        return Check("smoke test", "passed", detail), with_call

    @cached_property
    def _source_calls(self) -> bool:
        return _tool_call(self._source, until=False)[0]

    def _answers(self, file: Model) -> list[Answer]:
        ask = _asker(file)
        results = {question: ask(question, _LIMIT, 0) for question in QUESTIONS}
        if endless := [question for question, result in results.items() if result.finish != "token"]:
            del ask  # so that two models are never in memory at once
            self._measure_source([question for question in endless if question not in self._source_lengths])
            if limits := {question: 4 * n for question in endless if (n := self._source_lengths[question])}:
                ask = _asker(file)  # greedy decoding may loop where sampling would not
                results |= {q: ask(q, max(_LIMIT, limit), Sampling.temp) for q, limit in limits.items()}
        return [Answer(question, result.text, result.finish == "token") for question, result in results.items()]

    def _measure_source(self, questions: list[str]) -> None:
        ask = _asker(self._source) if questions else None
        for question in questions:
            assert ask is not None
            result = ask(question, _LIMIT, 0)
            self._source_lengths[question] = len(result.ids) if result.finish == "token" else None


def _tool_call(model: Model, until: bool) -> tuple[bool, Answer | None]:
    """Asks until an answer calls the tool, or until one does not. Gives the last answer, if there are tools.

    Families spell a call in many ways, but each has the tool's name, its parameter and the value, in that order.
    """
    tools = tomllib.loads(read_text(KINDS))["tools"]
    prompter = Prompter(model)
    if not prompter.takes(tools):
        return False, None
    generator = _generator(model)
    for city in CITIES:
        question = f"What is the weather in {city} right now?"
        if len(ids := prompter.question(question, tools=tools)) >= generator.context:
            return False, None
        result = generator.complete(Prompt(ids, Sampling(0), _LIMIT))
        text = prompter.tokenizer.decode(result.ids, special=True)
        stopped = result.finish == "token"
        is_call = stopped and bool(re.search(f"(?s){tools[0]['function']['name']}.*city.*{city}", text))
        if is_call == until:
            break
    return is_call, Answer(question, text, stopped)


def _generator(model: Model) -> Generator:
    return Generator(model, min(_CONTEXT, model.get(".context_length", int)))


def _asker(model: Model) -> Callable[[str, int, float], Completion]:
    generator = _generator(model)

    def ask(question: str, limit: int, temp: float) -> Completion:
        ids = generator.tokenizer.encode(generator.template.render([{"role": "user", "content": question}]), False)
        return generator.complete(Prompt(ids, Sampling(temp, seed=0), limit))

    return ask
