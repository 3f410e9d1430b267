"""The frustum network, which lifts 2D boxes to 3D with LiDAR returns, and the 2D head that can propose those boxes."""
