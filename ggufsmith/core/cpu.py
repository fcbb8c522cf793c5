"""Chooses the build of the kernels that suits this processor."""

import importlib
import logging
import os
from types import ModuleType

from ggufsmith.core._cpu import supported
from ggufsmith.core.errors import InputError

log = logging.getLogger(__name__)

# The encoders use no integer dot products, so they have no builds of their own for these.
_WITHOUT_DOTS = {"avxvnni": "avx2", "avx512vnni": "avx512", "amx": "avx512", "neon": "portable"}


def kernels_for(package: str, isa: str) -> ModuleType:
    build = _WITHOUT_DOTS.get(isa, isa) if package == "quant" else isa
    return importlib.import_module(f"ggufsmith.{package}._kernels_{build}")


def load_kernels(package: str) -> ModuleType:
    """The best build that passes its self-test, unless GGUFSMITH_ISA names one."""
    available = supported()
    named = os.environ.get("GGUFSMITH_ISA", "").lower()
    if named and named not in available:
        raise InputError(f"GGUFSMITH_ISA={named}: this processor runs only {', '.join(available)}")
    for isa in [named] if named else available:
        kernels = kernels_for(package, isa)
        if not (failed := kernels.self_test()):
            return kernels
        log.warning("the %s kernels are not used: their self-test fails in %s", isa, ", ".join(failed))
    raise InputError("no kernels pass their self-test on this processor")


def build_name(kernels: object) -> str:
    return str(getattr(kernels, "__name__", "")).rpartition("_")[2]
