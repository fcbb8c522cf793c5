"""KL divergence of each effort as a ratio to llama-quantize's, judged by llama-perplexity.

Every step keeps its result in the work folder, so a run can be stopped, resumed and widened.
"""

import argparse
import json
from pathlib import Path
from statistics import geometric_mean

from peers import GGUFSMITH, divergence, run, save_logits

import ggufsmith
from ggufsmith.display import table

MODELS = "ibm-granite/granite-3.1-1b-a400m-instruct,HuggingFaceTB/SmolLM2-360M-Instruct,openai-community/gpt2"
PEER = "llama.cpp"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--programs", type=Path, required=True, help="the folder of llama.cpp's programs")
parser.add_argument("--work", type=Path, required=True, help="one folder for each pair of texts")
parser.add_argument("--calibration", type=Path, required=True, help="both sides take its first 64 chunks")
parser.add_argument("--text", type=Path, required=True, help="judged on its first 32 chunks")
parser.add_argument("--models", default=MODELS)
parser.add_argument("--presets", default="Q2_K,Q3_K_M,IQ4_XS,Q4_0,Q4_K_M")
parser.add_argument("--sides", default=f"{PEER},fast,tuned,best")
parser.add_argument("--threads", type=int, default=2)
parser.add_argument("--plot", type=Path, help="draw everything that the work folder holds")
args = parser.parse_args()
calibration = ("-f", args.calibration, "--chunks", 64, "-c", 512)


def made(path, make):
    """`make` writes to the path that it is given."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make(draft := path.with_name("draft-" + path.name))
        draft.replace(path)
    return path


def measure(model, side, presets):
    folder, threads = args.work / Path(model).name, args.threads
    base = made(folder / "base.gguf", lambda path: ggufsmith.convert(model, path))
    logits = made(folder / "base.kld", lambda path: save_logits(args.programs, base, args.text, 32, threads, path))
    files = {preset: folder / side / f"base-{preset}.gguf" for preset in presets}
    if side == PEER:
        collect = (args.programs / "llama-imatrix", "-m", base, *calibration, "-t", threads, "--no-ppl", "-o")
        imatrix = made(folder / "imatrix.gguf", lambda path: run(*collect, path))
        for preset, file in files.items():
            quantize = (args.programs / "llama-quantize", "--imatrix", imatrix, base)
            made(file, lambda path, quantize=quantize, preset=preset: run(*quantize, path, preset, threads))
    elif missing := [preset for preset, file in files.items() if not file.exists()]:
        options = ("-t", ",".join(missing), "--effort", side, "--eval-chunks", 1, "-j", threads)
        print(run(*GGUFSMITH, "release", base, "-o", folder / side, *calibration, *options, "-q").output, flush=True)
    for file in files.values():

        def judge(path, file=file):
            result = {"bytes": file.stat().st_size, "kld": divergence(args.programs, file, logits, threads)}
            path.write_text(json.dumps(result))

        made(file.with_suffix(".json"), judge)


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
    (path.parts[-3], path.stem.removeprefix("base-"), path.parts[-2]): json.loads(path.read_text())
    for path in args.work.glob("*/*/base-*.json")
}
sides, cases = [PEER, "fast", "tuned", "best"], sorted({key[:2] for key in results if key[2] == PEER})
ratios = {
    s: {c: results[*c, s]["kld"] / results[*c, PEER]["kld"] for c in cases if (*c, s) in results} for s in sides[1:]
}
rows = [
    [*case, f"{results[*case, PEER]['kld']:.4f}", *(f"{r[case]:.2f}" if case in r else "" for r in ratios.values())]
    for case in cases
]
rows.append(["Geometric mean", "", "", *(f"{geometric_mean(r.values()):.2f}" if r else "" for r in ratios.values())])
print(table(["Model", "Preset", *sides], rows))
if args.plot:
    plot(results, sides)
