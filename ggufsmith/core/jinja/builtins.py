"""The values, filters, methods and tests of llama.cpp's template engine.

There a filter and a method are one thing, looked up by the value's type. A string is bytes, which a `str` holds
here as Latin-1, so that lengths and slices count as they do there.
"""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

from ggufsmith.core.jinja.reference import to_json

Builtins = dict[str, Callable[..., Any]]

_SPACES = " \t\n\v\f\r"


class Lacking(Exception):
    """What llama.cpp's engine would stop on."""


class _Undefined:
    def __bool__(self) -> bool:
        return False


UNDEFINED = _Undefined()


def to_bytes(value: Any) -> Any:
    return _each_string(value, lambda text: text.encode(errors="replace").decode("latin-1"))


def from_bytes(value: Any) -> Any:
    return _each_string(value, lambda text: text.encode("latin-1").decode(errors="replace"))


def _each_string(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_each_string(key, change): _each_string(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_each_string(item, change) for item in value)
    return change(value) if isinstance(value, str) else None if value is UNDEFINED else value


def text_of(value: Any) -> str:
    if value is UNDEFINED:
        return ""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_quoted(key)}: {_quoted(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_quoted, value)) + "]"
    return str(value)


def _quoted(value: Any) -> str:
    """Unlike Python, it escapes nothing unless there is an apostrophe."""
    if not isinstance(value, str):
        return text_of(value)
    return _to_json(value) if "'" in value else f"'{value}'"


def _ascii(method: str) -> Callable[[str], str]:
    return lambda text: str(getattr(text.encode("latin-1"), method)().decode("latin-1"))


def _default(value: Any, default_value: Any, boolean: bool = False) -> Any:
    absent = not value if boolean else value is None or value is UNDEFINED
    return default_value if absent else value


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if sort_keys:
        raise Lacking("tojson with sort_keys")
    return str(to_bytes(to_json(from_bytes(value), ensure_ascii, indent, separators)))


def _replace(text: str, old: str, new: str, count: int = -1) -> str:
    if count > 0:
        raise Lacking("replace with a count")
    return text.replace(old, new)


def _affix(method: str, text: str, affix: Any) -> bool:
    if not isinstance(affix, str):
        raise Lacking(f"{method} with several choices")
    return bool(getattr(text, method)(affix))


def _format(text: str, *values: Any) -> str:
    if re.search(r"\{(?!\})", text):
        raise Lacking("format with any field but {}")
    rest = map(text_of, values)
    return re.sub(r"\{\}", lambda field: next(rest), text)


def _number(kind: type, text: str, default: Any = 0) -> Any:
    start = re.match(r"\s*[-+]?\d+" + (r"(\.\d*)?" if kind is float else ""), text)
    return kind(start[0] if start else default)


def _indent(text: str, width: int | str = 4, first: bool = False, blank: bool = False) -> str:
    margin = width if isinstance(width, str) else " " * width
    head, *rest = text.split("\n")
    return "\n".join([margin * first + head, *(margin + line if line or blank else line for line in rest)])


def _field(item: Any, attribute: Any, default: Any = UNDEFINED) -> Any:
    if isinstance(item, list | tuple) and isinstance(attribute, int):
        return item[attribute]
    return item.get(attribute, default) if isinstance(item, dict) else default


def _select(wanted: bool, items: list[Any], *arguments: Any) -> list[Any]:
    """`select` and `selectattr` are one filter, and the count of its arguments says what they mean."""
    match arguments:
        case (attribute,) if all(isinstance(item, dict) for item in items):
            passed = [bool(_field(item, attribute)) for item in items]
        case (str(test), str(other)) if test in TESTS:
            passed = [TESTS[test](item, other) for item in items]
        case (attribute, str(test), str(other)) if test in TESTS:
            passed = [TESTS[test](_field(item, attribute), other) for item in items]
        case _:
            raise Lacking(f"selecting by {from_bytes(arguments)!r}")
    return [item for item, verdict in zip(items, passed, strict=True) if verdict == wanted]


def _join(items: list[Any], d: str = "", attribute: Any = UNDEFINED) -> str:
    parts = items if attribute is UNDEFINED else [_field(item, attribute) for item in items]
    if not all(type(part) in (str, int, float) for part in parts):
        raise Lacking("join of anything but strings and numbers")
    return d.join(map(text_of, parts))


def _map(items: list[Any], *filter: Any, attribute: Any = None, default: Any = UNDEFINED) -> list[Any]:
    if filter:
        raise Lacking(f"map({filter[0]!r})")
    return [_field(item, attribute, default) for item in items]


