"""The terms of a cost map: dilation, distance transform, steepness, blind zone and the movers' swept area.

Layers are indexed `[..., x, y]`. This module needs only NumPy.
"""

import math

import numpy as np
from jaxtyping import Bool, Float, Int, UInt8

from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.planning.robot import Robot

SLOPE_BASELINE_M = 1.2
"""Slope is measured over about this distance. A step is measured between neighbouring cells."""
BLIND_ZONE_PADDING_CELLS = 1.5
"""Added to the clearance, so that inflating the blind zone's border leaves its centre enterable."""

EXTRAPOLATION_S = 1.0
"""A mover is assumed to keep its velocity for this long after the last horizon."""
WALKING_SPEEDS_MPS = (0.2, 0.8, 2.6, 3.6)
"""The lateral deviation of a mover is full between the middle two speeds, and falls to 0 at the outer two."""
DEVIATION_DURATION_S = 2.0
DEVIATION_FRACTIONS = (-1, -0.5, 0.5, 1)
"""A walking mover's trajectory is copied at these fractions of the full lateral deviation."""
NEAR_RANGE_CAMERA_HEIGHTS = 6.0
RANGE_ERROR_FRACTIONS = (0.25, 0.5)
"""A mover within `NEAR_RANGE_CAMERA_HEIGHTS` may be nearer than estimated, by these fractions of its distance."""
ONCOMING_RADIUS_M = 0.8
"""The oncoming weight extends this far beyond the robot's clearance."""
ONCOMING_SPEED_MPS = 1.0
"""Below this speed, the oncoming weight is proportional to the mover's speed."""
MAX_DISPLACEMENT_M = 1e4


def dilate_diamond(layers: np.ndarray, radius_cells: int) -> np.ndarray:
    """Return the maximum of `layers` within a Manhattan distance of `radius_cells`."""
    for _ in range(radius_cells):
        dilated = layers.copy()
        for axis in (0, 1):
            _accumulate_shifted_maximum(dilated, layers, axis, 1)
        layers = dilated
    return layers


def dilate_square(layers: np.ndarray, radius_cells: int) -> np.ndarray:
    """Return the maximum of `layers` within `radius_cells` on both axes. Each pass doubles the covered radius."""
    for axis in (0, 1):
        covered_cells = 0
        while covered_cells < radius_cells:
            shift = min(covered_cells + 1, radius_cells - covered_cells)
            dilated = layers.copy()
            _accumulate_shifted_maximum(dilated, layers, axis, shift)
            layers = dilated
            covered_cells += shift
    return layers


def _accumulate_shifted_maximum(output: np.ndarray, layers: np.ndarray, axis: int, shift: int) -> None:
    """Raise `output` in place to the values of `layers` at `shift` cells to either side along x (0) or y (1)."""
    upper = np.s_[..., shift:] if axis else np.s_[..., shift:, :]
    lower = np.s_[..., :-shift] if axis else np.s_[..., :-shift, :]
    np.maximum(output[upper], layers[lower], out=output[upper])
    np.maximum(output[lower], layers[upper], out=output[lower])


def compute_squared_distances(mask: Bool[np.ndarray, "*n x y"], max_distance: int) -> Int[np.ndarray, "*n x y"]:
    """Return the squared distance in cells to the nearest cell that is in `mask` or outside the grid.

    This is a separable Euclidean distance transform, clipped at `max_distance` squared.
    """
    dtype = np.min_scalar_type(2 * max_distance**2)
    padding = [(0, 0)] * (mask.ndim - 2) + [(1, 1)] * 2
    squared_distances = np.pad(~mask, padding) * dtype.type(max_distance**2)
    # Shifting the flattened array is fastest. Values that wrap around have crossed the padding, so they never win.
    flattened = squared_distances.reshape(-1)
    for stride in (1, squared_distances.shape[-1]):
        source = flattened.copy()
        for distance in range(1, min(max_distance, max(mask.shape[-2:]))):
            candidates = source + dtype.type(distance**2)
            shift = distance * stride
            np.minimum(flattened[shift:], candidates[:-shift], out=flattened[shift:])
            np.minimum(flattened[:-shift], candidates[shift:], out=flattened[:-shift])
    return squared_distances[..., 1:-1, 1:-1]


