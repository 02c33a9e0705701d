"""User files -> records -> shards -> the rows of a step -> a packed batch."""
