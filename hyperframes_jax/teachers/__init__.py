"""Teachers convert a clip into training targets, from its cameras, its LiDAR or its labels."""
