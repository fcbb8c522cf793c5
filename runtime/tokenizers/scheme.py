"""What each kind of tokenizer supplies."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, TypeVar

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import KEY, SPACE

Number = TypeVar("Number", np.float32, np.int32)


class Scheme(ABC):
    default_ids: ClassVar[Mapping[str, int]] = {}
    adds_bos = adds_eos = adds_sep = False  # unless the file says otherwise
    adds_space = False  # before a text

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        self.model = model
        self.ids = ids

    @abstractmethod
    def split(self, text: str) -> Iterable[str]:
        """Text without special tokens, as words that no token crosses."""

    @abstractmethod
    def encode(self, word: str) -> list[int]: ...

    def spelling(self, token: str) -> bytes:
        """What an ordinary token stands for."""
        return token.replace(SPACE, " ").encode(errors="surrogateescape")

    def role(self, name: str) -> list[int]:
        """The token that has this role, if any does."""
        stated = self.model.get(f"{KEY}{name}_token_id", int, len(self.ids))
        return [i for i in (stated, self.default_ids.get(name)) if i is not None and i < len(self.ids)][:1]

    def frame(self) -> tuple[list[int], list[int]]:
        """The tokens put before and after a text."""
        before, after = (
            self.role(name) if self.model.get(f"{KEY}add_{name}_token", bool, default) else []
            for name, default in (("bos", self.adds_bos), ("eos", self.adds_eos))
        )
        return before, after

    def scores(self) -> NDArray[np.float32]:
        return self._per_token("scores", np.zeros(len(self.ids), np.float32))

    def types(self) -> NDArray[np.int32]:
        return self._per_token("token_type", np.full(len(self.ids), TokenType.NORMAL, np.int32))

    def _per_token(self, name: str, default: NDArray[Number]) -> NDArray[Number]:
        values = self.model.get(KEY + name, np.ndarray, default)
        if len(values) < len(default) or values.dtype != default.dtype:
            raise InputError(f"{self.model.source}: {KEY}{name} must hold one {default.dtype} for each token")
        return values[: len(default)].copy()


def word_boundary(tokens: Iterable[str]) -> re.Pattern[str]:
    """A word starts at each space, unless some token holds that space after the character before it."""
    joined = "".join(set(re.findall(f"(?=([^\0]){SPACE})", "\0".join(tokens)))) + SPACE
    return re.compile(f"(?<![{re.escape(joined)}])(?={SPACE})")
