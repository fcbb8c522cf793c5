from dataclasses import dataclass

from ggufsmith.checks.chat import Conversation
from ggufsmith.checks.check import Check
from ggufsmith.checks.llama_cpp import check_in_llama_cpp
from ggufsmith.checks.programs import Programs
from ggufsmith.checks.quality import checked_bound
from ggufsmith.checks.suite import TWIN_TOKENS, Suite
from ggufsmith.checks.verifier import check_alone
from ggufsmith.core.files import StrPath
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.predictors import has_predictors
from ggufsmith.core.threads import use_threads
from ggufsmith.data import CALIBRATION_TEXT, EVALUATION_TEXT
from ggufsmith.defaults import CONTEXT
from ggufsmith.display import printable, table
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.quant.rounding.tolerance import nominal_error
from ggufsmith.runtime.passes.imatrix import collect_imatrix
from ggufsmith.source import (
    AnyModel,
    Source,
    chunks_for,
    evaluation_chunks,
    open_gguf,
    open_source,
    weights_of,
)


@dataclass(frozen=True)
class Verification:
    passed: bool
    checks: list[Check]
    differences: list[str]  # from the source, which no GGUF file could avoid or which the user asked for

    def __str__(self) -> str:
        rows = [(check.name, check.status, check.detail) for check in self.checks]
        return "\n".join(
            [table(("Check", "Result", "Detail"), rows), *(printable(f"Note: {d}.") for d in self.differences)]
        )


def verify(
    file: StrPath,
    source: AnyModel | None = None,
    *,
    max_kld: float | None = None,
    llama_cpp: StrPath | None = None,
    adapter_base: StrPath | None = None,
    threads: int | None = None,
) -> Verification:
    """Would llama.cpp load this file and, given its `source`, is it the same model?

    `llama_cpp` is a folder of its programs, to run the file in them too. They are also looked for on the PATH.
    """
    programs = Programs.find(llama_cpp)
    max_kld = checked_bound(max_kld)
    differences = list[str]()
    with use_threads(threads):
        model = open_gguf(file)
        if source is None:
            checks = _alone(model, programs)
        else:
            findings = _suite(open_source(source, adapter_base, has_predictors(model)), programs, max_kld).run([model])
            checks = findings.verdicts[0].checks
            differences = findings.differences
    return Verification(all(check.status != "failed" for check in checks), checks, differences)


def _alone(file: Model, programs: Programs | None) -> list[Check]:
    checks = check_alone(file)
    if all(check.status == "passed" for check in checks[:2]):
        coarsest = max(nominal_error(tensor.type) for tensor in file.tensors.values())  # stands in for its loss
        checks.append(check_in_llama_cpp(programs, file, Conversation.stored_in(file), coarsest))
    return checks


def _suite(source: Source, programs: Programs | None, max_kld: float | None) -> Suite:
    """On a few chunks of each bundled text."""
    base = weights_of(source)

    def chunks() -> Ints:
        ids = evaluation_chunks(base, EVALUATION_TEXT, None, TWIN_TOKENS // 16)
        return ids[: max(3, TWIN_TOKENS // ids.shape[1])]

    def imatrix() -> Imatrix:
        ids = chunks_for(base, CALIBRATION_TEXT, None, None, budget=4 * CONTEXT)
        return collect_imatrix(base, ids, Imatrix({}, [], 0, ids.shape[1]), lambda imatrix: None)

    return Suite(source, chunks, imatrix, programs, max_kld)
