"""Load any of the four types of model from a run, a checkpoint, a model directory, a Hub id or the packaged weights.

A model directory holds `config.json` and `model.safetensors`, and no optimiser state. The `model_type` key of the
config selects the network. Release 0.1.0 did not write that key, so its files are identified by their other keys.
"""

import atexit
import json
import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.serialization import read_dataclass
from hyperframes_jax.core.storage import copy_files, is_remote, parse_location
from hyperframes_jax.models.checkpoints import find_best_checkpoint, list_checkpoints
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.encoder import Encoder, EncoderIdentity
from hyperframes_jax.models.extensions import (
    HEAD_MODULE_PREFIX,
    CustomHead,
    ExtensionRecord,
    require_recorded_extensions,
    select_extensions,
)
from hyperframes_jax.models.frustums.config import FrustumConfig, ObjectClass
from hyperframes_jax.models.frustums.network import FrustumNetwork
from hyperframes_jax.models.network import CameraNetwork
from hyperframes_jax.models.pillars.config import PillarConfig
from hyperframes_jax.models.weights import (
    CONFIG_FILE,
    FORMAT_VERSION,
    WEIGHTS_FILE,
    Weights,
    build_abstract_network,
    fetch_model_files,
    merge_network,
    read_weights,
    write_model,
)

if TYPE_CHECKING:
    from hyperframes_jax.models.lidar_network import LidarForecastConfig

PACKAGED_MODELS_DIRECTORY = Path(__file__).parents[1] / "weights"
DEFAULT_MIN_SCORE = 0.2
"""The score threshold of a frustum model whose config stores none."""

ModelType = Literal["camera", "lidar_forecaster", "pillars", "frustums"]


class _ModelTypeInfo(NamedTuple):
    legacy_keys: set[str]
    """The top-level keys that identify a `config.json` without `model_type`."""
    description: str
    command: str
    """The command that takes this type of model."""


_MODEL_TYPES: dict[ModelType, _ModelTypeInfo] = {
    "camera": _ModelTypeInfo({"model", "encoder"}, "a camera model", "predict"),
    "lidar_forecaster": _ModelTypeInfo({"codes", "points"}, "a LiDAR forecaster", "predict"),
    "pillars": _ModelTypeInfo({"pillar_m"}, "a pillars model (a LiDAR detector)", "lidar detect"),
    "frustums": _ModelTypeInfo({"frustums"}, "a frustums model (a 2D-to-3D box lifter)", "lidar lift"),
}


@dataclass(frozen=True)
class CameraNetworkConfig:
    """The `config.json` of a camera model: its architecture, and the encoder that it was trained on."""

    model: ModelConfig
    encoder: EncoderIdentity
    heads: tuple[ExtensionRecord, ...] = ()
    """The custom heads. A file gives only their records; the network has those that are `CustomHead` objects."""
    model_type: Literal["camera"] = field(default="camera", kw_only=True, repr=False)

    def build_network(self, rngs: nnx.Rngs) -> CameraNetwork:
        """Construct the network with random weights."""
        return CameraNetwork(self.model, self.encoder.feature_dim, rngs, select_extensions(self.heads, CustomHead))

    def require_encoder(self, encoder: EncoderIdentity) -> None:
        """Raise `InputError` unless `encoder` gives the features that the model was trained on."""
        if encoder != self.encoder:
            raise InputError(f"the model was trained on {self.encoder}, not on {encoder}")


@dataclass(frozen=True)
class FrustumNetworkConfig:
    """The `config.json` of a frustum model."""

    frustums: FrustumConfig
    kinds: tuple[ObjectClass, ...]
    """The object classes. The field's name is a stored key."""
    encoder: EncoderIdentity
    min_score: float = field(default=DEFAULT_MIN_SCORE, compare=False)
    """The score threshold of a box that was lifted from a proposal of the 2D head. Training calibrates it."""
    model_type: Literal["frustums"] = field(default="frustums", kw_only=True, repr=False)

    def __post_init__(self) -> None:
        if not 0 < self.min_score <= 1:
            raise InputError(f"min_score is above 0 and at most 1, not {self.min_score}")

    def build_network(self, rngs: nnx.Rngs) -> FrustumNetwork:
        """Construct the network with random weights."""
        return FrustumNetwork(self.frustums, self.kinds, self.encoder.feature_dim, rngs)

    def load_encoder(self) -> Encoder:
        """Load the encoder that the 2D head was trained on, and check its identity."""
        encoder = Encoder.load(self.encoder.name, self.encoder.patch_budget)
        if encoder.identity != self.encoder:
            raise InputError(f"the 2D head was trained on {self.encoder}, not on {encoder.identity}")
        return encoder


