"""Does a chat model, asked something short, come to an end?"""

from collections.abc import Callable
from dataclasses import dataclass

from ggufsmith.checks.check import Check
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.runtime.architectures import generates
from ggufsmith.runtime.generation.generator import Completion, Generator, Prompt
from ggufsmith.runtime.generation.sampling import Sampling
from ggufsmith.runtime.generation.session import TooLarge

QUESTIONS = ("What is the capital of France? Answer in one word.", "Say hello.", "What is 2 + 3? Answer briefly.")
_CONTEXT = 2048
_FIRST_LIMIT = 96
_SOURCE_LIMIT = 384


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
        except InputError as error:
            cause = "the model does not fit in memory" if isinstance(error, TooLarge) else str(error).partition(": ")[2]
            return Check("smoke test", "skipped", cause), []
        if endless := [a.question for a in answers if not a.stopped and self._source_lengths[a.question]]:
            return Check("smoke test", "failed", f"it does not stop on {endless[0]!r}, and its source does"), answers
        if not (stopped := sum(answer.stopped for answer in answers)):
            return Check(
                "smoke test", "skipped", f"the source does not stop within {_SOURCE_LIMIT} tokens either"
            ), answers
        return Check("smoke test", "passed", f"{stopped} of {len(answers)} answers end on a stop token"), answers

    def _answers(self, file: Model) -> list[Answer]:
        ask = _asker(file)
        results = {question: ask(question, _FIRST_LIMIT, 0) for question in QUESTIONS}
        if endless := [question for question, result in results.items() if result.finish != "token"]:
            del ask  # so that two models are never in memory at once
            self._measure_source([question for question in endless if question not in self._source_lengths])
            if limits := {question: 4 * n for question in endless if (n := self._source_lengths[question])}:
                ask = _asker(file)  # greedy decoding may loop where sampling would not
                results |= {q: ask(q, max(_SOURCE_LIMIT, limit), Sampling.temp) for q, limit in limits.items()}
        return [Answer(question, result.text, result.finish == "token") for question, result in results.items()]

    def _measure_source(self, questions: list[str]) -> None:
        ask = _asker(self._source) if questions else None
        for question in questions:
            assert ask is not None
            result = ask(question, _SOURCE_LIMIT, 0)
            self._source_lengths[question] = len(result.ids) if result.finish == "token" else None


def _asker(model: Model) -> Callable[[str, int, float], Completion]:
    generator = Generator(model, min(_CONTEXT, model.get(".context_length", int)))

    def ask(question: str, limit: int, temp: float) -> Completion:
        ids = generator.tokenizer.encode(generator.template.render([{"role": "user", "content": question}]), False)
        return generator.complete(Prompt(ids, Sampling(temp, seed=0), limit))

    return ask
