"""The prompt that asks a model for the text between a prefix and a suffix."""

from collections.abc import Sequence

from ggufsmith.core.errors import InputError
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer


def infill_prompt(
    tokenizer: Tokenizer, source: str, prefix: str, suffix: str, extra: Sequence[tuple[str, str]], start: str = ""
) -> list[int]:
    """Laid out as llama.cpp's server does. `extra` holds other files' names and texts, and `start` ends the prefix."""
    before, after, middle, repository, separator = (
        tokenizer.infill_token(role) for role in ("fim_pre", "fim_suf", "fim_mid", "fim_rep", "fim_sep")
    )
    if not (before and after and middle):
        raise InputError(f"{source}: has no fill-in-the-middle tokens")

    def plain(text: str) -> list[int]:
        return tokenizer.encode(text, add_special=False, parse_special=False)

    ids = [*repository, *plain("myproject\n")] if repository else []
    for name, text in extra:
        ids += [*separator, *plain(name + "\n" if separator else "\n\n--- snippet ---\n\n"), *plain(text)]
    if separator:
        ids += [*separator, *plain("filename\n")]
    return [*ids, *tokenizer.prefix, *before, *plain(prefix), *plain(start), *after, *plain(suffix), *middle]
