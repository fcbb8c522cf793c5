"""Tiny seeded checkpoints, written by transformers, with weights large enough that a mistake shows."""

import functools
import io
import json

import sentencepiece
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from ggufsmith.stages.source import CALIBRATION_TEXT

VOCAB = 1500
_LLAMA = {
    "vocab_size": VOCAB + 3,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
_SMALL = _LLAMA | {"hidden_size": 64, "intermediate_size": 96}
_GRANITE = {
    "attention_multiplier": 0.07,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "logits_scaling": 2.0,
}
_STRETCH = {"factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **_STRETCH}

MODELS = {
    "llama": ("Llama", _LLAMA),
    "llama-spm": ("Llama", _SMALL | {"tie_word_embeddings": True}),
    "llama-biases": ("Llama", _SMALL | {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama-odd": ("Llama", _LLAMA | {"hidden_size": 72, "intermediate_size": 300, "num_key_value_heads": 1}),
    "llama-linear": ("Llama", _SMALL | {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}),
    "llama-yarn": ("Llama", _SMALL | {"rope_parameters": {"rope_type": "yarn", **_STRETCH}}),
    "llama3": ("Llama", _SMALL | {"rope_parameters": _LLAMA3}),
    "gpt2": ("GPT2", {"vocab_size": VOCAB, "n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 128}),
    "granite": ("Granite", _SMALL | _GRANITE),
    "granitemoe": (
        "GraniteMoe",
        _LLAMA | _GRANITE | {"num_local_experts": 5, "num_experts_per_tok": 2, "tie_word_embeddings": True},
    ),
}


def lines():
    return CALIBRATION_TEXT.read_text("utf-8").splitlines(keepends=True)


@functools.cache
def byte_level_json():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|endoftext|>", "<|begin|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(lines(), trainer)
    return tokenizer.to_str()


@functools.cache
def sentencepiece_model(**options):
    model = io.BytesIO()
    options = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, **options}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines()), model_writer=model, vocab_size=VOCAB, model_type="bpe", byte_fallback=True,
        character_coverage=0.99, allow_whitespace_only_pieces=True, minloglevel=2, **options,
    )  # fmt: skip
    return model.getvalue()


def build(name, folder):
    family, settings = MODELS[name]
    config = getattr(transformers, f"{family}Config")(**settings, bos_token_id=1, eos_token_id=2)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for key, value in model.named_parameters():
            if value.ndim > 1:
                value.normal_(0, config.hidden_size**-0.5)
            else:
                value.normal_(0 if key.endswith("bias") else 1, 0.2)
    model.save_pretrained(folder)
    if name.endswith("spm"):
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
        edit_json(folder / "tokenizer_config.json", bos_token="<s>", eos_token="</s>", unk_token="<unk>")
    else:
        (folder / "tokenizer.json").write_text(byte_level_json(), "utf-8")
        edit_json(folder / "tokenizer_config.json", bos_token="<|begin|>", eos_token="<|endoftext|>")
    return folder


def edit_json(path, **changes):
    values = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps(values | changes))


def edit_weights(folder, edit):
    """`edit` changes the dict of tensors in place."""
    weights = {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()}
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def reference_logits(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor(ids)[None]).logits[0].numpy()
