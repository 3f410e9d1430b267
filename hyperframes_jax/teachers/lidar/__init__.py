"""The LiDAR teacher and its stages."""
