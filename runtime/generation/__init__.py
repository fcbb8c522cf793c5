"""Text from a model that is held in memory."""
