"""llama.cpp publishes vocabulary-only files, with texts and their ids. LLAMA_CPP_VOCABS names their folder."""

import os
from pathlib import Path

import pytest

from ggufsmith.core.reader import read_gguf
from ggufsmith.runtime.tokenizers.tokenizer import Tokenizer

FOLDER = os.environ.get("LLAMA_CPP_VOCABS")


@pytest.mark.skipif(not FOLDER, reason="LLAMA_CPP_VOCABS is not set")
@pytest.mark.parametrize("name", ["bert-bge", "deepseek-coder", "falcon", "gpt-2", "llama-spm", "phi-3", "starcoder"])
def test_our_ids_are_the_published_ones(name):
    path = Path(FOLDER) / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    tokenizer = Tokenizer(read_gguf(path))
    assert [tokenizer.encode(text, add_special=False, parse_special=False) for text in texts] == expected
