"""Reading users' files, and writing ours so that a failure loses nothing."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ggufsmith.core.errors import InputError, blame

StrPath = str | os.PathLike[str]


def read_text(path: Path, newline: str | None = None) -> str:
    """UTF-8 text without a byte-order mark. Lines end in LF, or as they are stored if `newline` is ""."""
    with (
        blame(path, OSError),
        blame(f"{path}: not UTF-8 text", UnicodeError),
        path.open(encoding="utf-8-sig", newline=newline) as file,
    ):
        return file.read()


def read_json(path: Path) -> dict[str, Any]:
    with blame(path, OSError), blame(f"{path}: not valid JSON", ValueError, RecursionError):
        value = json.loads(path.read_bytes())
    if not isinstance(value, dict):
        raise InputError(f"{path}: not a JSON object")
    return value


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: the output exists and is not a regular file")
    if path.exists() and any(source.exists() and path.samefile(source) for source in inputs):
        raise InputError(f"{path}: the output would overwrite an input")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"{path}: {folder} is not a writable folder")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """An unused name beside `path`. Whatever still has that name afterwards is removed."""
    made = [folder for folder in path.parents if not folder.exists()]
    scratch = path.with_name(f".{path.name[:200]}.{os.urandom(4).hex()}.part")
    with blame(path, OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
        finally:
            scratch.unlink(missing_ok=True)
            for folder in made:
                if not any(folder.iterdir()):
                    folder.rmdir()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A name to write under, which becomes `path` if the block succeeds."""
    with scratch_beside(path) as scratch:
        yield scratch
        scratch.replace(path)
