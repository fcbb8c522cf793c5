"""Tokenizer export. A tokenizer is recognised by its rules, never by a hash of its output."""
