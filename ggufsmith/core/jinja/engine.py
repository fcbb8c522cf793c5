"""Renders a template by llama.cpp's rules, which are not Jinja's.

Its loops keep one scope for all their turns, its macros see the caller's names, and it prints no object or `none`.
"""

import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from jinja2 import nodes

from ggufsmith.core.jinja.builtins import (
    ALIASES,
    BUILTINS,
    TESTS,
    UNDEFINED,
    Lacking,
    contains,
    from_bytes,
    text_of,
    to_bytes,
)
from ggufsmith.core.jinja.reference import parsed, refuse

Scope = dict[str, Any]

_ON_TEXT = ("capitalize", "lower", "strip", "title", "upper")  # these turn any value into text first
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": lambda a, b: type(a * b)(math.fmod(a, b)),
    "lt": operator.lt,
    "lteq": operator.le,
    "gt": operator.gt,
    "gteq": operator.ge,
}


class _Break(Exception):
    pass


class _Continue(Exception):
    pass


class _Macro:
    def __init__(self, node: nodes.Macro | nodes.CallBlock) -> None:
        self._node = node

    def run(self, outer: Scope, values: list[Any], named: Scope) -> str:
        """A default applies only past the count of the arguments that were given, named ones included."""
        scope = dict(outer)
        parameters = self._node.args
        defaults = self._node.defaults
        for place, parameter in enumerate(parameters):
            if place < len(values) + len(named):
                scope[parameter.name] = named.get(parameter.name, values[place] if place < len(values) else UNDEFINED)
            elif len(parameters) - place <= len(defaults):
                scope[parameter.name] = _value(defaults[place - len(parameters)], outer)
            else:
                raise Lacking(f"a macro called without its argument {parameter.name}")
        return _text(self._node.body, scope)


def render(template: str, variables: Mapping[str, Any], date: str) -> str:
    functions = {
        "raise_exception": refuse,
        "namespace": lambda **fields: fields,
        "range": lambda *bounds: list(range(*bounds)),
        "strftime_now": datetime.fromisoformat(date).strftime,
    }
    return str(from_bytes(_text(parsed(template).body, functions | to_bytes(dict(variables)))))


def _text(body: Iterable[nodes.Node], scope: Scope) -> str:
    _run(body, scope, out := list[str]())
    return "".join(out)


def _run(body: Iterable[nodes.Node], scope: Scope, out: list[str]) -> None:
    for node in body:
        match node:
            case nodes.Output():
                out += [_printed(_value(part, scope)) for part in node.nodes]
            case nodes.If():
                taken = next((branch.body for branch in (node, *node.elif_) if _value(branch.test, scope)), node.else_)
                out.append(_text(taken, scope))  # which a `break` or `continue` inside it discards
            case nodes.For():
                _loop(node, dict(scope), out)
            case nodes.Assign():
                _assign(node.target, _value(node.node, scope), scope)
            case nodes.AssignBlock():
                _assign(node.target, _text(node.body, scope), scope)
            case nodes.Macro():
                scope[node.name] = _Macro(node)
            case nodes.CallBlock():
                out.append(_value(node.call, scope | {"caller": _Macro(node)}))
            case nodes.FilterBlock():
                out.append(_printed(_filtered(node.filter, _text(node.body, scope), scope)))
            case nodes.Break():
                raise _Break
            case nodes.Continue():
                raise _Continue


