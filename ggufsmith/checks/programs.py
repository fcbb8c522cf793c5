"""Finds llama.cpp's programs, and runs them."""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ggufsmith.core.errors import InputError
from ggufsmith.core.files import StrPath
from ggufsmith.core.threads import thread_count

Ask = Callable[[str, object], Any]  # posts JSON to one of the server's paths

_NAMES = ("llama-perplexity", "llama-server")
_SECONDS = 3600  # for any one step, of any model
_ATTEMPTS = 20


class Refused(Exception):
    """A program stopped on the file. The message is its own."""


@dataclass(frozen=True)
class Programs:
    perplexity: str
    server: str

    @staticmethod
    def find(folder: StrPath | None) -> "Programs | None":
        """In a folder, which must have them, or else on the PATH. The folder may be that of a clone or a build."""
        places = None if folder is None else os.pathsep.join(str(Path(folder, sub)) for sub in ("", "bin", "build/bin"))
        found = {name: shutil.which(name, path=places) for name in _NAMES}
        if not (missing := [name for name, path in found.items() if path is None]):
            return Programs(*map(str, found.values()))
        if folder is not None:
            raise InputError(f"{folder}: has no {missing[0]}")
        return None

    def score(self, file: Path, *options: object) -> float:
        """Perplexity. The program may exit before its log thread has printed that, and is then run again."""
        for _ in range(_ATTEMPTS):
            try:
                done = subprocess.run(
                    _command(self.perplexity, file, *options), capture_output=True, env=_environment(), timeout=_SECONDS
                )
            except subprocess.TimeoutExpired:
                raise Refused("it did not finish") from None
            log = (done.stdout + done.stderr).decode(errors="replace")
            if done.returncode:
                raise Refused(_cause(log, file))
            if found := re.search(r"PPL = ([\d.]+)", log):
                return float(found[1])
        raise Refused("it gave no perplexity")

    @contextmanager
    def serving(self, file: Path, *options: object) -> Iterator[Ask]:
        """On loopback, and behind a key, since other users of the machine could reach it there."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
            key = secrets.token_hex()
        command = _command(self.server, file, "--host", "127.0.0.1", "--port", port, "-np", 1, *options)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def ask(path: str, body: object) -> Any:
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Authorization": f"Bearer {key}"})
            with opener.open(request, timeout=_SECONDS) as answer:
                return json.load(answer)

        environment = _environment() | {"LLAMA_API_KEY": key}
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment) as server,
        ):
            try:
                _wait_until_ready(server, ask)
                yield ask
            except urllib.error.HTTPError as error:
                raise Refused(_cause(error.read().decode(errors="replace"), file)) from error
            except OSError as error:
                log.seek(0)
                raise Refused(_cause(log.read().decode(errors="replace"), file)) from error
            finally:
                server.kill()


def _wait_until_ready(server: "subprocess.Popen[bytes]", ask: Ask) -> None:
    deadline = time.monotonic() + _SECONDS
    while True:
        try:
            ask("/health", None)
            return
        except OSError as error:
            if server.poll() is not None or time.monotonic() > deadline:
                raise ConnectionError from error
            time.sleep(0.02)


def _command(program: str, file: Path, *options: object) -> list[str]:
    return [program, *map(str, ("-m", file.absolute(), "-t", thread_count(), "--no-warmup", *options))]


def _environment() -> dict[str, str]:
    """Without the variables that would give the programs other options."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}


def _cause(log: str, file: Path) -> str:
    """The first line that speaks of an error. It goes into a report, so it keeps no path."""
    lines = [line for line in log.splitlines() if line.strip()] or ["it stopped without a word"]
    line = next((line for line in lines if re.search(r"(?i)error|failed|abort|assert", line)), lines[-1])
    line = line.replace(str(file.absolute()), file.name)
    return " ".join(re.sub(r"^[\d.]+ [A-Z] |(?<![\w<])(?:[A-Za-z]:)?[/\\]\S*[/\\]", "", line).split())[:200]
