"""A codebook of trajectories: displacements from the present position, over the past second and the future.

The codes are updated by exponential moving averages as in VQ-VAE (van den Oord et al., 2017), and unused codes are
reset to training trajectories.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from hyperframes_jax.models.config import HeadConfig

EMA_DECAY = 0.97
"""The weight that a code keeps for each trajectory that is assigned to it."""
MAX_IDLE_TRAJECTORIES_PER_CODE = 10
"""A code may be reset once none of the last `codes` times this many trajectories was assigned to it."""
MIN_TOLERANCE_S = 0.004
"""The tolerance of a stationary trajectory is `top_speed_mps` times this."""
RELATIVE_TOLERANCE = 0.05
MIN_ACTIVE_USAGE = 0.05
"""A code counts as in use while its decayed count of assignments is above this."""
MIRROR_Y = np.array([1, -1], np.float32)

Trajectories = Float[Array, "n steps 2"]
StepMask = Bool[Array, "n steps"]
"""True at the steps that the teacher observed."""


class CodebookState(nnx.Variable):
    """A variable that is learned by moving averages, not by the optimiser."""


def generate_kinematic_arcs(count: int, times_s: Float[np.ndarray, " steps"], top_speed_mps: float) -> np.ndarray:
    """Return `count` trajectories with quasi-random speeds, leftward headings, yaw rates and accelerations.

    The polynomials warp uniform samples, so that slow, straight and longitudinal trajectories are the densest.
    """
    uniform_samples = (np.arange(1, count + 1) * np.sqrt([[2], [3], [5], [7]]) % 1)[..., None]
    speed_sample, heading_sample, yaw_sample, acceleration_sample = uniform_samples
    speed_mps = top_speed_mps * (0.02 + 0.18 * speed_sample + 0.8 * speed_sample**2.5)
    heading = np.pi * heading_sample - (0.15 + 0.35 * speed_sample) * np.sin(2 * np.pi * heading_sample)
    yaw_rate = (2 * yaw_sample - 1) ** 5 * (0.7 - 0.6 * speed_sample)
    relative_acceleration = (2 * acceleration_sample - 1) ** 5 * (0.5 - 0.4 * speed_sample)
    midpoints_s = (times_s[1:] + times_s[:-1]) / 2
    speeds_mps = speed_mps * np.maximum(1 + relative_acceleration * midpoints_s, 0)
    velocities_mps = speeds_mps * np.exp(1j * (heading + yaw_rate * midpoints_s))
    positions_m = np.pad(np.cumsum(velocities_mps * np.diff(times_s), 1), ((0, 0), (1, 0)))
    positions_m -= positions_m[:, [np.abs(times_s).argmin()]]
    return np.stack([positions_m.real, positions_m.imag], -1).astype(np.float32)


class Codebook(nnx.Module):
    """The codes, of which the second half always mirrors the first.

    `half` is the first half. For each of its codes, `usage` is a decayed count of assignments, and `idle` counts the
    trajectories since the last one.
    """

    def __init__(self, config: HeadConfig) -> None:
        self.min_tolerance_m = MIN_TOLERANCE_S * config.top_speed_mps
        half_count = config.codes // 2
        arcs_m = generate_kinematic_arcs(half_count, config.horizon.trajectory_times_s, config.top_speed_mps)
        self.half = CodebookState(jnp.asarray(arcs_m))
        self.usage = CodebookState(jnp.zeros(half_count))
        self.idle = CodebookState(jnp.zeros(half_count))

    @property
    def trajectories(self) -> Float[Array, "codes steps 2"]:
        """All codes, in metres."""
        return jnp.concatenate([self.half[...], self.half[...] * MIRROR_Y])

    def compute_distances(self, trajectories: Trajectories, mask: StepMask | None = None) -> Float[Array, "n codes"]:
        """Return the root-mean-square distance to each code, in metres, over the steps in `mask`."""
        codes = self.trajectories
        step_weights = jnp.ones(trajectories.shape[:2]) if mask is None else mask
        step_weights = step_weights / jnp.maximum(step_weights.sum(-1, keepdims=True), 1)
        weighted = trajectories * step_weights[..., None]
        # |t - c|^2 = -2 t.c + |c|^2 + |t|^2, and one matrix product gives the first two terms.
        trajectory_factors = jnp.concatenate([-2 * weighted.reshape(len(weighted), -1), step_weights], -1)
        code_factors = jnp.concatenate([codes.reshape(len(codes), -1), (codes**2).sum(-1)], -1)
        squared_distances = jnp.matmul(trajectory_factors, code_factors.T, precision="highest")
        squared_distances += (weighted * trajectories).sum((1, 2))[:, None]
        return jnp.sqrt(jnp.maximum(squared_distances, 0) + 1e-4)

    def compute_tolerance(self, trajectories: Trajectories) -> Float[Array, "n 1"]:
        """Return the distance in metres within which a code counts as a match. It grows with speed."""
        rms_displacement_m = jnp.sqrt((trajectories**2).sum(-1).mean(-1, keepdims=True))
        return self.min_tolerance_m + RELATIVE_TOLERANCE * rms_displacement_m

    def compute_soft_labels(self, trajectories: Trajectories, mask: StepMask) -> Float[Array, "n codes"]:
        """Return a distribution over the codes that falls exponentially with distance."""
        return jax.nn.softmax(-self.compute_distances(trajectories, mask) / self.compute_tolerance(trajectories))

    def compute_statistics(self) -> dict[str, Float[Array, ""]]:
        """Return the fraction of codes in recent use, and the perplexity of that use."""
        usage = self.usage[...]
        entropy = jax.scipy.special.entr(usage / jnp.maximum(usage.sum(), 1e-9)).sum()
        return {"codebook_usage": (usage > MIN_ACTIVE_USAGE).mean(), "codebook_perplexity": 2 * jnp.exp(entropy)}

    def update(self, trajectories: Trajectories, mask: StepMask, weights: Float[Array, " n"], key: Array) -> None:
        """Move each code towards its assigned trajectories, and reset at most one idle code to an unmatched one."""
        codes = self.half[...]
        code_count = len(codes)
        weights = weights * (mask.sum(-1) > 1)
        distances = self.compute_distances(trajectories, mask)
        nearest = distances.argmin(-1)
        trajectories = jnp.where((nearest >= code_count)[:, None, None], trajectories * MIRROR_Y, trajectories)
        assignments = jax.nn.one_hot(nearest % code_count, code_count).T * weights
        step_counts = (assignments @ mask.astype(jnp.float32))[..., None]
        means = jnp.tensordot(assignments, trajectories * mask[..., None], 1) / jnp.maximum(step_counts, 1e-9)
        codes += (1 - EMA_DECAY**step_counts) * (means - codes)

        max_idle_count = MAX_IDLE_TRAJECTORIES_PER_CODE * 2 * code_count
        assignment_counts = assignments.sum(-1)
        idle_counts = jnp.where(assignment_counts > 0, 0, self.idle[...] + weights.sum())
        complete_weights = weights * mask.all(-1)
        excess_errors = complete_weights * nnx.relu(distances.min(-1) / self.compute_tolerance(trajectories)[:, 0] - 1)
        is_most_idle = jnp.arange(code_count) == idle_counts.argmax()
        is_reset = is_most_idle & (idle_counts > max_idle_count) & (excess_errors.max() > 0)
        replacement = trajectories[jax.random.categorical(key, jnp.log(excess_errors + 1e-30))]
        self.half[...] = jnp.where(is_reset[:, None, None], replacement, codes)
        self.idle[...] = jnp.where(is_reset, 0, idle_counts)
        self.usage[...] = self.usage[...] * jnp.exp(-weights.sum() / max_idle_count) + assignment_counts
