"""Times whole processes of ggufsmith and its peers, side by side on the same threads, as a Markdown table."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from functools import cache
from pathlib import Path
from statistics import median
from timeit import timeit

from peers import GGUFSMITH, Run, divergence, peer, run, save_logits

from ggufsmith.convertor.location import fetch_weights, locate
from ggufsmith.data import CALIBRATION_TEXT, EVALUATION_TEXT
from ggufsmith.defaults import RELEASE_PRESETS
from ggufsmith.pipeline.loading import load
from ggufsmith.runtime.generation.generator import Prompt
from ggufsmith.runtime.generation.sampling import Sampling

REPEATS = 5  # of a generation, which is short

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--peer", type=peer, action="append", required=True, help="NAME=FOLDER; llama.cpp first")
parser.add_argument("--script", type=Path, help="llama.cpp's convert_hf_to_gguf.py")
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
parser.add_argument("--jobs", default="quantize:Q4_K_M,imatrix,eval:Q4_K_M", help="JOB or JOB:PRESET, with commas")
parser.add_argument("--imatrix", type=Path, help="for every side to quantize with; by default ours")
parser.add_argument("--text", type=Path, default=EVALUATION_TEXT, help="to evaluate on")
parser.add_argument("--tasks", type=Path, help="HellaSwag's")
parser.add_argument("--chunks", type=int, default=4)
parser.add_argument("--context", type=int, default=512)
parser.add_argument("--kld-chunks", type=int, default=0, help="to judge each quantized file on")
parser.add_argument("--keep", type=Path, help="a folder that keeps the models, and each side's files")
parser.add_argument("--threads", type=int, default=2)
args = parser.parse_args()
peers = dict(args.peer)
(first, judge) = args.peer[0]
threads = args.threads
chunks = ("--chunks", args.chunks, "-c", args.context)
scratch = tempfile.TemporaryDirectory(dir=args.keep)
folder = args.keep or Path(scratch.name)
out = Path(scratch.name) / "out.gguf"


def ours(*arguments):
    return [(*GGUFSMITH, *arguments, "-j", threads)]


def compare(job, sides, note=lambda done: "", warm=()):
    """Each side is a chain of commands. Rows are printed as they come, and a peer that crashes is shown so."""
    times = []
    for name, chain in sides.items():
        for path in warm:
            with path.open("rb") as file:
                while file.read(1 << 24):
                    pass
        runs = [run(*command, check=not times) for command in chain]
        times.append(seconds := sum(done.seconds for done in runs))
        done = Run(seconds, max(r.peak_megabytes for r in runs), runs[-1].output, any(r.status for r in runs))
        cells = (
            "failed | | |"
            if done.status
            else f"{seconds:.1f} | {seconds / times[0]:.1f} | {done.peak_megabytes:.0f} | {note(done)}"
        )
        print(f"| {job} | {name} | {cells} |", flush=True)
        if args.keep and out.exists():
            out.replace(folder / f"{job} by {name}.gguf".replace(" ", "-"))
        for path in out.parent.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def checkpoint():
    fetch_weights(location := locate(args.model))
    return location.folder


def made(path, *command):
    """In another process, since a child's peak memory counts its parent's."""
    run(*GGUFSMITH, *command, "-o", path)
    return path


@cache
def model(preset=None):
    if not (path := folder / f"{preset or 'base'}.gguf").exists():
        made(
            path, *(("quantize", model(), "-t", preset, "--imatrix", imatrix()) if preset else ("convert", args.model))
        )
    return path


@cache
def imatrix(name=first):
    """Forks read the older form."""
    if name != first:
        return made(folder / "imatrix.dat", "merge", imatrix())
    return args.imatrix or made(folder / "imatrix.gguf", "imatrix", model(), "--chunks", args.chunks)


@cache
def logits():
    save_logits(judge, model(), args.text, args.kld_chunks, threads, folder / "base.kld")
    return folder / "base.kld"


def script(path):
    return sys.executable, args.script, checkpoint(), "--outtype", "bf16", "--outfile", path


def collect(programs, base, path):
    return (
        programs / "llama-imatrix",
        "-m",
        base,
        "-f",
        CALIBRATION_TEXT,
        "-o",
        path,
        *chunks,
        "-t",
        threads,
        "--no-ppl",
    )


def perplexity(programs, file, *options):
    return programs / "llama-perplexity", "-m", file, "-t", threads, *options


def found(pattern):
    return lambda done: re.findall(pattern, done.output)[-1]


def job_quantize(preset):
    sides = {"ggufsmith": ours("quantize", model(), "-t", preset, "--imatrix", imatrix(), "-o", out)}
    sides |= {
        n: [(p / "llama-quantize", "--imatrix", imatrix(n), model(), out, preset, threads)] for n, p in peers.items()
    }
    base = args.kld_chunks and logits()
    compare(
        f"quantize {preset}",
        sides,
        lambda done: f"KL {divergence(judge, out, base, threads):.4f}" if base else "",
        [model()],
    )


def job_convert():
    weights = sorted(checkpoint().glob("*.safetensors"))
    sides = {"ggufsmith": ours("convert", checkpoint(), "-o", out), "cp": [("cp", "-L", *weights, out.parent)]}
    compare("convert", sides | ({first: [script(out)]} if args.script else {}), warm=weights)


def job_direct(preset):
    sides = {"ggufsmith": ours("quantize", checkpoint(), "-t", preset, "-o", out)}
    whole = out.with_name("whole.gguf")
    if args.script:
        sides[first] = [script(whole), (judge / "llama-quantize", whole, out, preset, threads)]
    compare(f"checkpoint to {preset}", sides, warm=sorted(checkpoint().glob("*.safetensors")))


def job_imatrix():
    sides = {"ggufsmith": ours("imatrix", model(), "-o", out, *chunks)}
    compare("imatrix", sides | {n: [collect(p, model(), out)] for n, p in peers.items()}, warm=[model()])


def job_eval(preset=None):
    file = model(preset)
    options = ("-f", args.text, *chunks)
    sides = {"ggufsmith": ours("eval", file, *options)} | {n: [perplexity(p, file, *options)] for n, p in peers.items()}
    compare(f"eval {preset or 'base'}", sides, found(r"(?:perplexity {3,}|PPL.* = )([\d.]+)"), [file])


def job_hellaswag(preset=None):
    file = model(preset)
    sides = {n: [perplexity(p, file, "--hellaswag", "-f", args.tasks)] for n, p in peers.items()}
    sides = {"ggufsmith": ours("eval", file, "--hellaswag", args.tasks), **sides}
    compare(f"HellaSwag {preset or 'base'}", sides, found(r"(?:HellaSwag  |\n\d+\t)([\d.]+)"), [file])


def job_release():
    """The chain converts, calibrates, quantizes four presets and measures their divergence."""
    whole, matrix, base = (out.with_name(name) for name in ("whole.gguf", "matrix.dat", "base.kld"))
    texts = (*chunks, "--eval-file", args.text, "--eval-chunks", args.chunks)
    sides = {"ggufsmith": ours("release", checkpoint(), "--effort", "fast", *texts, "-o", out.with_name("release"))}
    for name, programs in peers.items():
        judged = ("-f", args.text, *chunks, "--kl-divergence-base", base)
        sides[name] = [script(whole), collect(programs, whole, matrix), perplexity(programs, whole, *judged)]
        for preset in RELEASE_PRESETS:
            sides[name].append((programs / "llama-quantize", "--imatrix", matrix, whole, out, preset, threads))
            sides[name].append(perplexity(programs, out, *judged, "--kl-divergence"))
    compare("release", sides)


def served_overhead(file, tokens=32, pairs=30):
    """A streamed request against `run`'s generator. Short turns, since the machine's speed drifts."""
    body = {"prompt": "The", "max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True}
    generator = load(file, None, None, "cpu", threads)
    ratios = []
    prompt = Prompt(generator.text_ids("The"), Sampling(0), tokens, [], True)
    serve = list(map(str, ours("serve", file, "--port", 0)[0]))
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        address = server.stderr.readline().split()[-1] + "/v1/completions"
        for _ in range(pairs):
            direct = timeit(lambda: generator.complete(prompt), number=1)
            served = timeit(lambda: urllib.request.urlopen(address, json.dumps(body).encode()).read(), number=1)
            ratios.append(served / direct)
        server.terminate()
    return median(ratios) - 1


def job_generate(preset):
    """Tokens a second. The sides take turns."""
    file = model(preset)
    tokens = 128
    rates = {name: [] for name in ("ggufsmith", *peers)}
    (command,) = ours("run", file, "-p", "The", "-n", tokens, "--ignore-eos", "--temp", 0, "--json", "-q")
    for _ in range(REPEATS):
        rates["ggufsmith"].append((tokens - 1) / json.loads(run(*command).output)["timings"]["generation_seconds"])
        for name, programs in peers.items():
            output = run(programs / "llama-bench", "-m", file, "-t", threads, "-p", 0, "-n", tokens, "-r", 1).output
            rates[name].append(float(re.search(r"tg\d+ +\| +([\d.]+)", output)[1]))
    rates = {name: median(values) for name, values in rates.items()}
    added = served_overhead(file)
    for name, rate in rates.items():
        note = f"{rate:.1f} tokens/s" + (f"; served {added:+.1%}" if name == "ggufsmith" else "")
        print(
            f"| generate {preset} | {name} | {tokens / rate:.1f} | {rates['ggufsmith'] / rate:.2f} | | {note} |",
            flush=True,
        )


print("| Job | Program | Seconds | Times the first | Peak MB | Result |\n|---|---|---|---|---|---|")
with scratch:
    for entry in args.jobs.split(","):
        name, *presets = entry.split(":")
        globals()[f"job_{name}"](*presets)
