"""Preference losses and the reference cache."""
