"""LiDAR odometry and mapping: scan-to-submap registration, loop closure, and localisation in a prior map.

`streaming.LidarOdometry` combines the front end in `tracking` with the back end in `mapping`.
"""
