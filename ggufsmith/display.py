"""Results as text and as JSON."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def printable(text: str) -> str:
    """Text from a user's file, on one line and with no power over a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def without_controls(text: str) -> str:
    """A model's text, with its lines and tabs but no power over a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: printable(match[0]), text)


def size_text(size: int) -> str:
    scale, unit = next(((s, u) for s, u in ((1e9, "GB"), (1e6, "MB")) if size >= s), (1e3, "kB"))
    return f"{size / scale:.{2 if unit == 'GB' else 1}f} {unit}"


def aligned(rows: Sequence[Mapping[str, str]]) -> tuple[list[str], list[list[str]]]:
    """A table's header and cells, from rows that may each lack some columns."""
    header = list({name: None for row in rows for name in row})
    return header, [[row.get(name, "-") for name in header] for row in rows]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Aligned columns, which also read as Markdown."""
    cells = [[printable(cell).replace("|", r"\|") for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def to_json(result: Any) -> str:
    return json.dumps(_plain(result), indent=2, allow_nan=False)


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value
