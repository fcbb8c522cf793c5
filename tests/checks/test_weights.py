import numpy as np
import pytest

from ggufsmith.checks.weights import check_weights
from ggufsmith.core.model import Model, Tensor


@pytest.mark.parametrize(
    ("scale", "noise", "status"),
    [
        (0.8, 0.95, "passed"),  # as error feedback leaves Granite's first attention output in IQ1_S
        (0.8, 0.4, "passed"),
        (2, 0, "failed"),
        (1.6, 0.8, "failed"),  # IQ1_S, doubled
        (0.5, 0, "failed"),
        (-1, 0, "failed"),
        (0, 1, "failed"),
        (1, 2, "failed"),
    ],
)
def test_rounding_noise_passes_and_a_wrong_matrix_does_not(scale, noise, status):
    source, other = np.random.default_rng(0).standard_normal((2, 64, 256), np.float32)
    models = (
        Model({}, {"blk.0.attn_q.weight": Tensor.from_floats(w)}) for w in (scale * source + noise * other, source)
    )
    assert check_weights(*models).status == status