def _printed(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "".join(map(_printed, value))
    return text_of(value) if isinstance(value, str | int | float) else ""


def _assign(target: nodes.Node, value: Any, scope: Scope) -> None:
    match target:
        case nodes.Name():
            scope[target.name] = value
        case nodes.NSRef():
            scope[target.name][target.attr] = value
        case nodes.Tuple():
            for part, item in zip(target.items, value, strict=True):
                _assign(part, item, scope)


def _loop(node: nodes.For, scope: Scope, out: list[str]) -> None:
    def kept(item: Any) -> bool:
        _assign(node.target, item, trial := dict(scope))
        return node.test is None or bool(_value(node.test, trial))

    whole = _value(node.iter, scope)
    if not (whole is UNDEFINED or isinstance(whole, list | tuple | dict)):
        raise Lacking(f"a loop over {type(whole).__name__}")
    if isinstance(whole, dict) and isinstance(node.target, nodes.Tuple):
        whole = whole.items()
    items = list(filter(kept, whole or ()))
    for index, item in enumerate(items):
        scope["loop"] = _position(items, index)
        _assign(node.target, item, scope)
        try:
            _run(node.body, scope, out)
        except _Continue:
            continue
        except _Break:
            break
    if not items:
        _run(node.else_, scope, out)


def _position(items: Sequence[Any], index: int) -> Scope:
    left = len(items) - index
    return {
        "index": index + 1,
        "index0": index,
        "revindex": left,
        "revindex0": left - 1,
        "first": index == 0,
        "last": left == 1,
        "length": len(items),
        "previtem": items[index - 1] if index else UNDEFINED,
        "nextitem": items[index + 1] if left > 1 else UNDEFINED,
    }


def _value(node: nodes.Node | None, scope: Scope) -> Any:
    match node:
        case nodes.Const():
            return to_bytes(node.value)
        case nodes.TemplateData():
            return to_bytes(node.data)
        case nodes.Name():
            return scope.get(node.name, UNDEFINED)
        case nodes.List():
            return [_value(item, scope) for item in node.items]
        case nodes.Tuple():
            return tuple(_value(item, scope) for item in node.items)
        case nodes.Dict():
            return {_value(pair.key, scope): _value(pair.value, scope) for pair in node.items}
        case nodes.CondExpr():
            return _value(node.expr1 if _value(node.test, scope) else node.expr2, scope)
        case nodes.And():
            return _value(node.left, scope) and _value(node.right, scope)
        case nodes.Or():
            return _value(node.left, scope) or _value(node.right, scope)
        case nodes.Not():
            return not _value(node.node, scope)
        case nodes.Neg():
            return -_value(node.node, scope)
        case nodes.BinExpr():
            return _operated(node.operator, _value(node.left, scope), _value(node.right, scope))
        case nodes.Concat():
            return _chained(node.nodes[0], [("~", part) for part in node.nodes[1:]], scope)
        case nodes.Compare():
            return _chained(node.expr, [(operand.op, operand.expr) for operand in node.ops], scope)
        case nodes.Getattr():
            owner = _value(node.node, scope)
            is_loop = isinstance(node.node, nodes.Name) and node.node.name == "loop"
            return (not is_loop and _method(owner, node.attr)) or _item(owner, node.attr)
        case nodes.Getitem(arg=nodes.Slice() as cut):
            bounds = (bound and _value(bound, scope) for bound in (cut.start, cut.stop, cut.step))
            return _value(node.node, scope)[slice(*bounds)]
        case nodes.Getitem():
            return _item(_value(node.node, scope), _value(node.arg, scope))
        case nodes.Filter():
            return _filtered(node, _value(node.node, scope), scope)
        case nodes.Test():
            return TESTS[node.name](_value(node.node, scope), *_arguments(node, scope)[0])
        case nodes.Call():
            return _called(node, scope)
    return UNDEFINED


def _chained(first: nodes.Node, rest: list[tuple[str, nodes.Expr]], scope: Scope) -> Any:
    result = _value(first, scope)
    for sign, operand in rest:
        result = _operated(sign, result, _value(operand, scope))
    return result


def _operated(sign: str, a: Any, b: Any) -> Any:
    kinds = {type(a), type(b)}
    absent = any(side is None or side is UNDEFINED for side in (a, b))
    if sign in ("eq", "ne"):
        return (a == b) == (sign == "eq")
    if sign in ("in", "notin") and (b is UNDEFINED or not absent):
        return contains(b, a) == (sign == "in")
    if sign in ("+", "~") and str in kinds:
        return "".join(text_of(side) for side in (a, b) if side is not None)
    numbers = kinds <= {int, float}
    lists = sign == "+" and kinds <= {list, tuple}
    repeat = kinds == {str, int}
    if sign in _OPERATORS and (numbers or lists or (repeat and sign == "*")):
        return _OPERATORS[sign](a, b)
    raise Lacking(f"the operator {sign} between {type(a).__name__} and {type(b).__name__}")


def _method(owner: Any, name: Any) -> Any:
    found = BUILTINS.get(type(owner), {}).get(name)
    return partial(found, owner) if found else UNDEFINED


def _item(owner: Any, key: Any) -> Any:
    if isinstance(owner, dict) and key in owner:
        return owner[key]
    if isinstance(owner, list | tuple | str) and isinstance(key, int):
        least = 0 if isinstance(owner, str) else -len(owner)
        return owner[key] if least <= key < len(owner) else UNDEFINED
    return UNDEFINED if owner is UNDEFINED else _method(owner, key)


def _arguments(node: nodes.Call | nodes.Filter | nodes.Test, scope: Scope) -> tuple[list[Any], Scope]:
    values = [_value(argument, scope) for argument in node.args]
    return values, {str(keyword.key): _value(keyword.value, scope) for keyword in node.kwargs}


def _filtered(node: nodes.Filter, value: Any, scope: Scope) -> Any:
    name = ALIASES.get(node.name, node.name)
    if name in _ON_TEXT and not node.args:
        value = text_of(value)
    if not (method := _method(value, name)):
        raise Lacking(f"the filter {node.name} on {type(value).__name__}")
    values, named = _arguments(node, scope)
    try:
        return method(*values, **named)
    except TypeError as error:
        raise Lacking(f"the filter {node.name} with these arguments") from error


def _called(node: nodes.Call, scope: Scope) -> Any:
    function = _value(node.node, scope)
    (values, named) = _arguments(node, scope)
    if isinstance(function, _Macro):
        return function.run(scope, values, named)
    name = getattr(node.node, "attr", getattr(node.node, "name", "it calls"))
    if not callable(function):
        raise Lacking(f"the function {name}")
    try:
        return function(*values, **named)
    except TypeError as error:
        raise Lacking(f"the function {name} with these arguments") from error
