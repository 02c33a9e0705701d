"""Attention, token scoring, and models on disk."""
