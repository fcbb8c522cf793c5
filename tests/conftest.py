import functools
import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

import checkpoints
import ggufsmith
from ggufsmith.checks.reference import Unavailable
from ggufsmith.core.reader import read_gguf
from ggufsmith.core.writer import write_gguf
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.runtime.backends.cpu import matrix
from ggufsmith.runtime.backends.operations import Precision
from hub import Hub
from instruction_sets import isa  # noqa: F401
from vocabularies import TEMPLATE, VOCAB


@pytest.fixture(scope="session")
def programs():
    """The folder of llama.cpp's programs, from LLAMA_CPP_BIN or the PATH."""
    if not (found := shutil.which("llama-perplexity", path=os.environ.get("LLAMA_CPP_BIN"))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("llama.cpp's programs are not installed")
    return Path(found).parent


@pytest.fixture
def without_torch(monkeypatch):
    def unavailable(*arguments):
        raise Unavailable("it needs the torch extra")

    monkeypatch.setattr("ggufsmith.checks.verifier.run_source", unavailable)


@pytest.fixture
def fine_products(monkeypatch):
    """No product is rounded to 8 bits, so that statistics can be compared closely."""
    scheme_for = matrix.scheme_for
    monkeypatch.setattr(matrix, "scheme_for", lambda type, n, wanted: scheme_for(type, n, min(wanted, Precision.FINE)))


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "home") as hub:
        yield hub
        hub.shutdown()


@pytest.fixture(scope="session")
def llama_cpp(programs):
    """Runs one of llama.cpp's programs, and returns its output."""

    def run(program, *arguments, ending=""):
        """The programs may exit before their log thread has printed its `ending`, and are then run again."""
        command = [shutil.which(f"llama-{program}", path=programs), *map(str, arguments)]
        for _ in range(50):
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
            assert done.returncode == 0, done.stderr[-2000:]
            if ending in done.stdout + done.stderr:
                break
        return done.stdout + done.stderr

    return run


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a seeded checkpoint, by its name in `checkpoints.MODELS`. Copy it to change it."""
    return functools.cache(lambda name: checkpoints.build(name, tmp_path_factory.mktemp("models") / name))


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda name: shutil.copytree(checkpoint(name), tmp_path / name)


@pytest.fixture(scope="session")
def converted(checkpoint):
    """A checkpoint's F32 GGUF file."""
    return functools.cache(
        lambda name: ggufsmith.convert(checkpoint(name), checkpoint(name).with_suffix(".gguf"), "F32").path
    )


@pytest.fixture(scope="session")
def chat_model(converted, tmp_path_factory):
    """With a template, and with tokens for infill."""
    model, path = read_gguf(converted("llama")), tmp_path_factory.mktemp("chat") / "chatty.gguf"
    roles = {f"tokenizer.ggml.fim_{role}_token_id": VOCAB + i for i, role in enumerate(("pre", "suf", "mid"))}
    roles |= {"tokenizer.ggml.fim_rep_token_id": 1, "tokenizer.ggml.fim_sep_token_id": 2}
    write_gguf(replace(model, metadata={**model.metadata, **roles, "tokenizer.chat_template": TEMPLATE}), path)
    return path


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(CALIBRATION_TEXT.read_text("utf-8")[:4000], "utf-8")
    return path
