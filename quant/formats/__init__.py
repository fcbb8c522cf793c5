"""The block types: their layouts as tables, and one codec for all."""
