import math
import re
from collections.abc import Iterable

import numpy as np
from gguf import TokenType

from ggufsmith.core.model import Model
from ggufsmith.core.vocabulary import KEY, SPACE, character_map
from ggufsmith.runtime.tokenizers.scheme import Scheme, word_boundary

_UNKNOWN_PENALTY = 10


class Unigram(Scheme):
    default_ids = {"eos": 1, "unknown": 2}
    adds_eos = True

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        super().__init__(model, ids)
        scores = self.scores()
        types = self.types()
        self._unknown_score = float(scores[types == TokenType.NORMAL].min(initial=0)) - _UNKNOWN_PENALTY
        scores[types == TokenType.USER_DEFINED] = 0
        usable = np.isin(types, [TokenType.NORMAL, TokenType.USER_DEFINED, TokenType.UNUSED])
        self._scores = {token: score for token, score, use in zip(ids, scores.tolist(), usable, strict=True) if use}
        self._longest = max(map(len, ids))
        self._boundary = word_boundary(self._scores)
        table = model.get(KEY + "precompiled_charsmap", np.ndarray, np.empty(0, np.uint8))
        self._map = character_map(table.tobytes(), model.source)
        self.adds_space = model.get(KEY + "add_space_prefix", bool, False)
        self._merge_spaces = model.get(KEY + "remove_extra_whitespaces", bool, False)

    def split(self, text: str) -> Iterable[str]:
        text = self._map(text)
        if self._merge_spaces:
            text = "".join(" " + word for word in text.split(" ") if word)
        elif self.adds_space:
            text = re.sub("(?=[^ ])", " ", text, count=1)
        return self._boundary.split(text.replace(" ", SPACE))

    def encode(self, word: str) -> list[int]:
        """The likeliest way to cut the word, by Viterbi's algorithm."""
        best = [0.0] + [-math.inf] * len(word)
        starts = [0] * (len(word) + 1)
        for start in range(len(word)):
            for end in range(start + 1, min(len(word), start + self._longest) + 1):
                score = self._scores.get(word[start:end], self._unknown_score if end == start + 1 else -math.inf)
                if best[start] + score > best[end]:
                    best[end] = best[start] + score
                    starts[end] = start
        ids = list[int]()
        end = len(word)
        unknown = self.role("unknown")
        while end:
            piece = word[starts[end] : end]
            end = starts[end]
            if piece in self._scores:
                ids.append(self.ids[piece])
            elif ids[-1:] != unknown:  # a run of unknown characters is one token
                ids += unknown
        return ids[::-1]
