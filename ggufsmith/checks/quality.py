"""How much a file may lose. Its measure is its twin: the source, plainly rounded to the same types."""

import math
from collections import Counter

from ggufsmith.checks.check import Check
from ggufsmith.core.errors import InputError
from ggufsmith.core.model import Model
from ggufsmith.quant.planning.roles import fitting_type, is_quantizable
from ggufsmith.quant.rounding.imatrix import Imatrix
from ggufsmith.quant.tensors import with_types
from ggufsmith.runtime.evaluation.agreement import Agreement
from ggufsmith.runtime.evaluation.comparison import Compared, is_worse

TWIN_FACTOR = 1.5  # a file is clearly worse past this many times its twin's loss
TWIN_ERRORS = 3  # and this many standard errors
LEAST_AGREEMENT = 0.5  # on top tokens; for pooled models, in cosine and in rank
_NEGLIGIBLE = 1e-5  # a loss that the order of sums can cause


def checked_bound(max_kld: float | None) -> float | None:
    if max_kld is not None and not max_kld >= 0:
        raise InputError(f"the most KL divergence must be 0 or more, not {max_kld}")
    return max_kld


def is_guided(file: Model) -> bool:
    return any(key.startswith("quantize.imatrix.") for key in file.metadata)


def twin_of(file: Model, source: Model, imatrix: Imatrix | None) -> Model:
    """Its tensors are rounded as they are read. Those that the file holds fused or apart take its commonest type."""
    types = Counter(t.type for name, t in file.tensors.items() if is_quantizable(name, t)).most_common(1)
    plan = {}
    for name, tensor in source.tensors.items():
        if name in file.tensors:
            plan[name] = fitting_type(tensor, file.tensors[name].type)
        else:
            plan[name] = fitting_type(tensor, types[0][0]) if types and is_quantizable(name, tensor) else tensor.type
    return with_types(source, plan, {}, imatrix)


def check_quality(file: Compared, twin: Compared, max_kld: float | None) -> Check:
    quality = file.quality
    count = len(twin.losses)
    own = float(file.losses[:count].mean())
    twins = float(twin.losses.mean())
    if isinstance(quality, Agreement):
        detail = f"cosine is {quality.cosine:.4f} and rank agreement {quality.rank_agreement:.4f}"
        sample = f"{count} passages"
        is_near = min(quality.cosine, quality.rank_agreement) >= LEAST_AGREEMENT
        bound = f"each must be at least {LEAST_AGREEMENT}"
    else:
        assert quality.kld is not None and quality.top1 is not None
        detail = f"KL divergence is {quality.kld:.4g} and top-1 agreement {quality.top1:.1%}"
        sample = f"{count} tokens"
        if max_kld is None:
            is_near = quality.top1 >= LEAST_AGREEMENT
            bound = "it must agree on half, unless --max-kld sets a bound"
        else:
            is_near = quality.kld <= max_kld
            bound = f"--max-kld is {max_kld:g}"
    beside = f"on {sample} it loses {own:.4g}, and its twin at the fast effort {twins:.4g}"
    if math.isnan(quality.loss) or is_worse(file.losses - _NEGLIGIBLE, twin.losses, TWIN_FACTOR, TWIN_ERRORS):
        return Check("quality", "failed", f"{detail}; {beside}")
    return (
        Check("quality", "passed", f"{detail}; {beside}")
        if is_near
        else Check("quality", "failed", f"{detail}; {bound}")
    )
