import importlib.metadata
import importlib.util
import platform
from dataclasses import dataclass

from ggufsmith import __version__
from ggufsmith.core._cpu import supported
from ggufsmith.core.cpu import build_name
from ggufsmith.core.memory import available_memory
from ggufsmith.core.threads import thread_count, use_threads
from ggufsmith.display import size_text
from ggufsmith.quant.formats.codec import SUPPORTED
from ggufsmith.quant.isa import kernels as encoders
from ggufsmith.runtime.backends.cpu.isa import kernels
from ggufsmith.runtime.backends.cpu.matrix import scheme_for
from ggufsmith.runtime.backends.operations import Precision

_EXTRAS = {"torch": "torch", "cluster": "distributed", "serve": "uvicorn"}
_WORDS = {1: "F32", 2: "int16", 4: "int8"}


@dataclass(frozen=True)
class Info:
    version: str
    platform: str
    threads: int
    memory: int  # available
    instruction_sets: list[str]  # that this processor runs
    runtime_kernels: str  # in use, having passed their self-test
    encoder_kernels: str
    products: dict[str, list[str]]  # the types that each kind of matrix kernel multiplies
    devices: list[str]
    extras: dict[str, str | None]  # the version of each one's main package

    def __str__(self) -> str:
        rows = {
            "ggufsmith": f"{self.version} on {self.platform}",
            "machine": f"{self.threads} threads, {size_text(self.memory)} of memory available",
            "instruction sets": ", ".join(self.instruction_sets),
            "kernels in use": f"{self.runtime_kernels} to run models, {self.encoder_kernels} to encode",
            **{f"{word} products": ", ".join(types) for word, types in self.products.items()},
            "devices": ", ".join(self.devices),
            "extras": ", ".join(f"{name} ({version or 'not installed'})" for name, version in self.extras.items()),
        }
        return "\n".join(f"{label:18}{text}" for label, text in rows.items())


def info(*, threads: int | None = None) -> Info:
    """The back ends and kernels that this machine would use."""
    extras = {
        name: importlib.metadata.version(p) if importlib.util.find_spec(p) else None for name, p in _EXTRAS.items()
    }
    products: dict[str, list[str]] = {}
    for type in sorted(SUPPORTED):
        products.setdefault(_WORDS[scheme_for(type, 256, Precision.EXACT).per_word], []).append(type.name)
    devices = ["cpu"]
    if extras["torch"]:
        torch = importlib.import_module("torch")
        devices += [
            *(f"cuda:{i}" for i in range(torch.cuda.device_count())),
            *(["mps"] if torch.mps.is_available() else []),
            "torch",
        ]
    with use_threads(threads):
        machine = f"{platform.system()} {platform.machine()}", thread_count(), available_memory(), supported()
    return Info(__version__, *machine, build_name(kernels), build_name(encoders), products, devices, extras)
