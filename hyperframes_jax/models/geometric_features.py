"""Camera-independent features of each image sample, from optical flow, calibration and odometry. No weights."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from hyperframes_jax.geometry.camera import MIN_VISIBLE_DEPTH_M
from hyperframes_jax.geometry.projection import (
    Matrix,
    apply_matrix,
    apply_pose,
    compute_camera_motion,
    compute_ground_inverse_depth,
    compute_sample_pixels,
    unproject_pixels,
)
from hyperframes_jax.models.layers import apply_gaussian_blur
from hyperframes_jax.models.observation import ObservationGeometry

GEOMETRIC_FEATURE_COUNT = 24
MOTION_FEATURE_COUNT = 13
MAX_DEPTH_M = 100.0
TYPICAL_LOG_DEPTH = 2.5
"""About 12 m. Features subtract it from a log depth to centre it."""
FLOW_NOISE_RADPS = 0.01
"""Flow below this is mostly noise."""
HALF_CONFIDENCE_TEXTURE = 0.1
HALF_CONFIDENCE_MISMATCH = 0.3
LOCAL_FIT_SIGMA_SAMPLES = 1.5
WIDE_FIT_SIGMA_SAMPLES = 4.0
RELATIVE_DAMPING = 1e-4
MAX_VELOCITY_MPS = 40
"""Each component of a fitted velocity is clipped to this."""

SampleMap = Float[Array, "rows columns"]


class FlowGeometry(NamedTuple):
    """One camera's samples. Image motion is in normalised image coordinates a second, and points back in time."""

    rays: Float[Array, "rows columns 3"]
    """In the base frame, scaled to unit optical depth."""
    flow: Float[Array, "rows columns 2"]
    """The measured flow, derotated."""
    sensitivity: Float[Array, "rows columns 2 3"]
    """The Jacobian of the flow of a point at unit depth with respect to the base's velocity."""
    parallax: Float[Array, "rows columns 2"]
    """The flow of a static point at unit depth."""
    texture: SampleMap
    mismatch: SampleMap
    ground_inverse_depth: SampleMap
    """Of flat ground; negative above the horizon."""
    position_m: Float[Array, "3"]
    """Of the camera, in the base frame."""
    velocity_mps: Float[Array, "3"]
    """Of the camera, in the base frame."""
    spacing: Float[Array, "2"]
    """The tangent of the angle between neighbouring samples, horizontally and vertically."""
    has_flow: Float[Array, ""]
    """0 on a cold start, and otherwise 1."""

    @property
    def triangulated_inverse_depth(self) -> SampleMap:
        """The inverse depth that best explains the flow if nothing moves. It falls to 0 without parallax."""
        return (self.flow * self.parallax).sum(-1) / ((self.parallax**2).sum(-1) + FLOW_NOISE_RADPS)

    @property
    def confidence(self) -> SampleMap:
        """The reliability of the flow, from 0 to 1."""
        texture_weight = self.has_flow * self.texture / (self.texture + HALF_CONFIDENCE_TEXTURE)
        return texture_weight / (1 + (self.mismatch / HALF_CONFIDENCE_MISMATCH) ** 2)


def compute_flow_geometry(flow: Float[Array, "cameras rows columns 4"], geometry: ObservationGeometry) -> FlowGeometry:
    """Convert the output of `estimate_flow` to a `FlowGeometry` whose fields have a leading camera axis."""
    has_flow = (geometry.flow_dt_s > 0).astype(jnp.float32)
    rate_hz = has_flow / jnp.maximum(geometry.flow_dt_s, 1e-3)
    previous_from_base = geometry.flow_previous_from_base

    def convert_camera(flow: Array, intrinsics: Matrix, size: Array, base_from_camera: Matrix) -> FlowGeometry:
        pixels = compute_sample_pixels(size, flow.shape)
        position_m = base_from_camera[:3, 3]
        rays = unproject_pixels(intrinsics, pixels)
        previous_rays = unproject_pixels(intrinsics, pixels + flow[..., :2] * has_flow)
        # A point at depth z was at z * rotated_rays + translation_m, which lies on `previous_rays`.
        # That constraint is linear in translation_m / z.
        rotated_rays, translation_m = compute_camera_motion(base_from_camera, previous_from_base, rays)
        axes = apply_matrix(base_from_camera.T, previous_from_base[:3, :3].T).T
        displacement_m = apply_pose(previous_from_base, position_m) - position_m
        return FlowGeometry(
            rays=apply_matrix(base_from_camera, rays),
            flow=(previous_rays[..., :2] * rotated_rays[..., 2:] - rotated_rays[..., :2]) * rate_hz,
            sensitivity=axes[:2] - previous_rays[..., :2, None] * axes[2],
            parallax=(translation_m[:2] - previous_rays[..., :2] * translation_m[2]) * rate_hz,
            texture=flow[..., 2] * has_flow,
            mismatch=flow[..., 3] * has_flow,
            ground_inverse_depth=compute_ground_inverse_depth(base_from_camera, rays),
            position_m=position_m,
            velocity_mps=apply_matrix(previous_from_base.T, displacement_m) * rate_hz,
            spacing=size / jnp.array(flow.shape[1::-1]) / jnp.diagonal(intrinsics)[:2],
            has_flow=has_flow,
        )

    cameras = (geometry.intrinsics, geometry.image_size, geometry.base_from_camera)
    return jax.vmap(convert_camera)(flow.astype(jnp.float32), *cameras)


