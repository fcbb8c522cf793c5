"""The commands that look at files, judge them or rearrange them."""

import click

from ggufsmith.cli.command import command
from ggufsmith.cli.options import (
    ADAPTER_BASE,
    CHECKING,
    CHUNKS,
    CONTEXT_LENGTH,
    DEVICE,
    IMATRIX_FORMAT,
    MODEL,
    OUTPUT,
    SPLIT_MAX_SIZE,
)
from ggufsmith.defaults import HELLASWAG_TASKS

_FILE = click.argument("file")

command(
    "eval",
    "Measure perplexity, and divergence from a base model. Several models are ranked.",
    click.argument("model", nargs=-1, required=True),
    click.option("-f", "--file", "text_file", metavar="TEXT", help="Evaluation text.  [default: bundled]"),
    click.option("--base", metavar="MODEL", help="The model to compare with."),
    CHUNKS,
    CONTEXT_LENGTH,
    click.option(
        "--kinds/--no-kinds",
        default=None,
        help="Also compare on each kind of bundled text, and in greedy decoding.  [default: without -f and --chunks]",
    ),
    click.option("--hellaswag", metavar="FILE", help="Score these HellaSwag tasks, in place of a text."),
    click.option("--hellaswag-tasks", type=int, help=f"How many.  [default: {HELLASWAG_TASKS}]"),
    ADAPTER_BASE,
    DEVICE,
    function="evaluate",
)
command(
    "verify",
    "Check that llama.cpp would load a file, and that it is the same model as its source.",
    _FILE,
    click.option("--source", metavar="MODEL", help="The model that the file was made from."),
    *CHECKING,
    ADAPTER_BASE,
)
command(
    "tokenize",
    "Print the token ids that llama.cpp gives for a text.",
    MODEL,
    click.option("-f", "--file", "text_file", metavar="TEXT", help="The file to tokenize."),
    click.option("-p", "--prompt", "text", help="The text itself, in place of a file."),
    click.option("--bos/--no-bos", "add_special", default=True, help="Add the model's BOS and EOS, if it has any."),
    click.option("--parse-special/--no-parse-special", default=True, help="Match control tokens in the text."),
)
command("inspect", "Show a model's metadata and tensors, or an imatrix's statistics.", MODEL)
command(
    "edit",
    "Copy a GGUF file with other metadata.",
    _FILE,
    OUTPUT,
    click.option("--set", "--override-kv", "override_kv", multiple=True, metavar="KEY=[TYPE:]VALUE", help="Set a key."),
    click.option("--remove", multiple=True, metavar="KEY", help="Remove a key."),
    click.option("--chat-template", metavar="FILE", help="Take the chat template from this Jinja or JSON file."),
    SPLIT_MAX_SIZE,
)
command(
    "split",
    "Write a GGUF model as shards.",
    _FILE,
    OUTPUT,
    SPLIT_MAX_SIZE,
    click.option("--split-max-tensors", type=int, help="Write shards of at most this many tensors."),
)
command(
    "merge",
    "Join a model's shards, or add imatrix files together.",
    click.argument("files", nargs=-1, required=True),
    OUTPUT,
    IMATRIX_FORMAT,
)
command("info", "Show the back ends and kernels that this machine uses.")
