"""Store one small model of each type, with an input and the output that it computes.

    python -m tests.support.released_models

writes `tests/stored/VERSION-models.tar.xz`. The archive of a released version never changes.

Every weight is random and non-zero, so that each one affects the output. The `run_*` functions use only the public API.
"""

import os
import tarfile
import tempfile
from contextlib import chdir
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import hyperframes_jax as hf
from tests.support import ROOT
from tests.support.synthetic import write_dinov2

STORED = ROOT / "tests" / "stored"
ENCODER = "example/encoder"
HYPERFRAME_ARRAYS = (
    *("obstacle", "drivable", "known", "height_m", "occupancy", "semantics"),
    *("displacement_m", "past_displacement_m", "top_probabilities", "token"),
)
OFFSETS = {
    "map_head.out.bias": np.array([0, 0, 0.3, 0, 1.0]),
    "finder.out.bias": 0.7 * np.tile([4, 1, 1, 1, 1], 4),
    "class_head.map_out.bias": 1.5,
}
"""Added to these parameters, so that the outputs hold known cells, movers, 2D boxes and classes."""
BOX_COUNT = 12
"""The number of highest-scoring pillar boxes that are stored."""


def get_arrays(hyperframe):
    arrays = {name: getattr(hyperframe, name) for name in HYPERFRAME_ARRAYS}
    return {name: array for name, array in arrays.items() if array is not None}


def get_box_rows(boxes):
    return np.array([[*box.centre_m, *box.size_m, box.yaw, box.score, *(box.velocity_mps or (0, 0))] for box in boxes])


def run_camera_model(clip, model):
    """The float32 encoder is the same on every CPU, unlike the default integer one."""
    forecaster = hf.Forecaster.load(model, clip.cameras, encoder=hf.Encoder.load(ENCODER, 96, "float32"))
    for frame in clip.frames():
        hyperframe = forecaster.step(frame.images, frame.world_from_base, frame.timestamp_ns)
    assert hyperframe.status == hf.Status.READY
    return get_arrays(hyperframe)


def run_lidar_forecaster(clip, model):
    forecaster = hf.LidarForecaster.load(model, clip.base_from_lidar)
    for index, timestamp_ns in enumerate(clip.timestamps_ns):
        hyperframe = forecaster.step(clip.scan(index), clip.world_from_base[index], timestamp_ns)
    assert hyperframe.status == hf.Status.READY
    return get_arrays(hyperframe)


def run_pillar_detector(clip, model):
    detector = hf.PillarDetector.load(model, (0, 24, -12, 12), min_score=1e-3)
    for index, timestamp_ns in enumerate(clip.timestamps_ns):
        boxes = detector.step(clip.scan(index), clip.world_from_base[index], timestamp_ns)
    return {"boxes": get_box_rows(boxes), "classes": np.array([box.class_name for box in boxes])}


def run_lifter(clip, model):
    corners = ((10.0, 20.0, 70.0, 60.0), (80.0, 24.0, 120.0, 56.0), (130.0, 10.0, 190.0, 62.0))
    boxes_2d = [hf.Box2D(track, "", box) for track, box in enumerate(corners)]
    lifter, camera = hf.Lifter.load(model), clip.cameras[0]
    boxes = lifter.lift(clip.scan(0), camera, boxes_2d)
    detections, scores = lifter.find(next(iter(clip.frames())).images[0], camera)
    return {
        "boxes": get_box_rows(boxes),
        "classes": np.array([box.class_name for box in boxes]),
        "boxes_2d": np.array([[*box.corners, score] for box, score in zip(detections, scores, strict=True)]),
    }


RUNNERS = {
    "camera": run_camera_model,
    "fine-tuned": run_camera_model,
    "lidar-forecaster": run_lidar_forecaster,
    "pillars": run_pillar_detector,
    "frustums": run_lifter,
}


