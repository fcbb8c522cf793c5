import re
from collections.abc import Iterable

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import KEY, LINE_RUNS, SPACE
from ggufsmith.runtime.tokenizers.merging import Priority, listed_order, merge
from ggufsmith.runtime.tokenizers.scheme import Scheme, word_boundary


class _Pieces(Scheme):
    """Merges characters, and spells in bytes those that are no token."""

    _priority: Priority

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        super().__init__(model, ids)
        self._boundary = word_boundary(ids)

    def split(self, text: str) -> Iterable[str]:
        return self._boundary.split(((" " if self.adds_space else "") + text).replace(" ", SPACE))

    def encode(self, word: str) -> list[int]:
        ids = []
        for symbol in merge(word, self._priority):
            for piece in [symbol] if symbol in self.ids else [f"<0x{byte:02X}>" for byte in symbol.encode()]:
                if piece not in self.ids:
                    raise InputError(f"{self.model.source}: the vocabulary has no way to spell {symbol!r}")
                ids.append(self.ids[piece])
        return ids


class SentencePieces(_Pieces):
    """The piece with the best score is made first."""

    default_ids = {"unknown": 0, "bos": 1, "eos": 2}
    adds_bos = True

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        super().__init__(model, ids)
        self.adds_space = model.get(KEY + "add_space_prefix", bool, True)
        ranks = dict(zip(ids, (-self.scores()).tolist(), strict=True))
        self._priority = lambda left, right: ranks.get(left + right)


class PiecePairs(_Pieces):
    """Gemma 4's: a list of merges, which never cross the edge of a run of line breaks."""

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        super().__init__(model, ids)
        self._priority = listed_order(model.get(KEY + "merges", list))

    def frame(self) -> tuple[list[int], list[int]]:
        """llama.cpp adds BOS whatever the file says."""
        return self.role("bos"), super().frame()[1]

    def split(self, text: str) -> Iterable[str]:
        for run in re.finditer(LINE_RUNS, text):
            yield from super().split(run[0])

    def encode(self, word: str) -> list[int]:
        if word.startswith("\n") and word in self.ids:
            return [self.ids[word]]
        return super().encode(word)