def _sort(items: list[Any], reverse: bool = False, case_sensitive: bool = True, attribute: Any = None) -> list[Any]:
    return sorted(items, key=lambda item: item if attribute is None else _field(item, attribute), reverse=reverse)


def _dictsort(items: dict[Any, Any], case_sensitive: bool = True, by: str = "key", reverse: bool = False) -> Any:
    return dict(sorted(items.items(), key=lambda pair: pair[by == "value"], reverse=reverse))


def contains(whole: Any, part: Any) -> bool:
    return whole is not UNDEFINED and part in whole


def _always(result: Any, names: str) -> Builtins:
    return dict.fromkeys(names.split(), lambda *arguments, **named: result)


_EVERY: Builtins = {"default": _default, "tojson": _to_json, "string": text_of}
_SCALAR: Builtins = {**_EVERY, "safe": text_of, "int": int, "float": float}
_STRING: Builtins = {
    **_SCALAR,
    **{name: _ascii(name) for name in ("upper", "lower", "title", "capitalize")},
    **{name: partial(_affix, name) for name in ("startswith", "endswith")},
    "strip": lambda text, chars=_SPACES: text.strip(chars),
    "lstrip": lambda text, chars=_SPACES: text.lstrip(chars),
    "rstrip": lambda text, chars=_SPACES: text.rstrip(chars),
    "split": lambda text, separator=" ", most=-1, /: text.split(separator, most),
    "rsplit": lambda text, separator=" ", most=-1, /: text.rsplit(separator, most),
    "length": len,
    "replace": _replace,
    "format": _format,
    "indent": _indent,
    "int": partial(_number, int),
    "float": partial(_number, float),
}
_ARRAY: Builtins = {
    **_EVERY,
    **dict.fromkeys(("select", "selectattr"), partial(_select, True)),
    **dict.fromkeys(("reject", "rejectattr"), partial(_select, False)),
    "list": list,
    "length": len,
    "first": lambda items: items[0] if items else UNDEFINED,
    "last": lambda items: items[-1] if items else UNDEFINED,
    "reverse": lambda items: items[::-1],
    "min": lambda items: min(items, default=UNDEFINED),
    "max": lambda items: max(items, default=UNDEFINED),
    "append": list.append,
    "pop": list.pop,
    "join": _join,
    "map": _map,
    "sort": _sort,
}
_OBJECT: Builtins = {
    "get": dict.get,
    "keys": list,
    "values": lambda items: list(items.values()),
    "items": lambda items: list(items.items()),
    "length": len,
    "dictsort": _dictsort,
    "tojson": _to_json,
    "string": text_of,
}
_OF_NOTHING = _always([], "items map reject rejectattr select selectattr unique")
BUILTINS: dict[type, Builtins] = {
    str: _STRING,
    list: _ARRAY,
    tuple: _ARRAY,
    dict: _OBJECT,
    bool: _SCALAR,
    int: {**_SCALAR, "abs": abs},
    float: {**_SCALAR, "abs": abs},
    type(None): {**_EVERY, **_OF_NOTHING, "safe": text_of},
    _Undefined: {
        **_OF_NOTHING,
        **_always("", "capitalize join lower replace safe string strip title upper"),
        **_always([], "list reverse sort"),
        **_always(UNDEFINED, "first last min max"),
        "length": lambda value: 0,
        "default": _default,
    },
}
ALIASES = {"count": "length", "d": "default", "trim": "strip"}
FILTERS = {*_STRING, *_ARRAY, *_OBJECT, *ALIASES, "abs"}


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


TESTS: Builtins = {
    "boolean": _is(bool),
    "string": _is(str),
    "integer": _is(int),
    "float": _is(float),
    "number": _is(int, float),
    "mapping": _is(dict),
    "none": _is(type(None)),
    "undefined": _is(_Undefined),
    **dict.fromkeys(("iterable", "sequence"), _is(list, tuple, str, _Undefined)),
    **dict.fromkeys(("eq", "equalto"), operator.eq),
    **dict.fromkeys(("gt", "greaterthan"), operator.gt),
    **dict.fromkeys(("lt", "lessthan"), operator.lt),
    "ge": operator.ge,
    "ne": operator.ne,
    "defined": lambda value: value is not UNDEFINED,
    "true": lambda value: value is True,
    "false": lambda value: value is False,
    "odd": lambda number: number % 2 == 1,
    "even": lambda number: number % 2 == 0,
    "divisibleby": lambda number, by: number % by == 0,
    "in": lambda part, whole: contains(whole, part),
    "callable": callable,
    "lower": str.islower,
    "upper": str.isupper,
}
