"""Block formats and presets. Arrays in, bytes out."""
