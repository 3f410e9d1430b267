"""Further training on a few real scans: hyperframes lidar train CLIP... --config THIS --init sim --out RUN"""

from hyperframes_jax.training.lidar_config import FrustumTraining

config = FrustumTraining(
    steps=300, head_steps=100, batch_size=1, frustums=32, learning_rate=3e-4, warmup_steps=30, average_decay=0.99
)
