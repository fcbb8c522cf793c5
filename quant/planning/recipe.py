"""Recipes: `PATTERN=TYPE` lines that name tensors' types, as llama-quantize's --tensor-type-file reads them."""

import re
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import StrPath, read_text
from ggufsmith.core.model import Model, Type
from ggufsmith.quant.formats.codec import SUPPORTED
from ggufsmith.quant.planning.presets import Plan
from ggufsmith.quant.planning.roles import fitting_type, is_quantizable

_TYPES = {type.name: type for type in sorted(SUPPORTED)}
_LONGEST_PATTERN = 10_000
_MOST_COUNTS = 3
_MATCH_SECONDS = 2


@dataclass(frozen=True)
class Rule:
    pattern: str
    type: Type
    source: str


def find_type(name: str, source: str) -> Type:
    if (type := _TYPES.get(name.strip().upper())) is None:
        raise InputError(f"{source}: unknown type {name!r}: choose from {', '.join(_TYPES)}")
    return type


def parse_rule(text: str, source: str) -> Rule:
    pattern, _, name = (part.strip() for part in text.rpartition("="))
    if not pattern:
        raise InputError(f"{source}: expected PATTERN=TYPE")
    if len(pattern) > _LONGEST_PATTERN or re.search(r"\{[\d,]*\d{3}", pattern) or pattern.count("{") > _MOST_COUNTS:
        raise InputError(
            f"{source}: a pattern may have {_LONGEST_PATTERN} characters and {_MOST_COUNTS} counts below 100"
        )
    return Rule(pattern, find_type(name, source), source)


def read_recipe(path: Path) -> list[Rule]:
    lines = enumerate((line.strip() for line in read_text(path).split("\n")), 1)
    if rules := [parse_rule(line, f"{path}, line {number}") for number, line in lines if line and line[0] != "#"]:
        return rules
    raise InputError(f"{path}: the recipe holds no PATTERN=TYPE line")


def read_rules(given: Iterable[str], recipe: StrPath | None) -> list[Rule]:
    """Those of --tensor-type come first."""
    rules = [parse_rule(rule, f"--tensor-type {rule}") for rule in given]
    return rules + (read_recipe(Path(recipe)) if recipe else [])


def recipe_text(model: Model) -> str:
    tensors = model.tensors.items()
    return "".join(f"^{re.escape(name)}$={t.type.name}\n" for name, t in tensors if is_quantizable(name, t))


def apply_rules(model: Model, rules: list[Rule]) -> Plan:
    """The types of the tensors that the rules match. The first rule to match wins."""
    names = {name: None for name, tensor in model.tensors.items() if is_quantizable(name, tensor)}
    plan = Plan()
    for rule in rules:
        if not (matched := _matches(rule, names)):
            raise InputError(f"{rule.source}: matches no tensor that {model.source} can have quantized")
        for name in matched:
            plan.setdefault(name, fitting_type(model.tensors[name], rule.type))
    return plan


def _matches(rule: Rule, names: Collection[str]) -> list[str]:
    name = rule.pattern[1:-1].replace("\\", "").lower()
    if name in names and rule.pattern.lower() == f"^{re.escape(name)}$":  # a saved recipe has one for each tensor
        return [name]
    import regex  # which, unlike `re`, can give up

    with blame(rule.source, regex.error, TimeoutError, RecursionError, ValueError):
        pattern = regex.compile(rule.pattern, regex.IGNORECASE)
        deadline = time.monotonic() + _MATCH_SECONDS
        return [name for name in names if pattern.search(name, timeout=max(0, deadline - time.monotonic()))]
