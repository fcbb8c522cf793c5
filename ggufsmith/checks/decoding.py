"""Do a file's tokens print the text that they came from?"""

from collections.abc import Iterable

from gguf import TokenType

from ggufsmith.checks.check import Check
from ggufsmith.core.vocabulary import BYTE_CHARACTERS, SPACE
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

_MATCHED = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


def check_decoding(tokenizer: Tokenizer, texts: list[str]) -> Check:
    """SentencePiece cannot tell its mark from a space, and a vocabulary may lack some bytes."""
    present = set(tokenizer.tokens)
    lacking = bytes(byte for byte, spelled in BYTE_CHARACTERS.items() if spelled not in present)
    for text in texts:
        text = text.replace(SPACE, " ") if tokenizer.kind in ("llama", "gemma4") else text
        expected = text.encode().translate(None, lacking if tokenizer.kind == "gpt2" else b"")
        printed = _printed(tokenizer, tokenizer.encode(text, add_special=False))
        if printed != expected and printed != text.encode():
            shown = printed.decode(errors="replace")
            return Check("decoding", "failed", f"{text[:60]!r} comes back from its tokens as {shown[:60]!r}")
    return Check("decoding", "passed", f"{len(texts)} texts come back from their tokens")


def _printed(tokenizer: Tokenizer, ids: Iterable[int]) -> bytes:
    """Without the space that is put before the text, and again after each token that is matched whole."""
    pieces = []
    has_prefix = tokenizer.adds_space
    for token in ids:
        piece = tokenizer.piece(token, special=True)
        is_matched = tokenizer.types[token] in _MATCHED
        pieces.append(piece.removeprefix(b" ") if has_prefix and not is_matched else piece)
        has_prefix = tokenizer.adds_space and is_matched
    return b"".join(pieces)
