from collections.abc import Iterable

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import KEY, SPACE
from ggufsmith.runtime.tokenizers.merging import merge
from ggufsmith.runtime.tokenizers.scheme import Scheme, word_boundary


class SentencePieces(Scheme):
    default_ids = {"unknown": 0, "bos": 1, "eos": 2}
    adds_bos = True

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        super().__init__(model, ids)
        self.adds_space = model.get(KEY + "add_space_prefix", bool, True)
        self._ranks = dict(zip(ids, (-self.scores()).tolist(), strict=True))
        self._boundary = word_boundary(ids)

    def split(self, text: str) -> Iterable[str]:
        return self._boundary.split((" " * self.adds_space + text).replace(" ", SPACE))

    def encode(self, word: str) -> list[int]:
        ids = []
        for symbol in merge(word, lambda left, right: self._ranks.get(left + right)):
            for piece in [symbol] if symbol in self.ids else [f"<0x{byte:02X}>" for byte in symbol.encode()]:
                if piece not in self.ids:
                    raise InputError(f"{self.model.source}: the vocabulary has no way to spell {symbol!r}")
                ids.append(self.ids[piece])
        return ids
