"""For tests of releases: a tiny model, the command line against the stand-in hub, and what must always hold."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

OLD = Path(__file__).parent / "releases" / "made-by-0.3.0"
QUICK = {"chunks": 4, "eval_chunks": 2, "context": 64}
FLAGS = ["--chunks", "4", "--eval-chunks", "2", "-c", "64"]

# The program without torch. It says what it tunes, and dies on entering the function that KILL_IN names.
_PROGRAM = """
import os, pkgutil, signal, sys
sys.modules.update(torch=None, transformers=None)
from ggufsmith.cli import main
from ggufsmith.pipeline.job import Job
tune = Job._tune
Job._tune = lambda job, files, *rest: print("TUNED", *files, file=sys.stderr) or tune(job, files, *rest)
if target := os.environ.get("KILL_IN"):
    owner, name = target.rsplit(".", 1)
    setattr(pkgutil.resolve_name(owner), name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
main()
"""


class Publisher:
    def __init__(self, hub):
        self.hub, self.tuned = hub, []
        self.patches = ""  # code that runs first

    def run(self, *arguments, status=0, kill_in=None, home=None):
        """Gives what it printed."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= self.hub.environment | {"NO_PROXY": "127.0.0.1,localhost", "KILL_IN": kill_in or ""}
        environment |= {"HF_HOME": str(home)} if home else {}
        command = [sys.executable, "-c", self.patches + _PROGRAM, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
        assert (done.returncode, "Traceback" in done.stderr) == (-9 if kill_in else status, False), done.stderr
        for line in re.findall(r"TUNED (.*)", done.stderr):
            self.tuned += [name.removesuffix(".gguf").rpartition("-")[2] for name in line.split()]
        return done.stdout + done.stderr


def tiny(folder):
    return shutil.copytree(OLD / "tiny", folder)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def assert_consistent(files, others=()):
    """The card, the report and the checksums all name exactly these files."""
    links = {link for link in re.findall(r"\]\(([^)]+)\)", files["README.md"].decode()) if "://" not in link}
    assert links | {"README.md", *others} == files.keys()
    sums = dict(line.split("  ")[::-1] for line in files["SHA256SUMS"].decode().splitlines())
    assert sums == {name: hashlib.sha256(files[name]).hexdigest() for name in sums}
    reported = {name for file in json.loads(files["report.json"])["files"] if file["passed"] for name in file["sha256"]}
    assert reported == {name for name in sums if name.endswith(".gguf")} == {n for n in links if n.endswith(".gguf")}
