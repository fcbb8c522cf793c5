import re

import numpy as np
import pytest

import ggufsmith
from checkpoints import DECODERS
from ggufsmith.core.reader import read_gguf
from ggufsmith.quant.planning.roles import output_name
from ggufsmith.quant.rounding.imatrix_files import read_imatrix

# Larger batches would go to BLAS, where a build has it. An F16 cache could tip a near tie between experts.
RUN = ("-c", 64, "--chunks", 6, "-t", 1, "-ub", 16, "-fa", "off", "-ctk", "f32", "-ctv", "f32")


def number(pattern, output):
    return float(re.search(pattern + r"\s*(-?[\d.]+)", output)[1])


@pytest.mark.parametrize("name", DECODERS)
def test_perplexity_of_each_family(llama_cpp, converted, text, name):
    output = llama_cpp("perplexity", "-m", converted(name), "-f", text, *RUN, ending="Final estimate")
    ours = ggufsmith.evaluate(converted(name), text, chunks=6, context=64)
    assert ours.tokens == 6 * 31
    assert ours.perplexity == pytest.approx(number("Final estimate: PPL =", output), 1e-3)
    assert ours.perplexity_stderr == pytest.approx(number(r"Final estimate: .*\+/-", output), 2e-3)


@pytest.mark.parametrize(
    "preset",
    [
        "IQ1_M",
        "IQ2_XS",
        "IQ2_M",
        "IQ3_XS",
        "TQ1_0",
        "TQ2_0",
        "Q2_K",
        "Q3_K_M",
        "IQ4_XS",
        "Q4_0",
        "Q4_K_M",
        "Q5_1",
        "Q8_0",
        "BF16",
    ],
)
def test_divergence_of_quantized_files(llama_cpp, converted, text, tmp_path, preset):
    base, logits = converted("llama"), tmp_path / "base.kld"
    file = ggufsmith.quantize(base, preset, tmp_path / "file.gguf", chunks=2, context=64).path
    llama_cpp("perplexity", "-m", base, "-f", text, "--kl-divergence-base", logits, *RUN)
    output = llama_cpp(
        "perplexity", "-m", file, "--kl-divergence-base", logits, "--kl-divergence", *RUN, ending="Same top p:"
    )
    ours = ggufsmith.evaluate(file, text, base=base, chunks=6, context=64)
    assert ours.perplexity == pytest.approx(number(r"Mean PPL\(Q\) +:", output), 5e-3)
    assert ours.kld == pytest.approx(number("Mean +KLD:", output), 0.03, 5e-5)
    assert ours.kld_p99 == pytest.approx(number("99.0% +KLD:", output), 0.1, 1e-4)
    assert 100 * ours.top1 == pytest.approx(number("Same top p:", output), abs=4)


@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "gpt2",
        "granitemoe",
        "glm-4-9b",
        "falcon-40b",
        "qwen3-next",
        "gemma4-e",
        "gemma4-moe",
        "gpt-oss-bf16",
        "deepseek-v3",
    ],
)
def test_the_imatrix(llama_cpp, converted, text, tmp_path, fine_products, name):
    llama_cpp("imatrix", "-m", converted(name), "-f", text, "-o", tmp_path / "theirs.gguf", *RUN, "-ub", 512)
    ggufsmith.imatrix(converted(name), tmp_path / "ours.gguf", text, chunks=6, context=64)
    ours, theirs = (read_imatrix(tmp_path / f"{side}.gguf") for side in ("ours", "theirs"))
    theirs = theirs.fitted_to(read_gguf(converted(name)))
    assert ours.entries.keys() - theirs.entries.keys() == {output_name(read_gguf(converted(name)))}
    assert (ours.chunk_count, ours.chunk_size) == (theirs.chunk_count, theirs.chunk_size)
    for key, entry in theirs.entries.items():
        if key.endswith("ffn_gate_inp_shexp.weight"):  # a vector, which nothing quantizes
            continue
        np.testing.assert_allclose(ours.entries[key].counts, entry.counts, atol=2)  # a near tie may route either way
        assert np.abs(ours.entries[key].sums / entry.sums - 1).mean() < 0.01


@pytest.mark.parametrize("name", [name for name in DECODERS if name != "glm-4-9b"])  # which is slow, being wide
def test_a_tuned_file_of_each_family(llama_cpp, converted, text, tmp_path, name):
    file = ggufsmith.quantize(
        converted(name), "Q5_K_M", tmp_path / "file.gguf", effort="tuned", chunks=4, context=64
    ).path
    output = llama_cpp("perplexity", "-m", file, "-f", text, *RUN, ending="Final estimate")
    ours = ggufsmith.evaluate(file, text, base=converted(name), chunks=6, context=64)
    assert ours.perplexity == pytest.approx(number("Final estimate: PPL =", output), 0.02)  # of only 186 tokens
    assert ours.kld < 0.1
