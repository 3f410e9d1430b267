"""The result of LiDAR odometry over a drive, and its output directory: poses, map, report and plot."""

import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.core.timestamps import SECOND_NS
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.geometry.trajectories import format_pose_lines
from hyperframes_jax.lidar.odometry.mapping import GlobalMapper

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

FORMAT_VERSION = 1
SCAN_RECORD_DTYPE = np.dtype(
    [
        ("timestamp_ns", "i8"),
        ("odom_from_base", "f8", (4, 4)),
        ("keyframes", "i8"),
        ("residual_m", "f4"),
        ("inliers", "f4"),
        ("degenerate", "i1"),
        ("held_by", "U9"),
        ("voxel_m", "f4"),
        ("window", "i2"),
    ]
)
"""The record of one scan. Except for the pose, its fields are the columns of `scans.csv`."""
MAX_PLOTTED_POINTS = 200_000

MapPoints = Float[np.ndarray, "points 4"]


class GhostingSample(NamedTuple):
    """The wall thickness at one node. Pose errors thicken the submap's walls, but not those of a single scan."""

    timestamp_ns: int
    submap_m: float
    single_scan_m: float


@dataclass(frozen=True, eq=False)
class OdometryResult:
    """The loop-corrected trajectory of a drive, with its map and quality measures."""

    scans: np.ndarray
    """One record of `SCAN_RECORD_DTYPE` per scan."""
    world_from_base: Pose
    ghosting: tuple[GhostingSample, ...]
    """One sample per node."""
    mover_fraction: float
    """The fraction of the keyframes' points that were removed as movers."""
    mapper: GlobalMapper

    @property
    def timestamps_ns(self) -> Int[np.ndarray, " scans"]:
        """The timestamp of each pose."""
        return self.scans["timestamp_ns"]

    def build_report(self) -> dict[str, Any]:
        """Return the content of `report.json`, in whose keys a "place" is a node of the pose graph."""
        graph = self.mapper.graph
        return {
            "scans": len(self.scans),
            "keyframes": int(self.scans["keyframes"][-1]),
            "distance_m": float(np.linalg.norm(np.diff(self.world_from_base[:, :3, 3], axis=0), axis=1).sum()),
            "residual_m": _summarise_values(self.scans["residual_m"]),
            "inliers": _summarise_values(self.scans["inliers"]),
            "wall_thickness_m": _summarise_values([sample.submap_m for sample in self.ghosting]),
            "one_scan_wall_thickness_m": _summarise_values([sample.single_scan_m for sample in self.ghosting]),
            "moving_share": self.mover_fraction,
            "held_by": dict(Counter(self.scans["held_by"].tolist())),
            "places": len(graph.poses),
            "pruned_places": len(graph.pruned_nodes),
            "loops": graph.accepted_loop_count,
            "rejected_loops": graph.rejected_loop_count,
        }

    def save(self, out: str | Path) -> None:
        """Write the poses, the map and the report to the new directory `out`."""
        self._require_valid_poses()
        store = self.mapper.store
        node_poses = self.mapper.graph.poses
        with stage_new_directory(out) as directory:
            _write_tum_poses(directory / "poses.tum", self.timestamps_ns, self.world_from_base)
            np.savetxt(directory / "poses.kitti", self.world_from_base[:, :3].reshape(-1, 12), "%.12g")
            _write_scan_table(directory / "scans.csv", self.scans)
            report = {"format_version": FORMAT_VERSION} | self.build_report()
            (directory / "report.json").write_text(json.dumps(report, indent=1) + "\n")
            store.write_map(directory / "map", node_poses)
            points_per_tile = MAX_PLOTTED_POINTS // len(node_poses) + 1
            map_sample = _write_ply(directory / "map.ply", store.iterate_tiles(node_poses), points_per_tile)
            _plot_report(self, map_sample).savefig(directory / "report.png")

    def _require_valid_poses(self) -> None:
        """Raise `InputError` if every registration was rejected, or the drive was not localised in the prior map."""
        is_rejected = self.scans["degenerate"] == 6
        if is_rejected.any() and (~is_rejected).sum() <= 1:
            raise InputError("no scan fitted the ones before it; odometry needs a 3D LiDAR whose points are in metres")
        if not self.mapper.is_localised:
            raise InputError("no part of the drive was found in the map; pass its approximate first pose with --start")


