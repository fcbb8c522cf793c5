"""Options that several commands take."""

import click

from ggufsmith.defaults import CONTEXT

MODEL = click.argument("model")
OUTPUT = click.option("-o", "--output", required=True, metavar="FILE", help="The file to write.")
CONTEXT_LENGTH = click.option("-c", "--context", type=int, help=f"Tokens in a chunk.  [default: {CONTEXT}]")
CHUNKS = click.option("--chunks", type=int, help="Use at most this many chunks of the text.")
CALIBRATION = (
    click.option(
        "-f",
        "--file",
        "text_file",
        metavar="TEXT",
        help="Calibration text, or chats as .jsonl.  [default: bundled; to tune, also the model's own]",
    ),
    CHUNKS,
    CONTEXT_LENGTH,
    click.option("--parse-special", is_flag=True, default=None, help="Match control tokens in the text."),
)
ADAPTER_BASE = click.option(
    "--adapter-base", metavar="MODEL", help="The base of a PEFT adapter, if not the one it names."
)
MTP = click.option(
    "--mtp/--no-mtp", default=None, help="Keep a multi-token prediction head.  [default: if llama.cpp 9222 loads it]"
)
STREAM = click.option("--stream", is_flag=True, default=None, help="Read a hub model by ranges, and do not store it.")
CHECKING = (
    click.option(
        "--max-kld", type=float, help="The most KL divergence that passes.  [default: half of top tokens agree]"
    ),
    click.option("--llama-cpp", metavar="DIR", help="Also run each file in these programs.  [default: on the PATH]"),
)
DEVICE = click.option("--device", metavar="cpu|cuda|mps", help="Where the model runs.  [default: cpu]")
SPLIT_MAX_SIZE = click.option(
    "--split-max-size", metavar="BYTES", help="Write shards of at most this size, such as 4GB."
)
IMATRIX_FORMAT = click.option(
    "--output-format", metavar="gguf|dat", help="Of an imatrix.  [default: dat for .dat, else gguf]"
)
