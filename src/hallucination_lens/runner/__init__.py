"""Planning, distributing and pruning a profile's chunks."""
