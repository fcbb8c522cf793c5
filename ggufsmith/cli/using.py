"""The commands that let a user try a model."""

import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any

import click

from ggufsmith.cli.command import command
from ggufsmith.cli.options import ADAPTER_BASE, DEVICE, MODEL
from ggufsmith.defaults import GENERATION_CONTEXT, HOST, PORT
from ggufsmith.display import without_controls

log = logging.getLogger(__name__)

_CONTEXT = click.option(
    "-c",
    "--context",
    type=int,
    help=f"Tokens of prompt and answer.  [default: the model's, up to {GENERATION_CONTEXT}]",
)
_GENERATION = (
    click.option("-n", "--max-tokens", type=int, help="[default: until the model stops or the context is full]"),
    click.option("--temp", type=float, help="0 is greedy.  [default: the file's, or 0.8]"),
    click.option("--top-k", type=int, help="0 for all.  [default: the file's, or 40]"),
    click.option("--top-p", type=float, help="[default: the file's, or 0.95]"),
    click.option("--min-p", type=float, help="[default: the file's, or 0.05]"),
    click.option("--repeat-penalty", type=float, help="[default: 1]"),
    click.option("--frequency-penalty", type=float, help="[default: 0]"),
    click.option("--presence-penalty", type=float, help="[default: 0]"),
    click.option("--repeat-last-n", type=int, help="Tokens that the penalties look at; -1 for all.  [default: 64]"),
    click.option("-s", "--seed", type=int, help="[default: a fresh one]"),
    click.option("--stop", multiple=True, metavar="TEXT", help="End before this text."),
    _CONTEXT,
    ADAPTER_BASE,
    DEVICE,
)


def _show(text: str) -> None:
    click.echo(without_controls(text) if sys.stdout.isatty() else text, nl=False, color=True)


def _finish(completion: Any) -> None:
    click.echo()
    log.info("%s", completion.timings)


def _run(run: Callable[..., Any], arguments: dict[str, Any], as_json: bool) -> Any:
    if as_json:
        return run(**arguments)
    _finish(run(**arguments, on_text=_show))
    return None


def _chat(chat: Callable[..., Any], arguments: dict[str, Any], as_json: bool) -> Any:
    def typed() -> Iterator[str]:
        while True:
            click.echo(("> " if sys.stdin.isatty() else ""), nl=False, err=True)
            if not (line := sys.stdin.readline()):
                return
            if line.strip():
                yield line.removeprefix("\ufeff").rstrip("\r\n")

    live = {} if as_json else {"on_text": _show, "on_answer": _finish}
    result = chat(**arguments | {"turns": arguments["turns"] or typed()}, **live)
    return result if as_json else None


command(
    "run",
    "Continue a prompt, or fill in the middle.",
    MODEL,
    click.option("-p", "--prompt", help="The text to continue."),
    click.option("-f", "--file", "text_file", metavar="TEXT", help="A file that holds it."),
    click.option("--suffix", help="Write what goes between the prompt and this text."),
    click.option("--extra", multiple=True, metavar="FILE", help="Another file for that infill to see."),
    click.option("--ignore-eos", is_flag=True, help="Go on past stop tokens."),
    *_GENERATION,
    runner=_run,
)
command(
    "chat",
    "Talk to a model through its chat template.",
    MODEL,
    click.option("-p", "--prompt", "turns", multiple=True, help="A turn.  [default: each line of input]"),
    click.option("--system", help="A system message."),
    *_GENERATION,
    runner=_chat,
)
command(
    "embed",
    "Print an embedding for each text.",
    MODEL,
    click.option("-p", "--prompt", "texts", multiple=True, help="A text."),
    click.option("-f", "--file", "text_file", metavar="TEXT", help="A file with a text on each line."),
    click.option("--normalize/--no-normalize", default=True, help="Scale each to length 1, as by default."),
    DEVICE,
)
command(
    "rerank",
    "Score documents against a query.",
    MODEL,
    click.option("-p", "--query", required=True),
    click.option("-d", "--document", "documents", multiple=True),
    click.option("-f", "--file", "text_file", metavar="TEXT", help="A file with a document on each line."),
    DEVICE,
)
command(
    "serve",
    "Serve a model over OpenAI's and llama.cpp's HTTP interfaces.",
    MODEL,
    click.option("--host", help=f"Any but loopback needs an API key.  [default: {HOST}]"),
    click.option("--port", type=int, help=f"0 for any free one.  [default: {PORT}]"),
    click.option("--api-key", help="[default: GGUFSMITH_API_KEY]"),
    _CONTEXT,
    ADAPTER_BASE,
    DEVICE,
)
