"""Metrics and baselines for forecasts and 3D detections, and the calibration of score thresholds."""
