"""Checkpoint files to lazy tensors."""
