"""The training configs of the LiDAR networks: the pillar detector, the frustum network and the forecaster.

Field names are the keys of `run.json` and the names that `--set` takes.
"""

from dataclasses import dataclass, field

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.encoder import DEFAULT_ENCODER, DEFAULT_PATCH_BUDGET
from hyperframes_jax.models.frustums.config import FrustumConfig
from hyperframes_jax.models.lidar_network import LidarForecastConfig
from hyperframes_jax.models.pillars.config import GRID_SIDE_MULTIPLE, PillarConfig
from hyperframes_jax.training.config import HeadLossWeights, TrainerConfig


@dataclass(frozen=True)
class CropSamplingConfig:
    """The sampling and augmentation of the pillar network's training crops."""

    pillars: int = 96
    """The side length of a crop, in pillars."""
    points: int = 6144
    """The most points per scan in a crop. Points that share a voxel are dropped first."""
    boxes: int = 40
    """The most labels in a crop. Those nearest to its centre are used."""
    background: float = 0.35
    """The fraction of crops that are centred near an arbitrary return instead of an object."""
    far_m: float = 100.0
    """An object's sampling weight is proportional to `1 + (range / far_m) ** 2`."""
    pastes: int = 1
    """Attempts per crop to paste an object from another scan."""
    overlays: int = 12
    """Attempts per crop to add a patch of distant background, which is otherwise under-represented."""
    lift: float = 0.0005
    """The standard deviation of the ground's height offset, in metres per metre of range."""
    turn: float = 0.4
    """The largest yaw rotation of a scene, in radians. Scenes are also mirrored."""
    pose_noise_m: float = 0.05
    """The largest standard deviation of the position error that is added between consecutive frames."""
    pose_noise: float = 0.001
    """The largest standard deviation of the yaw error that is added between consecutive frames, in radians."""

    def __post_init__(self) -> None:
        magnitudes = (self.lift, self.turn, self.pose_noise_m, self.pose_noise)
        rules = {
            f"pillars is {GRID_SIDE_MULTIPLE}, 16, ... or 1024": (
                0 < self.pillars <= 1024 and not self.pillars % GRID_SIDE_MULTIPLE
            ),
            "points is from 1 to 1,000,000": 1 <= self.points <= 1_000_000,
            "boxes is from 1 to 1000": 1 <= self.boxes <= 1000,
            "background is from 0 to 1": 0 <= self.background <= 1,
            "far_m is above 0": self.far_m > 0,
            "pastes and overlays are from 0 to 64": 0 <= self.pastes <= 64 and 0 <= self.overlays <= 64,
            "lift, turn, pose_noise_m and pose_noise are from 0 to 4": all(0 <= value <= 4 for value in magnitudes),
        }
        for rule, is_satisfied in rules.items():
            if not is_satisfied:
                raise InputError(f"{rule}: {self}")


@dataclass(frozen=True)
class PillarLossWeights:
    """The weights of the pillar network's loss terms, relative to the centre heatmap's."""

    classes: float = 0.5
    boxes: float = 0.5
    velocity: float = 1.0
    close_up: float = 1.0
    """The weight of the refinement head's classification loss."""


@dataclass(frozen=True, kw_only=True)
class PillarTraining(TrainerConfig):
    """The settings for training the pillar network. The defaults are the `pillars` preset."""

    model: PillarConfig = field(default_factory=PillarConfig)
    sampling: CropSamplingConfig = field(default_factory=CropSamplingConfig)
    losses: PillarLossWeights = field(default_factory=PillarLossWeights)
    batch_size: int = 8
    learning_rate: float = 3e-3
    clip_norm: float = 5.0


@dataclass(frozen=True)
class FrustumAugmentationConfig:
    """The largest magnitude of each frustum augmentation. Each example applies a random fraction of each."""

    jitter: float = 0.08
    """The standard deviation of a 2D box's edges, as a fraction of its size."""
    rotation: float = 0.12
    """The yaw rotation of the object about its centre, in radians."""
    tilt: float = 0.025
    """The roll and pitch of the scene, in radians."""
    scale: float = 0.12
    """The logarithm of the object's scale factor along each of its axes."""
    noise_m: float = 0.03
    """The standard deviation of each cell's position."""
    dropout: float = 0.7
    """The probability that a cell is dropped."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < 1:
                raise InputError(f"{name} must be at least 0 and under 1, not {value}")


@dataclass(frozen=True, kw_only=True)
class FrustumTraining(TrainerConfig):
    """The settings for training the frustum network and its 2D head. The defaults are the `frustums` preset."""

    model: FrustumConfig = field(default_factory=FrustumConfig)
    losses: FrustumAugmentationConfig = field(default_factory=FrustumAugmentationConfig)
    """The augmentation, which the loss function applies on the training device."""
    frustums: int = 16
    """Objects per example. An example also has one image for the 2D head, which shows up to a quarter of them."""
    head_steps: int = 1000
    """The 2D head trains separately for this many steps. Then its boxes select frustums, and receive the 3D loss."""
    encoder: str = DEFAULT_ENCODER
    patch_budget: int = DEFAULT_PATCH_BUDGET
    batch_size: int = 8
    steps: int = 4000
    learning_rate: float = 2e-3
    warmup_steps: int = 200
    weight_decay: float = 0.02
    checkpoint_every: int = 1000
    log_every: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_integers(4, "frustums")
        self._require_integers(0, "head_steps")
        self._require_integers(1, "patch_budget")


@dataclass(frozen=True, kw_only=True)
class LidarForecastTrainConfig(TrainerConfig):
    """The settings for training the LiDAR forecaster. The defaults are the `forecaster` preset."""

    model: LidarForecastConfig = field(default_factory=LidarForecastConfig)
    losses: HeadLossWeights = field(default_factory=lambda: HeadLossWeights(obstacle_emphasis=1.5))
    crop: int = 48
    """The side length of a training crop, in cells."""
    around_movers: float = 0.5
    """The fraction of crops that are positioned to contain a mover."""
    batch_size: int = 8
    learning_rate: float = 3e-3

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.crop % GRID_SIDE_MULTIPLE or not 0 < self.crop <= min(self.model.grid.shape):
            raise InputError(f"crop is a multiple of {GRID_SIDE_MULTIPLE} that fits the grid, not {self.crop}")
        if not 0 <= self.around_movers <= 1:
            raise InputError(f"around_movers is from 0 to 1, not {self.around_movers}")
