"""What a tensor is, judged by its name and shape, and so which types it can have."""

import re

from gguf import GGML_QUANT_SIZES

from ggufsmith.core.model import Model, Tensor, Type
from ggufsmith.quant.formats.codec import INTEGER_TYPES
from ggufsmith.quant.formats.table import FORMATS

_ROLES = re.compile(
    r"(?P<output>^output\.weight$)|(?P<embedding>^(per_layer_)?token_embd\.weight$)"
    r"|(?P<attn_v>attn_(qkv|kv_b|v)\.weight)|(?P<attn_k>attn_k\.weight)|(?P<attn_q>attn_q\.weight)"
    r"|(?P<attn_output>attn_output\.weight)|(?P<ffn_up>ffn_up)|(?P<ffn_gate>ffn_gate)|(?P<ffn_down>ffn_down)"
)
_NEVER_QUANTIZED = re.compile(
    r"(_norm|ffn_gate_(inp|tid2eid)|^token_types|shortconv\.conv|indexer\.[kq]_proj|attn_rel_b)\.weight"
    r"|time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight|ssm_conv1d|altup|laurel|per_layer_model_proj"
    r"|(^|\.)position_embd|sam\.(pos_embd|neck\.|net_)|\.(rel_pos|patch_embd|patch_merger)"
    r"|a\.rvq\.codebook|mm\.a\.code_embd"
)

# These suit only models that were trained in them. On others, a smaller type loses less.
FOR_TRAINED_WEIGHTS = frozenset({Type.TQ1_0, Type.TQ2_0, Type.MXFP4})
# Rounding to these ruins a model unless calibration guides it.
NEED_CALIBRATION = frozenset({Type.IQ1_S, Type.IQ1_M, Type.IQ2_XXS, Type.IQ2_XS, Type.IQ2_S, Type.IQ3_XXS})

# For rows that are not whole super-blocks. The lattice types fall back to IQ4_NL.
_FALLBACKS = {
    Type.TQ1_0: Type.Q4_0,
    Type.TQ2_0: Type.Q4_0,
    Type.Q2_K: Type.Q4_0,
    Type.Q3_K: Type.Q4_0,
    Type.Q4_K: Type.Q5_0,
    Type.Q5_K: Type.Q5_1,
    Type.Q6_K: Type.Q8_0,
}


def role_of(name: str) -> str:
    match = _ROLES.search(name)
    return (match and match.lastgroup) or ""


def is_quantizable(name: str, tensor: Tensor) -> bool:
    """The other tensors are small, and llama.cpp needs them as they are."""
    is_matrix = tensor.rows > 1 and tensor.type not in INTEGER_TYPES
    return is_matrix and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def is_native(model: Model, name: str) -> bool:
    """It was trained in its block type, so any other would be larger or worse. Files carry it over bit for bit."""
    return model.tensors[name].type == Type.MXFP4 and model.metadata.get("general.architecture") == "gpt-oss"


def output_name(model: Model) -> str:
    """The tensor that gives the logits."""
    return "output.weight" if "output.weight" in model.tensors else "token_embd.weight"


def fits(tensor: Tensor, type: Type) -> bool:
    return tensor.columns % GGML_QUANT_SIZES[type][0] == 0


def fitting_type(tensor: Tensor, wanted: Type) -> Type:
    return next(type for type in (wanted, _FALLBACKS.get(wanted, Type.IQ4_NL), Type.F16) if fits(tensor, type))


def candidate_types(tensor: Tensor) -> list[Type]:
    """What a tensor of full precision might be allocated: a block type that fits, F16, or its own type."""
    fitting = [type for type in FORMATS if fits(tensor, type) and type not in FOR_TRAINED_WEIGHTS]
    return [*fitting, *sorted({Type.F16, tensor.type} - {*fitting})]
