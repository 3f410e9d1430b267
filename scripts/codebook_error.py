"""How closely a saved model's codebook holds the real trajectories of KITTI's tracking set.

usage: python scripts/codebook_error.py MODEL LABELS POSES
"""

import sys
from collections import defaultdict
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import tyro
from jaxtyping import Float

from hyperframes_jax.clips.label_files import read_tracking_labels
from hyperframes_jax.clips.pose_tables import read_pose_table
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.evaluation.truth import GroundTruthTracks
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, invert_pose
from hyperframes_jax.models.codebook import Codebook
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.models.weights import merge_network

FPS = 10
HORIZONS_S = (1, 2)
BATCH = 4096

Paths = Float[np.ndarray, "n steps 2"]


def read_mover_paths(label_file: Path, pose_file: Path, times_s: Float[np.ndarray, " steps"]) -> list[Paths]:
    """For each track, its displacements from every frame in which it is a mover and is labelled for all `times_s`."""
    boxes = read_tracking_labels(label_file, BASE_FROM_OPTICAL)
    poses = BASE_FROM_OPTICAL @ read_pose_table(pose_file).poses @ invert_pose(BASE_FROM_OPTICAL)
    if max(boxes, default=0) >= len(poses):
        raise InputError(f"{pose_file}: has {len(poses)} poses, but {label_file} labels frame {max(boxes)}")
    frames = range(len(poses))
    tracks, paths = (
        GroundTruthTracks([boxes.get(frame, []) for frame in frames], np.array(frames) / FPS, poses),
        defaultdict(list),
    )
    for frame in frames:
        for mover in (item for item in tracks.compute_objects(frame, include_parked=False) if item.is_moving):
            covered_s, xy_yaw = tracks.sample_trajectory(frame, mover.box, times_s)
            if np.allclose(covered_s, times_s):
                paths[mover.box.track].append(xy_yaw[:, :2] - mover.xy_yaw[:2])
    return [np.array(track) for track in paths.values()]


def find_nearest_codes(codebook: Codebook, paths: Paths) -> Paths:
    batches = (jnp.asarray(paths[start : start + BATCH]) for start in range(0, len(paths), BATCH))
    return np.asarray(codebook.trajectories)[
        np.concatenate([codebook.compute_distances(b).argmin(-1) for b in batches])
    ]


def fit_constant_velocity(paths: Paths, times_s: Float[np.ndarray, " steps"], fitted_s: np.ndarray) -> Paths:
    """The least-squares line through the present position. Steps where `fitted_s` is 0 play no part."""
    return times_s[:, None] * (fitted_s @ paths / (fitted_s @ fitted_s))[:, None]


def main(model: str, labels: Path, poses: Path, /) -> None:
    """Print the error of the nearest code, and of constant velocities, as a Markdown table.

    The nearest code and the fitted velocity both see the whole trajectory, so they measure what each can express,
    not a forecast. The last row is a forecast: it sees only the past second.

    Args:
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        labels: The directory of NNNN.txt tracking labels, `label_02`.
        poses: The directory of NNNN/CameraTrajectory.txt, each with a 3x4 camera pose a frame.
    """
    saved = SavedModel.load(model)
    config = saved.settings.model
    codebook = merge_network(saved.settings, saved.weights).codebook
    times_s, files = config.horizon.trajectory_times_s, sorted(labels.glob("*.txt"))
    tracks = [t for file in files for t in read_mover_paths(file, poses / file.stem / "CameraTrajectory.txt", times_s)]
    if not tracks:
        raise InputError(f"{labels}: holds no tracking labels with a mover that lasts {np.ptp(times_s):g} s")
    paths, steps = np.concatenate(tracks), [np.abs(times_s - horizon).argmin() for horizon in HORIZONS_S]
    travel_m = np.linalg.norm(paths[:, steps], axis=-1).mean(0)
    print(f"{len(paths)} trajectories of {len(tracks)} movers in {len(files)} sequences; {config.codes} codes.\n")
    columns = [f"{horizon} s {name}" for horizon in HORIZONS_S for name in ("mean", "95th percentile", "fraction")]
    print("| Error |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 1) + "|")
    for name, fitted in {
        "Nearest code": find_nearest_codes(codebook, paths),
        "Constant velocity, fitted to all": fit_constant_velocity(paths, times_s, times_s),
        "Constant velocity, from the past": fit_constant_velocity(paths, times_s, np.minimum(times_s, 0)),
    }.items():
        errors_m = np.linalg.norm(fitted - paths, axis=-1)[:, steps].T
        cells = (
            f"{e.mean():.2f} m | {np.quantile(e, 0.95):.2f} m | {e.mean() / travel:.1%}"
            for e, travel in zip(errors_m, travel_m, strict=True)
        )
        print(f"| {name} |", " | ".join(cells), "|")
    print("\nA fraction is the mean error over the mean travel.")


if __name__ == "__main__":
    try:
        tyro.cli(main)
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
