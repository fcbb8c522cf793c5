"""The bundled texts."""

from pathlib import Path

CALIBRATION_TEXT = Path(__file__).with_name("calibration.txt")
EVALUATION_TEXT = Path(__file__).with_name("evaluation.txt")
PROMPTS = Path(__file__).with_name("prompts.toml")
KINDS = Path(__file__).with_name("kinds.toml")
