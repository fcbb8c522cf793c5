"""Chooses the build of the kernels that suits this processor."""

import importlib
import os
from types import ModuleType

from ggufsmith.core._cpu import supported
from ggufsmith.core.errors import InputError


def instruction_set() -> str:
    """The best instruction set here, unless GGUFSMITH_ISA names another."""
    available = supported()
    name = os.environ.get("GGUFSMITH_ISA", "").lower() or available[0]
    if name not in available:
        raise InputError(f"GGUFSMITH_ISA={name}: this processor runs only {', '.join(available)}")
    return name


def load_kernels(package: str) -> ModuleType:
    return importlib.import_module(f"ggufsmith.{package}._kernels_{instruction_set()}")
