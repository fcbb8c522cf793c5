"""Times each command on an input of the usual size and on ten times that, and batches of many tiny models."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
from peers import GGUFSMITH, run

import ggufsmith
from ggufsmith.core.model import Model, Tensor
from ggufsmith.core.vocabulary import BYTE_CHARACTERS
from ggufsmith.core.writer import write_gguf
from ggufsmith.data import CALIBRATION_TEXT

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--jobs", default="vocabulary,tensors,text,batch")
parser.add_argument("--models", type=int, default=200, help="in the batch")
args = parser.parse_args()
rng = np.random.default_rng(0)
SHORT = ("-c", 32, "--chunks", 2)


def tiny_model(path, tokens=300, layers=1):
    """32 wide. A fiftieth of its tokens are special."""
    texts = list(BYTE_CHARACTERS.values())
    merges = []
    for index in range(tokens - 256 - tokens // 50):
        merges.append(f"{texts[97 + index // 26 if index < 676 else 256 + index // 26 - 26]} {chr(97 + index % 26)}")
        texts.append(merges[-1].replace(" ", ""))
    types = np.int32([1] * len(texts) + [3] * (tokens // 50))
    texts += [f"<|special{index}|>" for index in range(tokens // 50)]
    sizes = {"context_length": 64, "embedding_length": 32, "feed_forward_length": 32, "block_count": layers}
    sizes |= {"attention.head_count": 1, "attention.layer_norm_rms_epsilon": 1e-5}
    vocabulary = {"model": "gpt2", "pre": "gpt-2", "tokens": texts, "merges": merges, "token_type": types}
    metadata = {f"llama.{k}": v for k, v in sizes.items()} | {f"tokenizer.ggml.{k}": v for k, v in vocabulary.items()}
    names = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down", "attn_norm", "ffn_norm")
    shapes = {f"blk.{i}.{name}": (32,) if "norm" in name else (32, 32) for i in range(layers) for name in names}
    shapes |= {"token_embd": (tokens, 32), "output_norm": (32,)}
    tensors = {f"{name}.weight": Tensor.from_floats(0.1 * rng.standard_normal(shape)) for name, shape in shapes.items()}
    write_gguf(Model({"general.architecture": "llama", **metadata}, tensors), path)
    return path


def commands(model, out):
    return {
        "inspect": (model,),
        "convert": (model, "-t", "F16", "-o", out),
        "quantize": (model, "-t", "Q4_0", "-o", out),
        "quantize --effort best": (model, "-t", "Q4_0", "-o", out, *SHORT),
        "imatrix": (model, "-o", out, *SHORT),
        "eval": (model, *SHORT),
        "verify": (model, "--source", model),
        "split": (model, "-o", out, "--split-max-tensors", 5),
        "edit": (model, "-o", out, "--set", "a=b"),
        "run": (model, "-p", "Hello", "-n", 8),
        "embed": (model, "-p", "Hello"),
        "release": (model, "-t", "Q4_0", "-o", out.with_name("release"), *SHORT, "--eval-chunks", 2),
    }


def compare(label, usual, large):
    for name in usual:
        times = [run(*GGUFSMITH, *name.split(), *case[name], "-q").seconds for case in (usual, large)]
        print(f"| {name} | {label} | {times[0]:.1f} | {times[1]:.1f} |", flush=True)


print("| Command | Input | Seconds | At ten times |\n|---|---|---|---|")
with tempfile.TemporaryDirectory() as scratch:
    folder = Path(scratch)
    jobs = args.jobs.split(",")
    for job, label, size in (
        ("vocabulary", "25,000 tokens", {"tokens": 25000}),
        ("tensors", "360 tensors", {"layers": 40}),
    ):
        if job in jobs:
            models = [tiny_model(folder / f"{n}.gguf", **{k: n * v for k, v in size.items()}) for n in (1, 10)]
            compare(label, *(commands(model, folder / job / model.stem / "out.gguf") for model in models))
    if "text" in jobs:
        words = CALIBRATION_TEXT.read_text("utf-8").split()
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        model = ggufsmith.quantize(model, "Q8_0", folder / "real.gguf").path
        for label, text in (
            ("1 MB on one line", " ".join(rng.choice(words, 2_000_000))),
            ("one word of 0.1 MB", "ab" * 500_000),
        ):
            size = 10**6 if " " in text else 10**5
            for n in (1, 10):
                (folder / f"{n}.txt").write_text(text[: n * size], "utf-8")
            compare(label, *({"tokenize": (model, "-f", folder / f"{n}.txt")} for n in (1, 10)))
    if "batch" in jobs:
        (folder / "in").mkdir()
        for index in range(args.models):
            tiny_model(folder / "in" / f"{index}.gguf")
        settings = {"presets": "Q4_0", "context": 32, "chunks": 2, "eval_chunks": 2, "threads": 1}
        flags = ("-t", "Q4_0", *SHORT, "--eval-chunks", 2, "-j", 1, "--workers", 1, "-o", folder / "out")
        start = time.perf_counter()
        for index in range(20):
            ggufsmith.release(folder / "in" / f"{index}.gguf", output=folder / "alone" / str(index), **settings)
        alone = (time.perf_counter() - start) / 20
        first, again = (run(*GGUFSMITH, "batch", folder / "in", *flags).seconds for _ in range(2))
        each = f"{first / args.models:.2f} s each in a batch, {alone:.2f} s in a loop"
        print(f"\n{args.models} models: {each}; a rerun takes {again:.1f} s")
