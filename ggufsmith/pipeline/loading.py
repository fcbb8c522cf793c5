"""A model, loaded to generate."""

import time

from ggufsmith.core.files import StrPath
from ggufsmith.pipeline.machine import use_machine
from ggufsmith.runtime.generation.generator import Generator
from ggufsmith.source import AnyModel, open_source, weights_of


def load(
    model: AnyModel, context: int | None, adapter_base: StrPath | None, device: str, threads: int | None
) -> Generator:
    started = time.perf_counter()
    with use_machine(threads, device):
        return Generator(weights_of(open_source(model, adapter_base)), context, started)
