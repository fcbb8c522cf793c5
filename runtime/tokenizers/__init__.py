"""Text to the token ids that llama.cpp gives, from a model's metadata alone."""