def load_model[ConfigT: CameraNetworkConfig | LidarForecastConfig | PillarConfig | FrustumNetworkConfig](
    name: str | Path, config_type: type[ConfigT], override_config: Callable[[ConfigT], ConfigT] | None = None
) -> tuple[ConfigT, Weights]:
    """Load a model's config and weights.

    Args:
        name: A run, checkpoint or model directory, a Hugging Face Hub id, or `sim` for the packaged weights.
        config_type: The config class of the expected type of model. Any other type raises `InputError`.
        override_config: Maps the stored config to the one that is returned. The weights must fit the result, except
            that a class head is dropped if the result has no classes, and so is a custom head without its code.
    """
    model_directory = find_model_directory(name, config_type.model_type)
    require_model_type(model_directory, config_type.model_type, name)
    config = read_dataclass(model_directory / CONFIG_FILE, config_type, FORMAT_VERSION)
    if override_config is None:
        return config, read_weights(model_directory, config, (HEAD_MODULE_PREFIX,))
    config = override_config(config)
    return config, read_weights(model_directory, config, (HEAD_MODULE_PREFIX, "class_head."))


def find_model_directory(name: str | Path, model_type: ModelType = "camera") -> Path:
    """Return the local directory of the inference weights. For a run, it is that of the best checkpoint.

    The string `sim` always means the packaged model of `model_type`; `./sim` is a directory.
    """
    file_names = CONFIG_FILE, WEIGHTS_FILE
    if name == "sim":
        directory_name = model_type if model_type in ("pillars", "frustums") else "sim"
        return fetch_model_files(PACKAGED_MODELS_DIRECTORY / directory_name, file_names)
    path = parse_location(name).expanduser()
    if list_checkpoints(path):
        name = path = find_best_checkpoint(path) / "model"
    elif (path / "run.json").exists():
        raise InputError(f"{name}: this run has no checkpoint yet")
    elif (path / "model" / CONFIG_FILE).exists():
        name = path = path / "model"
    if is_remote(path):
        if not (path / CONFIG_FILE).exists():
            raise InputError(f"{path}: holds no model")
        name = Path(tempfile.mkdtemp())
        atexit.register(shutil.rmtree, name)
        copy_files(path, name, file_names)
    return fetch_model_files(name, file_names)


