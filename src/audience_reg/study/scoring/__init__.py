"""How good a classifier is: metrics, their intervals, and calibration."""
