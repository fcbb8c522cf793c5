from dataclasses import dataclass
from pathlib import Path

from ggufsmith.checks.check import Check
from ggufsmith.checks.verifier import Verifier
from ggufsmith.core.files import StrPath
from ggufsmith.core.shards import read_model
from ggufsmith.core.threads import use_threads
from ggufsmith.display import printable, table
from ggufsmith.source import open_source


@dataclass(frozen=True)
class Verification:
    passed: bool
    checks: list[Check]
    differences: list[str]  # from the source, which no GGUF file could avoid

    def __str__(self) -> str:
        rows = [(check.name, check.status, check.detail) for check in self.checks]
        return "\n".join(
            [table(("Check", "Result", "Detail"), rows), *(printable(f"Note: {d}.") for d in self.differences)]
        )


def verify(
    file: StrPath, source: StrPath | None = None, *, adapter_base: StrPath | None = None, threads: int | None = None
) -> Verification:
    """Would llama.cpp load this file and, given its `source`, is it the same model?"""
    with use_threads(threads):
        model = read_model(Path(file))
        verifier = Verifier(None if source is None else open_source(source, adapter_base))
        checks = verifier.check(model)
    return Verification(all(check.status != "failed" for check in checks), checks, verifier.differences)