def _summarise_values(values: ArrayLike) -> dict[str, float] | None:
    """Return the minimum, median and maximum of the finite `values` under the keys of `report.json`, or None."""
    values = np.asarray(values, float)
    finite_values = values[np.isfinite(values)]
    if not len(finite_values):
        return None
    minimum, median, maximum = np.percentile(finite_values, (0, 50, 100)).round(5).tolist()
    return {"least": minimum, "median": median, "most": maximum}


def _write_tum_poses(path: Path, timestamps_ns: np.ndarray, poses: Pose) -> None:
    """Write `poses` in the TUM format, whose times are exact decimal seconds."""
    with path.open("w") as file:
        for line in format_pose_lines(timestamps_ns, poses):
            timestamp_ns, *pose_fields = line.split(",")
            file.write(" ".join([f"{Decimal(timestamp_ns).scaleb(-9):.9f}", *pose_fields]))


def _write_scan_table(path: Path, records: np.ndarray) -> None:
    columns = [name for name in SCAN_RECORD_DTYPE.names or () if name != "odom_from_base"]
    np.savetxt(path, records[columns], "%s", ",", header=",".join(columns), comments="")


def _write_ply(path: Path, tiles: Iterable[MapPoints], sample_count: int) -> MapPoints:
    """Write `tiles` to a PLY file one at a time, and return up to `sample_count` points of each."""
    properties = "".join(f"property float {name}\n" for name in ("x", "y", "z", "intensity"))
    # The vertex count has a fixed width, so the header can be overwritten once the count is known.
    header = "ply\nformat binary_little_endian 1.0\nelement vertex {:012}\n" + properties + "end_header\n"
    point_count = 0
    samples = []
    with path.open("wb") as file:
        file.write(header.format(0).encode())
        for tile in tiles:
            file.write(tile.astype("<f4").tobytes())
            point_count += len(tile)
            samples.append(tile[:: len(tile) // sample_count + 1].copy())
        file.seek(0)
        file.write(header.format(point_count).encode())
    return np.concatenate(samples)


def _plot_report(result: OdometryResult, map_points: MapPoints) -> "Figure":
    """Plot the map with the trajectory, and the residual, wall thickness and inlier fraction over time."""
    from matplotlib.figure import Figure  # Streaming odometry imports this module, and does not need Matplotlib.

    figure = Figure((14, 8), dpi=100, layout="constrained")
    axes = figure.subplot_mosaic([["map", "map", "residual"], ["map", "map", "walls"], ["map", "map", "inliers"]])
    _plot_map(axes["map"], result, map_points)

    start_ns = result.timestamps_ns[0]
    times_s = (result.timestamps_ns - start_ns) / SECOND_NS
    axes["residual"].plot(times_s, 100 * result.scans["residual_m"])
    axes["residual"].set(title="Residual (cm)", ylim=(0, None))

    node_times_s = np.array([sample.timestamp_ns - start_ns for sample in result.ghosting]) / SECOND_NS
    thicknesses_m = np.array([(sample.submap_m, sample.single_scan_m) for sample in result.ghosting])
    axes["walls"].plot(node_times_s, 100 * thicknesses_m, ".-", label=("submap", "one scan"))
    axes["walls"].set(title="Wall thickness (cm)", ylim=(0, None))
    axes["walls"].legend(loc="lower right")

    axes["inliers"].plot(times_s, result.scans["inliers"])
    axes["inliers"].set(title="Fraction of the scan on the submap's planes", xlabel="time (s)", ylim=(0, 1))
    return figure


def _plot_map(axes: "Axes", result: OdometryResult, map_points: MapPoints) -> None:
    """Plot `map_points` from above with the trajectory, and mark the scans that have a degenerate direction."""
    x, y, z = map_points[map_points[:, 2].argsort(), :3].T
    low_m, high_m = np.percentile(z, (2, 98))
    axes.scatter(x, y, s=2, c=z, vmin=low_m - (high_m - low_m) / 6, vmax=high_m, cmap="Greys", linewidths=0)
    positions = result.world_from_base[:, :2, 3]
    axes.plot(*positions.T, label="path")
    axes.plot(*positions[result.scans["degenerate"] > 0].T, ".", markersize=3, label="a direction is degenerate")
    axes.set(title="Map, darker where higher", xlabel="x (m)", ylabel="y (m)")
    axes.set_aspect("equal", "datalim")
    axes.legend(loc="upper right")
