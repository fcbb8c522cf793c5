"""Reads a stored report, which may have come from the hub."""

import math
import re
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from ggufsmith.core.errors import MALFORMED, InputError, blame
from ggufsmith.core.files import read_json
from ggufsmith.publishing.report import DOCUMENTS, REPORT_VERSION, Report
from ggufsmith.publishing.version_2 import migrated

_NAME = r"[\w+][\w.+-]*"
REPO_NAME = re.compile(r"(?!.*(--|\.\.))(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}(?<![.-])", re.ASCII)

_hints = cache(get_type_hints)


def read_report(path: Path, shown: str | None = None) -> Report:
    """One of any version that a release has written. Errors call it `shown`."""
    stored = read_json(path)
    shown = shown or str(path)
    if stored.get("report_version") not in (2, REPORT_VERSION):
        raise InputError(f"{shown}: not a release's report, or one from a later ggufsmith")
    with blame(f"{shown}: a damaged report", *MALFORMED, RecursionError):
        report: Report = _typed(Report, migrated(stored) if stored["report_version"] == 2 else stored)
        _check_names(report)
    return report


def _check_names(report: Report) -> None:
    """They become paths, links and commands, and the files that they name may be removed."""
    repos = {file.repo for file in report.files} | {report.upload and report.upload.repo}
    texts = [sha256 for file in report.files for sha256 in file.texts.values()]
    kinds = {
        _NAME + r"\.gguf": [name for file in report.files for name in file.sha256],
        _NAME + r"\.imatrix": report.imatrix,
        r"(evaluation|calibration)-\w+\.txt": report.texts,
        _NAME: [report.name, *(file.preset for file in report.files), *report.licence_files, *texts],
        REPO_NAME.pattern: [repo for repo in repos if isinstance(repo, str)],
    }
    for pattern, names in kinds.items():
        if wrong := [name for name in names if not re.fullmatch(pattern, name) or name in DOCUMENTS]:
            raise ValueError(f"{wrong[0]!r} is no name that a release gives")
    if any(file.is_listed and not (file.sha256 and file.validation) for file in report.files):
        raise ValueError("a file has no checksum, or was never checked")


def _typed(kind: Any, value: Any) -> Any:
    """JSON as the annotated type. It has null for NaN."""
    origin = get_origin(kind)
    arguments = get_args(kind)
    if origin in (UnionType, Union):
        for choice in arguments[::-1]:
            with suppress(TypeError):
                return _typed(choice, value)
    elif is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        return kind(**{key: _typed(_hints(kind).get(key, Any), item) for key, item in value.items()})
    elif origin is list and isinstance(value, list):
        return [_typed(arguments[0], item) for item in value]
    elif origin is dict and isinstance(value, dict):
        return {key: _typed(arguments[1], item) for key, item in value.items()}
    elif kind is float and type(value) in (int, NoneType):
        return math.nan if value is None else float(value)
    elif kind is Any or type(value) is kind or (origin is Literal and value in arguments):
        return value
    raise TypeError(f"{value!r:.40} is out of place")
