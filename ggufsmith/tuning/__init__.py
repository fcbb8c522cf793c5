"""Quantization that watches the model run: the `tuned` and `best` efforts."""
