"""What a release will take, worked out before it starts. llama.cpp's own programs and transfers are not in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from ggufsmith.checks.reference import reference_memory
from ggufsmith.checks.suite import TWIN_TOKENS
from ggufsmith.core.memory import available_memory
from ggufsmith.core.model import Model, Type
from ggufsmith.core.vocabulary import TEMPLATE_KEY
from ggufsmith.defaults import Effort
from ggufsmith.display import size_text
from ggufsmith.pipeline.rates import Rates
from ggufsmith.quant.planning.presets import Preset
from ggufsmith.quant.planning.roles import is_native
from ggufsmith.runtime.backends import cpu
from ggufsmith.runtime.backends.choice import BACKEND
from ggufsmith.runtime.backends.operations import Precision
from ggufsmith.runtime.evaluation.kinds import GREEDY_TOKENS, KINDS_TOKENS
from ggufsmith.runtime.passes.costs import FISHER_PASSES, FISHER_TOKENS, Costs
from ggufsmith.runtime.passes.layers import PASS_TOKENS
from ggufsmith.tuning.embedding import STATE_TOKENS, is_tied
from ggufsmith.tuning.holdout import held_out_tokens
from ggufsmith.tuning.lessons import is_fine
from ggufsmith.tuning.own_text import ANSWER_TOKENS

_SHARE_OF_KERNEL = 0.85  # of a lone product's speed, that a whole pass reaches
_FACTORINGS = 3.3  # of each Hessian: to choose its damping, and to invert it
_BACKWARD = 5  # what the backward pass costs, in rough forward ones
_TYPES_TRIED = 20  # on 24 rows of each matrix, to allocate
_SMOKE_TOKENS = 150  # in all the answers
_SMOKE_PROMPTS = 300  # tokens
# Bytes that could be copied in the time that each takes.
_PER_LOGIT = 24
_PER_PACKED = 6  # a weight that is read and packed
_PER_CHECKED = 50  # a weight of a file that is written, hashed and compared with its source
_PER_FITTED = 60  # a weight that is tuned, apart from products and rounding
# Seconds on one thread, whatever the cores.
_PER_STEP = 1e-4  # a batch at a matrix
_PER_VOCABULARY_TOKEN = 3e-5  # in each file's checks
_TO_IMPORT_TRANSFORMERS = 7
_PER_REFERENCE_WEIGHT = 4e-9


@dataclass(frozen=True)
class Estimate:
    seconds: float
    memory: int  # on the host
    disk: int

    def __str__(self) -> str:
        unit, scale = next(
            (u, s) for u, s in (("hours", 3600), ("minutes", 60), ("seconds", 1)) if self.seconds > 2 * s or s == 1
        )
        space = f"{size_text(self.memory)} of memory and {size_text(self.disk)} of disk"
        return f"about {self.seconds / scale:.0f} {unit}, {space}"


@dataclass(frozen=True)
class Workload:
    """Files that are made and validated together."""

    model: Model
    files: Sequence[tuple[Preset, int]]  # with their sizes
    effort: Effort
    text_tokens: int  # of calibration
    own_tokens: int  # that the model is to write, beside those
    eval_tokens: int
    measures_kinds: bool
    has_reference: bool  # the source is a checkpoint that transformers might run

    def estimate(self, rates: Rates) -> Estimate:
        return Estimate(_Clock(self, rates).seconds(), self.memory(), self.disk())

    @cached_property
    def costs(self) -> Costs:
        return Costs.of(self.model)

    @property
    def tuned(self) -> list[Preset]:
        return [preset for preset, _ in self.files if preset.uses_calibration and self.effort.tunes]

    @property
    def tokens(self) -> int:
        return self.text_tokens + self.own_tokens * bool(self.tuned)

    @property
    def fisher_tokens(self) -> int:
        return min(self.tokens, FISHER_PASSES * FISHER_TOKENS) * (bool(self.tuned) and self.effort.uses_gradients)

    @property
    def runs_reference(self) -> bool:
        return self.has_reference and reference_memory(self.model) <= available_memory()

    def memory(self) -> int:
        costs = self.costs
        free = available_memory()
        tokens = min(max(self.tokens, self.eval_tokens + KINDS_TOKENS * self.measures_kinds), PASS_TOKENS)
        peaks = [costs.pass_memory(tokens, 1 + len(self.files))]
        if self.tuned:
            peaks.append(costs.tuning_memory(1) if self._spilled else self._tuning_memory)
            peaks.append(min(costs.generation_memory(self.own_tokens), free * 3 // 4))
            peaks.append(min(costs.gradient_memory(min(self.fisher_tokens, FISHER_TOKENS)), free))
        if self.measures_kinds:
            peaks.append(min(2 * self.model.parameters, free // 3) + costs.pass_memory(0, 1))
        if TEMPLATE_KEY in self.model.metadata:
            peaks += [size * 5 // 4 + costs.pass_memory(0, 0) for _, size in self.files if size < free]
        if self.runs_reference:
            peaks.append(reference_memory(self.model))
        return max(peaks) + (0 if BACKEND.get() is cpu else 300_000_000)

    def disk(self) -> int:
        costs = self.costs
        saved = 2 * 4 * (1 + len(self.tuned)) * self.tokens * (costs.width + costs.side_width) * bool(self.tuned)
        gradients = 4 * min(self.fisher_tokens, FISHER_TOKENS) * costs.width * costs.layers
        fisher = costs.fisher_bytes * bool(self.fisher_tokens)
        files = sum(size for _, size in self.files)
        return costs.imatrix_bytes + fisher + max(files + saved + self._spilled, gradients)

    @property
    def _activations(self) -> int:
        return self.costs.lockstep_activations(self.tokens, len(self.tuned))

    @property
    def _tuning_memory(self) -> int:
        return self.costs.tuning_memory(Rates.here().cores) + self._activations

    @cached_property
    def _spilled(self) -> int:
        return self._activations if self.tuned and self._tuning_memory > available_memory() else 0


class _Clock:
    """Seconds, step by step."""

    def __init__(self, work: Workload, rates: Rates) -> None:
        self._work = work
        self._costs = work.costs
        self._rates = rates
        self._product = cache(lambda *kind: rates.product(*kind) / _SHARE_OF_KERNEL)
        self._rough = self._product(Type.BF16, Precision.ROUGH)
        self._fine = self._product(Type.BF16)
        self._algebra = rates.algebra() / _SHARE_OF_KERNEL
        self._attention = rates.attention()
        self._activation = rates.activation()
        self._byte = rates.traffic()
        tensors = work.model.tensors
        self._encoded = sum(tensor.size for name, tensor in tensors.items() if not is_native(work.model, name))

    def seconds(self) -> float:
        work = self._work
        total = sum(self._checks(preset, size) for preset, size in work.files) + self._source_s_checks()
        total += sum(self._plain(preset) for preset, _ in work.files if preset not in work.tuned)
        if work.tuned:
            return total + self._own_text() + self._gradients() + self._lead() + sum(map(self._follow, work.tuned))
        return total + self._pass(self._rough, work.tokens * any(preset.uses_calibration for preset, _ in work.files))

    def _pass(self, rate: float, tokens: float) -> float:
        costs = self._costs
        each = costs.active_weights * rate + costs.activations_met * self._activation
        each += costs.layers * costs.width * self._attention
        each += costs.steps_for_each_token * _PER_STEP
        return tokens * each + -(-tokens // PASS_TOKENS) * costs.all_weights * _PER_PACKED * self._byte

    def _scored(self, rate: float, tokens: float) -> float:
        head = self._costs.head_weights
        logits = head * rate + head / self._costs.width * _PER_LOGIT * self._byte
        return self._pass(rate, tokens) + tokens / 2 * logits + bool(tokens) * head * _PER_PACKED * self._byte

    def _plain(self, preset: Preset) -> float:
        return self._encoded * (self._rates.plain(preset.base) + _PER_PACKED * self._byte)

    def _source_s_checks(self) -> float:
        work = self._work
        total = self._scored(self._fine, work.eval_tokens + KINDS_TOKENS * work.measures_kinds)
        total += self._scored(self._fine, work.eval_tokens * bool(work.tuned))
        total += self._scored(self._fine, min(TWIN_TOKENS, work.eval_tokens) * (len(work.tuned) < len(work.files)))
        total += work.measures_kinds * self._generation(self._fine, 24 * 2 * GREEDY_TOKENS, GREEDY_TOKENS)
        total += work.model.parameters * 4 * _PER_PACKED * self._byte  # its hash, and its logits
        if work.runs_reference:
            total += _TO_IMPORT_TRANSFORMERS + work.model.parameters * _PER_REFERENCE_WEIGHT
        return total

    def _checks(self, preset: Preset, size: int) -> float:
        work = self._work
        rate = self._product(preset.base)
        twin_tokens = work.eval_tokens if preset in work.tuned else min(TWIN_TOKENS, work.eval_tokens)
        total = self._scored(rate, work.eval_tokens + KINDS_TOKENS * work.measures_kinds)
        total += self._scored(rate, twin_tokens) + self._plain(preset) * -(-twin_tokens // PASS_TOKENS)
        total += work.model.parameters * _PER_CHECKED * self._byte
        if TEMPLATE_KEY in work.model.metadata:
            total += _SMOKE_TOKENS * self._one_token(size) + self._pass(rate, _SMOKE_PROMPTS)
        return total + self._costs.vocabulary * _PER_VOCABULARY_TOKEN

    def _one_token(self, size: int) -> float:
        """Of a file of this size. Our kernels wait for memory, and torch for Python too."""
        costs = self._costs
        if BACKEND.get() is cpu:
            return size * costs.active_weights / costs.all_weights * self._byte / 3
        return costs.active_weights * self._activation / 8 + 15 * costs.layers * _PER_STEP

    def _generation(self, rate: float, tokens: int, steps: int) -> float:
        costs = self._costs
        each = costs.head_weights * self._fine + (costs.layers + 2) * _PER_STEP
        return self._pass(rate, tokens) + tokens * each + steps * (costs.all_weights + costs.head_weights) * self._byte

    def _own_text(self) -> float:
        return self._generation(self._rough, self._work.own_tokens, ANSWER_TOKENS * bool(self._work.own_tokens))

    def _gradients(self) -> float:
        costs = self._costs
        if not (tokens := self._work.fisher_tokens):
            return 0
        total = _BACKWARD * self._pass(self._rough, tokens) + 3 * tokens * costs.head_weights * self._fine
        total += min(tokens, FISHER_TOKENS) * costs.active_squares / 2 * self._rough
        sampled = 24 * _TYPES_TRIED * costs.sampled_columns * self._rates.tuned(Type.IQ3_S, 9)
        return total + sampled + costs.sampled_share * costs.cubes / 3 * self._algebra

    def _lead(self) -> float:
        """The source's part in tuning."""
        work = self._work
        total = self._pass(self._fine, work.tokens) + 2 * self._scored(self._fine, held_out_tokens(work.tokens))
        total += self._pass(self._rough, min(STATE_TOKENS, work.tokens) * is_tied(work.model))
        return total + any(is_fine(preset.base) for preset in work.tuned) * self._hessians(shared=True)

    def _follow(self, preset: Preset) -> float:
        work = self._work
        costs = self._costs
        rate = self._product(preset.base)
        total = self._pass(rate, work.tokens) + self._hessians(shared=False)
        total += (not is_fine(preset.base)) * self._hessians(shared=True)
        if work.tokens / costs.sparsity >= (costs.width if costs.sparsity > 1 else costs.widest_input):
            total += work.tokens * (costs.crosses * self._rough + 2 * costs.activations_met * self._activation)
            total += costs.solves * self._algebra
        total += costs.updates * self._algebra * (1 + work.effort.uses_gradients)
        total += self._encoded * (
            self._rates.tuned(preset.base, work.effort.scale_candidates) + _PER_FITTED * self._byte
        )
        return total + 2 * self._scored(rate, held_out_tokens(work.tokens)) + self._plain(preset)

    def _hessians(self, shared: bool) -> float:
        costs = self._costs
        squares = costs.shared_squares if shared else costs.active_squares - costs.shared_squares
        cubes = costs.shared_cubes if shared else costs.cubes - costs.shared_cubes
        return self._work.tokens * squares / 2 * self._rough + _FACTORINGS * cubes / 6 * self._algebra
