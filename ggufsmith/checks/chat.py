"""Does a file start and end a conversation as its source does?"""

from collections.abc import Mapping
from dataclasses import dataclass

from ggufsmith.checks.check import Check
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import KEY
from ggufsmith.runtime.templates import RUNAWAY, TEMPLATE_KEY, ChatTemplate
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import Source

_ROLES = ("bos", "eos")  # what llama.cpp gives a template
_TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " What is 2 + 2?\n"},
    {"role": "assistant", "content": "Four."},
    {"role": "user", "content": "¿Y 3 × 3?"},
]


@dataclass(frozen=True)
class Conversation:
    """How a source holds one."""

    template: str
    roles: Mapping[str, str]  # the texts of BOS and EOS
    stops: list[int]

    @staticmethod
    def of(source: Source) -> "Conversation":
        if conversion := source.conversion:
            settings = conversion.settings
            roles = {role: text for role, text in settings.roles.items() if role in _ROLES}
            return Conversation(settings.templates.get("default", ""), roles, conversion.stops)
        tokenizer, template = Tokenizer(source.model), source.model.get(TEMPLATE_KEY, str, "")
        return Conversation(template, _special_texts(tokenizer), sorted(tokenizer.stops))


def _special_texts(tokenizer: Tokenizer) -> dict[str, str]:
    return {role: tokenizer.tokens[index] for role in _ROLES for index in tokenizer.role(role)}


def check_template(file: Model, tokenizer: Tokenizer, source: Conversation) -> Check:
    if not source.template:
        return Check("chat template", "skipped", "the source has none")
    if not (stored := file.get(TEMPLATE_KEY, str, "")):
        return Check("chat template", "failed", "the source has one, and the file has none")
    own = _special_texts(tokenizer)
    templates = ChatTemplate(stored, own), ChatTemplate(source.template, {**own, **source.roles})
    for turns in (_TURNS[1:2], _TURNS[1:], _TURNS):
        for prompt in (True, False):
            ours, theirs = (_render(template, turns, prompt) for template in templates)
            if ours.endswith(RUNAWAY):
                return Check("chat template", "failed", RUNAWAY)
            if ours != theirs:
                return Check("chat template", "failed", f"it renders {ours[:200]!r}, and the source's {theirs[:200]!r}")
    return Check("chat template", "passed", "6 conversations render alike")


def _render(template: ChatTemplate, turns: list[dict[str, str]], prompt: bool) -> str:
    """A refusal is a result like any other."""
    try:
        return template.render(turns, prompt)
    except InputError as error:
        return str(error)


def check_stops(file: Model, tokenizer: Tokenizer, stops: list[int]) -> Check:
    """`stops` are the source's. A file whose three stop keys all hold some of them can do no better."""
    if not stops:
        return Check("stop tokens", "skipped", "the source has none")
    missed = [index for index in stops if index not in tokenizer.stops]
    full = all(file.metadata.get(f"{KEY}{role}_token_id") in stops for role in ("eos", "eot", "eom"))
    detail = f"generation would not stop on the tokens {missed}" if missed else f"generation stops on {stops}"
    return Check("stop tokens", "failed" if missed and not full else "passed", detail)
