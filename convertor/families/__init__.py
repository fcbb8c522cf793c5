"""One declaration for each model family."""

from ggufsmith.convertor.config import Config
from ggufsmith.convertor.families.gpt2 import GPT2
from ggufsmith.convertor.families.granite import GRANITE, GRANITE_MOE
from ggufsmith.convertor.families.llama import LLAMA
from ggufsmith.convertor.family import Family

FAMILIES = {family.model_type: family for family in (GPT2, GRANITE, GRANITE_MOE, LLAMA)}


def family_of(config: Config) -> Family:
    model_type, classes = str(config.get("model_type")), config.get("architectures", [])
    name = str(classes[0] if isinstance(classes, list) and classes else "")
    family = FAMILIES.get(model_type)
    if family is None or (name and name.lower() not in map(str.lower, family.classes)):
        known = ", ".join(family.classes[0] for family in FAMILIES.values())
        config.refuse(f"unknown architecture {name or model_type} (model type {model_type}); known: {known}")
    if method := config.section("quantization_config").get("quant_method"):
        config.refuse(f"the weights are already quantized with {method}; convert the original checkpoint")
    return family
