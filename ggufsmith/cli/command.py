"""What every command does: logging, errors, output and exit status."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import click

import ggufsmith
from ggufsmith.display import printable, to_json

Decorator = Callable[[Any], Any]
Runner = Callable[
    [Callable[..., Any], dict[str, Any], bool], Any
]  # the function, its arguments, and whether JSON is wanted

_EVERYWHERE = (
    click.option("-j", "--threads", type=int, help="Threads to use.  [default: every core]"),
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    click.option("-q", "--quiet", is_flag=True, help="Show no progress or warnings."),
    click.option("-v", "--verbose", is_flag=True, help="Log every decision."),
)


class _Lines(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return (f"{record.levelname}: " if record.levelno != logging.INFO else "") + printable(record.message)


class _AboveProgress(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        tqdm.write(self.format(record), sys.stderr)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ggufsmith.__version__)
def main() -> None:
    """Turn Hugging Face checkpoints into validated, quantized GGUF releases.

    MODEL is a hub id (with an optional @revision), a folder, or a GGUF file here or on the hub (OWNER/REPO:Q4_K_M).
    """


def command(
    name: str, summary: str, *options: Decorator, function: str | None = None, runner: Runner | None = None
) -> None:
    """A `runner` calls the function itself, and returns what is still to be printed."""

    def run(as_json: bool, quiet: bool, verbose: bool, **given: Any) -> None:
        (handler := _AboveProgress()).setFormatter(_Lines())
        logging.basicConfig(handlers=[handler])
        logging.getLogger("ggufsmith").setLevel("DEBUG" if verbose else "ERROR" if quiet else "INFO")
        arguments = {key: value for key, value in given.items() if value is not None}
        try:
            with ggufsmith.show_progress(not quiet):
                call = getattr(ggufsmith, function or name)
                result = runner(call, arguments, as_json) if runner else call(**arguments)
        except BrokenPipeError:
            raise
        except (ggufsmith.InputError, OSError) as error:
            click.echo(f"error: {printable(str(error))}", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            click.echo("interrupted", err=True)
            os._exit(128 + signal.SIGINT)  # all is unwound, and a download in another thread is not waited for
        if result is not None:
            click.echo(to_json(result) if as_json else result)
        sys.exit(0 if getattr(result, "passed", True) else 1)

    decorated: Any = run
    for option in reversed((*options, *_EVERYWHERE)):
        decorated = option(decorated)
    main.command(name, help=summary)(decorated)
