"""A user's files -> records -> a data folder. Only prepare_memmap.py uses this package."""
