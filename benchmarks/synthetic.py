"""Writes a Llama checkpoint of any size, with heavy-tailed BF16 weights and SmolLM2's tokenizer."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import save_file

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
_POOL = 1 << 22  # weights are runs of this many draws, from random starts


def write_checkpoint(folder: Path, layers: int, width: int, inner: int) -> Path:
    torch.manual_seed(0)
    draws = (torch.distributions.StudentT(4).sample((_POOL,)) * 0.5 / width**0.5).bfloat16()
    pool = draws.repeat(width * max(inner, VOCABULARY) // _POOL + 2)
    index = {}

    def save(name, shapes):
        tensors = {
            key: pool[torch.randint(_POOL, ()) :][: shape[0] * shape[1]].view(shape).clone()
            if shape[1:]
            else torch.ones(shape).bfloat16()
            for key, shape in shapes.items()
        }
        save_file(tensors, folder / name, {"format": "pt"})
        index.update(dict.fromkeys(shapes, name))

    folder.mkdir(parents=True)
    save("model-ends.safetensors", {"model.embed_tokens.weight": (VOCABULARY, width), "model.norm.weight": (width,)})
    shapes = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,))
    for layer in range(layers):
        save(f"model-{layer}.safetensors", {f"model.layers.{layer}.{name}.weight": s for name, s in shapes.items()})
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    config |= {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    config |= {"num_attention_heads": width // 128 or 1, "max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": index}))
    shutil.copyfile(hf_hub_download(TOKENIZER, "tokenizer.json"), folder / "tokenizer.json")
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--inner", type=int, default=11008)
    write_checkpoint(**vars(parser.parse_args()))
