"""Times whole processes of ggufsmith and its peers, side by side on the same threads, as a Markdown table."""

import argparse
import tempfile
from pathlib import Path

from peers import GGUFSMITH, divergence, peer, run, save_logits

import ggufsmith
from ggufsmith.defaults import EFFORTS
from ggufsmith.source import CALIBRATION_TEXT, EVALUATION_TEXT

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer", type=peer, action="append", required=True, help="NAME=FOLDER; llama.cpp first")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--presets", default="Q4_K_M")
parser.add_argument("--jobs", default="quantize,imatrix,eval", help="of these and efforts")
parser.add_argument(
    "--imatrix", type=Path, help="for every side to quantize with; by default ours, of the bundled text"
)
parser.add_argument("--text", type=Path, default=EVALUATION_TEXT, help="to evaluate on")
parser.add_argument("--chunks", type=int, default=8, help="for the imatrix, eval and efforts jobs")
parser.add_argument("--kld-chunks", type=int, default=32, help="to judge the quantized files on; 0 to skip")
parser.add_argument("--logits", type=Path, help="the base model's KL file; made if it is missing")
parser.add_argument("--keep", type=Path, help="a folder for the files written; by default a temporary one")
parser.add_argument("--threads", type=int, default=2)
args = parser.parse_args()
peers, jobs, threads = dict(args.peer), args.jobs.split(","), args.threads
judge = args.peer[0][1]


def compare(job, commands, note=lambda name: ""):
    """Ours goes first. Rows are printed as they come, and a peer that crashes is shown so."""
    runs = {name: run(*command, check=name == "ggufsmith") for name, command in commands.items()}
    for name, done in runs.items():
        ratio = done.seconds / runs["ggufsmith"].seconds
        cells = f"{done.seconds:.1f} | {ratio:.1f} | {done.peak_megabytes:.0f} | {note(name)}"
        print(f"| {job} | {name} | {'failed | | |' if done.status else cells} |", flush=True)


print("| Job | Program | Seconds | Times ours | Peak MB | KL divergence |\n|---|---|---|---|---|---|")
with tempfile.TemporaryDirectory() as scratch:
    folder = args.keep or Path(scratch)
    base, logits = ggufsmith.convert(args.model, folder / "base.gguf").path, args.logits or folder / "base.kld"
    imatrix = args.imatrix or ggufsmith.imatrix(base, folder / "imatrix.gguf", chunks=64).path
    legacy = folder / "imatrix.dat"  # the same matrix, in the older form that forks read
    run(judge / "llama-imatrix", "-m", base, "--in-file", imatrix, "-o", legacy, "--output-format", "dat")
    if args.kld_chunks and not logits.exists():
        save_logits(judge, base, args.text, args.kld_chunks, threads, logits)

    def judged(name):
        wanted = args.kld_chunks and name in ("ggufsmith", args.peer[0][0])
        return f"{divergence(judge, folder / name, logits, threads):.4f}" if wanted else ""

    for preset in args.presets.split(",") if "quantize" in jobs else ():
        ours = ("quantize", base, "-t", preset, "--imatrix", imatrix, "-o", folder / "ggufsmith", "-j", threads)
        theirs = {
            n: (p / "llama-quantize", "--imatrix", imatrix if p == judge else legacy, base, folder / n, preset, threads)
            for n, p in peers.items()
        }
        compare(f"quantize {preset}", {"ggufsmith": (*GGUFSMITH, *ours), **theirs}, judged)

    chunks = ("--chunks", args.chunks, "-c", 512)
    if "imatrix" in jobs:
        options = ("-f", CALIBRATION_TEXT, "-o", folder / "timed.gguf", *chunks)
        theirs = {n: (p / "llama-imatrix", "-m", base, *options, "-t", threads, "--no-ppl") for n, p in peers.items()}
        compare("imatrix", {"ggufsmith": (*GGUFSMITH, "imatrix", base, *options, "-j", threads), **theirs})
    for preset in args.presets.split(",") if "eval" in jobs else ():
        file, options = ggufsmith.quantize(base, preset, folder / "timed.gguf").path, ("-f", args.text, *chunks)
        theirs = {n: (p / "llama-perplexity", "-m", file, *options, "-t", threads) for n, p in peers.items()}
        compare(f"eval {preset}", {"ggufsmith": (*GGUFSMITH, "eval", file, *options, "-j", threads), **theirs})
    for preset in args.presets.split(",") if "efforts" in jobs else ():
        options, timed = ("-f", CALIBRATION_TEXT, *chunks), folder / "timed.gguf"
        chain = run(judge / "llama-imatrix", "-m", base, *options, "-o", timed, "-t", threads, "--no-ppl").seconds
        chain += run(judge / "llama-quantize", "--imatrix", timed, base, folder / "out.gguf", preset, threads).seconds
        print(f"| imatrix and quantize {preset} | {args.peer[0][0]} | {chain:.1f} | | | |")
        for effort in EFFORTS:
            done = run(
                *GGUFSMITH, "quantize", base, "-t", preset, *options, "--effort", effort, "-o", timed, "-j", threads
            )
            cells = f"{done.seconds:.1f} | {chain / done.seconds:.2f} | {done.peak_megabytes:.0f}"
            print(f"| quantize {preset} --effort {effort} | ggufsmith | {cells} | |", flush=True)
