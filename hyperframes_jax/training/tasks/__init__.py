"""Training of the LiDAR networks, one module per task. `train_lidar` selects the task by the config's type."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import apply_overrides
from hyperframes_jax.training.config import TrainerConfig, load_config
from hyperframes_jax.training.lidar_config import FrustumTraining, LidarForecastTrainConfig, PillarTraining

PRESETS: dict[str, TrainerConfig] = {
    "pillars": PillarTraining(),
    "frustums": FrustumTraining(),
    "forecaster": LidarForecastTrainConfig(),
}


def train_lidar(
    clips: Sequence[Clip | str | Path],
    out: str | Path,
    config: TrainerConfig | str | Path,
    *,
    init: str | Path | None = None,
    resume: bool = False,
    changes: Mapping[str, Any] | None = None,
) -> Path:
    """Train a LiDAR network, and return the newest checkpoint.

    Args:
        clips: Clips or their directories. The forecaster needs scans and poses, the other networks scans and 3D boxes.
        out: The run's directory.
        config: A config, a config file, or the name of a preset: `pillars`, `frustums` or `forecaster`.
        init: A model to take the initial weights from.
        resume: Continue the run in `out`, if there is one.
        changes: Fields of the config to replace, such as `{"steps": 100, "model.frames": 5}`.
    """
    base_config = load_config(config, PRESETS) if isinstance(config, str | Path) else config
    config = apply_overrides(base_config, changes or {})
    opened_clips = [clip if isinstance(clip, Clip) else Clip.open(clip) for clip in clips]
    # Each task is imported on demand, because each has its own heavy dependencies.
    if isinstance(config, LidarForecastTrainConfig):
        from hyperframes_jax.training.tasks.lidar_forecaster import train_forecaster

        return train_forecaster(opened_clips, out, config, init=init, resume=resume)
    if isinstance(config, PillarTraining):
        from hyperframes_jax.training.tasks.pillars import train_pillars

        return train_pillars(opened_clips, out, config, init=init, resume=resume)
    if isinstance(config, FrustumTraining):
        from hyperframes_jax.training.tasks.frustums import train_frustums

        return train_frustums(opened_clips, out, config, init=init, resume=resume)
    raise InputError(f"a {type(config).__name__} is not the config of a LiDAR network")
