"""For `hyperframes finetune --config`: a hundred objects or more, which need more frames and steps than the default."""

from hyperframes_jax.finetuning.config import FinetuneConfig

config = FinetuneConfig(frames=1000, steps=1000)
