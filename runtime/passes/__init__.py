"""Text through a network, a layer at a time: the one loop, and what is gathered on the way."""
