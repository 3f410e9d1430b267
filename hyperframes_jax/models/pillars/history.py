"""Select the past scans that a scan is fused with, in training and at inference, and cache them for a stream."""

from collections import deque
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from hyperframes_jax.geometry.poses import Pose, invert_pose
from hyperframes_jax.models.pillars.backbone import PastScan
from hyperframes_jax.models.pillars.config import PillarConfig, get_voxel_shape


def select_past_scans(ages_s: Float[np.ndarray, " scans"], config: PillarConfig) -> Int[np.ndarray, " past"]:
    """Return the index of the scan nearest to each multiple of the period, or -1 if none is within half a period."""
    errors_periods = np.abs(np.r_[ages_s, np.inf] / config.period_s - np.arange(1, config.frames)[:, None])
    return np.where(errors_periods.min(1) < 0.5, errors_periods.argmin(1), -1)


class _CachedScan(NamedTuple):
    timestamp_ns: int
    world_from_base: Pose
    memory: Array
    voxels: Array | None


class ScanHistory:
    """The memories of a stream's recent scans, which stay on the device."""

    def __init__(
        self, config: PillarConfig, origin_m: tuple[float, float], shape: tuple[int, int], has_voxels: bool = False
    ) -> None:
        self._config = config
        self._scans = deque[_CachedScan]()
        memory = np.zeros((1, *config.get_memory_shape(shape)), np.float32)
        voxels = np.zeros((1, *get_voxel_shape(shape)), np.float32) if has_voxels else None
        memory, voxels = jax.device_put((memory, voxels), jax.local_devices()[0])
        self._missing_scan = PastScan(
            memory=memory,
            origin_m=np.array([origin_m], np.float32),
            past_from_base=np.eye(4, dtype=np.float32)[None],
            valid=np.zeros(1, bool),
            voxels=voxels,
        )

    def add_scan(self, timestamp_ns: int, world_from_base: Pose, memory: Array, voxels: Array | None = None) -> None:
        """Cache a scan. Drop those that are too old to be selected, and newer ones if the clock has restarted."""
        max_age_ns = (self._config.frames - 0.5) * self._config.period_s * 1e9
        self._scans = deque(scan for scan in self._scans if 0 < timestamp_ns - scan.timestamp_ns < max_age_ns)
        self._scans.append(_CachedScan(timestamp_ns, world_from_base, memory, voxels))

    def get_past_scans(self, timestamp_ns: int, world_from_base: Pose | None) -> tuple[list[PastScan], float | None]:
        """Return the backbone's `past` as a batch of one, and the ratio of the scans' actual to their nominal ages.

        The ratio is None if there is no past scan.
        """
        if world_from_base is None:
            return [self._missing_scan] * (self._config.frames - 1), None
        ages_s = np.array([(timestamp_ns - scan.timestamp_ns) / 1e9 for scan in self._scans])
        indices = select_past_scans(ages_s, self._config)
        past = [
            self._missing_scan if index < 0 else self._to_past_scan(self._scans[index], world_from_base)
            for index in indices
        ]
        nominal_age_sum_s = (np.flatnonzero(indices >= 0) + 1).sum() * self._config.period_s
        if not nominal_age_sum_s:
            return past, None
        return past, float(ages_s[indices[indices >= 0]].sum() / nominal_age_sum_s)

    def _to_past_scan(self, scan: _CachedScan, world_from_base: Pose) -> PastScan:
        past_from_base = (invert_pose(scan.world_from_base) @ world_from_base)[None].astype(np.float32)
        return PastScan(scan.memory, self._missing_scan.origin_m, past_from_base, np.ones(1, bool), scan.voxels)
