"""The prefix-tree engine: every distinct token sequence runs through the model once."""
