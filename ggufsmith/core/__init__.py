"""The model value, GGUF files, errors, threads and CPU detection."""
