"""Hugging Face checkpoints to validated, quantized GGUF releases.

Each function is the command of the same name. A model is a hub id (with an optional `@revision`), a folder,
a GGUF file here or on the hub (`OWNER/REPO:Q4_K_M`), or a transformers or PEFT model in memory.
Bad input raises `InputError`.
"""

import importlib
from typing import TYPE_CHECKING

from ggufsmith.core.errors import InputError
from ggufsmith.core.progress import show_progress

__version__ = "0.5.0"

if TYPE_CHECKING:
    from ggufsmith.batching.batch import batch
    from ggufsmith.commands.chat import chat
    from ggufsmith.commands.convert import convert
    from ggufsmith.commands.edit import edit
    from ggufsmith.commands.embed import embed, rerank
    from ggufsmith.commands.evaluate import evaluate
    from ggufsmith.commands.imatrix import imatrix
    from ggufsmith.commands.info import info
    from ggufsmith.commands.inspect import inspect
    from ggufsmith.commands.merge import merge
    from ggufsmith.commands.quantize import quantize
    from ggufsmith.commands.release import release
    from ggufsmith.commands.run import run
    from ggufsmith.commands.split import split
    from ggufsmith.commands.tokenize import tokenize
    from ggufsmith.commands.verify import verify
    from ggufsmith.serving.serve import serve
else:

    def __getattr__(name: str) -> object:
        """Commands load on first use, so that `--help` does not wait for NumPy."""
        if name not in __all__:
            raise AttributeError(f"module 'ggufsmith' has no attribute {name!r}")
        elsewhere = {"batch": "batching.batch", "rerank": "commands.embed", "serve": "serving.serve"}
        return getattr(importlib.import_module(f"ggufsmith.{elsewhere.get(name, f'commands.{name}')}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]


__all__ = [
    "InputError",
    "batch",
    "chat",
    "convert",
    "edit",
    "embed",
    "evaluate",
    "imatrix",
    "info",
    "inspect",
    "merge",
    "quantize",
    "release",
    "rerank",
    "run",
    "serve",
    "show_progress",
    "split",
    "tokenize",
    "verify",
]
