"""Poses, cameras and their calibration, the BEV grid, boxes and bilinear sampling."""
