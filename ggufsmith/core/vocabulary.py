"""Facts about GGUF vocabularies that hold for whoever writes or reads one."""

from collections.abc import Callable, Container

from gguf import TokenType

from ggufsmith.core.errors import blame

KEY = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
SPACE = "\u2581"  # a space, in a SentencePiece token
LINE_RUNS = r"[^\n]+|\n+"  # the words of the `gemma4` model

# Byte-level BPE spells each byte as a visible character: itself, or the next free one from U+0100.
_HIDDEN = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
BYTE_CHARACTERS = {byte: chr(256 + _HIDDEN.index(byte) if byte in _HIDDEN else byte) for byte in range(256)}

# The letters with case that DeepSeek V2 makes words of, as ranges for a character class.
DEEPSEEK_LETTERS = (
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373\u0376\u0377"
    "\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5\u03f7-\u0481\u048a-\u052f\u0531-\u0556"
    "\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a"
    "\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4"
    "\u1fb6-\u1fbc\u1fbe\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134\u2139\u213c-\u213f"
    "\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b"
    "\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a"
    "\U00010400-\U0001044f\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)

# llama.cpp ends generation on these, and treats them as control tokens whatever the file says. See `exempt_ends`.
END_SPELLINGS = (
    "</s>", "<eos>", "[EOS]", "<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<|end|>", "<|im_end|>",
    "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<｜end▁of▁sentence｜>", "_<EOT>",
    "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<turn|>", "<|tool_response>",
)  # fmt: skip

# It treats these tags of gpt-oss's harmony format as user-defined, so they are always matched and printed.
SHOWN_SPELLINGS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")

# Where a file names no such token, llama.cpp picks any that is spelled like one.
INFILL_SPELLINGS = {
    "fim_pre": (
        "<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<PRE>", "▁<PRE>", "<｜fim▁begin｜>", "<|code_prefix|>",
    ),
    "fim_suf": (
        "<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<SUF>", "▁<SUF>", "<｜fim▁hole｜>", "<|code_suffix|>",
    ),
    "fim_mid": (
        "<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<MID>", "▁<MID>", "<｜fim▁end｜>", "<|code_middle|>",
    ),
    "fim_pad": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<reponame>", "<REPO>"),
    "fim_sep": ("<|file_sep|>",),
}  # fmt: skip


def exempt_ends(tokens: Container[str]) -> dict[str, TokenType]:
    """The end spellings that stop nothing in this vocabulary, whatever a key says, and the types that they get."""

    def has(*spellings: str) -> bool:
        return any(spelling in tokens for spelling in spellings)

    exempt = {}
    if has("<|end|>") and has("<|call|>", "<|calls|>") and has("<|return|>", "<|flush|>"):
        exempt["<|end|>"] = TokenType.USER_DEFINED  # in harmony, it closes one message of a longer answer
    if has("</s>") and has("<|tool_response>"):
        exempt["</s>"] = TokenType.NORMAL  # in Gemma 4, it is HTML
    return exempt


def character_map(table: bytes, source: object) -> Callable[[str], str]:
    """The normalisation that one of SentencePiece's precompiled tables describes."""
    if not table:
        return str
    from sentencepiece import SentencePieceNormalizer
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    spaces = dict.fromkeys(("add_dummy_prefix", "escape_whitespaces", "remove_extra_whitespaces"), False)
    proto = ModelProto(normalizer_spec={"precompiled_charsmap": table, **spaces})
    with blame(f"{source}: its character map", RuntimeError):
        normalise: Callable[[str], str] = SentencePieceNormalizer(model_proto=proto.SerializeToString()).normalize
    return normalise
