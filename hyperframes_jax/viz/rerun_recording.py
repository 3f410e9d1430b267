"""Write forecasts as a Rerun recording: the cameras, the static map and the movers' futures in one 3D world."""

from collections.abc import Callable, Generator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import rerun as rr

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.datatypes.hyperframe import Hyperframe
from hyperframes_jax.geometry.camera import Image
from hyperframes_jax.geometry.poses import Pose
from hyperframes_jax.viz import drawing

BASE_ENTITY = "world/base"
JPEG_QUALITY = 90


@contextmanager
def record_rerun(path: Path, clip: Clip) -> Generator[Callable[[Sequence[Image], Hyperframe], None]]:
    """Open a recording of `clip` at `path`, and yield a function that logs one frame's images and hyperframe."""
    with rr.RecordingStream("hyperframes") as recording:
        recording.save(path)
        recording.log("world", rr.ViewCoordinates.FLU, static=True)
        entities = [f"{BASE_ENTITY}/cameras/{rr.escape_entity_path_part(camera.name)}" for camera in clip.cameras]
        for entity, camera in zip(entities, clip.cameras, strict=True):
            pinhole = rr.Pinhole(
                image_from_camera=camera.to_pinhole().intrinsics, resolution=(camera.width, camera.height)
            )
            recording.log(entity, _to_rerun_transform(camera.base_from_camera), static=True)
            recording.log(f"{entity}/image", pinhole, static=True)

        def log_frame(images: Sequence[Image], hyperframe: Hyperframe) -> None:
            recording.set_time("time", timestamp=np.datetime64(hyperframe.timestamp_ns, "ns"))
            recording.log(BASE_ENTITY, _to_rerun_transform(hyperframe.world_from_base))
            for entity, camera, image in zip(entities, clip.cameras, images, strict=True):
                recording.log(f"{entity}/image", rr.Image(camera.undistort(image)).compress(JPEG_QUALITY))
            for name, layer in _make_map_layers(hyperframe).items():
                recording.log(f"{BASE_ENTITY}/{name}", layer)

        yield log_frame


def _make_map_layers(hyperframe: Hyperframe) -> dict[str, rr.AsComponents]:
    """Return the static map, the occupancy at each horizon and the trajectories, by entity path below the base."""
    cell_centres = np.dstack([hyperframe.grid.centres(), hyperframe.height_m])
    radius_m = hyperframe.cell_m / 2
    layers: dict[str, rr.AsComponents] = {}
    for name, probability, colour in (
        ("drivable", hyperframe.drivable, drawing.DRIVABLE),
        ("obstacle", hyperframe.obstacle, drawing.OBSTACLE),
    ):
        points = cell_centres[(hyperframe.known > 0.5) & (probability > 0.5)]
        layers[name] = rr.Points3D(points, colors=colour, radii=radius_m)
    for horizon_s, occupancy in zip(hyperframe.horizons_s, hyperframe.occupancy, strict=True):
        colour = drawing.get_horizon_colour(horizon_s / hyperframe.horizons_s[-1])
        points = cell_centres[occupancy > 0.5] + (0, 0, radius_m)
        layers[f"occupancy/ms_{round(1000 * horizon_s):04d}"] = rr.Points3D(points, colors=colour, radii=radius_m)
    is_mover = hyperframe.occupancy[0] >= 0.5
    displacements_m = np.pad(hyperframe.displacement_m[:, is_mover], ((0, 0), (0, 0), (0, 1)))
    trajectories = cell_centres[is_mover] + displacements_m + (0, 0, 2 * radius_m)
    layers["trajectories"] = rr.LineStrips3D(list(trajectories.swapaxes(0, 1)), colors=drawing.MOVER)
    return layers


def _to_rerun_transform(pose: Pose) -> rr.Transform3D:
    return rr.Transform3D(translation=pose[:3, 3], mat3x3=pose[:3, :3])
