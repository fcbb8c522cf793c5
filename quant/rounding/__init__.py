"""From floats to a type's codes: the scale search, GPTQ, and what guides and bounds them."""
