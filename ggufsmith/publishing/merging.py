"""Three-way merges of a card, so that a publisher's edits outlive the text that they were made to."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import yaml

from ggufsmith.core.errors import InputError, blame

Conflict = Callable[[str, str, str], list[str]]  # takes the base's item, the user's and the other

_FRONT = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_ALIKE = 0.6  # two lines with this share of their words in common are one line, edited
_MOST_PAIRS = 40_000
_ABSENT = object()


@dataclass(frozen=True)
class Card:
    front: str  # YAML
    body: str

    @staticmethod
    def parse(text: str, source: str = "the card") -> "Card":
        match = _FRONT.match(text)
        card = Card(match[1], text[match.end() :]) if match else Card("", text)
        with blame(f"{source}: its front matter is not valid YAML", yaml.YAMLError, RecursionError, ValueError):
            if not isinstance(card.fields, dict):
                raise InputError(f"{source}: its front matter is no mapping")
        return card

    @property
    def fields(self) -> dict[str, Any]:
        return yaml.safe_load(self.front) or {}

    def __str__(self) -> str:
        return f"---\n{self.front}---\n{self.body}" if self.front else self.body


def front_matter(fields: dict[str, Any]) -> str:
    return str(yaml.safe_dump(fields, width=1 << 20, sort_keys=False, allow_unicode=True)) if fields else ""


def merged(base: Card, edited: Card, other: Card, keep_both: bool = False) -> Card:
    """Both sets of changes to `base`. Where they meet in a word, `edited` wins, or both lines stay if `keep_both`."""

    def in_line(line: str, ours: str, theirs: str) -> list[str]:
        clashes = []

        def in_word(word: str, first: str, second: str) -> list[str]:
            clashes.append(word)
            return [first]

        old, own, new = (re.findall(r"\w+|\W", text) for text in (line, ours, theirs))
        words = _merged(old, own, new, in_word, keep_both)
        return [ours, theirs] if clashes and keep_both else ["".join(words)]

    if edited == base:
        return other
    old, own, new = (card.body.rstrip("\n").split("\n") for card in (base, edited, other))
    lines = _merged(old, own, new, in_line, keep_both)
    return Card(_merged_front(base, edited, other), "\n".join(lines) + "\n")


def _merged_front(base: Card, edited: Card, other: Card) -> str:
    """Field by field, since the hub's editor writes it anew."""
    before = base.fields
    ours = edited.fields
    theirs = other.fields
    fields = {}
    for key in theirs | ours:
        old, own, new = (side.get(key, _ABSENT) for side in (before, ours, theirs))
        if isinstance(own, list) and isinstance(new, list):
            old = old if isinstance(old, list) else []
            fields[key] = [i for i in own if i in new or i not in old] + [i for i in new if i not in own + old]
        elif (value := new if own == old else own) is not _ABSENT:
            fields[key] = value
    if fields == ours and "#" not in other.front:
        return edited.front
    comments = dict.fromkeys(re.findall(r"(?m)^#.*\n", edited.front + other.front))
    return front_matter(fields) + "".join(comments)


def _merged(base: list[str], edited: list[str], other: list[str], conflict: Conflict, keep_both: bool) -> list[str]:
    """What `other` changes in a part that `edited` removed stays out, unless `keep_both`."""
    (ours, our_gaps) = _aligned(base, edited)
    (theirs, their_gaps) = _aligned(base, other)
    result = list[str]()
    for index in range(len(base) + 1):
        around = [ours[i] for i in (index - 1, index) if 0 <= i < len(base) and base[i]]
        is_removed = bool(around) and all(own is None for own in around)
        result += _together([] if is_removed and not keep_both else their_gaps[index], our_gaps[index])
        if index < len(base):
            item = base[index]
            own = ours[index]
            new = theirs[index]
            if own is not None and new is not None and len({item, own, new}) == 3:
                result += conflict(item, own, new)
            elif (kept := new if own == item or (keep_both and own is None and new != item) else own) is not None:
                result.append(kept)
    return result


def _aligned(base: list[str], changed: list[str]) -> tuple[list[str | None], list[list[str]]]:
    """What each item became, or None if it was removed, and what was put before each and at the end."""
    became: list[str | None] = [None] * len(base)
    gaps = [list[str]() for _ in range(len(base) + 1)]
    done = 0
    after = 0
    for tag, start, end, first, last in SequenceMatcher(None, base, changed, autojunk=False).get_opcodes():
        same = zip(range(end - start), range(last - first), strict=False)
        for i, j in same if tag == "equal" else _pairs(base[start:end], changed[first:last]):
            gaps[after] += changed[done : first + j]
            became[start + i] = changed[first + j]
            done = first + j + 1
            after = start + i + 1
    gaps[after] += changed[done:]
    return became, gaps


def _pairs(old: Sequence[str], new: Sequence[str]) -> list[tuple[int, int]]:
    """The items that were edited, in order, starting from the most alike. Words are paired by their places."""
    if not (old and new) or len(old) * len(new) > _MOST_PAIRS:
        return []
    if len(old) == len(new) and all(re.fullmatch(r"\w+|\W", item) for item in (*old, *new)):
        return [(i, i) for i in range(len(old))]
    scores = sorted((-_likeness(a, b), i, j) for i, a in enumerate(old) for j, b in enumerate(new))
    pairs = list[tuple[int, int]]()
    for score, i, j in scores:
        if -score >= _ALIKE and all((i - k) * (j - m) > 0 for k, m in pairs):
            pairs.append((i, j))
    return sorted(pairs)


def _likeness(old: str, new: str) -> float:
    """A table's row is told by its first cell, whatever becomes of its figures."""
    first, second = (re.match(r"\|[^|(]*", line) for line in (old, new))
    if first and second:
        return float(first[0].strip() == second[0].strip())
    words = [set(re.findall(r"\w+", line)) for line in (old, new)]
    return len(words[0] & words[1]) / max(1, min(map(len, words))) if all(words) else 0


def _together(first: list[str], second: list[str]) -> list[str]:
    """Two insertions at one place, with what they share only once."""
    result = list[str]()
    if not any(item.strip() and item in second for item in first):
        return first + second
    for tag, start, end, begin, stop in SequenceMatcher(None, first, second, autojunk=False).get_opcodes():
        result += first[start:end] + second[begin:stop] * (tag != "equal")
    return result
