"""Picks the next token. The steps and their order are llama.cpp's: penalties, top-k, top-p, min-p, temperature."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Floats, Ints, Model

_RANGES = {"temp": (0, 1e3), "top_p": (0, 1), "min_p": (0, 1), "repeat_penalty": (1e-3, 1e3)}
_FROM_FILE = ("temp", "top_k", "top_p", "min_p")


@dataclass(frozen=True)
class Sampling:
    temp: float = 0.8  # 0 is greedy
    top_k: int = 40  # 0 for all
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repeat_last_n: int = 64  # the tokens that the penalties look at; -1 for all
    seed: int | None = None  # None or -1 for a fresh one
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in (*_RANGES, "frequency_penalty", "presence_penalty"):
            low, high = _RANGES.get(name, (-1e3, 1e3))
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"{name} must be from {low:g} to {high:g}, not {value}")
        if not all(abs(bias) <= 1e6 for bias in self.logit_bias.values()):
            raise InputError("a logit bias must be from -1e6 to 1e6")

    @staticmethod
    def of(model: Model, **given: Any) -> "Sampling":
        """What is not given, or is None, comes from the file's `general.sampling` keys or the defaults."""
        if unknown := given.keys() - {entry.name for entry in fields(Sampling)}:
            raise TypeError(f"unknown sampling option {min(unknown)!r}")
        stated = {name: model.metadata.get("general.sampling." + name) for name in _FROM_FILE}
        usable = {
            name: type(getattr(Sampling, name))(value)
            for name, value in stated.items()
            if isinstance(value, int | float | np.number) and 0 <= value <= _RANGES.get(name, (0, 1 << 31))[1]
        }
        return Sampling(**usable | {name: value for name, value in given.items() if value is not None})


class Sampler:
    def __init__(self, sampling: Sampling) -> None:
        self._how = sampling
        self._random = np.random.default_rng(None if sampling.seed in (None, -1) else abs(sampling.seed or 0))

    def pick(self, logits: Floats, history: Sequence[int]) -> int:
        how = self._how
        logits = self._penalised(logits, history)
        if not how.temp:
            return int(logits.argmax())
        ids = likeliest(logits, how.top_k if how.top_k > 0 else len(logits))
        gaps = logits[ids].astype(float) - logits[ids[0]]
        mass = np.exp(gaps).cumsum()
        kept = min(np.searchsorted(mass, how.top_p * mass[-1]) + 1, (gaps >= math.log(how.min_p or 1e-300)).sum())
        with np.errstate(over="ignore"):
            mass = np.exp(gaps[:kept] / how.temp).cumsum()
        return int(ids[np.searchsorted(mass, self._random.random() * mass[-1])])

    def _penalised(self, logits: Floats, history: Sequence[int]) -> Floats:
        how = self._how
        logits = logits.copy()
        for token, bias in how.logit_bias.items():
            logits[token] += bias
        if how.repeat_last_n and (how.repeat_penalty, how.frequency_penalty, how.presence_penalty) != (1, 0, 0):
            ids, counts = np.unique(
                history[-how.repeat_last_n :] if how.repeat_last_n > 0 else history, return_counts=True
            )
            seen = np.where(logits[ids] > 0, logits[ids] / how.repeat_penalty, logits[ids] * how.repeat_penalty)
            logits[ids] = seen - counts * how.frequency_penalty - how.presence_penalty
        return logits


def likeliest(logits: Floats, count: int) -> Ints:
    """The ids of the greatest logits, in falling order."""
    count = min(count, len(logits))
    ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count]) if count else np.arange(0)
    return ids[np.argsort(-logits[ids], kind="stable")][:count]
