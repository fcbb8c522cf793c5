"""The command line: each command passes its options to the function of the same name."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

import click

import ggufsmith
from ggufsmith.defaults import CONTEXT, EFFORTS, RELEASE_PRESETS
from ggufsmith.display import printable, to_json

Decorator = Callable[[Any], Any]

_MODEL = click.argument("model")
_OUTPUT = click.option("-o", "--output", required=True, metavar="FILE", help="The file to write.")
_THREADS = click.option("-j", "--threads", type=int, help="Threads to use.  [default: every core]")
_CONTEXT = click.option("-c", "--context", type=int, help=f"Tokens in a chunk.  [default: {CONTEXT}]")
_CHUNKS = click.option("--chunks", type=int, help="Use at most this many chunks of the text.")
_CALIBRATION = click.option("-f", "--file", "text_file", metavar="TEXT", help="Calibration text.  [default: bundled]")
_ADAPTER_BASE = click.option(
    "--adapter-base", metavar="MODEL", help="The base of a PEFT adapter, if not the one it names."
)
_EVERYWHERE = (
    _THREADS,
    click.option("--json", "as_json", is_flag=True, help="Print the result as JSON."),
    click.option("-q", "--quiet", is_flag=True, help="Show no progress or warnings."),
    click.option("-v", "--verbose", is_flag=True, help="Log every decision."),
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="ggufsmith")
def main() -> None:
    """Turn Hugging Face checkpoints into validated, quantized GGUF releases.

    MODEL is a hub id (with an optional @revision), a folder or a GGUF file.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # all parallel work runs on our own pool
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # unwind, to remove partial files


def _command(name: str, summary: str, *options: Decorator, function: str | None = None) -> None:
    def run(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
        logging.basicConfig(format="%(levelname)s: %(message)s")
        logging.getLogger("ggufsmith").setLevel("DEBUG" if verbose else "ERROR" if quiet else "WARNING")
        try:
            with ggufsmith.show_progress(not quiet):
                call = getattr(ggufsmith, function or name)
                result = call(**{key: value for key, value in arguments.items() if value is not None})
        except ggufsmith.InputError as error:
            click.echo(f"error: {printable(str(error))}", err=True)
            sys.exit(2)
        click.echo(to_json(result) if as_json else result)
        sys.exit(0 if getattr(result, "passed", True) else 1)

    command: Any = run
    for option in reversed((*options, *_EVERYWHERE)):
        command = option(command)
    main.command(name, help=summary)(command)


_command(
    "release",
    "Convert, calibrate, quantize, validate and report.",
    _MODEL,
    click.option("-t", "--type", "presets", metavar="PRESET,...", help=f"[default: {','.join(RELEASE_PRESETS)}]"),
    click.option("-o", "--output", metavar="DIR", help="The folder to write.  [default: NAME-GGUF]"),
    click.option("--effort", metavar="|".join(EFFORTS), help="More time for less loss.  [default: tuned]"),
    _CALIBRATION,
    _CHUNKS,
    click.option("--eval-file", metavar="TEXT", help="Evaluation text.  [default: bundled]"),
    click.option("--eval-chunks", type=int, help="Use at most this many chunks of the evaluation text."),
    _CONTEXT,
    _ADAPTER_BASE,
)
_command(
    "convert",
    "Write a full-precision GGUF file.",
    _MODEL,
    _OUTPUT,
    click.option("-t", "--type", metavar="BF16|F16|F32", help="[default: the source's type]"),
    _ADAPTER_BASE,
)
_command("imatrix", "Collect an importance matrix.", _MODEL, _OUTPUT, _CALIBRATION, _CHUNKS, _CONTEXT, _ADAPTER_BASE)
_command(
    "quantize",
    "Write one quantized file.",
    _MODEL,
    click.option("-t", "--type", "preset", metavar="PRESET", help="Such as Q4_K_M."),
    click.option("-o", "--output", metavar="FILE", help="The file to write."),
    click.option("--effort", metavar="|".join(EFFORTS), help="[default: fast; best with --size or --bpw]"),
    click.option("--size", metavar="BYTES", help="Give the best file of at most this size, such as 4.2GB."),
    click.option("--bpw", type=float, help="Give the best file of at most this many bits per weight."),
    click.option("--recipe", metavar="FILE", help="Take tensor types from these PATTERN=TYPE lines."),
    click.option("--save-recipe", metavar="FILE", help="Save the chosen types as a recipe."),
    click.option("--dry-run", is_flag=True, help="Print the types and sizes, and write no model."),
    click.option("--imatrix", metavar="FILE", help="An importance matrix, in place of calibration text."),
    click.option("-f", "--file", "text_file", metavar="TEXT", help="Calibrate on this text."),
    _CHUNKS,
    _CONTEXT,
    _ADAPTER_BASE,
)
_command(
    "eval",
    "Measure perplexity, and divergence from a base model.",
    _MODEL,
    click.option("-f", "--file", "text_file", metavar="TEXT", help="Evaluation text.  [default: bundled]"),
    click.option("--base", metavar="MODEL", help="The model to compare with."),
    _CHUNKS,
    _CONTEXT,
    _ADAPTER_BASE,
    function="evaluate",
)
_command(
    "verify",
    "Check that llama.cpp would load a file, and that it is the same model as its source.",
    click.argument("file"),
    click.option("--source", metavar="MODEL", help="The model that the file was made from."),
    _ADAPTER_BASE,
)
_command(
    "tokenize",
    "Print the token ids that llama.cpp gives for a text.",
    _MODEL,
    click.option("-f", "--file", "text_file", metavar="TEXT", help="The file to tokenize."),
    click.option("-p", "--prompt", "text", help="The text itself, in place of a file."),
    click.option("--bos/--no-bos", "add_special", default=True, help="Add the model's BOS and EOS, if it has any."),
    click.option("--parse-special/--no-parse-special", default=True, help="Match control tokens in the text."),
)
_command("inspect", "Show a model's metadata and tensors.", _MODEL)
