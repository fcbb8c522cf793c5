"""Runs programs as their users do, and reads llama-perplexity's output."""

import os
import re
import subprocess
import sys
import tempfile
import time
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
