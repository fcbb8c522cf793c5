"""Rewrites of a template that change nothing in Jinja, and that llama.cpp's engine may need."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial

from jinja2 import nodes

from ggufsmith.core.jinja.comparison import Variables, differences, prompts
from ggufsmith.core.jinja.reference import parsed
from ggufsmith.core.jinja.syntax import unknown_escape

Rewrite = Callable[[str], str]

_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_RAW = r"\{%(?P<left>-?)\s*raw\s*(?:-%\}\s*|%\})(?P<raw>.*?)(?:\s*\{%-|\{%)\s*endraw\s*(?:(?P<right>-)%\}|%\}\n?)"
_TAG = re.compile(
    rf"\{{#.*?#\}}|{_RAW}|(?P<code>\{{%(?:{_STRING}|.)*?%\}}|\{{\{{(?:{_STRING}|\{{[^{{}}]*\}}|.)*?\}}\}})", re.DOTALL
)
_TEST_NAMES = {"==": "equalto", "!=": "ne", ">": "gt", ">=": "ge", "<": "lt"}
_ABSENT = {"tools": "none", "documents": "none", "add_generation_prompt": "false"}  # what transformers gives then

# Patterns within a tag, and what they become.
_SPELLINGS: dict[str, Callable[[re.Match[str]], str]] = {
    r"\bsameas(?:\s+((?i:true|false|none))\b|\s*\(\s*((?i:true|false|none))\s*\))": lambda m: (m[1] or m[2]).lower(),
    rf"(\bis\s+(?:not\s+)?(?!not\b)\w+)\s+({_STRING}|\d+\b)": lambda m: f"{m[1]}({m[2]})",
    r"(?<=[A-Za-z_\])])\.(\d+)\b": lambda m: f"[{m[1]}]",
    r"\|\s*(?:default|d)\b(?:\(\s*\)|(?!\s*\())": lambda m: "| default('')",
    rf"(attr\(\s*{_STRING}\s*,\s*)['\"]([=!<>]=|[<>])['\"]": lambda m: f"{m[1]}'{_TEST_NAMES.get(m[2], m[2])}'",
    r"\bdict\(\s*\)": lambda m: "{}",
}

# A filter mapped over a plain name, where the result is used whole.
_MAPPING = re.compile(
    r"(?:(?<=[(,=])|(?<=\{\{)|(?<=\{\{-))\s*(?P<items>[A-Za-z_][\w.]*(?:\[['\"]\w+['\"]\])*)"
    r"\s*\|\s*map\(\s*['\"](?P<filter>\w+)['\"]\s*\)(?=\s*\|\s*(?:list|join)\b)"
)


def ported(template: str, given: Variables, tokens: Variables) -> str:
    """A template that llama.cpp already renders rightly stays as it is, and no other gets a rewrite it can do without.

    Special tokens are the exception. They are always spelled out, since a branch that is not tried may use them.
    """
    template_with_tokens = _with_tokens(given, tokens, template)

    def rewritten(rewrites: list[Rewrite]) -> str:
        text = template_with_tokens
        for rewrite in rewrites:
            text = rewrite(text)
        return text

    def faults(rewrites: list[Rewrite]) -> list[str]:
        return list(differences(rewritten(rewrites), given, template, tokens))

    if not faults([]):
        return template_with_tokens
    expected = prompts(template, tokens)
    needed = [rewrite for rewrite in _rewrites() if _renders_as(rewrite(template), tokens, expected)]
    left = faults(needed)
    for rewrite in list(needed):
        if faults(fewer := [other for other in needed if other is not rewrite]) == left:
            needed = fewer
    return rewritten(needed)


def _renders_as(template: str, tokens: Variables, expected: object) -> bool:
    try:
        return prompts(template, tokens) == expected
    except Exception:  # a rewrite that met a form it was not made for
        return False


def _rewrites() -> Iterator[Rewrite]:
    yield _without_raw
    yield partial(_in_code, lambda code: re.sub(_STRING, _plain_string, code, flags=re.DOTALL))
    for pattern, replacement in _SPELLINGS.items():
        yield partial(_in_code, partial(_respelled, re.compile(pattern), replacement))
    yield partial(_in_code, _printing_anything)
    yield partial(_in_code, _mapping_in_a_loop)
    for name, value in _ABSENT.items():
        yield f"{{% if {name} is not defined %}}{{% set {name} = {value} %}}{{% endif %}}\n".__add__


def _with_tokens(given: Variables, tokens: Variables, template: str) -> str:
    """llama.cpp gives a template only BOS and EOS."""
    used = {node.name for node in parsed(template).find_all(nodes.Name)}
    wanted = {name: text or "" for name, text in given.items()} | dict(tokens)
    unlike = [name for name, value in wanted.items() if name in used and given.get(name) != value]
    return "".join(f"{{% set {name} = {_literal(wanted[name])} %}}\n" for name in unlike) + template


def _literal(value: str) -> str:
    """Control characters stand for themselves, since llama.cpp knows few escapes."""
    return '"' + re.sub(r'["\\\n\r\t]', lambda found: json.dumps(found[0])[1:-1], value) + '"'


def _in_code(change: Rewrite, template: str) -> str:
    return _TAG.sub(lambda tag: change(tag[0]) if tag["code"] else tag[0], template)


def _without_raw(template: str) -> str:
    def printed(tag: re.Match[str]) -> str:
        return tag[0] if tag["raw"] is None else f"{{{{{tag['left']} {_literal(tag['raw'])} {tag['right'] or ''}}}}}"

    return _TAG.sub(printed, template)


def _plain_string(literal: re.Match[str]) -> str:
    if not unknown_escape(literal[0]):
        return literal[0]
    return _literal(next(parsed(f"{{{{ {literal[0]} }}}}").find_all(nodes.Const)).value)


def _respelled(pattern: re.Pattern[str], replacement: Callable[[re.Match[str]], str], code: str) -> str:
    strings = [literal.span() for literal in re.finditer(_STRING, code, re.DOTALL)]

    def outside_strings(found: re.Match[str]) -> str:
        return found[0] if any(start <= found.start() < end for start, end in strings) else replacement(found)

    return pattern.sub(outside_strings, code)


def _mapping_in_a_loop(code: str) -> str:
    """llama.cpp maps only attributes. The loop goes before the tag, so the tag must be one that always evaluates it."""
    opening = re.match(r"\{\{-?", code)
    if not opening or re.search(r"\b(if|and|or)\b", re.sub(_STRING, "", code, flags=re.DOTALL)):
        return code
    loops: list[str] = []

    def looped(found: re.Match[str]) -> str:
        name = f"_mapped{len(loops)}"
        loops.append(
            f"{{% set {name} = namespace(done=[]) %}}{{% for _item in {found['items']} or [] %}}"
            f"{{% set {name}.done = {name}.done + [_item | {found['filter']}] %}}{{% endfor %}}"
        )
        return f" {name}.done"

    rest = _respelled(_MAPPING, looped, code)
    # The empty text treats the spaces before it as the tag did, which a block tag would not.
    return f"{opening[0]} '' }}}}{''.join(loops)}{rest}" if loops else code


def _printing_anything(code: str) -> str:
    """llama.cpp prints a list, an object or `none` as Jinja does only once it is a string."""
    return re.sub(r"^(\{\{-?\s*)([A-Za-z_][\w.\[\]'\"]*)(\s*-?\}\})$", r"\1\2 | string\3", code)
