"""Submap odometry beside KISS-ICP on real and simulated drives, its hard cases, and its memory over 30 minutes.

python -m benchmarks.lidar_odometry CLIP... [--parts loop64 loop16 standing corridor later memory]
"""

import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import small_gicp
import tyro
from kiss_icp.config import KISSConfig
from kiss_icp.kiss_icp import KissICP
from scipy.spatial.transform import Rotation

from benchmarks.harness import print_table
from benchmarks.lidar_worlds import (
    BEAMS_16,
    BEAMS_64,
    PERIOD_S,
    Scan,
    Sensor,
    make_corridor_world,
    make_speed_profile,
    make_street_world,
)
from hyperframes_jax.cli.process import tune_process
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.geometry.poses import Pose, invert_pose, make_pose
from hyperframes_jax.lidar.config import OdometrySettings
from hyperframes_jax.lidar.odometry.results import OdometryResult
from hyperframes_jax.lidar.odometry.streaming import LidarOdometry

KISS_VOXELS_M = (1.0, 1.5, 2.0, 3.0)
"""Its default is 1. At 0.5 it is three times as slow, and seldom better. It uses every core."""
ERRORS = ["drift %", "drift %, mounting fitted", "degrees / 100 m", "aligned error m", "final error m"]


@dataclass(frozen=True)
class OdometryCase:
    name: str
    scans: Sequence[Scan]
    base_from_lidar: Pose
    truth: Pose
    truth_at_end: Pose
    """At the end of each sweep, which is the instant of KISS-ICP's poses."""
    segments_m: tuple[float, ...]


def run_submap_odometry(
    scans: Iterable[Scan],
    base_from_lidar: Pose,
    wheels: Pose | None = None,
    imu: Iterable[list] = (),
    save: Path | None = None,
    **options: object,
) -> OdometryResult:
    samples = iter(imu)
    with LidarOdometry(base_from_lidar, **options) as odometry:
        for index, scan in enumerate(scans):
            for sample in next(samples, ()):
                odometry.add_imu(*sample)
            odometry.step(*scan, wheels=None if wheels is None else wheels[index])
        result = odometry.drive()
        if save:
            result.save(save)
        return result


def run_kiss_icp(scans: Iterable[Scan], base_from_lidar: Pose, voxel_m: float) -> Pose:
    config, poses = KISSConfig(), []
    config.mapping.voxel_size = voxel_m
    odometry = KissICP(config)
    for points, _, times in scans:
        odometry.register_frame(points[:, :3].astype(float), np.array([] if times is None else times, float))
        poses.append(odometry.last_pose)
    return base_from_lidar @ np.array(poses) @ invert_pose(base_from_lidar)


def run_voxel_gicp(scans: Iterable[Scan], base_from_lidar: Pose) -> Pose:
    """small_gicp alone, from each scan to its map of Gaussians."""
    voxels, poses = small_gicp.GaussianVoxelMap(1.0), [np.eye(4), np.eye(4)]
    for points, *_ in scans:
        cloud, _ = small_gicp.preprocess_points(points[:, :3].astype(float), 0.5, num_threads=2)
        guess = poses[-1] @ np.linalg.inv(poses[-2]) @ poses[-1]
        poses.append(small_gicp.align(voxels, cloud, guess, num_threads=2).T_target_source if voxels.size() else guess)
        voxels.insert(cloud, poses[-1])
    return base_from_lidar @ np.array(poses[2:]) @ invert_pose(base_from_lidar)


def compute_drift(poses: Pose, truth: Pose, segments_m: Sequence[float]) -> tuple[float, float]:
    """KITTI's measure over all segments of these lengths: per cent of the distance, and degrees in 100 m."""
    travelled = np.r_[0, np.cumsum(np.linalg.norm(np.diff(truth[:, :3, 3], axis=0), axis=1))]
    ends = np.searchsorted(travelled, travelled + np.array(segments_m)[:, None])
    segment_indices, first = np.nonzero((ends < len(truth)) & (np.diff(travelled, append=0) > 0))
    last, lengths = ends[segment_indices, first], np.array(segments_m)[segment_indices]
    error = invert_pose(invert_pose(truth[first]) @ truth[last]) @ invert_pose(poses[first]) @ poses[last]
    sizes = np.linalg.norm(error[:, :3, 3], axis=1), np.degrees(Rotation.from_matrix(error[:, :3, :3]).magnitude())
    return tuple(float(np.mean(100 * size / lengths)) for size in sizes)


