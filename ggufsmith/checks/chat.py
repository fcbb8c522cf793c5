"""Does a file start and end a conversation as its source does?"""

from collections.abc import Mapping
from dataclasses import dataclass

from gguf import TokenType

from ggufsmith.checks.check import Check
from ggufsmith.core.errors import InputError
from ggufsmith.core.jinja import sandbox
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import END_SPELLINGS, KEY, TEMPLATE_KEY
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import Source

_USED_BY_LLAMA_CPP = {"default": TEMPLATE_KEY, "tool_use": TEMPLATE_KEY + ".tool_use"}


@dataclass(frozen=True)
class Conversation:
    """How a source holds one."""

    templates: Mapping[str, str]  # by their keys in GGUF
    tokens: Mapping[str, str]  # the special tokens that a template is given

    @staticmethod
    def of(source: Source, file: Model, user_keys: list[str]) -> "Conversation":
        """A template that the user set stands for itself."""
        converted = Conversation.stored_in(source.model)
        own = Conversation.stored_in(file)
        templates = dict(converted.templates)
        tokens = dict(converted.tokens)
        if source.conversion:
            settings = source.conversion.tokenizer.settings
            templates |= {
                key: text for name, key in _USED_BY_LLAMA_CPP.items() if (text := settings.templates.get(name))
            }
            tokens |= settings.variables
        templates = {key: text for key, text in templates.items() if key not in user_keys}
        templates |= {key: text for key, text in own.templates.items() if key in user_keys}
        tokens |= {name: text for name, text in own.tokens.items() if f"{KEY}{name}_id" in user_keys}
        return Conversation(templates, tokens)

    @staticmethod
    def stored_in(model: Model) -> "Conversation":
        """llama.cpp gives a template only BOS and EOS."""
        tokenizer = Tokenizer(model)
        templates = {key: text for key in _USED_BY_LLAMA_CPP.values() if (text := model.get(key, str, ""))}
        texts = {f"{role}_token": "".join(tokenizer.tokens[i] for i in tokenizer.role(role)) for role in ("bos", "eos")}
        return Conversation(templates, texts)


def check_template(file: Conversation, source: Conversation) -> Check:
    if not (source.templates or file.templates):
        return Check("chat template", "skipped", "the source has none")
    for key, original in {**file.templates, **source.templates}.items():
        if key not in file.templates:
            return Check("chat template", "failed", f"the source has {key}, and the file does not")
        try:
            difference = sandbox.first_difference(key, file.templates[key], file.tokens, original, source.tokens)
        except InputError as error:
            difference = str(error).partition("fails: ")[2]
        if difference:
            return Check("chat template", "failed", f"{key}: {difference}")
    return Check("chat template", "passed", "llama.cpp's engine would give the prompts that transformers gives")


def check_stops(file: Model, converted: Model, source: Source) -> Check:
    """`converted` is the file without the user's changes, which may not make an ordinary token stop it either."""
    tokenizer = Tokenizer(file)
    if tokenizer.suffix:
        return Check("stop tokens", "failed", "it puts EOS after every text, which aborts llama.cpp's programs")
    if words := [tokenizer.tokens[index] for index in sorted(tokenizer.stops) if _is_ordinary(tokenizer, index)]:
        return Check("stop tokens", "failed", f"generation would stop on the ordinary token {words[0]!r}")

    ours = Tokenizer(converted).stops
    theirs = Tokenizer(source.model)
    wanted = source.conversion.tokenizer.stops if source.conversion else sorted(theirs.stops)
    known = (index for index in sorted(ours - theirs.stops - {*wanted}) if index < len(theirs.tokens))
    if extra := [index for index in known if theirs.types[index] != TokenType.UNUSED]:
        return Check("stop tokens", "failed", f"generation would stop on the tokens {extra}, and the source's does not")
    if not wanted:
        return Check("stop tokens", "skipped", "the source has none")
    missed = [index for index in wanted if index not in ours]
    detail = f"generation would not stop on the tokens {missed}" if missed else f"generation stops on {wanted}"
    # Only three fit in keys, so the source's own conversion may miss some too.
    return Check("stop tokens", "failed" if theirs.stops & {*missed} else "passed", detail)


def _is_ordinary(tokenizer: Tokenizer, index: int) -> bool:
    """RWKV's chats end on a blank line. llama.cpp stops on some spellings whatever a file says."""
    is_text = tokenizer.types[index] in (TokenType.NORMAL, TokenType.BYTE)
    is_blank_line = tokenizer.kind == "rwkv" and tokenizer.piece(index) == b"\n\n"
    return is_text and not is_blank_line and tokenizer.tokens[index] not in END_SPELLINGS
