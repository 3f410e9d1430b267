"""One tiny example of each stored format, for later releases to open.

    python -m tests.support.stored_examples

writes `tests/stored/VERSION.tar.xz`, with the values that this version reads from it. Once a version is released, its
archive never changes.
"""

import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Mapping
from contextlib import chdir
from dataclasses import fields, is_dataclass, replace
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import yaml
from flax import nnx

import hyperframes_jax as hf
from hyperframes_jax.clips.clip import IMU_SAMPLE_DTYPE, Recorded
from hyperframes_jax.clips.labels import read_detections, write_boxes_2d, write_detections
from hyperframes_jax.clips.pose_tables import read_pose_table, write_poses
from hyperframes_jax.core.serialization import read_dataclass
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.experiments.closed_loop import runs
from hyperframes_jax.experiments.closed_loop.episode import POLICIES, EpisodeOutcome
from hyperframes_jax.experiments.closed_loop.runs import Episode
from hyperframes_jax.experiments.runner import ExperimentResults
from hyperframes_jax.geometry.boxes import Box, Box2D
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, make_pose, transform_points
from hyperframes_jax.lidar.odometry.mapping import SubmapStore
from hyperframes_jax.models.checkpoints import list_checkpoints, read_checkpoint_manifest
from hyperframes_jax.models.frustums.config import FrustumConfig, ObjectClass
from hyperframes_jax.models.lidar_network import LidarForecastConfig
from hyperframes_jax.models.loading import FrustumNetworkConfig, PillarModel, SavedModel, load_model
from hyperframes_jax.models.pillars.config import PillarConfig
from hyperframes_jax.models.weights import split_network, write_model
from hyperframes_jax.sim.weather import Conditions
from hyperframes_jax.teachers import teaching
from hyperframes_jax.teachers.monocular.depth import DepthHead, load_head, save_head
from hyperframes_jax.training.dataset import open_dataset
from hyperframes_jax.training.run_directory import read_run_record
from tests.support import ROOT, synthetic
from tests.support.synthetic import write_dinov2

STORED = ROOT / "tests" / "stored"
ENCODER = "example/encoder"
"""It lies in the archive, and is found with HYPERFRAMES_MODELS."""
FRAMES, STEPS = 3, 2
BOX = Box(7, "bidón", (6.0, -1.0, 0.5), (1.0, 0.8, 1.0), 0.25)
BASE_FROM_LIDAR = make_pose(np.eye(3), (0.1, 0, 1.5))
ROBOT = {"drive": "differential", "length_m": 0.8, "width_m": 0.6, "max_speed_mps": 2.0}


def write_clip():
    """The synthetic drive, through a room."""
    camera, rng = synthetic.make_camera(), np.random.default_rng(0)
    frames = list(synthetic.make_frames(FRAMES, camera))
    rays = rng.normal(size=(1500, 3))
    room = rays / np.abs(rays / (6, 4, 1.5)).max(1, keepdims=True) + (0, 0, 1.5)

    def record_frame(frame):
        points = transform_points(
            invert_pose(frame.world_from_base @ BASE_FROM_LIDAR) @ frames[0].world_from_base, room
        )
        return Recorded(frame, np.c_[np.round(points * 64) / 64, np.full(len(room), 0.5), np.zeros(len(room))], [BOX])

    clip = hf.Clip.write("clip", [camera], map(record_frame, frames), BASE_FROM_LIDAR)
    write_boxes_2d(clip.path / "boxes2d.csv", [[Box2D(7, "bidón", (50.0, 20.0, 60.0, 36.0))]] + [None] * (FRAMES - 1))
    np.save(
        clip.path / "imu.npy", np.array([(t, (0, 0, 0.05), (0, 0, 9.81)) for t in clip.timestamps_ns], IMU_SAMPLE_DTYPE)
    )
    (clip.path / "scans" / "times.csv").write_text(
        "timestamp_ns,scan_ns\n" + "".join(f"{time},{time + 1000}\n" for time in clip.timestamps_ns)
    )
    write_poses(
        clip.path / "scans" / "motion.csv", clip.timestamps_ns, np.tile(make_planar_pose(1e-3, 0, 0), (FRAMES, 1, 1))
    )
    Conditions("rain").write(clip.path)
    return hf.Clip.open("clip")


def make_periodic_weights(shapes):
    """Weights that take no room in the archive."""
    return jax.tree.map(lambda leaf: np.resize(np.arange(1, 14, dtype=leaf.dtype) / 64, leaf.shape), shapes)


def write_untrained(directory, network_config):
    write_model(
        Path(directory),
        network_config,
        make_periodic_weights(split_network(nnx.eval_shape(lambda: network_config.build_network(nnx.Rngs(0))))[1]),
    )


