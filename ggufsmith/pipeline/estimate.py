"""What a release will take, worked out before it starts."""

import time
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ggufsmith.core.memory import available_memory
from ggufsmith.core.model import Model, Tensor
from ggufsmith.core.threads import thread_count, usable_cores
from ggufsmith.core.writer import file_size
from ggufsmith.defaults import EFFORTS
from ggufsmith.display import size_text
from ggufsmith.quant.planning.presets import Preset, plan_types
from ggufsmith.quant.planning.roles import NEED_CALIBRATION, is_native
from ggufsmith.quant.tensors import with_types
from ggufsmith.runtime.backends.cpu.matrix import TOKEN_BLOCK, pack
from ggufsmith.runtime.passes.costs import FISHER_PASSES, FISHER_TOKENS, Costs
from ggufsmith.runtime.passes.layers import PASS_TOKENS
from ggufsmith.tuning.own_text import ANSWER_TOKENS

# What one weight costs to encode and check, in the time of one multiply-add.
_PER_WEIGHT = 500
_PER_TUNED_WEIGHT = 6000
_PER_READ = 30  # for one step of generation
_LATTICE_FACTOR = 3
_FACTORINGS = 2.5  # of each Hessian, to choose its damping
_SHARE_OF_KERNEL = 0.8  # of a lone product's speed, that a whole pass reaches
_BACKWARD = 5  # what the backward pass costs, in forward ones


@dataclass(frozen=True)
class Estimate:
    seconds: float  # on the CPU
    memory: int
    disk: int

    def __str__(self) -> str:
        unit, scale = next(
            (u, s) for u, s in (("hours", 3600), ("minutes", 60), ("seconds", 1)) if self.seconds > 2 * s or s == 1
        )
        space = f"{size_text(self.memory)} of memory and {size_text(self.disk)} of disk"
        return f"about {self.seconds / scale:.0f} {unit} on the CPU, {space}"


def estimate_release(
    model: Model, presets: Collection[Preset], effort: str, tokens: int, own_tokens: int, eval_tokens: int
) -> Estimate:
    """The model is to write `own_tokens`, beside the `tokens` of calibration text that there are."""
    costs = Costs.of(model)
    guided = sum(preset.uses_calibration for preset in presets)
    tuned = guided if EFFORTS[effort].tunes else 0
    uses_gradients = bool(tuned) and EFFORTS[effort].uses_gradients
    cores = min(thread_count(), usable_cores())
    calibrated = costs.active_weights + costs.predictor_weights

    own_tokens *= bool(tuned)
    tokens += own_tokens

    work = tokens * (calibrated * (bool(guided) + 1.1 * tuned) + 0.95 * tuned * costs.active_squares)
    work += eval_tokens * (costs.active_weights + costs.head_weights / 2) * (1 + 0.8 * len(presets))
    work += tuned * _FACTORINGS * costs.cubes
    if own_tokens:
        work += own_tokens * (costs.active_weights + costs.head_weights) + ANSWER_TOKENS * _PER_READ * costs.all_weights
    if uses_gradients:
        differentiated = min(tokens, FISHER_PASSES * FISHER_TOKENS)
        work += _BACKWARD * differentiated * (calibrated + costs.head_weights * (2 if costs.predictor_weights else 1))
    encoded = sum(tensor.size for name, tensor in model.tensors.items() if not is_native(model, name))
    for preset in presets:
        per_weight = _PER_TUNED_WEIGHT * (1 + uses_gradients) if tuned and preset.uses_calibration else _PER_WEIGHT
        work += encoded * per_weight * (_LATTICE_FACTOR if preset.base in NEED_CALIBRATION else 1)

    memory = costs.pass_memory(min(max(tokens, eval_tokens), PASS_TOKENS), 1 + len(presets))
    disk = sum(file_size(with_types(model, plan_types(model, preset, True), preset.keys)) for preset in presets)
    if tuned:
        activations = (1 + tuned) * costs.activations(tokens)
        fixed = costs.tuning_memory(min(tuned, cores))
        spills = fixed + activations > available_memory()
        memory = max(memory, costs.tuning_memory(1) if spills else fixed + activations)
        disk += 2 * (1 + tuned) * 4 * tokens * costs.width + (activations if spills else 0)
    if uses_gradients:
        disk += 4 * min(tokens, FISHER_TOKENS) * costs.width * costs.layers
    return Estimate(work / (_product_rate() * _SHARE_OF_KERNEL * cores), memory, disk)


def _product_rate() -> float:
    """Multiply-adds a second, on one core."""
    matrix = pack(Tensor.from_floats(np.ones((512, 1024), np.float32)), exact=False)
    x = np.ones((TOKEN_BLOCK, 1024), np.float32)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        matrix(x)
        times.append(time.perf_counter() - start)
    return x.size * matrix.rows / min(times)