def compute_errors(poses: Pose, truth: Pose, segments_m: Sequence[float]) -> list[float]:
    """A LiDAR that points a degree off the truth's axes adds 1.7% to any drift, so it is also given without that."""
    forward = [(invert_pose(path[:-1]) @ path[1:])[:, :3, 3].sum(0) for path in (poses, truth)]
    mounting = make_pose(Rotation.align_vectors(*forward)[0].as_matrix(), np.zeros(3))
    centred = [path[:, :3, 3] - path[:, :3, 3].mean(0) for path in (truth, poses)]
    aligned_m = Rotation.align_vectors(*centred)[1] / np.sqrt(len(truth))
    translation_drift, rotation_drift = compute_drift(poses, truth, segments_m)
    final_m = np.linalg.norm(poses[-1, :3, 3] - truth[-1, :3, 3])
    return [
        translation_drift,
        compute_drift(poses @ mounting, truth, segments_m)[0],
        rotation_drift,
        float(aligned_m),
        float(final_m),
    ]


def compare_methods(case: OdometryCase, voxels_m: Sequence[float] = KISS_VOXELS_M) -> None:
    """No candidate is given anything but the scans."""
    inputs = case.scans, case.base_from_lidar
    run_submap_odometry(case.scans[:3], case.base_from_lidar)  # loads the compiled loops

    def measure_row(name: str, estimate_poses: Callable[[], Pose], truth: Pose = case.truth) -> list:
        started = np.array([time.perf_counter(), time.process_time()])
        poses = estimate_poses()
        elapsed_ms = 1e3 * ([time.perf_counter(), time.process_time()] - started) / len(poses)
        return [name, *elapsed_ms.tolist(), *compute_errors(poses, truth, case.segments_m)]

    rows = [measure_row("ours", lambda: run_submap_odometry(*inputs).world_from_base)]
    if case.scans[0].point_times_s is None:
        rows.append(measure_row("small_gicp", partial(run_voxel_gicp, *inputs)))
    else:
        variants = {"loops open": OdometrySettings(close_loops=False), "2 m voxels": OdometrySettings(voxel_m=2)}
        for name, settings in variants.items():
            rows.append(
                measure_row(
                    f"ours, {name}",
                    lambda settings=settings: run_submap_odometry(*inputs, settings=settings).world_from_base,
                )
            )
    rows += [
        measure_row(f"KISS-ICP {size} m", partial(run_kiss_icp, *inputs, size), case.truth_at_end) for size in voxels_m
    ]
    print_table(f"{case.name}: {len(case.scans)} scans", ["", "ms a scan", "CPU ms", *ERRORS], rows)


def benchmark_clip(path: Path) -> None:
    clip = Clip.open(path).require(camera=False, scans=True)
    scans = [
        Scan(s.points, s.timestamp_ns, None if s.deskewed else s.offsets_s) for s in map(clip.raw_scan, clip.scanned)
    ]
    truth = np.array([clip.world_from_base[index] @ clip.get_scan_motion(index) for index in clip.scanned])
    truth = invert_pose(truth[0]) @ truth
    compare_methods(OdometryCase(clip.name, scans, clip.base_from_lidar, truth, truth, (10, 20, 40)))


def simulate_case(name: str, sensor: Sensor, length_m: float, count: int, seed: int, wait_s: float = 0) -> OdometryCase:
    world = make_street_world(length_m, seed, make_speed_profile(10.0, wait_s))
    scans, truths = (
        list(world.generate_scans(sensor, count, seed)),
        (world.compute_true_poses(count), world.compute_true_poses(count, PERIOD_S)),
    )
    return OdometryCase(name, scans, world.base_from_lidar, *truths, (50, 100, 200))


def benchmark_standing() -> None:
    case = simulate_case("1,200 standing scans in traffic, then 220 m", BEAMS_16, 600, 1440, 13, wait_s=120)
    compare_methods(case, (1.0, 2.0))
    result = run_submap_odometry(case.scans[:1200], case.base_from_lidar)
    drift_m = np.linalg.norm(result.world_from_base[:, :3, 3], axis=1).max()
    print(
        f"\nWhile standing: {result.build_report()['keyframes']} keyframe, and at most {drift_m:.3f} m from the start"
    )


