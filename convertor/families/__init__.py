"""One declaration for each model family."""

from ggufsmith.convertor.families import bert, falcon, gemma, glm, gpt2, granite, internlm, llama, phi3, qwen, rwkv

FAMILIES = {
    family.model_type: family
    for module in (bert, falcon, gemma, glm, gpt2, granite, internlm, llama, phi3, qwen, rwkv)
    for family in module.FAMILIES
}