def write_input_clip():
    """Write 1.2 s of a simulated street, with small images and scans subsampled to 5,000 points."""
    from hyperframes_jax.clips.clip import Recorded

    source = hf.simulate("source", seed=7, seconds=1.4, fps=5, image_size=(208, 64), behaviour="drive", layout="town")
    records = []
    for index, frame in enumerate(source.frames()):
        points = source.scan(index)
        points = points[(points[:, 0] > 0) & (points[:, 0] < 24) & (abs(points[:, 1]) < 12)]
        points = points[:: len(points) // 5000 + 1]
        points[:, :3] = (points[:, :3] - source.base_from_lidar[:3, 3]) @ source.base_from_lidar[:3, :3]
        records.append(Recorded(frame, np.c_[np.round(points * 128) / 128, np.zeros(len(points))]))
    return hf.Clip.write("clip", source.cameras, records, source.base_from_lidar)


def write_random_model(directory, config):
    """Perturb every parameter, and the class prototypes, which start at zero."""
    from hyperframes_jax.models.weights import split_network, write_model

    rng = np.random.default_rng(0)

    def perturb(path, parameter):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        scale = 0.1 if parameter.ndim < 2 else 0.5 / np.sqrt(np.prod(parameter.shape[:-1]))
        values = np.asarray(parameter) + rng.normal(0, scale, parameter.shape) + OFFSETS.get(name, 0)
        return np.round(values * 128) / 128  # compresses well

    weights = split_network(config.build_network(nnx.Rngs(0)))[1]
    weights["params"] = jax.tree.map_with_path(perturb, weights["params"])
    if prototypes := weights["statistics"].get("class_head"):
        prototypes["directions"] = rng.normal(0, 0.003, prototypes["directions"].shape).astype("f4")
        prototypes["offsets"] = np.array([0.7, 0.6], "f4")
        prototypes["sizes_m"] = np.array([[4.0, 1.8, 1.5], [1.0, 0.8, 1.0]], "f4")
    write_model(Path(directory), config, weights)


def write_models():
    from hyperframes_jax.models.frustums.config import FrustumConfig, ObjectClass
    from hyperframes_jax.models.lidar_network import LidarForecastConfig
    from hyperframes_jax.models.loading import CameraNetworkConfig, FrustumNetworkConfig

    write_dinov2(Path("models", ENCODER))
    encoder = hf.Encoder.load(ENCODER, 96).identity
    grid = hf.Grid((0.0, -8.0), 0.5, (40, 32))
    widths = dict.fromkeys(("image_width", "query_width", "mlp_width", "value_width", "cell_width"), 16)
    sizes = {"frames": 3, "image_dilations": (1, 2), "layers": 2, "heads": 2, "codes": 16, "mover_cells": 40 * 32}
    camera = replace(hf.TrainConfig().model, grid=grid, **sizes, **widths)
    write_random_model("camera", CameraNetworkConfig(camera, encoder))
    fine_tuned = replace(camera, classes=("car", "bidón"))
    write_random_model("fine-tuned", CameraNetworkConfig(fine_tuned, encoder))
    lidar = LidarForecastConfig(grid=grid, query_width=16, coarse_widths=(16, 16), codes=16, mover_cells=40 * 32)
    write_random_model("lidar-forecaster", lidar)
    write_random_model("pillars", hf.PillarConfig(widths=(16, 16, 16), frames=3, period_s=0.2))
    classes = (ObjectClass("car", (4.0, 1.8, 1.5)), ObjectClass("pedestrian", (0.6, 0.6, 1.7)))
    frustums = FrustumConfig(frame_width=8, cell_width=16, box_width=16, finder_width=8)
    write_random_model("frustums", FrustumNetworkConfig(frustums, classes, encoder))


def write_archive():
    archive = STORED.resolve() / f"{version('hyperframes-jax')}-models.tar.xz"
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["HYPERFRAMES_MODELS"] = "models"
        clip = write_input_clip()
        write_models()
        for name, run_model in RUNNERS.items():
            outputs = run_model(clip, Path(name).resolve())
            if name == "pillars":
                outputs = {key: array[:BOX_COUNT] for key, array in outputs.items()}
            halved = {key: array.astype("f2") if array.dtype == "f4" else array for key, array in outputs.items()}
            np.savez(Path(name, "expected.npz"), **halved)
        with tarfile.open(archive, "w:xz") as file:
            for name in ("clip", "models", *RUNNERS):
                file.add(name)
    print(f"Wrote {archive}: {archive.stat().st_size:,} bytes")


if __name__ == "__main__":
    write_archive()
