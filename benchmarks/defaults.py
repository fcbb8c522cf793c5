"""Our defaults against llama-quantize with all of its calibration text: divergence, greedy agreement and speed.

Every step keeps its result in the work folder, so a run can be stopped, resumed and widened.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from peers import divergence, made, rates, run, save_logits

import ggufsmith
from ggufsmith.display import table

PEER = "llama.cpp"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--programs", type=Path, required=True, help="the folder of llama.cpp's programs")
parser.add_argument("--work", type=Path, required=True, help="one folder for each model")
parser.add_argument("--calibration", type=Path, required=True, help="the peer's text")
parser.add_argument("--text", nargs=2, action="append", required=True, metavar=("FILE", "CHUNKS"), help="to judge on")
parser.add_argument("--presets", default="Q4_K_M,IQ3_XXS")
parser.add_argument("--neighbours", default="", help="more of the peer's presets, to interpolate between")
parser.add_argument("--efforts", default="tuned,best")
parser.add_argument("--threads", type=int, default=2)
args = parser.parse_args()
presets = args.presets.split(",")
base = made(args.work / "base.gguf", lambda path: ggufsmith.convert(args.model, path))


def file_of(side, preset):
    def collect(path):
        options = ("-f", args.calibration, "-c", 512, "-t", args.threads, "--no-ppl")
        run(args.programs / "llama-imatrix", "-m", base, *options, "-o", path)

    def make(path):
        if side == PEER:
            imatrix = made(args.work / "imatrix.gguf", collect)
            run(args.programs / "llama-quantize", "--imatrix", imatrix, base, path, preset, args.threads)
        else:
            ggufsmith.quantize(base, preset, path, effort=side, threads=args.threads)

    return made(args.work / side / f"{preset}.gguf", make)


def kept(file, name, measure):
    path = made(file.with_suffix(f".{name}.json"), lambda path: path.write_text(json.dumps(measure())))
    return json.loads(path.read_text())


def kld(file, text, chunks):
    name = f"{Path(text).stem}-{chunks}"
    logits = made(
        args.work / f"{name}.kld", lambda path: save_logits(args.programs, base, text, chunks, args.threads, path)
    )
    return kept(file, name, lambda: divergence(args.programs, file, logits, args.threads))


def peer_kld(side, preset, *text):
    """For `best`, at its size, on the line through those of the peer's files that no smaller one beats."""
    if side != "best":
        return kld(files[PEER, preset], *text)
    sizes, klds = np.array(sorted((f.stat().st_size, kld(f, *text)) for (s, _), f in files.items() if s == PEER)).T
    return np.exp(np.interp(files[side, preset].stat().st_size, sizes, np.log(np.minimum.accumulate(klds))))


sides = [PEER, *args.efforts.split(",")]
files = {(PEER, preset): file_of(PEER, preset) for preset in filter(None, args.neighbours.split(","))}
files |= (shown := {(side, preset): file_of(side, preset) for preset in presets for side in sides})
rows = []
for (side, preset), file in shown.items():
    klds = [(kld(file, *text), peer_kld(side, preset, *text)) for text in args.text]
    cells = [f"{own:.4f}" if side == PEER else f"{own / peers:.2f}" for own, peers in klds]
    speeds = ""
    if side == "best":
        turns = [[rates(args.programs, one, args.threads) for one in (file, files[PEER, preset])] for _ in range(2)]
        speeds = "{:.2f}, {:.2f}".format(*np.divide(*np.max(turns, axis=0)))
    rows.append([preset, side, *cells, speeds])
print(
    table(["Preset", "Made by", *(Path(text).name for text, _ in args.text), "Speed: prompt, generation"], rows),
    flush=True,
)
print(ggufsmith.evaluate(list(shown.values()), base=base, chunks=1, kinds=True, threads=args.threads))
