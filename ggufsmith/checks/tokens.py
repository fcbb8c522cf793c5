"""Does a file tokenize awkward text as its source does?"""

from collections.abc import Callable
from functools import cache
from operator import ne

from gguf import TokenType

from ggufsmith.checks.check import Check
from ggufsmith.core.files import read_text
from ggufsmith.data import EVALUATION_TEXT
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer
from ggufsmith.source import Source

AWKWARD_TEXTS = (
    "", " ", "   ", "\n", "\n\n\n", "\t", "\r\n", " leading space", "trailing space ", "two  and   three    spaces",
    "if x:\n    y = 1\n\tz = 2\r\n\r\n  \n", "rows  1  22   333 \n 4444\t55555",
    "3.14159 1,000,000 0x1F 1e-9 2024-02-29 1234567890123", "x² ½ Ⅷ ٣٤٥ １２３",
    "I'm sure they'll say it's Bob's. WE'VE, I'D, don't 'tis o’clock", "camelCase HTTPServer snake_case __init__",
    "a+b=c; (d<e) || !f ... ?!?! --> ``` $5 #1 @me 100% a/b//c\\n", "https://example.com/a?b=c&d=%20#e",
    "café naïve Straße ÉCOLE İstanbul", "cafe\u0301 A\u030a \u212b \ufb01n ｆｕｌｌ", "ПриветМир, Γειά σου",
    "你好，世界。こんにちは、カタカナ 안녕하세요", "नमस्ते दुनिया สวัสดีครับ مرحبا שלום",
    "🙂 👩\u200d🔬 🇳🇴 ❤\ufe0f 𝔘𝔫𝔦 𠜎", "no\u00a0break\u2003em\u3000wide\u2028line\u200bzero\u00ad\ufeff\u0085",
    "\x00\x01\x04 \x0b\x0c\x1b[0m\x1c\x1f \x7f\ufffd", "\u2581piece <0x41> Ġword <s <|",
    "cd ~/bin ~~old~~ a~b ~5 ~\n", "終\u3000\u3000。\u2003\u2003語 \u3000",
    "a" * 300 + "=" * 70 + " " * 40 + "z",
)  # fmt: skip
_ADDED_TOKENS_TRIED = 300


def texts_for(source: Source) -> list[str]:
    texts = [*AWKWARD_TEXTS, *read_text(EVALUATION_TEXT).split("\n\n")]
    tokens = source.conversion.tokenizer.vocabulary.tokens.values() if source.conversion else ()
    added = [token.text for token in tokens if token.type in (TokenType.CONTROL, TokenType.USER_DEFINED)]
    for token in added[:: -(-len(added) // _ADDED_TOKENS_TRIED) or 1]:
        texts += [token, f"a{token}b {token} c\n{token}\n{token}{token}"]
    return texts


def check_tokens(tokenizer: Tokenizer, source: Source) -> tuple[Check, list[str]]:
    """Also names the source's rules that showed, and that no GGUF key can express."""
    texts = texts_for(source)
    encode = tokenizer.encode
    if source.conversion is None:
        return _compare(texts, encode, Tokenizer(source.model).encode), []

    vocabulary = source.conversion.tokenizer.vocabulary
    # With every inexpressible rule taken out of the source, no difference at all may remain.
    expressible = cache(vocabulary.encoder(vocabulary.limits))
    differences = [
        limit
        for limit in vocabulary.limits
        if any(
            map(
                ne,
                map(expressible, texts),
                map(vocabulary.encoder([x for x in vocabulary.limits if x != limit]), texts),
            )
        )
    ]
    return _compare(texts, encode, expressible), differences


def _compare(texts: list[str], ours: Callable[[str], list[int]], theirs: Callable[[str], list[int]]) -> Check:
    wrong = next((repr(text[:60]) for text in texts if ours(text) != theirs(text)), None)
    return Check.of("token ids", wrong and f"token ids differ from the source's on {wrong}", f"{len(texts)} texts")
