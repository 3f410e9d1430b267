"""Datasets, loaders, losses, checkpoints and the training loop. `tasks` holds the training of the LiDAR networks."""
