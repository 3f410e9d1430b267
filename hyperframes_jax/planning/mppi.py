"""Model predictive path integral control (MPPI; Williams et al., 2017), with guide rollouts and a safety check."""

import numpy as np
from jaxtyping import Float

from hyperframes_jax.planning.robot import Robot
from hyperframes_jax.planning.rollouts import UNSAFE_COST, CostWeights, MotionLimits, PlanningProblem, simulate_rollouts

Controls = Float[np.ndarray, "steps 3"]
"""The forward speed, leftward speed and rotation control at each step."""

TEMPERATURE = 0.2
MAX_RELATIVE_COST = 10 * TEMPERATURE
"""Rollouts that cost this much more than the best have negligible weights, and are left out of the average."""
NOISE_KNOT_COUNT = 6
"""Noise is drawn at this many times, and interpolated linearly between them."""
ROTATION_NOISE_FRACTION = 0.7
"""The largest standard deviation of the rotation's noise, as a fraction of its limit at the mean's speed."""
GUIDE_SPEEDS = np.array([1, 0.85, 0.7, 0.55, 0.4, 0.25, 0.1, 0, -0.4, -1])
"""The speeds of the guide rollouts, as fractions of the cruising speed."""
GUIDE_OFFSETS = np.array([0, 0.5, -0.5, 1, -1, 2, -2, 3, -3])
"""The lateral offsets of the guide rollouts from the reference line, as multiples of the robot's clearance."""
NO_GUIDES = np.empty((0, 3))
NO_PATH = np.empty((0, 4, 0))


class MppiOptimiser:
    """Optimises a control sequence by averaging random perturbations of it, weighted by their costs."""

    def __init__(self, robot: Robot, step_count: int, rollout_count: int, iteration_count: int, seed: int) -> None:
        self._clearance_m = robot.radius_m + robot.margin_m
        self._rollout_count = rollout_count
        self._iteration_count = iteration_count
        self._rng = np.random.default_rng(seed)
        knot_coordinates = np.linspace(0, NOISE_KNOT_COUNT - 1, step_count)
        knot_distances = np.abs(knot_coordinates[:, None] - np.arange(NOISE_KNOT_COUNT))
        self._noise_basis = np.maximum(1 - knot_distances, 0).astype(np.float32)

    def optimise_controls(
        self, limits: MotionLimits, weights: CostWeights, problem: PlanningProblem, mean: Controls
    ) -> Controls | None:
        """Return the best safe controls near `mean` or a guide rollout, or None if every rollout is unsafe."""
        guides = self._make_guides(problem.cruise_mps)
        best_controls = None
        for _ in range(self._iteration_count):
            samples = self._sample_controls(limits, mean)
            costs = simulate_rollouts(limits, weights, problem, guides, samples, NO_PATH)
            min_cost = costs.min()
            if min_cost >= UNSAFE_COST:
                continue
            indices = np.flatnonzero(costs < min_cost + MAX_RELATIVE_COST)
            importance = np.exp((min_cost - costs[indices]) / TEMPERATURE)
            average = (samples[..., indices] @ (importance / importance.sum())[:, None]).astype(np.float32)
            # The average of safe rollouts may be unsafe or costly. The best rollout is then used instead.
            average_cost = simulate_rollouts(limits, weights, problem, NO_GUIDES, average, NO_PATH)[0]
            is_acceptable = average_cost < min(min_cost + TEMPERATURE, UNSAFE_COST)
            mean = average[..., 0] if is_acceptable else samples[..., costs.argmin()]
            best_controls = mean
            guides = NO_GUIDES
        return best_controls

    def _make_guides(self, cruise_mps: float) -> Float[np.ndarray, "guides 3"]:
        """Return every combination of a speed, an offset and smoothing on or off."""
        columns = np.meshgrid(GUIDE_SPEEDS * cruise_mps, GUIDE_OFFSETS * self._clearance_m, (0, 1))
        return np.stack(columns, -1).reshape(-1, 3)

    def _sample_controls(self, limits: MotionLimits, mean: Controls) -> Float[np.ndarray, "steps 3 rollouts"]:
        """Add smooth noise to `mean`, with a random scale for each rollout. The last rollout is `mean` itself."""
        speed_mps = max(np.abs(mean[:, 0]).max(), 0.1)
        max_yaw_rate = limits.lateral_mps2 / speed_mps
        rotation_per_yaw_rate = limits.wheelbase_m / speed_mps if limits.wheelbase_m else 1
        max_rotation = min(limits.rotation, max_yaw_rate * rotation_per_yaw_rate)
        max_scales = [limits.forward_mps / 2, limits.sideways_mps / 2, ROTATION_NOISE_FRACTION * max_rotation]

        knots = self._rng.standard_normal((NOISE_KNOT_COUNT, 3, self._rollout_count), np.float32)
        knots *= self._rng.random((3, self._rollout_count), np.float32) ** 2 * np.array(max_scales, np.float32)[:, None]
        knots[..., -1] = 0
        samples = np.einsum("sk,kcn->scn", self._noise_basis, knots)  # BLAS would take longer to wake its threads.
        samples += mean[..., None].astype(np.float32)
        return samples


def make_motion_limits(robot: Robot, step_s: float, cruise_mps: float) -> MotionLimits:
    """Return the limits of `robot`, with all speeds capped at `cruise_mps`."""
    is_bicycle = robot.drive == "bicycle"
    sideways_mps = robot.max_sideways_mps if robot.drive == "holonomic" else 0
    limits = MotionLimits(
        step_s=step_s,
        wheelbase_m=robot.wheelbase_m if is_bicycle else 0,
        forward_mps=cruise_mps,
        reverse_mps=min(robot.max_reverse_mps, cruise_mps),
        sideways_mps=min(sideways_mps, cruise_mps),
        acceleration_mps2=robot.max_acceleration_mps2,
        braking_mps2=robot.max_braking_mps2,
        lateral_mps2=robot.max_lateral_mps2,
        yaw_rate_radps=robot.max_turn_radps,
        rotation=robot.max_steering_rad if is_bicycle else robot.max_turn_radps,
        rotation_change=robot.max_steering_radps if is_bicycle else robot.max_turn_radps2,
    )
    return MotionLimits(*map(float, limits))  # An int would make Numba compile the kernels again.
