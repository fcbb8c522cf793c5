"""How much a quantized file may lose."""

from ggufsmith.checks.check import Check
from ggufsmith.runtime.metrics import Evaluation
from ggufsmith.runtime.pooling import Agreement

# By the start of a preset's name: a decoder's most mean KL divergence, and an encoder's least mean
# cosine and rank agreement.
BOUNDS = {
    "TQ": (4.0, 0.50, 0.30),
    "IQ1": (4.0, 0.50, 0.30),
    "IQ2": (2.5, 0.65, 0.45),
    "Q2": (2.0, 0.70, 0.50),
    "IQ3": (1.2, 0.80, 0.65),
    "Q3": (1.0, 0.85, 0.70),
    "Q4": (0.75, 0.93, 0.85),
    "IQ4": (0.75, 0.93, 0.85),
    "MXFP4": (0.75, 0.93, 0.85),
    "Q5": (0.6, 0.97, 0.90),
    "Q6": (0.6, 0.98, 0.93),
    "Q8": (0.1, 0.99, 0.95),
    "BF": (0.05, 0.99, 0.95),
    "F": (0.01, 0.99, 0.95),
}


def check_quality(preset: str, quality: Evaluation | Agreement) -> Check:
    most, cosine, ranks = next(bounds for start, bounds in BOUNDS.items() if preset.startswith(start))
    if isinstance(quality, Agreement):
        passed = quality.cosine >= cosine and quality.rank_agreement >= ranks
        detail = f"cosine is {quality.cosine:.4f} and rank agreement {quality.rank_agreement:.4f}"
        detail += f"; the bounds are {cosine} and {ranks}"
    else:
        passed = quality.kld is not None and quality.kld <= most
        detail = f"KL divergence is {quality.kld:.4f}, and the bound is {most}"
    return Check("quality", "passed" if passed else "failed", detail)