def compute_steepness(
    height_m: Float[np.ndarray, "x y"],
    ground_mask: Bool[np.ndarray, "x y"],
    cell_m: float,
    max_slope_rad: float,
    max_step_m: float,
) -> Float[np.ndarray, "x y"]:
    """Return the larger of each cell's slope and step, as a squared fraction of its limit.

    `height_m` is ignored outside `ground_mask`.
    """
    ground_height_m = np.where(ground_mask, height_m, np.nan).astype(np.float32)
    half_cells = max(round(SLOPE_BASELINE_M / 2 / cell_m), 1)
    squared_rise, squared_step = np.zeros((2, *ground_height_m.shape), np.float32)
    along_x = (ground_height_m, squared_rise, squared_step)
    along_y = (ground_height_m.T, squared_rise.T, squared_step.T)
    for heights, rises, steps in (along_x, along_y):
        rises[half_cells:-half_cells] += np.fmax((heights[2 * half_cells :] - heights[: -2 * half_cells]) ** 2, 0)
        squared_differences = (heights[1:] - heights[:-1]) ** 2
        np.fmax(steps[1:], squared_differences, out=steps[1:])
        np.fmax(steps[:-1], squared_differences, out=steps[:-1])
    max_rise_per_cell_m = math.tan(max_slope_rad) * cell_m
    slope_term = squared_rise / (2 * half_cells * max_rise_per_cell_m) ** 2
    step_term = squared_step / max(max_step_m, max_rise_per_cell_m) ** 2
    return np.maximum(slope_term, step_term)


def find_presumed_free_cells(
    known: Bool[np.ndarray, "x y"], grid: Grid, robot: Robot, clearance_m: float
) -> Bool[np.ndarray, "x y"]:
    """Return the unobserved cells that `robot` may treat as free, if each of its discs needs `clearance_m`.

    A robot on unobserved ground has just started. It may use the area in which it stands and rotates, and a corridor
    straight ahead up to the first observed ground, if that is within `robot.blind_m`. Once its front disc is on
    observed ground, nothing ahead is presumed free, so it cannot creep over a drop-off whose far side stays
    unobserved. The ground under its footprint is presumed free until all of it has been observed.
    """
    x_m = grid.evaluate_linear(1, 0, 0)
    lateral_m = np.abs(grid.evaluate_linear(0, 1, 0))
    discs_m = robot.discs_m
    is_within_width = lateral_m <= max(robot.width_m / 2, grid.cell_m)

    def is_disc_observed(disc_x_m: float) -> bool:
        known_under_disc = known[is_within_width & (np.abs(x_m - disc_x_m) <= max(robot.radius_m, grid.cell_m))]
        return 2 * known_under_disc.sum() > len(known_under_disc)

    is_front_observed = is_disc_observed(discs_m[-1])
    if is_front_observed and is_disc_observed(discs_m[0]):
        footprint = (lateral_m <= robot.width_m / 2) & (np.abs(x_m - robot.centre_m) <= robot.length_m / 2)
        return footprint & ~known

    half_width_m = clearance_m + BLIND_ZONE_PADDING_CELLS * grid.cell_m
    surroundings = (x_m >= discs_m[0] - half_width_m) & (x_m <= discs_m[-1]) & (lateral_m <= half_width_m)
    if is_front_observed:
        return surroundings & ~known

    corridor_end_m = robot.centre_m + robot.length_m / 2 + robot.blind_m
    corridor = (x_m > discs_m[-1]) & (x_m <= corridor_end_m) & (lateral_m <= half_width_m)
    observed_corridor = corridor & known
    if not (observed_corridor & is_within_width).any():
        return np.zeros_like(known)
    blind_corridor = corridor & ~np.logical_or.accumulate(observed_corridor) & observed_corridor.any(0)
    rotation_radius_m = half_width_m + (0 if robot.drive == "bicycle" else np.abs(discs_m).max())
    rotation_area = np.hypot(x_m, lateral_m) <= rotation_radius_m
    return (surroundings | blind_corridor | rotation_area) & ~known


