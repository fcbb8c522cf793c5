import gguf
import numpy as np
import pytest

from ggufsmith.checks.weights import check_weights
from ggufsmith.core.marks import BOUNDED, EFFORT_KEY
from ggufsmith.core.model import Model, Tensor, Type
from ggufsmith.quant.formats.codec import encode
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.rounding.tolerance import guided

TUNED = {EFFORT_KEY: "tuned", BOUNDED: True}


def status(values, source, type, keys=(), data=None):
    stored = Tensor.from_bytes(source.shape, type, encode(values, type) if data is None else data)
    file, base = (
        Model(dict(k), {"blk.0.attn_q.weight": t}) for k, t in ((keys, stored), ((), Tensor.from_floats(source)))
    )
    return check_weights(file, base).status


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_sound_rounding_passes_whatever_the_rows_are_like(type):
    rng = np.random.default_rng(0)
    source = (rng.standard_t(4, (96, 512)) * 10 ** rng.uniform(-3, -1, (96, 1))).astype(np.float32)
    source[:3] *= np.float32([[0], [1e-20], [1e-5]])
    importance = rng.lognormal(0, 1.5, 512).astype(np.float32)
    assert status(source, source, type, data=encode(source, type, importance)) == "passed"
    if type in (Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1, Type.Q8_0, Type.MXFP4):
        with np.errstate(all="ignore"):
            assert status(source, source, type, data=gguf.quantize(source, type)) == "passed"


@pytest.mark.parametrize(
    ("type", "keys", "sound", "too_much"),
    [
        (Type.Q8_0, {}, 0.004, 0.01),
        (Type.Q4_K, {}, 0.05, 0.13),
        (Type.Q4_K, TUNED, 0.15, 0.25),
        (Type.IQ2_S, {}, 0.2, 0.45),
        (Type.IQ2_S, TUNED, 0.5, 0.75),
    ],
)
def test_the_noise_that_passes_follows_the_type_and_the_effort(type, keys, sound, too_much):
    source, noise = np.random.default_rng(0).standard_normal((2, 64, 256), np.float32)
    assert [status(source + size * noise, source, type, keys) for size in (sound, too_much)] == ["passed", "failed"]


def test_a_small_row_that_version_0_3_corrected_without_a_bound_still_passes():
    source, noise = np.random.default_rng(0).standard_normal((2, 64, 256), np.float32)
    source[0] *= 0.05
    moved = source + 0.1 * noise
    assert [status(moved, source, Type.Q4_K, keys) for keys in ({EFFORT_KEY: "tuned"}, TUNED)] == ["passed", "failed"]


@pytest.mark.parametrize("type", [Type.IQ2_XXS, Type.IQ3_S, Type.Q4_0, Type.Q6_K], ids=lambda type: type.name)
def test_an_imatrix_does_not_cost_a_row_its_large_weights(type):
    rng = np.random.default_rng(0)
    source, importance = rng.normal(0, 0.01, (4096, 256)).astype(np.float32), np.ones(256, np.float32)
    source[3, 5::64], importance[5::64] = 0.5, 1e-9
    assert status(source, source, type, data=guided(source.view(np.uint8), Type.F32, type, importance)) == "passed"
    assert (
        type in (Type.Q4_0, Type.Q6_K)
        or status(source, source, type, data=encode(source, type, importance)) == "failed"
    )


@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_a_row_of_one_weight_passes_and_a_zeroed_row_does_not(type):
    source = np.random.default_rng(0).normal(0, 0.1, (512, 256)).astype(np.float32)
    source[0] = np.eye(256)[7]
    zeroed = source * (np.arange(512) != 0)[:, None]
    assert [status(values, source, type) for values in (source, zeroed)] == ["passed", "failed"]
