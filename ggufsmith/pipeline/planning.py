"""From what a user asks for to the type of every tensor."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from ggufsmith.core.errors import InputError
from ggufsmith.core.gguf_format import alignment_of, padded
from ggufsmith.core.marks import REALLOCATED
from ggufsmith.core.model import Model, Type, Value
from ggufsmith.core.writer import file_size
from ggufsmith.defaults import Effort
from ggufsmith.quant.planning.allocation import Option, allocate
from ggufsmith.quant.planning.presets import PRESETS, Plan, Preset, plan_types
from ggufsmith.quant.planning.roles import FOR_TRAINED_WEIGHTS, candidate_types, is_native, is_quantizable
from ggufsmith.quant.planning.speed import time_limits, times_of
from ggufsmith.quant.tensors import with_types

_ORDINARY = [preset for preset in PRESETS.values() if (preset.stacks or preset.base) not in FOR_TRAINED_WEIGHTS]


@dataclass(frozen=True)
class Request:
    """One file. Without a preset, a limit or `fixed` types say what it holds."""

    preset: Preset | None
    size: int | None = None  # of the whole file
    bpw: float | None = None  # of the tensors
    fixed: Plan = field(default_factory=dict)
    pure: bool = False  # the preset's base type for every tensor
    overrides: dict[str, Value] = field(default_factory=dict)
    for_gpu: bool = False  # types are allocated without regard to their speed on a CPU

    @property
    def is_guided(self) -> bool:
        """Whether calibration could change its bytes."""
        return self.preset is None or self.preset.uses_calibration or self.has_limit or bool(self.fixed)

    @property
    def has_limit(self) -> bool:
        return self.size is not None or self.bpw is not None

    def is_allocated(self, effort: Effort) -> bool:
        """Whether its types are chosen by measured losses."""
        return self.has_limit or (effort.uses_gradients and self.is_guided and not (self.fixed or self.pure))


@dataclass(frozen=True)
class Design:
    preset: Preset  # the nearest one, if the types are no preset's
    plan: Plan
    keys: dict[str, Value]
    fallback: "Design | None" = None  # the preset's own types, if others were allocated in their place

    def applied_to(self, model: Model) -> Model:
        return with_types(model, self.plan, self.keys)


def design(
    model: Model,
    request: Request,
    keys: dict[str, Value],
    losses: Callable[[], dict[str, dict[Type, float]]] | None,
) -> Design:
    """`keys` describe the calibration, and are empty without one.

    With `losses`, the types are allocated: within the request's limit, or else within its preset's size.
    """
    preset = request.preset or PRESETS["Q8_0"]
    plan = plan_types(model, preset, bool(keys), request.pure, request.fixed) | request.fixed
    unchanged = not (request.pure or request.fixed) or plan == plan_types(model, preset, bool(keys))
    if losses is None and request.preset and unchanged:
        return Design(preset, plan, preset.keys | keys | request.overrides)

    marked = Design(preset, plan, preset.keys | keys | {REALLOCATED: True} | request.overrides)
    free = [name for name, t in model.tensors.items() if is_quantizable(name, t) and name not in request.fixed]
    free = [name for name in free if not is_native(model, name)]
    if losses is not None:
        plan |= _allocated(model, request, marked, free, losses)
    elif free and not request.preset:
        raise InputError(f"the recipe gives no type to {free[0]}: add a preset for the tensors that it leaves out")
    if request.has_limit or not request.preset:
        size = tensor_bytes(model, plan)
        preset = min(_ORDINARY, key=lambda p: abs(tensor_bytes(model, plan_types(model, p, True)) - size))
    fallback = design(model, request, keys, None) if losses and not request.has_limit else None
    return Design(preset, plan, marked.keys | preset.keys | request.overrides, fallback)


def check_limit(model: Model, request: Request) -> None:
    """Refuses one that no file can meet, before any loss is measured."""
    design(model, replace(request, for_gpu=True), {}, lambda: defaultdict(lambda: defaultdict(float)))


def tensor_bytes(model: Model, plan: Plan) -> int:
    return sum(_bytes(model, name, type) for name, type in plan.items())


def _bytes(model: Model, name: str, type: Type) -> int:
    return padded(replace(model.tensors[name], type=type).nbytes, alignment_of(model))


def _allocated(
    model: Model, request: Request, start: Design, free: list[str], losses: Callable[[], dict[str, dict[Type, float]]]
) -> Plan:
    header = file_size(start.applied_to(model)) - tensor_bytes(model, start.plan)
    if request.size is not None:
        limit = request.size
    elif request.bpw is not None:
        limit = header + int(request.bpw * model.parameters / 8)
    else:  # no larger than llama-quantize's file, whose header has none of our keys
        limit = file_size(with_types(model, start.plan, start.preset.keys))

    sizes = {name: {t: _bytes(model, name, t) for t in candidate_types(model.tensors[name])} for name in free}
    rest = header + tensor_bytes(model, {name: t for name, t in start.plan.items() if name not in sizes})
    smallest = rest + sum(min(row.values()) for row in sizes.values())
    if limit < smallest and request.has_limit:
        bpw = 8 * (smallest - header) / model.parameters
        raise InputError(f"{model.source}: the smallest possible file is {smallest} bytes ({bpw:.3f} bits per weight)")
    from ggufsmith.runtime.passes.costs import weights_met

    measured = losses()
    weights = weights_met(model)
    options = {
        name: [Option(size, measured[name][t], t, times_of(t, weights[name])) for t, size in row.items()]
        for name, row in sizes.items()
    }
    budget = max(limit, smallest) - rest
    if request.for_gpu:
        return allocate(options, budget)
    presets = _neighbours(model, limit - header) if request.has_limit else [start.plan]
    fixed = {name: type for name, type in start.plan.items() if name not in sizes}
    return allocate(options, budget, time_limits(presets, fixed, weights))


def _neighbours(model: Model, size: int) -> list[Plan]:
    """The presets just under and over this size of tensors."""
    plans = sorted((plan_types(model, preset, True) for preset in _ORDINARY), key=partial(tensor_bytes, model))
    over = bisect(plans, size, key=partial(tensor_bytes, model))
    return plans[max(0, over - 1) : over + 1]
