from collections.abc import Iterable

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import BYTE_CHARACTERS, KEY
from ggufsmith.runtime.tokenizers.merging import listed_order, merge
from ggufsmith.runtime.tokenizers.pretokenizers import PRETOKENIZERS
from ggufsmith.runtime.tokenizers.scheme import Scheme

_BYTES = {character: bytes([byte]) for byte, character in BYTE_CHARACTERS.items()}


class BytePairs(Scheme):
    default_ids = {"bos": 11, "eos": 11}

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        super().__init__(model, ids)
        name = model.get(KEY + "pre", str, "") or "default"
        if name not in PRETOKENIZERS:
            raise InputError(f"{model.source}: the pre-tokenizer {name!r} is not supported")
        self._rules = PRETOKENIZERS[name]
        self._priority = listed_order(model.get(KEY + "merges", list))
        self.adds_bos = self._rules.add_bos
        self.adds_sep = name == "roberta-bpe"

    def split(self, text: str) -> Iterable[str]:
        return self._rules.split(text)

    def spelling(self, token: str) -> bytes:
        return b"".join(_BYTES.get(character) or character.encode(errors="surrogateescape") for character in token)

    def encode(self, word: str) -> list[int]:
        word = word.encode().decode("latin-1").translate(BYTE_CHARACTERS)
        ids = self.ids
        if self._rules.whole_words and word in ids:
            return [ids[word]]
        symbols = merge(word, self._priority)
        return [ids[part] for symbol in symbols for part in ([symbol] if symbol in ids else symbol) if part in ids]
