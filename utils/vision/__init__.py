"""Vision-language models and their data."""