def benchmark_corridor(count: int = 1000) -> None:
    rows = []
    for posters in (False, True):
        world = make_corridor_world(posters=posters, seed=14)
        inputs, truth = (
            (list(world.generate_scans(BEAMS_16, count, 14)), world.base_from_lidar),
            world.compute_true_poses(count),
        )
        aids = {
            "wheels": {"wheels": world.simulate_wheel_odometry(count, 14)},
            "IMU": {"imu": world.simulate_imu(count, 14)},
            "nothing": {},
        }
        for aid, options in ({"posters": {}} if posters else aids).items():
            result = run_submap_odometry(*inputs, **options)
            degenerate = f"{np.mean(result.scans['degenerate'] > 0):.0%}"
            rows.append([f"ours, with {aid}", degenerate, *np.abs(result.world_from_base - truth)[-1, :3, 3].tolist()])
    for size in (0.25, 1.0):
        rows.append([f"KISS-ICP {size} m", "", *np.abs(run_kiss_icp(*inputs, size) - truth)[-1, :3, 3].tolist()])
    print_table(
        f"{truth[-1, 0, 3]:.0f} m of corridor", ["", "degenerate", "final error along m", "across m", "up m"], rows
    )


def benchmark_relocalisation(count: int = 150) -> None:
    """Each starts at an unknown position, in another lane and among other parked cars. The last is in another town."""
    world, rows = make_street_world(600, 15), []
    with tempfile.TemporaryDirectory() as directory:
        first = run_submap_odometry(
            world.generate_scans(BEAMS_16, 680), world.base_from_lidar, save=Path(directory, "map")
        )
        mapped = world.compute_true_poses(680)[:, :3, 3]
        for visit, (town, start_m) in enumerate([(15, 70), (15, 230), (15, 410), (16, 70)], 1):
            later = make_street_world(600, town, make_speed_profile(8.0, start_m=start_m), visit)
            result = run_submap_odometry(
                later.generate_scans(BEAMS_16, count, visit), later.base_from_lidar, prior_map=Path(directory, "map")
            )
            truth = (invert_pose(world.compute_pose(0.0)) @ later.compute_pose(np.arange(count) * PERIOD_S))[:, :3, 3]
            nearest = np.linalg.norm(truth[:, None] - mapped, axis=-1).argmin(1)
            error = result.world_from_base[:, :3, 3] - truth
            in_map = error - (first.world_from_base[:, :3, 3] - mapped)[nearest]
            is_localised = result.mapper.is_localised
            sizes = [float(np.linalg.norm(part, axis=1).mean()) if is_localised else "" for part in (in_map, error)]
            rows.append([f"town {town}, from {start_m} m", is_localised, *sizes])
    print_table(
        "Later drives in a map of town 15", ["", "found", "error in the map m", "with the map's own error m"], rows
    )


def benchmark_memory(minutes: int = 30) -> None:
    """Three laps of 6 km: new ground for ten minutes, and then old. It reads Linux's count of resident pages."""
    world, count, rows = make_street_world(6000, 17), minutes * 600, []
    with LidarOdometry(world.base_from_lidar) as odometry:
        for done, scan in enumerate(world.generate_scans(BEAMS_16, count), 1):
            estimate = odometry.step(*scan)
            if done % (count // 10) == 0:
                truth = (invert_pose(world.compute_pose(0.0)) @ world.compute_pose(scan.timestamp_ns / 1e9))[:3, 3]
                errors_m = [
                    float(np.linalg.norm(pose[:3, 3] - truth))
                    for pose in (estimate.odom_from_base, estimate.world_from_base)
                ]
                rows.append([done / 600, int(Path("/proc/self/statm").read_text().split()[1]) * 4096 / 1e6, *errors_m])
        result = odometry.drive()
    print_table("Memory", ["minutes", "resident MB", "odometry's error m", "with loops m"], rows)
    print({key: value for key, value in result.build_report().items() if "places" in key or "loops" in key})


PARTS: dict[str, Callable[[], None]] = {
    "loop64": lambda: compare_methods(simulate_case("A loop of 400 m, 64 beams", BEAMS_64, 400, 460, 11)),
    "loop16": lambda: compare_methods(
        simulate_case("A loop of 800 m, 16 beams", BEAMS_16, 800, 860, 12), (1.0, 2.0, 3.0, 4.0)
    ),
    "standing": benchmark_standing,
    "corridor": benchmark_corridor,
    "later": benchmark_relocalisation,
    "memory": benchmark_memory,
}


def run_benchmark(clip: Path) -> None:
    main((clip,), tuple(PARTS))


def main(clips: tuple[Path, ...] = (), /, parts: tuple[str, ...] = ()) -> None:
    """Compare on clips that have scans and true poses, and on the simulated parts that are named."""
    tune_process()
    for clip in clips:
        benchmark_clip(clip)
    for part in parts:
        PARTS[part]()


if __name__ == "__main__":
    tyro.cli(main)
