"""The decision model, its data and its calibration."""
