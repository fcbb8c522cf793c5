"""Bundled calibration and evaluation text."""
