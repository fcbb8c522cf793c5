"""One declaration for each model family."""

from ggufsmith.convertor.families import (
    bert,
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    internlm,
    llama,
    phi3,
    qwen,
    qwen3_5,
    rwkv,
    smollm3,
)

_MODULES = (
    bert, deepseek, falcon, gemma, gemma4, glm, gpt2, gpt_oss, granite, internlm, llama, phi3, qwen, qwen3_5, rwkv,
    smollm3,
)  # fmt: skip
FAMILIES = {family.model_type: family for module in _MODULES for family in module.FAMILIES}
