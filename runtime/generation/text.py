"""Tokens' bytes to text that is safe to show."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back half a character, and whatever may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.stopped_by: str | None = None

    def add(self, data: bytes, last: bool = False) -> str:
        if self.stopped_by:
            return ""
        text = self._held + self._decoder.decode(data, last)
        if found := [(text.index(stop), stop) for stop in self._stops if stop in text]:
            end, self.stopped_by = min(found)
        else:
            open_ended = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
            end = len(text) if last else next(open_ended, len(text))
        self._held = text[end:]
        return text[:end]
