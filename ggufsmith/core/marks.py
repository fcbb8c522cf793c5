"""The keys by which a file says how it was made."""

EFFORT_KEY = "ggufsmith.effort"  # only files that calibration guided have it
BOUNDED = "ggufsmith.bounded_correction"  # it was tuned within `quant.tolerance`
FOLDED = "ggufsmith.folded"  # its embedding was folded, though it was not tuned
REALLOCATED = "ggufsmith.reallocated"  # its types are not its preset's
USER_KEYS = "ggufsmith.user_keys"  # those that the user set or removed, and that the checks would compare

# Keys that start so describe the tensors, and stay with them.
OF_ROUNDING = ("quantize.", EFFORT_KEY, BOUNDED, FOLDED, REALLOCATED)
OF_TENSORS = ("general.file_type", "general.quantization_version", *OF_ROUNDING)
