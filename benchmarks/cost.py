"""What each effort costs, against llama-imatrix plus llama-quantize on the same tokens and threads."""

import argparse
import tempfile
import time
from pathlib import Path

from peers import GGUFSMITH, run

from ggufsmith.core.shards import ShardLimit
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.pipeline.job import Job
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.pipeline.planning import Request
from ggufsmith.pipeline.saved import Saved
from ggufsmith.quant.planning.presets import find_preset
from ggufsmith.source import chunks_for, open_source, weights_of

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--programs", type=Path, required=True, help="the folder of llama.cpp's programs")
parser.add_argument("--chunks", type=int, default=64, help="of the bundled text")
parser.add_argument("--preset", default="Q4_K_M")
parser.add_argument("--further", default="Q5_K_M", help="a preset that is tuned beside it")
parser.add_argument("--jobs", default="imatrix,tuned,further,best")
parser.add_argument("--threads", type=int, default=2)
args = parser.parse_args()
jobs = args.jobs.split(",")


def ours(*arguments):
    return run(*GGUFSMITH, *arguments, *text, "-o", folder / "out.gguf", "-j", args.threads).seconds


def tuned(*presets):
    """As a release makes them, without its checks."""
    start = time.perf_counter()
    with use_machine(args.threads, "cpu"), tempfile.TemporaryDirectory() as scratch:
        model = weights_of(open_source(base))
        job = Job(model, "tuned", Saved(Path(scratch)), chunks_for(model, CALIBRATION_TEXT, None, args.chunks))
        list(job.write({name: job.design(Request(find_preset(name))) for name in presets}, ShardLimit()))
    return time.perf_counter() - start


def row(job, seconds, peers):
    print(f"| {job} | {seconds:.0f} | {peers:.0f} | {seconds / peers:.2f} |", flush=True)


def quantized(preset):
    return run(
        args.programs / "llama-quantize", "--imatrix", matrix, base, folder / "out.gguf", preset, args.threads
    ).seconds


with tempfile.TemporaryDirectory() as name:
    folder = Path(name)
    matrix = folder / "imatrix.gguf"
    text = ("-f", CALIBRATION_TEXT, "--chunks", args.chunks, "-c", 512)
    run(*GGUFSMITH, "convert", args.model, "-o", base := folder / "base.gguf")
    collected = run(
        args.programs / "llama-imatrix", "-m", base, *text, "-t", args.threads, "--no-ppl", "-o", matrix
    ).seconds
    chain = collected + quantized(args.preset)
    print("| Job | Seconds | llama.cpp's | Ratio |\n|---|---|---|---|")
    if "imatrix" in jobs:
        row("`imatrix`", ours("imatrix", base), collected)
    if "tuned" in jobs or "further" in jobs:
        row(f"`tuned` {args.preset}", one := tuned(args.preset), chain)
    if "further" in jobs:
        row(f"{args.further} beside it", tuned(args.preset, args.further) - one, collected + quantized(args.further))
    if "best" in jobs:
        row(f"`best` {args.preset}", ours("quantize", base, "-t", args.preset, "--effort", "best"), chain)
