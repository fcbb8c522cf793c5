"""Hugging Face checkpoints as lazy GGUF models."""