def write_examples():
    """Into the working folder, by the code that users run. The teacher, the episode and most weights are made up."""
    clip = write_clip()
    write_dinov2(Path("models", ENCODER))
    encoder = hf.Encoder.load(ENCODER, 32)
    head = nnx.eval_shape(lambda: DepthHead(encoder.feature_dim, nnx.Rngs(0)))
    nnx.update(head, make_periodic_weights(nnx.state(head)))
    save_head(head, ENCODER, Path("depth.safetensors"))
    teacher = hf.TeacherConfig(synthetic.GRID, depth_model="depth.safetensors")
    with mock.patch.object(teaching, "teach", synthetic.generate_targets):
        hf.prepare([clip], "dataset", encoder, teacher, check=False)
        hf.prepare([clip], "dataset-of-images", encoder, teacher, check=False, keep="images")

    widths = dict.fromkeys(("image_width", "query_width", "mlp_width", "value_width", "cell_width"), 8)
    sizes = {"frames": 2, "image_dilations": (1,), "layers": 1, "codes": 16, "mover_cells": 32}
    model = replace(hf.TrainConfig().model, grid=synthetic.GRID, **sizes, **widths)
    newest = hf.pretrain("dataset", "run", hf.TrainConfig(model, batch_size=2, steps=STEPS, preview_frames=0))
    shutil.copytree(newest / "model", "model")

    Path("robot.yaml").write_text(yaml.safe_dump(ROBOT))
    hf.predict(clip, "model", "forecast")
    hf.plan_clip(clip, "model", "plan", "robot.yaml")
    outcomes = tuple(EpisodeOutcome(policy, "collided", "mover", 1.5, 2.0, 3.0, 0.25) for policy in POLICIES)
    with mock.patch.object(runs, "drive_episode", lambda *_: Episode(6000, "crossing", outcomes)):
        hf.drive("model", "drive", episodes=1)
    hf.fuse_clip(clip, "fused", hf.FusionConfig(voxel_m=0.5, extent_m=14, max_voxels=1000))
    hf.lidar_odometry(clip, "odometry")
    ExperimentResults("experiment", seeds=1).write_scores("baseline", {"mover_f1": 0.5, "motion_error": None})
    write_untrained("pillars", PillarConfig(widths=(16, 16, 16)))
    write_untrained(
        "frustums", FrustumNetworkConfig(FrustumConfig(), (ObjectClass("car", (4.0, 1.8, 1.5)),), encoder.identity)
    )
    write_untrained("lidar-forecaster", LidarForecastConfig())
    with stage_new_directory("boxes") as directory:
        write_detections(directory, [[replace(BOX, score=0.75, velocity_mps=(1.5, -0.5))], None], "pillars")

    shutil.rmtree("run/tensorboard")
    for image_file in (*Path().glob("*/video.mp4"), Path("odometry/report.png")):
        image_file.unlink()


def read_clip(path):
    clip = hf.Clip.open(path)
    frames = {
        "frames": list(clip.frames()),
        "scans": [(clip.raw_scan(index), clip.get_scan_motion(index)) for index in range(len(clip))],
    }
    imu = {name: clip.imu[name] for name in IMU_SAMPLE_DTYPE.names}
    return [clip, frames, clip.labels, clip.boxes_2d, imu, Conditions.read(path)]


def read_dataset(path):
    (clip,) = open_dataset(path)
    return [clip.manifest, [(clip.read_record(index), clip.read_images(index)) for index in range(len(clip))]]


def read_map(path):
    atlas = SubmapStore(path)
    poses = atlas.load_map(path)
    return [
        poses,
        [atlas.read_cloud(index).points[:, :4] for index in atlas.entries],
        read_pose_table(path / "poses.tum"),
    ]


def read_depth_model(path):
    head, encoder = load_head(path)
    return [nnx.to_pure_dict(nnx.state(head)), encoder]


def read_arrays(path):
    """As users read the files that have no reader of ours."""
    with np.load(path) as file:
        return dict(file)


READERS = {
    "clip": read_clip,
    "dataset": read_dataset,
    "dataset-of-images": read_dataset,
    "depth.safetensors": read_depth_model,
    "run": lambda path: [
        read_run_record(path, True, hf.TrainConfig),
        read_checkpoint_manifest(*list_checkpoints(path)),
        SavedModel.load(path),
    ],
    "model": SavedModel.load,
    "robot.yaml": hf.Robot.from_file,
    "forecast": lambda path: [hf.Hyperframe.load(file) for file in sorted(path.glob("frames/*"))],
    "forecast/codebook.npz": read_arrays,
    "plan/costs": lambda path: [hf.load_costs(file) for file in sorted(path.iterdir())],
    "plan/plans.npz": read_arrays,
    "drive": lambda path: [
        read_dataclass(path / "trial.json", runs.TrialRecord, runs.FORMAT_VERSION),
        read_dataclass(path / "episodes" / "6000.json", Episode, runs.FORMAT_VERSION),
    ],
    "fused": lambda path: [read_arrays(file) for file in sorted(path.glob("frames/*"))],
    "odometry": read_map,
    "pillars": PillarModel.load,
    "frustums": lambda path: load_model(path, FrustumNetworkConfig),
    "lidar-forecaster": lambda path: load_model(path, LidarForecastConfig),
    "boxes": lambda path: read_detections(path, 2),
    "experiment": lambda path: ExperimentResults(path, seeds=1).read_scores("baseline"),
}


def summarise_leaves(value, name=""):
    """Each leaf by its path. An array of numbers gives its shape and a sum that depends on the order."""
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from summarise_leaves(item, f"{name}/{key}")
    elif not isinstance(value, Path):
        array = np.asarray(value)
        yield f"{name} {array.shape}", _summarise_array(array.ravel())


def _summarise_array(values):
    weights = np.arange(len(values)) % 101 + 1
    if values.dtype.kind == "f":
        return float(np.nan_to_num(values.astype(float), nan=-7, posinf=8, neginf=-9) @ weights)
    return str(values.astype(object) @ weights.astype(object) if values.dtype.kind in "iub" else values.tolist())


def main():
    archive = STORED.resolve() / f"{version('hyperframes-jax')}.tar.xz"
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["HYPERFRAMES_MODELS"] = "models"
        write_examples()
        values = {name: dict(summarise_leaves(read(Path(name)))) for name, read in READERS.items()}
        Path("values.json").write_text(json.dumps(values, indent=0))
        archive.parent.mkdir(exist_ok=True)
        with tarfile.open(archive, "w:xz") as file:
            file.add(".")
    print(f"Wrote {archive}: {archive.stat().st_size:,} bytes")


if __name__ == "__main__":
    main()
