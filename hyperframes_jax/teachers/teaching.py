"""Run the configured teacher on clips, and write its targets as hyperframes, to be drawn and scored like forecasts."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hyperframes_jax.clips.clip import Clip, require_distinct_names
from hyperframes_jax.core.progress import track_progress
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.datatypes.hyperframe import Hyperframe, Status
from hyperframes_jax.datatypes.targets import Targets
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.teachers.camera import teach
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import EncodedClip
from hyperframes_jax.teachers.labels import apply_labels
from hyperframes_jax.teachers.lidar import teacher as lidar_teacher
from hyperframes_jax.teachers.lidar.teacher import adapt_targets_to_camera
from hyperframes_jax.teachers.monocular.depth import load_head
from hyperframes_jax.viz.recording import write_forecasts


def teach_clips(clips: Sequence[Clip], out: str | Path, config: TeacherConfig | None = None) -> None:
    """Write a teacher's targets, as hyperframes and a video, into the new directory `out`.

    With several `clips`, each is written into `out/<clip name>`.
    """
    config = config or TeacherConfig()
    require_distinct_names(clips)
    sensors = [config.select_sensor(clip) for clip in clips]
    with stage_new_directory(out) as output_directory:
        encoder = None
        if "camera" in sensors:
            _, encoder_name = load_head(config.depth_model_path)
            encoder = Encoder.load(encoder_name)
        for clip, sensor in zip(clips, sensors, strict=True):
            clip_directory = output_directory / clip.name if len(clips) > 1 else output_directory
            clip_directory.mkdir(exist_ok=True)
            encoded = EncodedClip(clip, encoder) if encoder and sensor == "camera" else None
            hyperframes = _generate_hyperframes(clip, generate_targets(clip, encoded, config))
            write_forecasts(clip, hyperframes, clip_directory, f"{clip.name}, {config.sensor} teacher")


def generate_targets(
    clip: Clip, encoded: EncodedClip | None, config: TeacherConfig, frames: np.ndarray | None = None
) -> Iterator[tuple[int, Targets]]:
    """Yield the index and targets of each of `frames` (by default, all), from the teacher `config.sensor`.

    The LiDAR teacher does not need `encoded`. Given it, the teacher adapts its targets to a camera model.
    """
    # The LiDAR teacher reads no images, but projects its returns into the upright cameras that the encoder uses.
    upright_clip = replace(clip, cameras=tuple(camera.to_upright() for camera in clip.cameras))
    if encoded is None:
        frame_targets = lidar_teacher.teach(upright_clip, config, frames)
    elif config.select_sensor(clip) == "lidar":
        lidar_targets = lidar_teacher.teach(upright_clip, config, frames, encoded.sample_shape)
        frame_targets = ((frame, adapt_targets_to_camera(targets)) for frame, targets in lidar_targets)
    else:
        frame_targets = teach(encoded, config, frames)
    return apply_labels(clip, frame_targets, config) if config.sensor == "labels" else frame_targets


def to_hyperframe(clip: Clip, frame: int, targets: Targets) -> Hyperframe:
    """Convert the `targets` of `frame` to a hyperframe whose probabilities are 0 or 1."""
    grid, movers = targets.grid, targets.movers
    present_index = targets.horizon.present_index
    mover_indices = np.stack([movers.rasterise(grid, step) for step in range(present_index, movers.valid.shape[1])])
    mover_cells = mover_indices[0] >= 0
    mover_displacements_m = movers.xy_yaw[..., :2] - movers.xy_yaw[:, present_index, None, :2]
    cell_displacements_m = mover_displacements_m[mover_indices[0][mover_cells]]
    displacement_m = np.zeros((*mover_indices.shape, 2), np.float32)
    displacement_m[:, mover_cells] = cell_displacements_m[:, present_index:].swapaxes(0, 1)
    past_displacement_m = np.zeros((*grid.shape, 2), np.float32)
    past_displacement_m[mover_cells] = cell_displacements_m[:, 0]
    return Hyperframe(
        origin_m=np.array(grid.origin_m),
        cell_m=grid.cell_m,
        timestamp_ns=int(clip.timestamps_ns[frame]),
        world_from_base=clip.world_from_base[frame],
        base_from_camera=np.reshape([camera.base_from_camera for camera in clip.cameras], (-1, 4, 4)),
        horizons_s=targets.horizon.times_s,
        obstacle=targets.obstacle.astype(np.float32),
        drivable=targets.drivable.astype(np.float32),
        known=(targets.obstacle | targets.drivable | mover_cells).astype(np.float32),
        height_m=targets.height_m.astype(np.float32),
        occupancy=(mover_indices >= 0).astype(np.float32),
        displacement_m=displacement_m,
        past_displacement_m=past_displacement_m,
        status=Status.READY,
    )


def _generate_hyperframes(clip: Clip, frame_targets: Iterator[tuple[int, Targets]]) -> Iterator[Hyperframe]:
    with track_progress(f"Teaching {clip.name}", len(clip)) as update_progress:
        for frame, targets in frame_targets:
            yield to_hyperframe(clip, frame, targets)
            update_progress(frame + 1, "")
