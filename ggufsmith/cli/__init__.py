"""The command line: each command passes its options to the function of the same name."""

from ggufsmith.cli import files, making, using  # noqa: F401  (each adds its commands)
from ggufsmith.cli.command import main

__all__ = ["main"]
