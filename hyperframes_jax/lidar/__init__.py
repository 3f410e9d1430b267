"""LiDAR algorithms without learned parameters: deskewing, ground estimation, temporal fusion and submap odometry."""
