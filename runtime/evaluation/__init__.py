"""Scores of a model, alone or against its base."""
