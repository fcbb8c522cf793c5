"""Defaults that the functions use and `--help` shows."""

from typing import NamedTuple


class Effort(NamedTuple):
    tunes: bool  # rounds by GPTQ, and corrects for the errors of earlier layers
    uses_gradients: bool  # to allocate types and round on both sides
    scale_candidates: int  # for each sub-block under GPTQ; a type with offsets tries a grid as fine


EFFORTS = {
    "fast": Effort(tunes=False, uses_gradients=False, scale_candidates=0),
    "tuned": Effort(tunes=True, uses_gradients=False, scale_candidates=18),
    "best": Effort(tunes=True, uses_gradients=True, scale_candidates=27),
}
RELEASE_PRESETS = ("Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0")
CONTEXT = 512
CALIBRATION_TOKENS = 131_072  # unless a number of chunks is given
LONG_CONTEXT = 4096  # of the longest sequence in calibration and evaluation
HELLASWAG_TASKS = 400
HUB_FILE_LIMIT = "50GB"
HOST = "127.0.0.1"
PORT = 8080
GENERATION_CONTEXT = 4096
