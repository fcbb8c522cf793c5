"""The stages joined up: one module for each command, and what they share."""
