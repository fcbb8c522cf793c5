"""KL divergence of each effort as a ratio to llama-quantize's, judged by llama-perplexity.

Every step keeps its result in the work folder, so a run can be stopped, resumed and widened.
"""

import argparse
import json
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from peers import GGUFSMITH, divergence, made, run, save_logits

import ggufsmith
from ggufsmith.display import table

MODELS = "ibm-granite/granite-3.1-1b-a400m-instruct,HuggingFaceTB/SmolLM2-360M-Instruct,openai-community/gpt2"
PRESETS = "Q2_K,Q3_K_M,IQ4_XS,Q4_0,Q4_K_M"  # the means are over these
PEER = "llama.cpp"
SIDES = [PEER, "fast", "tuned", "best", "bundled"]  # the last is `tuned` on the bundled calibration text

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--programs", type=Path, required=True, help="the folder of llama.cpp's programs")
parser.add_argument("--work", type=Path, required=True, help="one folder for each calibration text")
parser.add_argument("--calibration", type=Path, required=True, help="both sides take its first 64 chunks")
parser.add_argument("--text", type=Path, required=True, help="results are kept under its name")
parser.add_argument("--chunks", type=int, default=32, help="how much of that text is judged")
parser.add_argument("--models", default=MODELS)
parser.add_argument("--presets", default=PRESETS)
parser.add_argument("--sides", default=f"{PEER},fast,tuned,best", help="of " + ", ".join(SIDES))
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--plot", type=Path, help="draw all that the work folder holds for this text")
args = parser.parse_args()
length = ("--chunks", 64, "-c", 512)
judged = f"{args.text.stem}-{args.chunks}"


def quantize(base, side, files):
    if side == PEER:
        collect = (args.programs / "llama-imatrix", "-m", base, "-f", args.calibration, *length, "-t", args.threads)
        imatrix = made(base.with_name("imatrix.gguf"), lambda path: run(*collect, "--no-ppl", "-o", path))
        command = (args.programs / "llama-quantize", "--imatrix", imatrix, base)
        for preset, file in files.items():
            made(file, lambda path, preset=preset: run(*command, path, preset, args.threads))
    elif missing := [preset for preset, file in files.items() if not file.exists()]:
        effort = ("--effort", "tuned") if side == "bundled" else ("--effort", side, "-f", args.calibration)
        options = (
            "-t",
            ",".join(missing),
            *effort,
            *length,
            "--for-gpu",
            "--eval-chunks",
            1,
            "--max-kld",
            "inf",
            "-j",
            args.threads,
            "-q",
        )
        print(run(*GGUFSMITH, "release", base, "-o", base.with_name(side), *options).output, flush=True)


def measure(model, side, presets):
    folder = args.work / Path(model).name
    base = made(folder / "base.gguf", lambda path: ggufsmith.convert(model, path))
    files = {preset: folder / side / f"base-{preset}.gguf" for preset in presets}
    quantize(base, side, files)
    save = partial(save_logits, args.programs, base, args.text, args.chunks, args.threads)
    logits = made(folder / f"{judged}.kld", save)
    for preset, file in files.items():

        def judge(path, file=file):
            result = {"bytes": file.stat().st_size, "kld": divergence(args.programs, file, logits, args.threads)}
            path.write_text(json.dumps(result))

        made(folder / judged / side / f"{preset}.json", judge)


def plot(results, sides):
    from matplotlib import pyplot, ticker

    models = sorted({model for model, _, _ in results})
    figure, axes = pyplot.subplots(
        1, len(models), figsize=(4.2 * len(models), 3.6), squeeze=False, layout="constrained"
    )
    for model, chart in zip(models, axes[0], strict=True):
        for index, side in enumerate(sides):
            points = sorted((r["bytes"] / 1e6, r["kld"]) for (m, _, s), r in results.items() if (m, s) == (model, side))
            if points:
                chart.plot(*zip(*points, strict=True), "o-", color=f"C{index}", label=side)
        chart.set(title=model, xlabel="file size, MB", ylabel="KL divergence", yscale="log")
        chart.yaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        chart.legend()
    figure.savefig(args.plot, dpi=90)


for model in filter(None, args.models.split(",")):
    for side in args.sides.split(","):
        measure(model, side, args.presets.split(","))

results = {
    (path.parts[-4], path.stem, path.parts[-2]): json.loads(path.read_text())
    for path in args.work.glob(f"*/{judged}/*/*.json")
}
cases = sorted({key[:2] for key in results if key[2] == PEER})
ratios = [
    {case: results[*case, side]["kld"] / results[*case, PEER]["kld"] for case in cases if (*case, side) in results}
    for side in SIDES[1:]
]
rows = [
    [*case, f"{results[*case, PEER]['kld']:.4f}", *(f"{r[case]:.2f}" if case in r else "" for r in ratios)]
    for case in cases
]
for model in sorted({model for model, _ in cases} - {"gpt2"}):
    groups = [[r[m, preset] for m, preset in r if m == model and preset in PRESETS.split(",")] for r in ratios]
    rows.append([model, "Geometric mean", "", *(f"{geometric_mean(group):.2f}" if group else "" for group in groups)])
print(table(["Model", "Preset", *SIDES], rows))
if args.plot:
    plot(results, SIDES[:-1])
