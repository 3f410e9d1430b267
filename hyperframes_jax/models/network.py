"""The camera forecasting network. It processes one instant, and `jax.vmap` makes a batch.

Image predictions are lifted to the BEV grid as in Lift-Splat (Philion and Fidler, 2020). BEV queries then read the
last second of image features as in BEVFormer (Li et al., 2022), and light heads turn the queries into a forecast.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int8

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.class_head import ClassHead
from hyperframes_jax.models.config import ModelConfig
from hyperframes_jax.models.decoder import BevDecoder
from hyperframes_jax.models.extensions import HEAD_MODULE_PREFIX, CustomHead
from hyperframes_jax.models.forecasting import ForecastHeads, MoverMemory, MoverState
from hyperframes_jax.models.geometric_features import FlowGeometry, compute_flow_geometry
from hyperframes_jax.models.heads import MapLogits
from hyperframes_jax.models.image_branch import ImageBranch, ImagePredictions
from hyperframes_jax.models.lifting import (
    GROUND_CHANNEL,
    IN_VIEW_CHANNEL,
    LIFTED_CHANNEL_COUNT,
    MOVER_BODY_CHANNEL,
    MOVER_SURFACE_CHANNEL,
    OBSTACLE_SURFACE_CHANNEL,
    LiftedFeatures,
    compute_ground_visibility,
    lift_to_bev,
)
from hyperframes_jax.models.observation import FEATURE_SCALE, Observation, ObservationGeometry
from hyperframes_jax.models.ops import Linear

_INITIAL_MAP_WEIGHTS = {
    (OBSTACLE_SURFACE_CHANNEL, "obstacle"): 0.8,
    (GROUND_CHANNEL, "drivable"): 0.6,
    (MOVER_SURFACE_CHANNEL, "present"): 0.5,
    (MOVER_BODY_CHANNEL, "present"): 0.5,
}
"""The initial weight from a lifted channel to a field of `MapLogits`. All other pairs start at zero."""


class NetworkOutput(NamedTuple):
    """The result of each stage of the forward pass. Under `jax.jit`, a stage that nothing reads is not computed."""

    flow_geometry: FlowGeometry
    image: ImagePredictions
    lifted: LiftedFeatures
    early_queries: Float[Array, "i j width"]
    """The input of the last decoder layer. Fine-tuning freezes everything before it."""
    queries: Float[Array, "i j width"]
    """The BEV features that the heads read."""
    maps: MapLogits
    """`obstacle`, `drivable`, `known` and `present` (movers) as logits, and `height_m`, each with a value per cell."""
    heads: dict[str, Array]
    """The output of each `CustomHead`, by name."""


class CameraNetwork(ForecastHeads):
    """Forecasts a hyperframe from frozen encoder features, optical flow, calibration and odometry."""

    config: ModelConfig

    def __init__(self, config: ModelConfig, feature_dim: int, rngs: nnx.Rngs, heads: Sequence[CustomHead] = ()) -> None:
        self.to_values = Linear(feature_dim, config.value_width, rngs=rngs)
        self.image_branch = ImageBranch(config, feature_dim, rngs)
        self.decoder = BevDecoder(config, rngs)
        super().__init__(config, _make_initial_map_kernel(), IN_VIEW_CHANNEL, rngs)
        self.class_head = ClassHead(config, feature_dim, rngs) if config.classes else None
        self.custom_head_names = tuple(head.name for head in heads)
        for head in heads:
            setattr(self, HEAD_MODULE_PREFIX + head.name, _build_custom_head(head, config.query_width, rngs))

    def __call__(self, observation: Observation, dropout_scale: Array | float = 1.0) -> NetworkOutput:
        """Run the forward pass. `dropout_scale` multiplies each channel of the encoder's features."""
        features, flow, detail, values, geometry = jax.tree.map(jnp.asarray, observation)
        geometry = self.mask_odometry(geometry)
        flow_geometry = compute_flow_geometry(flow, geometry)
        image = self.image_branch(features, jnp.asarray(dropout_scale / FEATURE_SCALE), detail, flow_geometry)
        lifted = lift_to_bev(image, flow_geometry, geometry, self.config)
        early_queries = self.decoder.run_early_layers(lifted, values, geometry)
        queries = self.decoder.run_last_layer(early_queries, values, geometry)
        maps = self.map_head(queries, lifted)
        return NetworkOutput(flow_geometry, image, lifted, early_queries, queries, maps, self.run_custom_heads(queries))

    def compute_forecast(
        self, observation: Observation, memory: MoverMemory, with_bev_features: bool = False
    ) -> tuple[dict[str, Any], MoverState]:
        """Return the arrays of a `Hyperframe`, and the mover state for the next call's `memory`."""
        output = self(observation)
        visible_ground = compute_ground_visibility(observation.geometry, self.config.grid)
        arrays, mover_state = self.decode_forecast(output, memory, visible_ground)
        if self.class_head is not None:
            features = jnp.asarray(observation.features)
            classification = self.class_head.classify_samples(features, output.image, output.flow_geometry)
            arrays["semantics"] = self.class_head.predict_footprints(
                classification.probabilities, classification.log_depth, output.flow_geometry, output.queries
            )
        return arrays | collect_optional_outputs(output.heads, output.queries, with_bev_features), mover_state

    def run_custom_heads(self, queries: Float[Array, "i j width"]) -> dict[str, Array]:
        """Return the output of each `CustomHead`, by name."""
        outputs = {name: getattr(self, HEAD_MODULE_PREFIX + name)(queries) for name in self.custom_head_names}
        for name, output in outputs.items():
            if not isinstance(output, jax.Array):
                raise InputError(f"head {name!r}: must return one array, not a {type(output).__name__}")
        return outputs

    def project_values(
        self, features: Int8[Array, "*n rows columns feature"], dropout_scale: Array | float = 1.0
    ) -> Float[Array, "*n rows columns value"]:
        """Project int8 encoder `features` to attention values with `config.value_width` channels.

        The result depends on one frame only, so streaming inference caches it.
        """
        return self.to_values(features, dropout_scale / FEATURE_SCALE)

    def mask_odometry(self, geometry: ObservationGeometry) -> ObservationGeometry:
        """Replace every relative pose with the identity if `config.odometry` is off."""
        if self.config.odometry:
            return geometry
        identity = jnp.broadcast_to(jnp.eye(4), geometry.past_from_base.shape)
        return geometry._replace(past_from_base=identity, flow_previous_from_base=identity[0])


def collect_optional_outputs(head_outputs: dict[str, Any], queries: Any, with_bev_features: bool) -> dict[str, Any]:
    """Return the `heads` and `bev_features` of a `Hyperframe`, by field name. Those that are unused are omitted."""
    outputs: dict[str, Any] = {"heads": head_outputs} if head_outputs else {}
    if with_bev_features:
        outputs["bev_features"] = queries
    return outputs


def _build_custom_head(head: CustomHead, query_width: int, rngs: nnx.Rngs) -> nnx.Module:
    module = head.function(query_width, rngs, **head.settings)
    if not isinstance(module, nnx.Module) or jax.tree.leaves(nnx.state(module, nnx.Not(nnx.Param))):
        raise InputError(f"head {head.name!r}: must be an nnx.Module whose arrays are all nnx.Param")
    return module


def _make_initial_map_kernel() -> Float[np.ndarray, "channels maps"]:
    kernel = np.zeros((LIFTED_CHANNEL_COUNT, len(MapLogits._fields)), np.float32)
    for (channel, map_name), weight in _INITIAL_MAP_WEIGHTS.items():
        kernel[channel, MapLogits._fields.index(map_name)] = weight
    return kernel
