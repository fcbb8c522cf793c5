"""Runs programs as their users do, and reads llama-perplexity's output."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

GGUFSMITH = (sys.executable, "-m", "ggufsmith")


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_megabytes: float
    output: str
    status: int


def run(*command: object, check: bool = True) -> Run:
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        output = log.read()
    if check and process.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{output[-2000:]}")
    return Run(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3), output, process.returncode)


def made(path: Path, make: Callable[[Path], object]) -> Path:
    """Unless it is there, `make` writes it, to the path that it is given."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        make(unfinished := path.with_name("draft-" + path.name))
        unfinished.replace(path)
    return path


def peer(argument: str) -> tuple[str, Path]:
    """NAME=FOLDER, where the folder holds llama-quantize and its siblings."""
    name, _, folder = argument.partition("=")
    return name, Path(folder)


def save_logits(programs: Path, model: Path, text: Path, chunks: int, threads: int, logits: Path) -> None:
    options = ("-f", text, "-c", 512, "--chunks", chunks, "-t", threads)
    run(programs / "llama-perplexity", "-m", model, *options, "--kl-divergence-base", logits)


def divergence(programs: Path, model: Path, logits: Path, threads: int) -> float:
    """Mean KL divergence, by llama-perplexity."""
    options = ("-c", 512, "-t", threads, "--kl-divergence-base", logits, "--kl-divergence")
    options += ("-fa", "off")  # quicker on a CPU
    while True:  # it may exit before its log thread has printed the summary
        if found := re.search(r"Mean +KLD: +(\S+)", run(programs / "llama-perplexity", "-m", model, *options).output):
            return float(found[1])


def rates(programs: Path, model: Path, threads: int) -> list[float]:
    """Tokens a second, in a prompt and in generation: the best of three runs of llama-bench."""
    options = ("-t", threads, "-p", 64, "-n", 16, "-r", 3, "--no-warmup", "-o", "jsonl")
    lines = run(programs / "llama-bench", "-m", model, *options).output.splitlines()
    return [max(json.loads(line)["samples_ts"]) for line in lines if line.startswith("{")]
