"""The commands that make files from a model."""

import click

from ggufsmith.cli.command import command
from ggufsmith.cli.options import (
    ADAPTER_BASE,
    CALIBRATION,
    CHECKING,
    DEVICE,
    IMATRIX_FORMAT,
    MODEL,
    MTP,
    OUTPUT,
    SPLIT_MAX_SIZE,
    STREAM,
)
from ggufsmith.defaults import EFFORTS, HUB_FILE_LIMIT, RELEASE_PRESETS


class _Presets(click.Option):
    """Its help lists the presets, which are loaded only for that."""

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        from ggufsmith.quant.planning.presets import NAMED

        record = super().get_help_record(ctx)
        return record and (record[0], record[1].replace("{presets}", ", ".join(NAMED)))


_IMATRIX = click.option("--imatrix", metavar="FILE", help="An importance matrix, in place of calibration text.")
_OVERRIDE_KV = click.option("--override-kv", multiple=True, metavar="KEY=[TYPE:]VALUE", help="Set a metadata key.")
_RULES = (
    click.option("--tensor-type", multiple=True, metavar="REGEX=TYPE", help="Give the matching tensors this type."),
    click.option("--recipe", "--tensor-type-file", metavar="FILE", help="Take such rules from this file's lines."),
    click.option("--for-gpu", is_flag=True, default=None, help="Allocate types whatever their speed on a CPU."),
)
_RELEASE = (
    click.option(
        "-t",
        "--type",
        "presets",
        cls=_Presets,
        multiple=True,
        metavar="PRESET,...",
        callback=lambda context, option, given: given or None,
        help=f"Can be repeated: `all` for the ladder that suits the model, a size such as 12GB, or {{presets}}.  "
        f"[default: {','.join(RELEASE_PRESETS)}]",
    ),
    click.option(
        "--effort", metavar="|".join(EFFORTS), help="More time for less loss.  [default: tuned; fast with --imatrix]"
    ),
    *CALIBRATION,
    _IMATRIX,
    *_RULES,
    click.option("--name", help="Of the files and the card.  [default: the model's]"),
    _OVERRIDE_KV,
    click.option("--chat-template", metavar="FILE", help="Take the chat template from this Jinja or JSON file."),
    click.option("--card-template", metavar="FILE", help="Make the card from this Jinja file."),
    click.option("--eval-file", metavar="TEXT", help="Evaluation text.  [default: bundled]"),
    click.option("--eval-chunks", type=int, help="Use at most this many chunks of the evaluation text."),
    *CHECKING,
    click.option("--split-max-size", metavar="BYTES", help=f"The largest shard.  [default: {HUB_FILE_LIMIT}]"),
    click.option("--upload", metavar="REPO", help="Send the files that pass to this private repository on the hub."),
    click.option("--public", is_flag=True, default=None, help="Let that repository be public."),
    click.option(
        "--force", is_flag=True, default=None, help="Also replace files that are not ours, or better than asked."
    ),
    click.option("--max-disk", metavar="BYTES", help="Keep the folder within this, by uploading files in turns."),
    click.option("--dry-run", is_flag=True, default=None, help="Print what would be done, and write nothing."),
    ADAPTER_BASE,
    MTP,
    STREAM,
    DEVICE,
)

command(
    "release",
    "Convert, calibrate, quantize, validate and report.",
    MODEL,
    click.option("-o", "--output", metavar="DIR", help="The folder to write.  [default: NAME-GGUF]"),
    click.option("--scheduler", metavar="ADDRESS", help="Share the presets out over this Dask cluster."),
    *_RELEASE,
)
command(
    "batch",
    "Release many models, each into its own folder.\n\nMODELS are hub ids, folders, folders of models, org:NAME, "
    "collection:SLUG or TOML job files. In --upload and --name, {name} stands for each model's name.",
    click.argument("models", nargs=-1, required=True),
    click.option("-o", "--output", required=True, metavar="DIR", help="The folder to write."),
    click.option("--workers", type=int, help="Releases at once.  [default: by cores, memory and disk]"),
    click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster."),
    click.option("--drop-sources", is_flag=True, help="Delete each download when its release is done."),
    *_RELEASE,
)
command(
    "convert",
    "Write a full-precision GGUF file.",
    MODEL,
    OUTPUT,
    click.option("-t", "--type", metavar="BF16|F16|F32", help="[default: the source's type]"),
    SPLIT_MAX_SIZE,
    ADAPTER_BASE,
    MTP,
    STREAM,
)
command(
    "imatrix",
    "Collect an importance matrix.",
    MODEL,
    OUTPUT,
    *CALIBRATION,
    click.option("--in-file", "in_files", multiple=True, metavar="FILE", help="Add this imatrix to the result."),
    IMATRIX_FORMAT,
    ADAPTER_BASE,
    MTP,
    STREAM,
    DEVICE,
)
command(
    "quantize",
    "Write one quantized file.",
    MODEL,
    click.option("-t", "--type", "preset", cls=_Presets, metavar="PRESET", help="One of {presets}."),
    click.option("-o", "--output", metavar="FILE", help="The file to write."),
    click.option("--effort", metavar="|".join(EFFORTS), help="[default: fast; best with --size or --bpw]"),
    _IMATRIX,
    *CALIBRATION,
    click.option("--size", metavar="BYTES", help="Give the best file of at most this size, such as 4.2GB."),
    click.option("--bpw", type=float, help="Give the best file of at most this many bits per weight."),
    *_RULES,
    click.option("--save-recipe", metavar="FILE", help="Save the chosen types as a recipe."),
    click.option("--output-tensor-type", metavar="TYPE", help="Of the matrix that gives the logits."),
    click.option("--token-embedding-type", metavar="TYPE", help="Of the embedding."),
    click.option("--leave-output-tensor", is_flag=True, help="Keep output.weight as it is."),
    click.option("--pure", is_flag=True, help="Give every tensor the preset's base type."),
    click.option("--allow-requantize", is_flag=True, help="Accept a source that is already quantized."),
    _OVERRIDE_KV,
    SPLIT_MAX_SIZE,
    click.option("--dry-run", is_flag=True, help="Print the types and sizes, and write no model."),
    ADAPTER_BASE,
    MTP,
    STREAM,
    DEVICE,
)
