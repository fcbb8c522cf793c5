"""Recipes: `PATTERN=TYPE` lines that name tensors' types, as llama-quantize's --tensor-type-file reads them."""

import re
from dataclasses import dataclass
from pathlib import Path

from ggufsmith.core.errors import InputError, blame
from ggufsmith.core.files import read_text
from ggufsmith.core.model import Model, Type
from ggufsmith.quant.codec import SUPPORTED
from ggufsmith.quant.presets import Plan, fitting_type, is_quantizable

_TYPES = {type.name: type for type in sorted(SUPPORTED)}


@dataclass(frozen=True)
class Rule:
    pattern: re.Pattern[str]
    type: Type
    source: str


def parse_rule(text: str, source: str) -> Rule:
    pattern, _, name = (part.strip() for part in text.rpartition("="))
    if not pattern or name.upper() not in _TYPES:
        raise InputError(f"{source}: expected PATTERN=TYPE, with one of the types {', '.join(_TYPES)}")
    with blame(source, re.error):
        return Rule(re.compile(pattern, re.IGNORECASE), _TYPES[name.upper()], source)


def read_recipe(path: Path) -> list[Rule]:
    lines = enumerate((line.strip() for line in read_text(path).split("\n")), 1)
    if rules := [parse_rule(line, f"{path}, line {number}") for number, line in lines if line and line[0] != "#"]:
        return rules
    raise InputError(f"{path}: the recipe holds no PATTERN=TYPE line")


def recipe_text(model: Model) -> str:
    tensors = model.tensors.items()
    return "".join(f"^{re.escape(name)}$={t.type.name}\n" for name, t in tensors if is_quantizable(name, t))


def apply_rules(model: Model, rules: list[Rule]) -> Plan:
    """The types of the tensors that the rules match. The first rule to match wins."""
    names, plan = [name for name, tensor in model.tensors.items() if is_quantizable(name, tensor)], Plan()
    for rule in rules:
        if not (matched := list(filter(rule.pattern.search, names))):
            raise InputError(f"{rule.source}: matches no tensor that {model.source} can have quantized")
        for name in matched:
            plan.setdefault(name, fitting_type(model.tensors[name], rule.type))
    return plan
