"""Runs a GGUF model from what llama.cpp reads of it, and nothing else."""
