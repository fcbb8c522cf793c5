"""Hugging Face checkpoints to validated, quantized GGUF releases.

Each function is the command of the same name. A model is a hub id (with an optional `@revision`),
a folder or a GGUF file. Bad input raises `InputError`.
"""

import importlib
from typing import TYPE_CHECKING

from ggufsmith.core.errors import InputError
from ggufsmith.core.progress import show_progress

if TYPE_CHECKING:
    from ggufsmith.stages.convert import convert
    from ggufsmith.stages.evaluate import evaluate
    from ggufsmith.stages.imatrix import imatrix
    from ggufsmith.stages.inspect import inspect
    from ggufsmith.stages.quantize import quantize
    from ggufsmith.stages.release import release
    from ggufsmith.stages.tokenize import tokenize
    from ggufsmith.stages.verify import verify
else:

    def __getattr__(name: str) -> object:
        """Stages load on first use, so that `--help` does not wait for NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'ggufsmith' has no attribute {name!r}")
        return getattr(importlib.import_module(f"ggufsmith.stages.{name}"), name)


__all__ = [
    "InputError",
    "convert",
    "evaluate",
    "imatrix",
    "inspect",
    "quantize",
    "release",
    "show_progress",
    "tokenize",
    "verify",
]
