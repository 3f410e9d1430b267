"""Small synthetic clips, targets and an encoder for the training tests."""

import json

import numpy as np
from safetensors.numpy import save_file

from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.datatypes.targets import Movers, Targets
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.grid import Grid, Horizon
from hyperframes_jax.geometry.poses import BASE_FROM_OPTICAL, make_planar_pose

GRID = Grid((-2.0, -4.0), 0.5, (24, 16))
START_NS = 1_700_000_000_000_000_001


def make_camera(width=96, height=48):
    base_from_camera = BASE_FROM_OPTICAL.copy()
    base_from_camera[2, 3] = 1.2
    intrinsics = np.array([[60.0, 0, width / 2], [0, 60, height / 2], [0, 0, 1]])
    return Camera("front", width, height, intrinsics, base_from_camera, (-0.1, 0.01, 0.0, 0.0))


def make_frames(count, camera, fps=10, seed=0):
    """Yield a texture that shifts by one pixel per frame, from a slowly turning robot far from the world's origin."""
    noise = np.random.default_rng(seed).integers(0, 256, (camera.height // 4, camera.width // 4, 3), np.uint8)
    texture = noise.repeat(4, 0).repeat(4, 1)
    for index in range(count):
        pose = make_planar_pose(500_000 + 2 * index / fps, 4_000_000.123, 0.05 * index / fps)
        yield Frame([np.roll(texture, index, 1)], pose, START_NS + round(index * 1e9 / fps))


def write_clip(path, frames=14, seed=0, size=(96, 48), fps=10):
    camera = make_camera(*size)
    return Clip.write(path, [camera], map(Recorded, make_frames(frames, camera, fps, seed)))


def make_targets(index, image_shape, grid=GRID):
    """Make targets with a wall on the left, and with one mover unless `index` is a multiple of 3."""
    horizon = Horizon()
    times_s = horizon.trajectory_times_s
    mover_count = int(index % 3 > 0)
    trajectory = np.stack([4 + 2 * times_s, 0 * times_s - 1, 0 * times_s], -1)
    movers = Movers(
        np.tile(trajectory, (mover_count, 1, 1)), np.ones((mover_count, len(times_s)), bool), np.ones((mover_count, 2))
    )
    obstacle = grid.centres()[..., 1] > 2
    return Targets(
        grid=grid,
        horizon=horizon,
        obstacle=obstacle,
        drivable=~obstacle,
        height_m=np.where(obstacle, 0, 0.25).astype(np.float32),
        known=grid.centres()[..., 0] > 1,
        movers=movers,
        occupancy_mask=np.random.default_rng(index).random((len(horizon.times_s), *grid.shape)) < 0.9,
        depth_m=np.full(image_shape, 5.0, np.float32),
        segments=np.ones(image_shape, np.int16),
    )


def generate_targets(encoded, config, frames):
    """A stub of the camera teacher, which has its own tests."""
    for index in frames:
        camera_count, rows, columns, _ = encoded.get_features(index).shape
        yield index, make_targets(index, (camera_count, 2 * rows, 2 * columns), config.grid)


def read_metrics(run_directory):
    return [json.loads(line) for line in (run_directory / "metrics.jsonl").read_text().splitlines()]


def write_dinov2(directory, width=16):
    """Write a small random DINOv2 (patch 14, 32 features) for `Encoder.load`, without PyTorch."""
    directory.mkdir(parents=True, exist_ok=True)
    shapes = {
        "embeddings.cls_token": (1, 1, width),
        "embeddings.position_embeddings": (1, 26, width),
        "embeddings.patch_embeddings.projection.weight": (width, 3, 14, 14),
        "embeddings.patch_embeddings.projection.bias": (width,),
    }
    layers = {f"attention.attention.{name}": (width, width) for name in ("query", "key", "value")}
    layers |= {"attention.output.dense": (width, width), "mlp.fc1": (4 * width, width), "mlp.fc2": (width, 4 * width)}
    layers |= {"norm1": (width,), "norm2": (width,)}
    for block in ("encoder.layer.0", "encoder.layer.1"):
        shapes |= {f"{block}.layer_scale{index}.lambda1": (width,) for index in (1, 2)}
        for name, shape in layers.items():
            shapes |= {f"{block}.{name}.weight": shape, f"{block}.{name}.bias": shape[:1]}
    rng = np.random.default_rng(0)
    tensors = {name: rng.normal(0, 0.2, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(tensors, directory / "model.safetensors")
    config = {"model_type": "dinov2", "hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    (directory / "config.json").write_text(json.dumps(config | {"patch_size": 14, "image_size": 70}))
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    return directory
