"""Writes a few layers of a published model, at its real sizes, with heavy-tailed weights and a tiny vocabulary."""

import argparse
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import ByteLevelBPETokenizer

from ggufsmith.data import CALIBRATION_TEXT

VOCABULARY = 1024  # so that the layers are what is timed
_POOL = 1 << 22  # weights are runs of this many draws, from random starts
_WINDOWS = ["sliding_attention"] * 2 + ["full_attention"]

# The model type, and what differs from its config class's defaults.
MODELS = {
    "qwen3.5-27b": ("qwen3_5_text", {
        "num_hidden_layers": 4, "hidden_size": 5120, "intermediate_size": 17408, "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    }),
    "qwen3.5-35b-a3b": ("qwen3_5_moe_text", {"num_hidden_layers": 4}),
    "qwen3-next-80b": ("qwen3_next", {"num_hidden_layers": 2, "full_attention_interval": 2}),
    "gemma4-e4b": ("gemma4_text", {
        "num_hidden_layers": 6, "layer_types": _WINDOWS * 2, "num_kv_shared_layers": 3, "hidden_size": 2560,
        "intermediate_size": 10240, "num_key_value_heads": 2, "vocab_size_per_layer_input": VOCABULARY,
    }),
    "gemma4-26b-a4b": ("gemma4_text", {
        "num_hidden_layers": 3, "layer_types": _WINDOWS, "hidden_size": 2816, "intermediate_size": 2112,
        "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2, "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0, "sliding_window": 1024, "enable_moe_block": True, "num_experts": 128,
        "top_k_experts": 8, "moe_intermediate_size": 704,
    }),
    "gpt-oss-20b": ("gpt_oss", {"num_hidden_layers": 2, "num_local_experts": 32}),
    "glm-4.7-flash": ("glm4_moe_lite", {"num_hidden_layers": 4}),
    # With 32 of its 256 experts, since llama.cpp maps a whole file and one full layer is 22 GB.
    "deepseek-v3": ("deepseek_v3", {"num_hidden_layers": 1, "first_k_dense_replace": 0, "n_routed_experts": 32}),
    "smollm3-3b": ("smollm3", {"num_hidden_layers": 8}),
}  # fmt: skip


def write_checkpoint(name: str, folder: Path) -> None:
    model_type, sizes = MODELS[name]
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(model_type, vocab_size=VOCABULARY, **ids, **sizes)
    with torch.device("meta"):
        shapes = {
            key: value.shape
            for key, value in transformers.AutoModelForCausalLM.from_config(config).state_dict().items()
        }
    if config.tie_word_embeddings:
        del shapes["lm_head.weight"]
    torch.manual_seed(0)
    draws = torch.distributions.StudentT(4).sample((_POOL - 1,)) * 0.5 / config.hidden_size**0.5

    def weights(key: str, shape: torch.Size) -> torch.Tensor:
        if len(shape) == 1:
            return torch.full(shape, 0.0 if key.endswith("bias") else 1.0).bfloat16()
        pool = draws.roll(int(torch.randint(_POOL, ()))).bfloat16()
        return pool.repeat(shape.numel() // len(pool) + 1)[: shape.numel()].view(shape)

    config.save_pretrained(folder)
    save_file(
        {key: weights(key, shape) for key, shape in shapes.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(CALIBRATION_TEXT)], VOCABULARY, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    write_checkpoint(**vars(parser.parse_args()))
