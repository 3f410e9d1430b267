"""Temporal pillars: a network from LiDAR scans to features on a BEV grid, and to 3D boxes."""
