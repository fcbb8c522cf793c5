"""BERT and RoBERTa encoders, with sentence-transformers' pooling or a reranking head."""

from dataclasses import replace
from functools import partial

from ggufsmith.convertor import parts
from ggufsmith.convertor.config import Config
from ggufsmith.convertor.family import Difference, Family, Keys, Tensors
from ggufsmith.convertor.weights.checkpoint import Checkpoint


def labels(config: Config) -> list[str]:
    return [str(label) for label in config.section("id2label").values.values()] or ["LABEL_0", "LABEL_1"]


def keys(config: Config) -> Keys:
    config.require("position_embedding_type", "absolute")
    config.require("is_decoder", False)
    return parts.size_keys(config) | {
        "context_length": config.size("max_position_embeddings") - config.get("first_position", 0),
        "attention.layer_norm_epsilon": config.real("layer_norm_eps"),
        "attention.causal": False,
        **({"classifier.output_labels": labels(config)} if config.get("is_reranker") else {}),
    }


def block(config: Config, checkpoint: Checkpoint, layer: str) -> Tensors:
    width = config.size("hidden_size")
    inner = config.size("intermediate_size")
    for source, target, *shape in (
        *((f"attention.self.{name}", f"attn_{name[0]}", width, width) for name in ("query", "key", "value")),
        ("attention.output.dense", "attn_output", width, width),
        ("intermediate.dense", "ffn_up", inner, width),
        ("output.dense", "ffn_down", width, inner),
    ):
        yield from parts.linear(checkpoint, layer + source, target, shape[0], shape[1], bias=True)
    yield from parts.layer_norm(config, checkpoint, layer + "attention.output.LayerNorm", "attn_output_norm")
    yield from parts.layer_norm(config, checkpoint, layer + "output.LayerNorm", "layer_output_norm")


def tensors(config: Config, checkpoint: Checkpoint, head: tuple[str, str]) -> Tensors:
    width = config.size("hidden_size")
    first = config.get("first_position", 0)
    words, positions, types = (
        checkpoint.take(f"embeddings.{name}_embeddings.weight", config.size(rows), width)
        for name, rows in (
            ("word", "vocab_size"),
            ("position", "max_position_embeddings"),
            ("token_type", "type_vocab_size"),
        )
    )
    yield from (("token_embd.weight", words), ("token_types.weight", types))
    yield "position_embd.weight", positions.select_rows(first, positions.rows - first)
    yield from parts.layer_norm(config, checkpoint, "embeddings.LayerNorm", "token_embd_norm")
    yield from parts.layers(config, checkpoint, "encoder.layer", [block])
    if config.get("is_reranker"):
        yield from parts.linear(checkpoint, head[0], "cls", width, width, bias=True)
        yield from parts.linear(checkpoint, head[1], "cls.output", len(labels(config)), width, bias=True)


def differences(config: Config) -> list[Difference]:
    types = Difference("llama.cpp gives every token type 0, even in the second text of a pair")
    return parts.tanh_gelu(config, "hidden_act") + ([types] if config.size("type_vocab_size") > 1 else [])


_HEADS = ("Model", "ForMaskedLM", "ForPreTraining", "ForSequenceClassification")
BERT = Family(
    model_type="bert",
    architecture="bert",
    classes=tuple("Bert" + head for head in _HEADS),
    keys=keys,
    tensors=partial(tensors, head=("pooler.dense", "classifier")),
    defaults={
        "vocab_size": 30522, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12,
    },
    prefixes=("bert.", "roberta."),
    dropped={
        r"embeddings\.(position|token_type)_ids": "a buffer, not a weight",
        r"(cls|lm_head|pooler)\..*": "a training head, which embeddings do not use",
    },
    differences=differences,
    is_encoder=True,
    embedding="embeddings.word_embeddings.weight",
)  # fmt: skip

XLM_ROBERTA = replace(
    BERT,
    model_type="xlm-roberta",
    classes=tuple(name + head for name in ("XLMRoberta", "Roberta") for head in _HEADS),
    tensors=partial(tensors, head=("classifier.dense", "classifier.out_proj")),
    standard_fields=lambda config: {"first_position": config.size("pad_token_id", 1) + 1},
)

FAMILIES = (
    BERT,
    XLM_ROBERTA,
    replace(XLM_ROBERTA, model_type="roberta", defaults={**BERT.defaults, "vocab_size": 50265}),
)
