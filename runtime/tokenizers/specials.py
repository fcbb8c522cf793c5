"""Cuts a text at its special tokens, in one pass however many there are."""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping

_SPACES = re.compile("[ \t\n\v\f\r]*")


class Specials:
    def __init__(self, ids: Mapping[str, int], swallow_spaces: Container[str] = ()) -> None:
        self._ids = ids
        self._swallow_spaces = swallow_spaces
        self._lengths: dict[str, set[int]] = defaultdict(set)
        for spelling in ids:
            self._lengths[spelling[0]].add(len(spelling))
        self._starts = re.compile(f"[{re.escape(''.join(self._lengths))}]" if ids else r"\Z.")

    def cut(self, text: str) -> Iterator[str | int]:
        """Where two overlap, the longer in bytes wins wherever it starts, as in llama.cpp."""
        places: dict[str, list[int]] = defaultdict(list)
        for match in self._starts.finditer(text):
            start = match.start()
            for spelling in self._ids.keys() & {text[start : start + length] for length in self._lengths[match[0]]}:
                places[spelling].append(start)

        taken = bytearray(len(text) if places else 0)
        found = []
        for spelling in sorted(places, key=lambda s: (-len(s.encode(errors="surrogateescape")), self._ids[s])):
            for start in places[spelling]:
                if taken.find(1, start, end := start + len(spelling)) < 0:
                    if spelling in self._swallow_spaces and (spaces := _SPACES.match(text, end)):
                        end = spaces.end() if (wall := taken.find(1, end, spaces.end())) < 0 else wall
                    taken[start:end] = b"\1" * (end - start)
                    found.append((start, end, self._ids[spelling]))

        done = 0
        for start, end, token in sorted(found):
            yield from (text[done:start], token)
            done = end
        yield text[done:]
