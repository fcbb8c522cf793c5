"""A checkpoint's config.json, read as transformers reads it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from ggufsmith.core.errors import Unsupported


@dataclass(frozen=True)
class Config:
    values: Mapping[str, Any]
    source: str
    folder: Path = Path()
    read: set[str] = field(default_factory=set)  # the fields that were asked for

    def get(self, key: str, default: Any = None) -> Any:
        """A field that is null counts as absent."""
        self.read.add(key)
        value = self.values.get(key)
        return default if value is None else value

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < 1 << 32 or value % 1:
            self.refuse(f"{key} is {value!r}, not a positive whole number")
        return int(value)

    def count(self, key: str) -> int:
        """A size that may be zero or absent."""
        return self.size(key) if self.get(key) else 0

    def real(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not (math.isfinite(value) and value > 0):
            self.refuse(f"{key} is {value!r}, not a positive number")
        return float(value)

    def require(self, key: str, *allowed: object) -> None:
        """Refuse a setting that changes the arithmetic in a way llama.cpp cannot follow."""
        if (value := self.get(key, allowed[0])) not in allowed:
            self.refuse(f"{key} is {value!r}, and llama.cpp runs this model only with {allowed[0]!r}")

    def section(self, key: str) -> "Config":
        if not isinstance(values := self.get(key, {}), dict):
            self.refuse(f"{key} is not a JSON object")
        return Config(values, f"{self.source}: {key}")

    def changed(self, values: Mapping[str, Any], replace: bool = False) -> "Config":
        return Config(values if replace else {**self.values, **values}, self.source, self.folder, self.read)

    def refuse(self, cause: str) -> NoReturn:
        raise Unsupported(f"{self.source}: {cause}")