def to_log_depth(inverse_depth: SampleMap) -> SampleMap:
    """Convert an inverse depth to a log depth between `MIN_VISIBLE_DEPTH_M` and `MAX_DEPTH_M`."""
    return -jnp.log(jnp.clip(inverse_depth, 1 / MAX_DEPTH_M, 1 / MIN_VISIBLE_DEPTH_M))


def apply_symlog(values: Float[Array, "*n"], scale: float) -> Float[Array, "*n"]:
    """Compress `values` symmetrically: linearly below `scale`, which has their unit, and logarithmically above it."""
    return 0.5 * jnp.sign(values) * jnp.log1p(jnp.abs(values) / scale)


def _stack_channels(*channels: Array) -> Float[Array, "rows columns channels"]:
    return jnp.stack(jnp.broadcast_arrays(*channels), -1)


def compute_geometric_features(camera: FlowGeometry) -> Float[Array, "rows columns features"]:
    """Return the image branch's geometric inputs, each scaled to about unit size.

    They are finite for a stationary camera and on a cold start.
    """
    flow_x, flow_y = jnp.moveaxis(camera.flow, -1, 0)
    parallax_x, parallax_y = jnp.moveaxis(camera.parallax, -1, 0)
    parallax = jnp.sqrt(parallax_x**2 + parallax_y**2 + FLOW_NOISE_RADPS)
    inverse_depth = camera.triangulated_inverse_depth
    ground_inverse_depth = jnp.maximum(camera.ground_inverse_depth, 0)
    residual_flow = camera.flow - jnp.maximum(inverse_depth, ground_inverse_depth)[..., None] * camera.parallax
    direction = camera.rays / jnp.linalg.norm(camera.rays, axis=-1, keepdims=True)
    height_m = camera.position_m[2] + camera.rays[..., 2] * jnp.exp(to_log_depth(inverse_depth))
    return _stack_channels(
        apply_symlog(flow_x, scale=2 * FLOW_NOISE_RADPS),
        apply_symlog(flow_y, scale=2 * FLOW_NOISE_RADPS),
        apply_symlog(parallax_x, scale=0.5),
        apply_symlog(parallax_y, scale=0.5),
        apply_symlog(parallax, scale=0.3),
        apply_symlog(inverse_depth, scale=0.02),
        apply_symlog(height_m, scale=0.5),
        # Negative where the sample triangulates to below the ground, which only a mover can do.
        apply_symlog((inverse_depth - ground_inverse_depth) * parallax, scale=FLOW_NOISE_RADPS),
        # The epipolar residual.
        apply_symlog(jnp.abs(flow_x * parallax_y - flow_y * parallax_x) / parallax, scale=FLOW_NOISE_RADPS),
        apply_symlog(jnp.linalg.norm(residual_flow, axis=-1), scale=FLOW_NOISE_RADPS) * camera.confidence * 2,
        # The horizontal and vertical expansion rates.
        apply_symlog(jnp.asarray(jnp.gradient(flow_x, axis=1)) / camera.spacing[0], scale=0.2),
        apply_symlog(jnp.asarray(jnp.gradient(flow_y, axis=0)) / camera.spacing[1], scale=0.2),
        3 * camera.texture,
        2 * camera.mismatch,
        2 * camera.confidence - 1,
        apply_symlog(camera.ground_inverse_depth, scale=0.02),
        direction[..., 0] - 1,
        2 * direction[..., 1],
        3 * direction[..., 2],
        jnp.log(jnp.maximum(camera.position_m[2], MIN_VISIBLE_DEPTH_M)),
        jnp.log(camera.spacing[1] / 0.02),
        apply_symlog(camera.velocity_mps[0], scale=2.0),
        apply_symlog(camera.velocity_mps[1], scale=2.0),
        1 - camera.has_flow,
    )


