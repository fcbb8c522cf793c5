"""Every check, on files that share a source."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ggufsmith.checks.chat import Conversation
from ggufsmith.checks.check import Check
from ggufsmith.checks.keys import user_keys, with_keys_of
from ggufsmith.checks.llama_cpp import check_in_llama_cpp
from ggufsmith.checks.programs import Programs
from ggufsmith.checks.quality import check_quality, is_guided, twin_of
from ggufsmith.checks.smoke import Answer, SmokeTest
from ggufsmith.checks.verifier import Verifier
from ggufsmith.core.errors import InputError
from ggufsmith.core.marks import EFFORT_KEY, REALLOCATED
from ggufsmith.core.model import Ints, Model
from ggufsmith.core.progress import progress
from ggufsmith.quant.planning.presets import Preset, plan_types
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.quant.tensors import with_types
from ggufsmith.runtime.architectures import can_run, gives_logits, network_for
from ggufsmith.runtime.evaluation.agreement import Agreement
from ggufsmith.runtime.evaluation.comparison import Compared, compare
from ggufsmith.runtime.evaluation.metrics import Evaluation
from ggufsmith.runtime.evaluation.pooling import is_reranker
from ggufsmith.source import Source, weights_of

TWIN_TOKENS = 2048  # from the start of the text


@dataclass
class Verdict:
    checks: list[Check]
    quality: Evaluation | Agreement | None = None
    answers: list[Answer] = field(default_factory=list)
    baseline: float | None = None  # the loss of its preset at the fast effort, if the file is at another

    @property
    def passed(self) -> bool:
        return all(check.status != "failed" for check in self.checks)


@dataclass(frozen=True)
class Findings:
    verdicts: list[Verdict]
    source: Evaluation | None  # its own scores
    differences: list[str]  # from the source, which no GGUF file could avoid or which the user asked for


@dataclass(frozen=True)
class Suite:
    source: Source
    chunks: Callable[[], Ints]  # of evaluation text
    imatrix: Callable[[], Imatrix | None]  # for the twin of a file that had one
    programs: Programs | None
    max_kld: float | None = None
    smoke: bool = False
    kinds: bool = False  # measure each kind of bundled text too

    def run(self, files: Sequence[Model], presets: Mapping[str, Preset | None] | None = None) -> Findings:
        """The files have the same keys from the user, if any. With their `presets`, by name, they get baselines."""
        base = weights_of(self.source)
        verifier = Verifier(self.source)
        verdicts = list[Verdict]()
        runnable = list[tuple[Model, Verdict]]()
        smoke = SmokeTest(base)
        with progress("verify", len(files)) as advance:
            for file in files:
                verdicts.append(verdict := Verdict(verifier.check(file)))
                if all(check.status == "passed" for check in verdict.checks[:2]) and _is_comparable(file, base):
                    runnable.append((file, verdict))
                    if self.smoke:
                        check, verdict.answers = smoke.run(file)
                        verdict.checks.append(check)
                advance(1)
        if not (runnable or self.smoke):
            return Findings(verdicts, None, verifier.differences)

        changed = user_keys(runnable[0][0], base) if runnable else []
        own = self._measure(with_keys_of(base, runnable[0][0], changed) if changed else base, runnable, presets)
        for file, verdict in runnable:
            assert verdict.quality is not None
            conversation = Conversation.of(self.source, file, changed)
            verdict.checks.append(check_in_llama_cpp(self.programs, file, conversation, verdict.quality.loss))
        return Findings(verdicts, own, verifier.differences)

    def _measure(
        self, base: Model, runnable: list[tuple[Model, Verdict]], presets: Mapping[str, Preset | None] | None
    ) -> Evaluation | None:
        """Files, baselines and twins run in turn, so that memory holds the output matrices of only one set."""
        chunks = self.chunks()
        files = [file for file, _ in runnable]
        pairs = self.source.pair_encoder
        own, results = compare(base, files, chunks, pairs, self.kinds)
        imatrix = self.imatrix() if any(map(is_guided, files)) else None

        def scored(models: Mapping[int, Model], text: Ints) -> dict[int, Compared]:
            found = compare(base, list(models.values()), text, pairs)[1] if models else []
            return dict(zip(models, found, strict=True))

        twins = {i: twin_of(file, base, imatrix if is_guided(file) else None) for i, file in enumerate(files)}
        plain = {i: twins[i] for i, file in enumerate(files) if presets and file.get(EFFORT_KEY, str, "fast") != "fast"}
        for i in plain:
            if presets and (preset := presets[files[i].source]) and REALLOCATED in files[i].metadata:
                plain[i] = with_types(base, plan_types(base, preset, True), {}, imatrix)
        baselines = scored(plain, chunks)
        few = chunks[: max(1, TWIN_TOKENS // chunks.shape[1])]
        judged = baselines | scored({i: twin for i, twin in twins.items() if plain.get(i) is not twin}, few)
        for i, ((_, verdict), result) in enumerate(zip(runnable, results, strict=True)):
            verdict.quality = result.quality
            verdict.baseline = baselines[i].quality.loss if i in plain else None
            verdict.checks.append(check_quality(result, judged[i], self.max_kld))
        return own


def _is_comparable(file: Model, base: Model) -> bool:
    """If it is not, another check has said why."""
    if file.architecture != base.architecture or not can_run(file):
        return False
    try:
        ours, theirs = ((network_for(m).tokens.weight.shape, gives_logits(m), is_reranker(m)) for m in (file, base))
    except InputError:
        return False
    return ours == theirs
