"""Which type each tensor gets under each preset: the same choices as llama-quantize."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

from gguf import LlamaFileType

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model, Type, Value, layer_of
from ggufsmith.quant.formats.codec import FLOAT_TYPES
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.planning.roles import fits, fitting_type, is_native, is_quantizable, role_of

Plan = dict[str, Type]


@dataclass(frozen=True)
class Place:
    """What the rules may ask about a tensor's place in its model."""

    layer: int  # as llama-quantize counts: often the place among tensors of the same role
    layers: int
    grouped: bool  # four or more heads share each KV head
    experts: int
    imatrix: bool

    @property
    def early(self) -> bool:
        return self.layer < self.layers // 8

    @property
    def middle(self) -> bool:
        return not self.early and self.layer < 7 * self.layers // 8

    @property
    def more_bits(self) -> bool:
        """The first and last eighth of the layers, and every third one between."""
        return not self.middle or (self.layer - self.layers // 8) % 3 == 2


Rule = Callable[[Place], Type | None] | Type | None  # None keeps the base type


def _when(condition: Callable[[Place], bool], type: Rule, otherwise: Rule = None) -> Rule:
    return lambda place: _apply(type if condition(place) else otherwise, place)


def _apply(rule: Rule, place: Place) -> Type | None:
    return rule(place) if callable(rule) else rule


@dataclass(frozen=True)
class Preset:
    name: str
    base: Type
    attn_v: Rule = None
    attn_output: Rule = None
    ffn_down: Rule = None
    attn_qk: Rule = None
    ffn_gate_up: Rule = None
    embedding: Type | None = None  # if it does not also give the logits
    output: Type = Type.Q6_K
    stacks: Type | None = None  # for tensors of three dimensions, in place of every rule
    widens: str | None = None  # the preset that this one is, but for its embedding and output in Q8_0

    @property
    def uses_calibration(self) -> bool:
        return (self.stacks or self.base) not in (Type.Q8_0, *FLOAT_TYPES)

    @property
    def is_tiny(self) -> bool:
        """The IQ1 and IQ2 presets, which have no rules for Falcon or 70B models."""
        return self.name.startswith(("IQ1", "IQ2"))

    @property
    def keys(self) -> dict[str, Value]:
        name = "ALL_F32" if self.base == Type.F32 else f"MOSTLY_{self.widens or self.name}"
        return {"general.file_type": int(LlamaFileType[name])}


def _tiny(name: str, base: Type, wider: Type, attn_output: Type | None) -> Preset:
    attn_v = _when(lambda p: p.grouped or p.experts >= 4, Type.Q4_K, wider)
    attn = _when(lambda p: p.experts == 8, Type.Q5_K, attn_output)
    return Preset(name, base, attn_v, attn, _when(lambda p: p.early, wider), embedding=wider, output=Type.Q5_K)


_MORE_BITS = _when(lambda p: p.more_bits, Type.Q6_K)
_GROUPED_V = _when(lambda p: p.grouped, Type.Q4_K)
_IQ4_V = _when(lambda p: p.grouped, Type.Q5_K)
_IQ4_DOWN = _when(lambda p: p.early and not p.imatrix, Type.Q5_K)

# fmt: off
PRESETS = {preset.name: preset for preset in (
    _tiny("IQ1_S", Type.IQ1_S, Type.Q2_K, Type.IQ2_XXS),
    _tiny("IQ1_M", Type.IQ1_M, Type.Q2_K, Type.IQ2_XXS),
    _tiny("IQ2_XXS", Type.IQ2_XXS, Type.Q2_K, None),
    _tiny("IQ2_XS", Type.IQ2_XS, Type.Q2_K, None),
    _tiny("IQ2_S", Type.IQ2_XS, Type.IQ3_S, Type.IQ3_S),
    _tiny("IQ2_M", Type.IQ2_S, Type.IQ3_S, Type.IQ3_S),
    Preset("Q2_K", Type.Q2_K, _when(lambda p: p.grouped, Type.Q4_K, Type.Q3_K), Type.Q3_K, Type.Q3_K),
    Preset("Q2_K_S", Type.Q2_K, _GROUPED_V, None, _when(lambda p: p.early, Type.Q4_K)),
    Preset("IQ3_XXS", Type.IQ3_XXS, _when(lambda p: p.grouped, Type.Q4_K, _when(lambda p: not p.imatrix, Type.IQ3_S)),
           Type.IQ3_S, _when(lambda p: not p.imatrix, _when(lambda p: p.early, Type.Q4_K, Type.Q3_K)),
           attn_qk=Type.IQ2_S, embedding=Type.IQ3_S, output=Type.Q5_K),
    Preset("IQ3_XS", Type.IQ3_S, _GROUPED_V, attn_qk=Type.IQ3_XXS, ffn_gate_up=_when(lambda p: p.middle, Type.IQ3_XXS)),
    Preset("IQ3_S", Type.IQ3_S, _GROUPED_V),
    Preset("IQ3_M", Type.IQ3_S, Type.Q4_K, Type.Q4_K,
           _when(lambda p: p.early or (p.experts == 8 and p.more_bits), Type.Q4_K)),
    Preset("Q3_K_S", Type.Q3_K),
    Preset("Q3_K_M", Type.Q3_K, _when(lambda p: p.layer < 2, Type.Q5_K, Type.Q4_K), Type.Q4_K,
           _when(lambda p: p.layer < p.layers // 16, Type.Q5_K, Type.Q4_K)),
    Preset("Q3_K_L", Type.Q3_K, Type.Q5_K, Type.Q5_K, Type.Q5_K),
    Preset("IQ4_XS", Type.IQ4_XS, _IQ4_V, None, _IQ4_DOWN),
    Preset("IQ4_NL", Type.IQ4_NL, _IQ4_V, None, _IQ4_DOWN),
    Preset("Q4_0", Type.Q4_0, ffn_down=_when(lambda p: p.early and p.imatrix, Type.Q4_1)),
    Preset("Q4_1", Type.Q4_1),
    Preset("Q4_K_S", Type.Q4_K, _when(lambda p: p.layer < 4, Type.Q5_K), None, _when(lambda p: p.early, Type.Q5_K)),
    Preset("Q4_K_M", Type.Q4_K, _MORE_BITS, None, _MORE_BITS),
    Preset("Q5_0", Type.Q5_0, ffn_down=_when(lambda p: p.early and p.imatrix, Type.Q5_1)),
    Preset("Q5_1", Type.Q5_1),
    Preset("Q5_K_S", Type.Q5_K),
    Preset("Q5_K_M", Type.Q5_K, _MORE_BITS, None, _MORE_BITS),
    Preset("Q6_K", Type.Q6_K),
    Preset("Q8_0", Type.Q8_0, output=Type.Q8_0),
    Preset("TQ1_0", Type.TQ1_0, embedding=Type.Q4_K),
    Preset("TQ2_0", Type.TQ2_0, embedding=Type.Q4_K),
    Preset("MXFP4_MOE", Type.Q8_0, output=Type.Q8_0, stacks=Type.MXFP4),
    Preset("F16", Type.F16),
    Preset("BF16", Type.BF16),
    Preset("F32", Type.F32),
)}
# fmt: on
_FALCON_DOWN: dict[str, Rule] = {
    "Q3_K_M": lambda p: Type.Q5_K if p.layer < p.layers // 16 else Type.Q4_K if p.more_bits else None,
    "Q3_K_L": Type.Q4_K,
    "Q4_K_S": None,
    "Q4_K_M": lambda p: Type.Q6_K if p.layer < p.layers // 16 else Type.Q5_K if p.more_bits else None,
}
_WIDENED = {"Q2_K_L": "Q2_K", "Q3_K_XL": "Q3_K_L", "Q4_K_L": "Q4_K_M", "Q5_K_L": "Q5_K_M", "Q6_K_L": "Q6_K"}
NAMED = PRESETS | {name: replace(PRESETS[plain], name=name, widens=plain) for name, plain in _WIDENED.items()}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M", "MXFP4": "MXFP4_MOE"}
_WIDER_OUTPUT_WITH_8_EXPERTS = re.compile(r"Q2_K|Q[34]_K_[SM]|IQ[34].*")
_LAYERS_OF_70B = {"llama": 80, "qwen2": 80, "deci": 80, "olmo": 80, "jais2": 68}


def find_preset(name: str) -> Preset:
    key = name.strip().upper()
    if (preset := NAMED.get(ALIASES.get(key, key))) is None:
        raise InputError(f"unknown preset {name!r}: choose from {', '.join(NAMED)}")
    return preset


def preset_name(model: Model) -> str:
    """The one that a file says it has."""
    stated = str(model.metadata.get("general.file_type"))
    return next(
        (name for name, preset in PRESETS.items() if str(preset.keys["general.file_type"]) == stated), "unknown"
    )


def plan_types(model: Model, preset: Preset, imatrix: bool, pure: bool = False, fixed: Collection[str] = ()) -> Plan:
    """The type of every tensor. `pure` gives all the base type; the rules do not count tensors that are `fixed`."""
    plan = {name: tensor.type for name, tensor in model.tensors.items()}
    counts = Counter[str]()
    values = sum(role_of(name) == "attn_v" for name in model.tensors)
    for name in sorted(model.tensors, key=lambda name: (layer_of(name), name)):
        if not is_quantizable(name, tensor := model.tensors[name]):
            continue
        role = role_of(name)
        wanted = preset.stacks or preset.base
        if not (pure or wanted in FLOAT_TYPES):
            place = _place(model, imatrix, counts[role], values)
            if role != "attn_v":
                by_name = place.experts > 1 and not preset.is_tiny
                layer = layer_of(name) if by_name else place.layer
                place = replace(place, layer=layer, layers=model.get(".block_count", int, 0))
            wanted = _wanted(model, name, preset, place)
            counts[role] += name not in fixed
        if wanted == Type.F32 or not is_native(model, name):
            plan[name] = fitting_type(tensor, wanted)
    return plan


def _place(model: Model, imatrix: bool, layer: int, layers: int) -> Place:
    heads, kv_heads = _heads(model)
    return Place(layer, layers, 0 < 4 * kv_heads <= heads, model.get(".expert_count", int, 0), imatrix)


def _heads(model: Model) -> tuple[int, int]:
    """Of the first layer, since some architectures list a count for each."""
    heads = model.first_number(".attention.head_count", 0)
    return heads, model.first_number(".attention.head_count_kv", heads)


def _wanted(model: Model, name: str, preset: Preset, place: Place) -> Type:
    falcon = model.architecture == "falcon"
    role = role_of(name)
    tensor = model.tensors[name]
    if preset.widens:
        return Type.Q8_0 if role in ("output", "embedding") else _wanted(model, name, PRESETS[preset.widens], place)
    if role == "output" or (role == "embedding" and "output.weight" not in model.tensors):
        return Type.Q8_0 if falcon or not fits(tensor, preset.base) else preset.output
    if preset.stacks:
        return preset.stacks if len(tensor.shape) > 2 and tensor.shape[-3] > 1 else preset.base

    special = not preset.is_tiny
    rule: Rule = None
    match role:
        case "embedding":
            rule = preset.embedding
        case "attn_v" | "attn_k" if special and place.experts == 8:
            rule = Type.Q8_0
        case "attn_k" if place.experts == 8:
            rule = Type.Q4_K
        case "attn_q" | "attn_k":
            rule = preset.attn_qk
        case "attn_v":
            rule = _apply(preset.attn_v, place) or preset.base
            if special and rule in (Type.Q3_K, Type.Q4_K) and _is_70b(model):
                rule = Type.Q5_K
        case "attn_output" if special and falcon:
            rule = Type.Q4_K if preset.name == "Q3_K_L" else None
        case "attn_output" if special and place.experts == 8:
            rule = Type.Q5_K if _WIDER_OUTPUT_WITH_8_EXPERTS.fullmatch(preset.name) else None
        case "attn_output":
            rule = preset.attn_output
        case "ffn_down":
            rule = _FALCON_DOWN.get(preset.name, preset.ffn_down) if falcon else preset.ffn_down
        case "ffn_gate" | "ffn_up":
            rule = preset.ffn_gate_up
    return _apply(rule, place) or preset.base


def _is_70b(model: Model) -> bool:
    heads, kv_heads = _heads(model)
    is_65b = model.architecture == "llama" and (heads == kv_heads or model.get(".expert_count", int, 0) == 8)
    return model.get(".block_count", int, 0) == _LAYERS_OF_70B.get(model.architecture) and not is_65b


def lossless(model: Model) -> tuple[Preset, Plan]:
    """The types that change no value, and the preset named after the commonest float type."""
    plan = Plan()
    sizes = Counter[Type]()
    for name, tensor in model.tensors.items():
        plan[name] = Type.F32 if tensor.type in FORMATS and not is_native(model, name) else tensor.type
        sizes[plan[name]] += tensor.size
    return PRESETS[max(FLOAT_TYPES, key=sizes.__getitem__).name], plan
