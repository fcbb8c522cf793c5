"""Defaults that the functions use and `--help` shows."""

RELEASE_PRESETS = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
CONTEXT = 512
EFFORTS = ("fast", "tuned", "best")
