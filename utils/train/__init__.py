"""Ranks, the optimizer step, checkpoints and logging. Knows no model and no loss."""
