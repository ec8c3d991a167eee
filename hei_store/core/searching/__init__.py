"""The stages of a search, the plan that steers them, and its calibration."""
