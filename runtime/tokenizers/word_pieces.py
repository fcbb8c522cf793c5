import unicodedata
from collections.abc import Iterable

import regex

from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import KEY, SPACE
from ggufsmith.runtime.tokenizers.scheme import Scheme

_ALONE = (  # punctuation and Chinese characters
    r"\p{P}!-/:-@\[-`{-~\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    r"\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f"
)
_WORD = regex.compile(rf"[{_ALONE}]|[^\s{_ALONE}]+")
_DROPPED = regex.compile(r"(?!\s)[\p{Cc}\p{Cf}\p{Co}\ufffd]")


class WordPieces(Scheme):
    default_ids = {"unknown": 100, "bos": 101, "seperator": 102}
    adds_sep = adds_space = True

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        super().__init__(model, ids)
        self._lowercase = model.get(KEY + "normalizer.lowercase", bool, True)
        self._strip_accents = model.get(KEY + "normalizer.strip_accents", bool, self._lowercase)
        self._longest = max(map(len, ids))

    def frame(self) -> tuple[list[int], list[int]]:
        return self.role("bos"), self.role("seperator")

    def split(self, text: str) -> Iterable[str]:
        words: list[str] = _WORD.findall(text.translate({ord(c): self._plain(c) for c in set(text)}))
        return words

    def encode(self, word: str) -> list[int]:
        """The longest piece first. A word that cannot be spelled is one unknown token."""
        word = SPACE + word
        ids = []
        start = 0
        while start < len(word):
            ends = range(min(len(word), start + self._longest), start, -1)
            if (end := next((end for end in ends if word[start:end] in self.ids), None)) is None:
                return self.role("unknown")
            ids.append(self.ids[word[start:end]])
            start = end
        return ids

    def _plain(self, character: str) -> str:
        """llama.cpp keeps only the first character of a decomposition, even of a Hangul syllable."""
        if self._strip_accents:
            character = unicodedata.normalize("NFD", character)[0]
        if _DROPPED.match(character) or (self._strip_accents and unicodedata.category(character)[0] == "M"):
            return ""
        return character.lower()[0] if self._lowercase else character