def read_model_type(model_directory: Path) -> ModelType | None:
    """Return the type of a model, or None for an unreadable or unrecognised config, which `load_model` reports."""
    try:
        values = dict(json.loads((model_directory / CONFIG_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None
    if "model_type" in values:
        matches = (model_type for model_type in _MODEL_TYPES if model_type == values["model_type"])
    else:
        matches = (model_type for model_type, info in _MODEL_TYPES.items() if info.legacy_keys <= values.keys())
    return next(matches, None)


def is_lidar_forecaster(model_directory: Path) -> bool:
    """Return whether the directory holds a LiDAR forecaster. An unreadable config gives False."""
    return read_model_type(model_directory) == "lidar_forecaster"


def require_model_type(model_directory: Path, expected_type: ModelType, name: str | Path) -> None:
    """Raise `InputError` if the model has another type. The message refers to the model as `name`."""
    actual_type = read_model_type(model_directory)
    if actual_type is not None and actual_type != expected_type:
        actual = _MODEL_TYPES[actual_type]
        raise InputError(
            f"{name}: is {actual.description}, not {_MODEL_TYPES[expected_type].description}; "
            f"`hyperframes {actual.command}` takes this model"
        )


@dataclass(frozen=True)
class SavedModel:
    """A camera model's config and weights."""

    settings: CameraNetworkConfig
    weights: Weights
    omitted_heads: tuple[ExtensionRecord, ...] = ()
    """The stored custom heads that were not loaded, and are in neither `settings` nor `weights`."""

    @classmethod
    def load(
        cls, name: str | Path, architecture: ModelConfig | None = None, heads: Sequence[CustomHead] = ()
    ) -> "SavedModel":
        """Call `load_model`. `architecture` replaces the stored one, and the weights must fit it.

        Of the stored custom heads, only `heads` are loaded.
        """
        if not all(isinstance(head, CustomHead) for head in heads):
            raise InputError("heads must be a sequence of CustomHead objects")
        heads_by_name = {head.name: head for head in heads}

        def override_config(stored: CameraNetworkConfig) -> CameraNetworkConfig:
            require_recorded_extensions(heads, stored.heads, name)
            merged_heads = tuple(heads_by_name.get(record.name, record) for record in stored.heads)
            return replace(stored, model=architecture or stored.model, heads=merged_heads)

        config, weights = load_model(name, CameraNetworkConfig, override_config if architecture or heads else None)
        omitted_heads = tuple(record for record in config.heads if record.name not in heads_by_name)
        return cls(replace(config, heads=select_extensions(config.heads, CustomHead)), weights, omitted_heads)

    @property
    def codebook_m(self) -> Float[np.ndarray, "codes steps 2"]:
        """The displacements of each token, at `settings.model.horizon.trajectory_times_s`."""
        return np.asarray(merge_network(self.settings, self.weights).codebook.trajectories)

    def remove_classes(self) -> "SavedModel":
        """Return a copy without the class names and the class head that fine-tuning added."""
        weights = {
            collection: {name: arrays for name, arrays in modules.items() if name != "class_head"}
            for collection, modules in self.weights.items()
        }
        settings = replace(self.settings, model=replace(self.settings.model, classes=()))
        return replace(self, settings=settings, weights=weights)

    def load_encoder(self, location: str | Path | None = None, dtype: DTypeLike | None = None) -> Encoder:
        """Load the model's encoder from `location`, or by default by its recorded name."""
        return Encoder.load(location or self.settings.encoder.name, self.settings.encoder.patch_budget, dtype)

    def save(self, output_directory: Path) -> None:
        """Write the model to a new directory."""
        write_model(output_directory, self.settings, self.weights)


class PillarModel(NamedTuple):
    """A pillar detector's config and weights."""

    config: PillarConfig
    weights: Weights

    @classmethod
    def load(cls, name: str | Path = "sim") -> "PillarModel":
        """Call `load_model`. The default is the packaged detector."""
        return cls(*load_model(name, PillarConfig))

    def truncate_frames(self, frames: int) -> "PillarModel":
        """Return a faster model that fuses only `frames` scans. It matches this one with the older scans missing."""
        if not 1 <= frames <= self.config.frames:
            raise InputError(f"this model fuses 1 to {self.config.frames} frames, not {frames}")
        config = replace(self.config, frames=frames)
        target_params = build_abstract_network(config)[1]["params"]
        source_params = {name: self.weights["params"][name] for name in target_params}
        params = jax.tree.map(lambda source, target: source[: len(target)], source_params, target_params)
        return PillarModel(config, self.weights | {"params": params})

    def select_compatible_weights(self, config: PillarConfig) -> tuple[Weights, list[str]]:
        """Return the weights of the modules that fit `config`, and the names of those that must be initialised."""
        source_params = self.weights["params"]
        source_shapes = jax.tree.map(lambda leaf: leaf.shape, source_params)
        target_shapes = jax.tree.map(lambda leaf: leaf.shape, build_abstract_network(config)[1]["params"])
        compatible = [name for name in target_shapes if source_shapes.get(name) == target_shapes[name]]
        if [name.lower() for name in config.classes] != [name.lower() for name in self.config.classes]:
            compatible = [name for name in compatible if name not in ("classifier", "judge")]
        return {"params": {name: source_params[name] for name in compatible}}, sorted(target_shapes.keys() - compatible)
