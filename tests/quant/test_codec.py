import gguf
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from ggufsmith.core.model import Type, row_bytes
from ggufsmith.quant.formats.codec import FLOAT_TYPES, all_finite, decode, encode, recode
from ggufsmith.quant.formats.lattice import Signs
from ggufsmith.quant.formats.table import FORMATS
from ggufsmith.quant.planning.roles import FOR_TRAINED_WEIGHTS

pytestmark = pytest.mark.usefixtures("isa")
block_types = pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)


def weights(type, rows=37):
    """Heavy-tailed, with a part tile of rows and, for the small blocks, a part span of columns."""
    columns = 256 + 3 * FORMATS[type].block if type in FORMATS else 45
    return (np.random.default_rng(0).standard_t(5, (rows, columns)) * 0.02).astype(np.float32)


def plainly_rounded(x, type):
    """Each sub-block's range laid over the levels, with an exact scale: no format can store better ones."""
    format = FORMATS[type]
    if format.has_exponent or format.lowest == -1:
        return gguf.dequantize(gguf.quantize(x, type), type)
    subs = x.reshape(-1, format.sub).astype(float)
    peaks = np.take_along_axis(subs, np.abs(subs).argmax(axis=1)[:, None], 1) + 1e-300
    if lattice := format.lattice:  # the nearest point, with the signs that the format can store
        scale, points = np.abs(peaks) / lattice.levels[-1], np.array(lattice.levels)[lattice.digits]
        groups = (subs / scale).reshape(-1, 8)
        signs = np.where((groups < 0) & (lattice.levels[0] > 0), -1, 1)
        if lattice.signs == Signs.EVEN:
            signs[np.arange(len(signs)), np.abs(groups).argmin(axis=1)] *= signs.prod(axis=1)
        nearest = points[cdist((groups * signs).reshape(-1, lattice.dimensions), points).argmin(axis=1)]
        return ((nearest.reshape(-1, 8) * signs + (lattice.levels[0] < 0)).reshape(subs.shape) * scale).reshape(x.shape)
    levels = np.array(format.codebook or range(format.lowest, format.lowest + format.top_height + 1))
    offset = subs.min(axis=1, keepdims=True, initial=0 if format.top_scale else np.inf) if format.has_offset else 0
    scale = (subs.max(axis=1, keepdims=True) - offset) / levels[-1] + 1e-300 if format.has_offset else peaks / levels[0]
    nearest = levels[np.abs(((subs - offset) / scale)[..., None] - levels).argmin(axis=-1)]
    return (nearest * scale + offset).reshape(x.shape)


@block_types
def test_any_bytes_decode_as_the_gguf_package_decodes_them(type):
    data = np.random.default_rng(1).integers(0, 256, (150, row_bytes(type, weights(type).shape[1])), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, type)
    finite = np.isfinite(expected).all(axis=1)
    assert [all_finite(row[None], type) for row in data] == finite.tolist()
    assert 20 < finite.sum() < len(data)
    assert np.array_equal(decode(data[finite], type), expected[finite])


@pytest.mark.parametrize("type", [Type.Q8_0, *FLOAT_TYPES], ids=lambda type: type.name)
def test_plain_rounding_gives_the_gguf_package_s_bytes(type):
    x = weights(type) * np.float32([*np.logspace(-6, 4, 35), 1e-30, 1e-33])[:, None]  # dead rows too
    x[0, :32] = np.arange(32) * 4 + 2.5
    x[0, 0] = 127  # so that the rest are ties
    data = encode(x, type)
    assert data.tobytes() == gguf.quantize(x, type).tobytes()
    assert np.array_equal(decode(data, type), gguf.dequantize(data, type))


@pytest.mark.parametrize("type", [t for t in FORMATS if t != Type.Q8_0], ids=lambda type: type.name)
def test_importance_lowers_the_weighted_error_below_plain_rounding(type):
    x = weights(type)
    importance = np.random.default_rng(2).lognormal(0, 1.5, x.shape[1]).astype(np.float32)

    def error(rounded):
        return ((rounded - x) ** 2 @ importance).sum()

    guided = error(gguf.dequantize(encode(x, type, importance), type))
    share = 1 if type in FOR_TRAINED_WEIGHTS else 0.9  # which have few scales to choose from
    assert guided < share * min(error(plainly_rounded(x, type)), error(gguf.dequantize(encode(x, type), type)))


@pytest.mark.parametrize("type", [Type.IQ4_NL], ids=["IQ4_NL"])
def test_each_weight_gets_the_nearest_codebook_level(type):
    x = weights(type, rows=200)
    data = encode(x, type)
    choices = data.reshape(-1, 18).view(np.float16)[:, :1, None] * np.float32(FORMATS[type].codebook)
    least = np.abs(x.reshape(-1, 32, 1) - choices).min(axis=-1)
    np.testing.assert_allclose(np.abs(decode(data, type) - x).reshape(-1, 32), least, atol=1e-7)


@block_types
@pytest.mark.parametrize("source", [Type.F16, Type.BF16], ids=["F16", "BF16"])
def test_bytes_depend_on_neither_the_source_type_nor_the_neighbouring_rows(type, source):
    narrow = encode(weights(type), source)
    expected = encode(decode(narrow, source), type)
    assert np.array_equal(recode(narrow, source, type), expected)
    assert np.array_equal(recode(narrow[3:4], source, type), expected[3:4])


@block_types
@pytest.mark.parametrize("importance", [None, 0.0, "spike"])
def test_awkward_blocks_stay_finite_and_no_worse_than_plain_rounding(type, importance):
    x = weights(type, rows=9)
    x[0], x[1], x[2], x[3] = 0, 0.25, -3, 1e-40
    x[4] *= 1e-20
    x[5, ::64] = 500
    x[6] = np.abs(x[6]) + 1
    x[7] *= 1e5
    x[8, 32:] = 0
    weight = None if importance is None else np.zeros(x.shape[1], np.float32)
    if importance == "spike":
        weight[5] = 1e30
    with np.errstate(all="ignore"):
        rounded, plain = decode(encode(x, type, weight), type), np.nan_to_num(plainly_rounded(x, type))
    assert not rounded[0].any()
    assert np.isfinite(rounded).all()
    shares = np.ones(x.shape[1]) / x.shape[1] if importance != "spike" else weight / weight.sum()
    ours, theirs = (np.sqrt((y - x).astype(float) ** 2 @ shares) for y in (rounded, plain))
    # Plain rounding here has exact scales, where a file has F16 ones with a few bits for each sub-block.
    slack = np.abs(x).max(axis=1) * (0.01 if not FORMATS[type].lattice else 0.1) + 1e-20
    assert (ours <= theirs + slack).all()


@pytest.mark.parametrize("type", [*FORMATS, Type.F16], ids=lambda type: type.name)
@pytest.mark.parametrize("value", [5e9, -1e20, 3e38])
def test_values_past_a_type_s_range_are_an_error(type, value):
    x = weights(type)
    x[20, 7] = value if type != Type.MXFP4 else 3 * min(abs(value), 1e38)
    with pytest.raises(OverflowError, match=type.name):
        encode(x, type)


@pytest.mark.parametrize(("type", "least"), [(Type.Q2_K, 0.955), (Type.Q3_K, 0.985)], ids=["Q2_K", "Q3_K"])
def test_the_coarsest_k_types_shrink_weights_less_than_a_least_squares_fit(type, least):
    x = np.random.default_rng(0).standard_normal((64, 512), np.float32)
    assert least < np.vdot(decode(encode(x, type), type), x) / np.vdot(x, x) < 1
