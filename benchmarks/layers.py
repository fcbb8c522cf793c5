"""Writes a few layers of a published model, at its real sizes, with heavy-tailed weights and a tiny vocabulary."""

import argparse
import json
from collections.abc import Sequence
from itertools import accumulate, pairwise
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
    "qwen3-235b": ("qwen3_moe", {
        "num_hidden_layers": 1, "hidden_size": 4096, "num_attention_heads": 64, "head_dim": 128,
        "moe_intermediate_size": 1536, "norm_topk_prob": True,
    }),
    "granite-1b": ("granitemoe", {
        "num_hidden_layers": 3, "hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16,
        "num_key_value_heads": 8, "num_local_experts": 32, "num_experts_per_tok": 8,
    }),
    "smollm3-3b": ("smollm3", {"num_hidden_layers": 8}),
}  # fmt: skip


def write_hollow(shapes: dict[str, torch.Size], path: Path) -> None:
    ends = list(accumulate((2 * shape.numel() for shape in shapes.values()), initial=0))
    places = zip(shapes.items(), pairwise(ends), strict=True)
    header = json.dumps({key: {"dtype": "BF16", "shape": shape, "data_offsets": at} for (key, shape), at in places})
    with path.open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header.encode()) + ends[-1])


def write_checkpoint(name: str, folder: Path, changes: Sequence[str] = (), hollow: bool = False) -> None:
    model_type, sizes = MODELS[name]
    sizes = (
        {"vocab_size": VOCABULARY}
        | sizes
        | {key: int(value) for key, value in (change.split("=") for change in changes)}
    )
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)
    config = transformers.AutoConfig.for_model(model_type, **ids, **sizes)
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
    path = folder / "model.safetensors"
    if hollow:
        write_hollow(shapes, path)
    else:
        save_file({key: weights(key, shape) for key, shape in shapes.items()}, path, {"format": "pt"})
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(CALIBRATION_TEXT)], VOCABULARY, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("changes", nargs="*", metavar="KEY=NUMBER", help="to its config, such as num_hidden_layers=1")
    parser.add_argument("--hollow", action="store_true", help="all zeros, which take no disk: for a dry run")
    write_checkpoint(**vars(parser.parse_args()))
