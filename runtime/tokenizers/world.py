import re
from collections.abc import Iterable

from ggufsmith.core.model import Model
from ggufsmith.runtime.tokenizers.scheme import Scheme

_ESCAPE = re.compile(r"\\(?:x([0-9a-f]{2})|(.))", re.DOTALL)


def _unescaped(token: str) -> bytes:
    def byte(match: re.Match[str]) -> str:
        return chr(int(match[1], 16)) if match[1] else {"t": "\t", "n": "\n", "r": "\r"}.get(match[2], match[2])

    return _ESCAPE.sub(byte, token.encode(errors="surrogateescape").decode("latin-1")).encode("latin-1")


class World(Scheme):
    """RWKV's tokenizer: the longest run of bytes that is a token, again and again."""

    def __init__(self, model: Model, ids: dict[str, int]) -> None:
        super().__init__(model, ids)
        self._ids = {_unescaped(token): index for token, index in ids.items()}
        self._prefixes = {token[:end] for token in self._ids for end in range(1, len(token) + 1)}

    def split(self, text: str) -> Iterable[str]:
        return [text]

    def spelling(self, token: str) -> bytes:
        return _unescaped(token)

    def encode(self, word: str) -> list[int]:
        data = word.encode()
        ids = []
        start = 0
        while start < len(data):
            end = reach = start + 1
            while reach <= len(data) and data[start:reach] in self._prefixes:
                end = reach if data[start:reach] in self._ids else end
                reach = reach + 1
            ids.append(self._ids.get(data[start:end], 0))
            start = end
        return ids
