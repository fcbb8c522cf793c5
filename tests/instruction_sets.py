"""The `isa` fixture, apart from those that need torch, so that it also loads under an emulator."""

import importlib
import os
from pathlib import Path

import pytest

from ggufsmith.core._cpu import supported
from ggufsmith.core.cpu import kernels_for

_USERS = {
    "quant": ["formats.codec", "rounding.gptq"],
    "runtime.backends.cpu": [
        "arrays",
        "attention",
        "matrix",
        "recurrence",
        "replay",
        "resident",
        "routing",
        "rows",
        "scores",
    ],
}
_NAMES = supported()
if folder := os.environ.get("EMULATED_KERNELS"):  # builds that take the place of the real ones
    _NAMES = [path.stem.removeprefix("_kernels_") for path in sorted(Path(folder, "runtime").glob("*.so"))]
    for package in _USERS:
        importlib.import_module(f"ggufsmith.{package}").__path__.insert(0, str(Path(folder, package.partition(".")[0])))


@pytest.fixture(params=_NAMES)
def isa(request, monkeypatch):
    """Runs a test on each instruction set that this machine has."""
    for package, users in _USERS.items():
        for user in users:
            monkeypatch.setattr(f"ggufsmith.{package}.{user}.kernels", kernels_for(package, request.param))