class MoverTrajectories:
    """The forecast trajectory of each cell whose present occupancy is at least `min_probability`.

    Positions are in cells, and velocities in cells per second.
    """

    def __init__(self, hyperframe: Hyperframe, min_probability: float) -> None:
        self._hyperframe = hyperframe
        present = hyperframe.occupancy[0]
        i, j = np.divmod(np.flatnonzero(present >= min_probability), present.shape[1])
        self._cells = i, j
        self._probability = present[i, j].clip(0, 1)
        displacement_m = np.nan_to_num(hyperframe.displacement_m[:, i, j], posinf=0, neginf=0)
        displacement_m = displacement_m.clip(-MAX_DISPLACEMENT_M, MAX_DISPLACEMENT_M)
        self._positions = np.c_[i, j] + 0.5 + displacement_m / hyperframe.cell_m
        self._velocities = _compute_velocities(self._positions, hyperframe.horizons_s)

    def add_objects(
        self, occupancy: Float[np.ndarray, "t x y"], object_probability: Float[np.ndarray, "x y"]
    ) -> Float[np.ndarray, "t x y"]:
        """Raise `occupancy` to `object_probability`: along the trajectory of a mover cell, and elsewhere in place."""
        stationary_probability = object_probability.copy()
        stationary_probability[self._cells] = 0
        occupancy = np.ascontiguousarray(np.maximum(occupancy, stationary_probability))
        np.maximum(occupancy[0], object_probability, out=occupancy[0])
        for layer, positions in zip(occupancy, self._positions, strict=True):
            _scatter_maximum(layer, positions, object_probability[self._cells])
        return occupancy

    def compute_swept_occupancy(
        self, occupancy: Float[np.ndarray, "t x y"], stray_mps: float
    ) -> Float[np.ndarray, "t x y"]:
        """Return the maximum occupancy from each horizon to the next. The last layer spans `EXTRAPOLATION_S`."""
        swept_occupancy = occupancy.copy()
        np.maximum(swept_occupancy[:-1], occupancy[1:], out=swept_occupancy[:-1])
        positions, probability = self._extrapolate_with_deviations(stray_mps)
        positions, probability = self._add_nearer_copies(positions, probability)
        displacements = positions[1:] - positions[:-1]
        for layer, start, displacement in zip(swept_occupancy, positions[:-1], displacements, strict=True):
            # Limit the displacement to the grid's size, which bounds the number of samples.
            displacement = displacement / np.maximum(np.abs(displacement).max(-1, keepdims=True) / max(layer.shape), 1)
            sample_count = math.ceil(np.abs(displacement).max(initial=0)) + 1
            for fraction in np.linspace(0, 1, sample_count):
                _scatter_maximum(layer, start + fraction * displacement, probability)
        return swept_occupancy

    def compute_oncoming_weight(self, clearance_m: float) -> UInt8[np.ndarray, "t x y"]:
        """Return a weight around each mover: 255 if it opposes the robot's heading, half if it crosses, else 0."""
        cell_m = self._hyperframe.cell_m
        velocities_mps = self._velocities * cell_m
        speeds_mps = np.hypot(velocities_mps[..., 0], velocities_mps[..., 1])
        opposition = (speeds_mps - velocities_mps[..., 0]) / 2 / np.maximum(speeds_mps, ONCOMING_SPEED_MPS)
        layers = np.zeros(self._hyperframe.occupancy.shape, np.uint8)
        for index, weights in enumerate(opposition * self._probability):
            _scatter_maximum(layers[index], self._positions[index], np.nan_to_num(255 * weights).astype(np.uint8))
        if not layers.any():
            return layers
        return dilate_square(layers, math.ceil((clearance_m + ONCOMING_RADIUS_M) / cell_m - 1e-6))

    def _extrapolate_with_deviations(
        self, stray_mps: float
    ) -> tuple[Float[np.ndarray, "times n 2"], Float[np.ndarray, " n"]]:
        """Extend the trajectories by `EXTRAPOLATION_S`, and add copies of walking movers that deviate sideways."""
        horizons_s = self._hyperframe.horizons_s
        final_positions = self._positions[-1:] + EXTRAPOLATION_S * self._velocities[-1:]
        positions = np.concatenate([self._positions, final_positions])
        times_s = np.r_[horizons_s, horizons_s[-1] + EXTRAPOLATION_S]
        mean_velocity = (positions[-1] - positions[0]) / times_s[-1]
        speed_mps = np.hypot(*mean_velocity.T) * self._hyperframe.cell_m

        deviation_mps = stray_mps * np.interp(speed_mps, WALKING_SPEEDS_MPS, (0, 1, 1, 0))
        walkers = np.flatnonzero(deviation_mps)
        perpendicular = mean_velocity[walkers, ::-1] * (1, -1)
        lateral_velocity = perpendicular * (deviation_mps[walkers] / speed_mps[walkers])[:, None]
        deviation = np.minimum(times_s, DEVIATION_DURATION_S)[:, None, None] * lateral_velocity
        copies = [positions[:, walkers] + fraction * deviation for fraction in DEVIATION_FRACTIONS]
        copy_probability = np.tile(self._probability[walkers], len(copies))
        return np.concatenate([positions, *copies], 1), np.r_[self._probability, copy_probability]

    def _add_nearer_copies(self, positions: np.ndarray, probability: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Copy nearby movers towards each camera: range is overestimated if the ground contact is below the image."""
        hyperframe = self._hyperframe
        all_positions = [positions]
        all_probabilities = [probability]
        for base_from_camera in hyperframe.base_from_camera:
            optical_axis = base_from_camera[:2, 2]
            max_depth = NEAR_RANGE_CAMERA_HEIGHTS * (base_from_camera[2, 3] / hyperframe.cell_m)
            offsets = positions[0] - (base_from_camera[:2, 3] - hyperframe.origin_m) / hyperframe.cell_m
            depth = offsets @ optical_axis
            is_near = (depth > 0) & (depth < max_depth) & (np.hypot(*offsets.T) < 3 * max_depth)
            for fraction in RANGE_ERROR_FRACTIONS:
                all_positions.append(positions[:, is_near] - fraction * depth[is_near, None] * optical_axis)
                all_probabilities.append(probability[is_near])
        return np.concatenate(all_positions, 1), np.concatenate(all_probabilities)


def _compute_velocities(positions: Float[np.ndarray, "t n 2"], times_s: np.ndarray) -> Float[np.ndarray, "t n 2"]:
    """Return the velocity from each horizon to the next. The last is the mean over the second half of `times_s`."""
    velocities = np.zeros_like(positions)
    if len(times_s) > 1:
        middle = (len(times_s) - 1) // 2
        velocities[:-1] = np.diff(positions, axis=0) / np.diff(times_s)[:, None, None]
        velocities[-1] = (positions[-1] - positions[middle]) / (times_s[-1] - times_s[middle])
    return velocities


def _scatter_maximum(layer: np.ndarray, positions: Float[np.ndarray, "n 2"], values: np.ndarray) -> None:
    """Raise the cells of `layer` at `positions` to `values`, in place. Positions outside the grid are ignored."""
    i, j = np.floor(positions).astype(np.int64).T
    is_inside = (i >= 0) & (i < layer.shape[0]) & (j >= 0) & (j < layer.shape[1])
    np.maximum.at(layer.reshape(-1), (i * layer.shape[1] + j)[is_inside], values[is_inside])
