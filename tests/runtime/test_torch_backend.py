"""The GPU back end against the kernels: on a GPU if there is one, and else on torch's CPU device."""

import threading
import weakref

import numpy as np
import pytest
import torch

import ggufsmith
from ggufsmith.core.reader import read_gguf
from ggufsmith.data import CALIBRATION_TEXT
from ggufsmith.quant.rounding.imatrix_files import read_imatrix
from ggufsmith.runtime.architectures import network_for
from ggufsmith.runtime.backends.torch import Torch
from ggufsmith.runtime.modules.linear import Linear
from ggufsmith.tuning.lockstep import Lockstep

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "torch"
SHORT = {"chunks": 8, "context": 64}


@pytest.fixture
def without_kernels(monkeypatch):
    """Call it, and the operations that the back end takes over fail if they run on the CPU."""

    def remove():
        for name in (
            "runtime.backends.cpu.isa.kernels.multiply",
            "runtime.backends.cpu.isa.kernels.attend",
        ):
            monkeypatch.setattr(f"ggufsmith.{name}", None)

    return remove


@pytest.mark.parametrize(("name", "preset"), [("granitemoe", "Q4_K_M"), ("gemma2", "Q8_0"), ("rwkv6", "F16")])
def test_evaluation_and_calibration(converted, text, tmp_path, without_kernels, fine_products, name, preset):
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


class Transfers:
    """Counts what crosses between the host and the device, in each layer of tuning."""

    def __init__(self, monkeypatch):
        self.layers, self.threads, self._now = [], set(), None
        put, get, tune_layer = Torch.put, Torch.get, Lockstep.tune_layer

        def counted_layer(lockstep, layer):
            self.layers.append(now := [])
            self._now = now
            tune_layer(lockstep, layer)
            self._now = None

        def counted(array, result):
            self.threads.add(threading.get_ident())
            if self._now is not None and array is not result:
                self._now.append(array.nbytes)
            return result

        monkeypatch.setattr(Torch, "put", lambda backend, x: counted(x, put(backend, x)))
        monkeypatch.setattr(Torch, "get", lambda backend, x: counted(x, get(backend, x)))
        monkeypatch.setattr(Lockstep, "tune_layer", counted_layer)
        monkeypatch.setattr(Lockstep, "_state", lambda lockstep: {})


def tune(file, output, chunks=32):
    options = {"effort": "tuned", "device": DEVICE, "threads": 3, "context": 64, "text_file": CALIBRATION_TEXT}
    return ggufsmith.quantize(file, "Q4_K_M", output, chunks=chunks, **options).path


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_activations_and_hessians_stay_on_the_device(converted, tmp_path, monkeypatch, name):
    """Weights cross a few times, and of each token only a few numbers do, at each matrix that it meets."""
    transfers = Transfers(monkeypatch)
    layer = network_for(read_gguf(converted(name))).layers[0]
    linears = list(layer.all_of(Linear))
    tune(converted(name), tmp_path / "few")
    few = transfers.layers[0]
    transfers.layers.clear()
    tune(converted(name), tmp_path / "more", chunks=64)
    more = transfers.layers[0]
    assert len(transfers.threads) == 1
    assert len(more) <= 60 * sum(linear.weight.matrices for linear in linears)
    assert sum(few) <= 9 * sum(linear.weight.nbytes for linear in linears)
    assert sum(more) - sum(few) <= 32 * 64 * 80 * sum(linear.active for linear in linears)


def test_a_device_too_small_for_a_layer_takes_it_in_pieces(converted, tmp_path, monkeypatch):
    def divergence(name):
        file = tune(converted("granitemoe"), tmp_path / name)
        return ggufsmith.evaluate(file, base=converted("granitemoe"), chunks=32, context=64, device=DEVICE).kld

    def pack(backend, tensor, *precision):
        held[product := original(backend, tensor, *precision)] = tensor.size
        most.append(sum(held.values()))
        return product

    expected = divergence("roomy")
    original, held, most = Torch.pack, weakref.WeakKeyDictionary(), []
    monkeypatch.setattr(Torch, "free_memory", lambda backend: 0)
    monkeypatch.setattr(Torch, "pack", pack)
    monkeypatch.setattr("ggufsmith.runtime.passes.logits.PIECE_WEIGHTS", 1)
    assert divergence("cramped") == pytest.approx(expected, 0.25)  # near ties between experts make it noisy
    layer = network_for(read_gguf(converted("granitemoe"))).layers[0]
    assert max(most) < sum(linear.weight.size for linear in layer.all_of(Linear)) / 2
