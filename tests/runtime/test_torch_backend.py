"""The GPU back end against the kernels: on a GPU if there is one, and else on torch's CPU device."""

import numpy as np
import pytest
import torch

import ggufsmith
from ggufsmith.core.reader import read_gguf
from ggufsmith.quant.rounding.imatrix_files import read_imatrix

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "torch"
SHORT = {"chunks": 8, "context": 64}


@pytest.fixture
def without_kernels(monkeypatch):
    """Call it, and the operations that the back end takes over fail if they run on the CPU."""

    def remove():
        for name in (
            "runtime.backends.cpu.isa.kernels.multiply",
            "runtime.backends.cpu.isa.kernels.attend",
            "quant.rounding.algebra._Lapack",
        ):
            monkeypatch.setattr(f"ggufsmith.{name}", None)

    return remove


@pytest.mark.parametrize(("name", "preset"), [("granitemoe", "Q4_K_M"), ("gemma2", "Q8_0"), ("rwkv6", "F16")])
def test_evaluation_and_calibration(converted, text, tmp_path, without_kernels, name, preset):
    def results(device):
        imatrix = ggufsmith.imatrix(converted(name), tmp_path / device, text, device=device, **SHORT)
        return read_imatrix(imatrix.path), ggufsmith.evaluate(file, text, base=converted(name), device=device, **SHORT)

    file = ggufsmith.quantize(converted(name), preset, tmp_path / "file").path
    imatrix, scores = results("cpu")
    without_kernels()
    other_imatrix, other = results(DEVICE)
    assert other.base_perplexity == pytest.approx(scores.base_perplexity, 1e-5)
    assert other.perplexity == pytest.approx(scores.perplexity, 5e-3)
    assert other.kld == pytest.approx(scores.kld, 0.1, 1e-6)
    for key, entry in imatrix.entries.items():
        assert np.abs(other_imatrix.entries[key].sums / entry.sums - 1).mean() < 0.01


@pytest.mark.parametrize(("name", "effort"), [("llama", "best"), ("granitemoe", "tuned")])
def test_tuning(converted, tmp_path, without_kernels, name, effort):
    def divergence(device):
        options = {"effort": effort, "device": device, "chunks": 32, "context": 64}
        file = ggufsmith.quantize(converted(name), "Q3_K_M", tmp_path / device, **options).path
        assert read_gguf(file).metadata["ggufsmith.effort"] == effort
        return ggufsmith.evaluate(file, base=converted(name), chunks=32, context=64, device=device).kld

    expected = divergence("cpu")
    without_kernels()
    assert divergence(DEVICE) == pytest.approx(expected, 0.1)


def test_a_device_that_is_not_there(converted):
    with pytest.raises(ggufsmith.InputError, match="cannot use the device cuda:99"):
        ggufsmith.evaluate(converted("llama"), device="cuda:99")
    assert ggufsmith.info().devices[-1] == "torch"