def compute_contact_log_depth(camera: FlowGeometry, ground_probability: SampleMap) -> SampleMap:
    """Return the log depth of flat ground at the first ground sample below each sample.

    That is the ground contact point of an upright object.
    """
    edge_offset_rows = 1 - ground_probability / 2
    inverse_depth_per_row = jnp.asarray(jnp.gradient(camera.ground_inverse_depth, axis=0))
    edge_log_depth = to_log_depth(camera.ground_inverse_depth - edge_offset_rows * inverse_depth_per_row)
    ground_probability = ground_probability.at[-1].set(1)

    def blend_row(contact_below: Array, row: tuple[Array, Array]) -> tuple[Array, Array]:
        row_probability, row_log_depth = row
        contact = contact_below + row_probability * (row_log_depth - contact_below)
        return contact, contact

    return jax.lax.scan(blend_row, edge_log_depth[-1], (ground_probability, edge_log_depth), reverse=True)[1]


def fit_velocity(
    camera: FlowGeometry, depth_m: SampleMap, weight: SampleMap, sigma: float
) -> Float[Array, "rows columns 2"]:
    """Fit a horizontal velocity to the flow in a Gaussian window of `sigma` samples, by weighted least squares."""
    residual = camera.flow - camera.parallax / depth_m[..., None]
    jacobian_x, jacobian_y = (-camera.sensitivity[..., axis] / depth_m[..., None] for axis in range(2))
    factor_pairs = (
        (jacobian_x, jacobian_x),
        (jacobian_x, jacobian_y),
        (jacobian_y, jacobian_y),
        (jacobian_x, residual),
        (jacobian_y, residual),
    )
    products = jnp.stack([(left * right).sum(-1) for left, right in factor_pairs])
    # The normal equations are [[xx, xy], [xy, yy]] @ velocity = [x_residual, y_residual].
    xx, xy, yy, x_residual, y_residual = apply_gaussian_blur(products * weight, sigma)
    damping = RELATIVE_DAMPING * (xx + yy) + 1e-10
    xx += damping
    yy += damping
    numerators = _stack_channels(yy * x_residual - xy * y_residual, xx * y_residual - xy * x_residual)
    return jnp.clip(numerators / (xx * yy - xy**2)[..., None], -MAX_VELOCITY_MPS, MAX_VELOCITY_MPS)


def compute_motion_features(
    camera: FlowGeometry, log_depth: SampleMap, mover_probability: SampleMap
) -> tuple[Float[Array, "rows columns features"], Float[Array, "rows columns 3 2"]]:
    """Return the features that need an initial depth and segmentation, and three candidate velocities in m/s.

    The candidates are the camera's own velocity, and a local and a wide fit to the flow.
    """
    depth_m = jnp.exp(log_depth)
    residual_mps = camera.flow * depth_m[..., None] - camera.parallax
    weight = camera.confidence * (mover_probability**2 + 1e-3)
    local_mps = fit_velocity(camera, depth_m, weight, LOCAL_FIT_SIGMA_SAMPLES)
    wide_mps = fit_velocity(camera, depth_m, weight, WIDE_FIT_SIGMA_SAMPLES)
    ego_mps = jnp.broadcast_to(camera.velocity_mps[:2], local_mps.shape)
    scalars = _stack_channels(
        log_depth - TYPICAL_LOG_DEPTH,
        apply_symlog(camera.position_m[2] + camera.rays[..., 2] * depth_m, scale=0.5),
        jnp.clip(to_log_depth(camera.triangulated_inverse_depth) - log_depth, -2, 2),
        apply_symlog(jnp.linalg.norm(residual_mps, axis=-1), scale=0.3),
        apply_symlog(jnp.linalg.norm(wide_mps, axis=-1), scale=1.0),
        apply_symlog(jnp.linalg.norm(wide_mps - ego_mps, axis=-1), scale=1.0),
        apply_symlog(jnp.linalg.norm(wide_mps - local_mps, axis=-1), scale=1.0),
    )
    vectors = apply_symlog(jnp.concatenate([residual_mps, local_mps, wide_mps], -1), scale=1.0)
    return jnp.concatenate([scalars, vectors], -1), jnp.stack([ego_mps, local_mps, wide_mps], -2)
