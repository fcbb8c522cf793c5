"""Which type each tensor gets under each preset: the same choices as llama-quantize."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from gguf import GGML_QUANT_SIZES, LlamaFileType

from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model, Tensor, Type, Value
from ggufsmith.quant.codec import FLOAT_TYPES
from ggufsmith.quant.formats import FORMATS

Plan = dict[str, Type]


@dataclass(frozen=True)
class Place:
    """What the rules may ask about a tensor's place in its model."""

    layer: int
    layers: int
    grouped: bool  # four or more heads share each KV head
    imatrix: bool

    @property
    def early(self) -> bool:
        return self.layer < self.layers // 8

    @property
    def more_bits(self) -> bool:
        """The first and last eighth of the layers, and every third one between."""
        return self.early or self.layer >= 7 * self.layers // 8 or (self.layer - self.layers // 8) % 3 == 2


Rule = Callable[[Place], Type | None]  # None keeps the base type


def _when(condition: Callable[[Place], bool], type: Type, otherwise: Type | None = None) -> Rule:
    return lambda place: type if condition(place) else otherwise


def _always(type: Type | None) -> Rule:
    return lambda place: type


@dataclass(frozen=True)
class Preset:
    name: str
    base: Type
    attn_v: Rule = _always(None)  # noqa: RUF009
    attn_output: Type | None = None
    ffn_down: Rule = _always(None)  # noqa: RUF009

    @property
    def uses_calibration(self) -> bool:
        return self.base != Type.Q8_0 and self.base not in FLOAT_TYPES

    @property
    def keys(self) -> dict[str, Value]:
        return {"general.file_type": int(LlamaFileType["ALL_F32" if self.base == Type.F32 else f"MOSTLY_{self.name}"])}


_MORE_BITS = _when(lambda p: p.more_bits, Type.Q6_K)
_IQ4_V = _when(lambda p: p.grouped, Type.Q5_K)
_IQ4_DOWN = _when(lambda p: p.early and not p.imatrix, Type.Q5_K)

# fmt: off
PRESETS = {preset.name: preset for preset in (
    Preset("Q2_K", Type.Q2_K, _when(lambda p: p.grouped, Type.Q4_K, Type.Q3_K), Type.Q3_K, _always(Type.Q3_K)),
    Preset("Q2_K_S", Type.Q2_K, _when(lambda p: p.grouped, Type.Q4_K), None, _when(lambda p: p.early, Type.Q4_K)),
    Preset("Q3_K_S", Type.Q3_K),
    Preset("Q3_K_M", Type.Q3_K, _when(lambda p: p.layer < 2, Type.Q5_K, Type.Q4_K), Type.Q4_K,
           _when(lambda p: p.layer < p.layers // 16, Type.Q5_K, Type.Q4_K)),
    Preset("Q3_K_L", Type.Q3_K, _always(Type.Q5_K), Type.Q5_K, _always(Type.Q5_K)),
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
    Preset("Q8_0", Type.Q8_0),
    Preset("F16", Type.F16),
    Preset("BF16", Type.BF16),
    Preset("F32", Type.F32),
)}
# fmt: on
_FALCON_DOWN: dict[str, Rule] = {
    "Q3_K_M": lambda p: Type.Q5_K if p.layer < p.layers // 16 else Type.Q4_K if p.more_bits else None,
    "Q3_K_L": _always(Type.Q4_K),
    "Q4_K_S": _always(None),
    "Q4_K_M": lambda p: Type.Q6_K if p.layer < p.layers // 16 else Type.Q5_K if p.more_bits else None,
}
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}

# For rows that are not whole super-blocks.
FALLBACKS = {
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.IQ4_XS: Type.IQ4_NL,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}
_WIDER_OUTPUT_WITH_8_EXPERTS = {"Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "IQ4_NL", "Q4_K_S", "Q4_K_M"}
_NEVER_QUANTIZED = re.compile(
    r"_norm\.weight|ffn_gate_inp|position_embd|token_types|time_mix_(first|w[12]|decay_w[12]|lerp)"
)
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.(attn_v|attn_qkv|attn_k|attn_output|ffn_down)[._]")


def find_preset(name: str) -> Preset:
    key = name.strip().upper()
    if (preset := PRESETS.get(ALIASES.get(key, key))) is None:
        raise InputError(f"unknown preset {name!r}: choose from {', '.join(PRESETS)}")
    return preset


def is_quantizable(name: str, tensor: Tensor) -> bool:
    """The other tensors are small, and llama.cpp needs them in F32."""
    return tensor.rows > 1 and name.endswith(".weight") and not _NEVER_QUANTIZED.search(name)


def output_name(model: Model) -> str:
    """The tensor that gives the logits."""
    return "output.weight" if "output.weight" in model.tensors else "token_embd.weight"


def fits(tensor: Tensor, type: Type) -> bool:
    return tensor.columns % GGML_QUANT_SIZES[type][0] == 0


def fitting_type(tensor: Tensor, wanted: Type) -> Type:
    return next(type for type in (wanted, FALLBACKS.get(wanted, wanted), Type.F16) if fits(tensor, type))


def candidate_types(tensor: Tensor) -> list[Type]:
    """What a tensor of full precision might be allocated: any block type that fits, F16, or its own type."""
    return [*(type for type in FORMATS if fits(tensor, type)), *sorted({Type.F16, tensor.type})]


def plan_types(model: Model, preset: Preset, imatrix: bool) -> Plan:
    """The type of every tensor."""
    plan = dict.fromkeys(model.tensors, Type.F32)
    for name, tensor in model.tensors.items():
        if is_quantizable(name, tensor):
            wanted = preset.base if preset.base in FLOAT_TYPES else _wanted(model, name, preset, imatrix)
            plan[name] = fitting_type(tensor, wanted)
    return plan


def _wanted(model: Model, name: str, preset: Preset, imatrix: bool) -> Type:
    falcon = model.architecture == "falcon"
    if name == output_name(model):
        return (
            Type.Q8_0 if falcon or preset.base == Type.Q8_0 or not fits(model.tensors[name], preset.base) else Type.Q6_K
        )
    if not (match := _LAYER_TENSOR.match(name)):
        return preset.base

    heads = model.get(".attention.head_count", int)
    kv_heads = model.get(".attention.head_count_kv", int, heads)
    place = Place(int(match[1]), model.get(".block_count", int), heads >= 4 * kv_heads, imatrix)
    eight_experts = model.get(".expert_count", int, 0) == 8
    match match[2]:
        case "attn_v" | "attn_qkv" | "attn_k" if eight_experts:
            return Type.Q8_0
        case "attn_v" | "attn_qkv":
            type = preset.attn_v(place) or preset.base
            is_70b = place.layers == 80 and model.architecture in ("qwen2", "llama" if heads != kv_heads else "")
            return Type.Q5_K if is_70b and type in (Type.Q3_K, Type.Q4_K) else type
        case "attn_output" if falcon:
            return Type.Q4_K if preset.name == "Q3_K_L" else preset.base
        case "attn_output" if eight_experts:
            return Type.Q5_K if preset.name in _WIDER_OUTPUT_WITH_8_EXPERTS else preset.base
        case "attn_output":
            return preset.attn_output or preset.base
        case "ffn_down":
            return (_FALCON_DOWN.get(preset.name, preset.ffn_down) if falcon else preset.ffn_down)(place) or preset.base
    return preset.base
