"""Inference: the streaming forecasters and detectors, the functions that run them over clips, export, and ROS."""
