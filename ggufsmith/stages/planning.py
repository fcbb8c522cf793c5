"""From what a user asks for to the type of every tensor."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from decimal import Decimal

from ggufsmith.core.errors import InputError
from ggufsmith.core.gguf_format import alignment_of, padded
from ggufsmith.core.model import Model, Type, Value
from ggufsmith.core.writer import file_size
from ggufsmith.quant.allocation import Option, allocate
from ggufsmith.quant.presets import PRESETS, Plan, Preset, candidate_types, is_quantizable, plan_types
from ggufsmith.quant.tensors import with_types

REALLOCATED = "ggufsmith.reallocated"
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True)
class Request:
    """One file. Without a preset, a limit or `fixed` types say what it holds."""

    preset: Preset | None
    size: int | None = None  # of the whole file
    bpw: float | None = None  # of the tensors
    fixed: Plan = field(default_factory=dict)

    @property
    def has_limit(self) -> bool:
        return self.size is not None or self.bpw is not None


@dataclass(frozen=True)
class Design:
    preset: Preset  # the nearest one, if the types are no preset's
    plan: Plan
    keys: dict[str, Value]

    def applied_to(self, model: Model) -> Model:
        return with_types(model, self.plan, self.keys)


def parse_size(size: int | str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+) *([kmgt]i?)?b?", str(size).strip().lower())
    if not match:
        raise InputError(f"cannot read the size {size!r}: write it like 4.2GB, 700MiB or 123456")
    return int(Decimal(match[1]) * _UNITS[match[2] or ""])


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
    plan = plan_types(model, preset, imatrix=bool(keys))
    if losses is None and request.preset and plan | request.fixed == plan:
        return Design(preset, plan, preset.keys | keys)

    marked, plan = Design(preset, plan, preset.keys | keys | {REALLOCATED: True}), plan | request.fixed
    free = [name for name, t in model.tensors.items() if is_quantizable(name, t) and name not in request.fixed]
    if losses is not None:
        plan |= _allocated(model, request, replace(marked, plan=plan), free, losses)
    elif free and not request.preset:
        raise InputError(f"the recipe gives no type to {free[0]}: add a preset for the tensors that it leaves out")
    if request.has_limit or not request.preset:
        size = _tensor_bytes(model, plan)
        preset = min(PRESETS.values(), key=lambda p: abs(_tensor_bytes(model, plan_types(model, p, True)) - size))
    return Design(preset, plan, marked.keys | preset.keys)


def _tensor_bytes(model: Model, plan: Plan) -> int:
    return sum(_bytes(model, name, type) for name, type in plan.items())


def _bytes(model: Model, name: str, type: Type) -> int:
    return padded(replace(model.tensors[name], type=type).nbytes, alignment_of(model))


def _allocated(
    model: Model, request: Request, start: Design, free: list[str], losses: Callable[[], dict[str, dict[Type, float]]]
) -> Plan:
    header = file_size(start.applied_to(model)) - _tensor_bytes(model, start.plan)
    if request.size is not None:
        limit = request.size
    elif request.bpw is not None:
        limit = header + int(request.bpw * model.parameters / 8)
    else:  # no larger than llama-quantize's file, whose header has none of our keys
        limit = file_size(with_types(model, start.plan, start.preset.keys))

    sizes = {name: {t: _bytes(model, name, t) for t in candidate_types(model.tensors[name])} for name in free}
    rest = header + _tensor_bytes(model, {name: t for name, t in start.plan.items() if name not in sizes})
    smallest = rest + sum(min(row.values()) for row in sizes.values())
    if limit < smallest and request.has_limit:
        bpw = 8 * (smallest - header) / model.parameters
        raise InputError(f"{model.source}: the smallest possible file is {smallest} bytes ({bpw:.3f} bits per weight)")
    measured = losses()
    options = {name: [Option(size, measured[name][t], t) for t, size in row.items()] for name, row in sizes.items()}
    return allocate(options, max(limit, smallest) - rest)
