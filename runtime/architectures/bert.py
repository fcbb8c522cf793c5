"""BERT: a norm after each sum, and no logits."""

from dataclasses import replace

from ggufsmith.runtime.architectures import parts
from ggufsmith.runtime.architectures.loader import Loader
from ggufsmith.runtime.backends.operations import Activation
from ggufsmith.runtime.modules.head import Head
from ggufsmith.runtime.modules.layer import Branch, Layer, Renormalise
from ggufsmith.runtime.network import Network


def bert(file: Loader) -> Network:
    file = replace(file, layer_norms=True)
    width = file.width
    types = file.model.get("tokenizer.ggml.token_type_count", int)
    pooler = [file.linear("cls", width, width, role="neurons", bias="optional")] if file.has("cls.weight") else []
    return Network(
        file.model.source,
        file.table("token_embd", file.n_vocab, width),
        tuple(_layer(file.block(index)) for index in range(file.size("block_count"))),
        Head(None, None),
        positions=parts.learned_positions(file),
        token_types=file.table("token_types", types, width) if file.has("token_types.weight") else None,
        embedding_norm=file.norm("token_embd_norm"),
        ranker=(*pooler, *parts.label_head(file, "optional")),
    )


def _layer(block: Loader) -> Layer:
    return Layer.of(
        Branch(None, parts.attention(block, None, output_bias="optional")),
        Renormalise(block.norm("attn_output_norm")),
        Branch(None, parts.mlp(block, Activation.GELU, gate="none", bias="optional")),
        Renormalise(block.norm("layer_output_norm")),
    )
