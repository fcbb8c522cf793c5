from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath, read_text
from ggufsmith.core.threads import use_threads
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import AnyModel, open_source


@dataclass(frozen=True)
class Tokens:
    ids: list[int]

    def __str__(self) -> str:
        return " ".join(map(str, self.ids))


def tokenize(
    model: AnyModel,
    text_file: StrPath | None = None,
    *,
    text: str | None = None,
    add_special: bool = True,
    parse_special: bool = True,
    threads: int | None = None,
) -> Tokens:
    """The ids that llama.cpp gives for `text`, or for a file with its line endings as they are."""
    if text_file is not None and text is None:
        text = read_text(Path(text_file), newline="")
    elif text_file is not None or text is None:
        raise InputError("give either a text file or a text to tokenize")
    with use_threads(threads):
        return Tokens(Tokenizer(open_source(model, weights=False).model).encode(text, add_special, parse_special))
