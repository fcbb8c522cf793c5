"""The command line: each command passes its options to the function of the same name."""

from ggufsmith.cli import files, making, using  # noqa: F401  (each adds its commands)
from ggufsmith.cli.command import main
from ggufsmith.core.process import settle_process, stop_promptly

__all__ = ["main", "start"]


def start() -> None:
    """The program, in a process of its own."""
    settle_process()
    stop_promptly()
    main()
