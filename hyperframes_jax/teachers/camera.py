"""The camera teacher.

The teacher reads a clip's images, calibration and odometry, including future frames, and never its labels or scans.
"""

from collections.abc import Iterator, Sequence
from functools import partial, reduce

import numpy as np

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.datatypes.targets import Targets
from hyperframes_jax.geometry.poses import invert_pose
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import (
    EncodedClip,
    FrameIndices,
    assign_frames_to_windows,
    compute_targets_in_batches,
    split_windows,
)
from hyperframes_jax.teachers.monocular.depth import DepthHead, fit_head, load_head
from hyperframes_jax.teachers.monocular.rasterization import CameraRasteriser
from hyperframes_jax.teachers.monocular.scene import (
    Reconstruction,
    detect_movers,
    fit_ground_slope,
    make_pseudo_labels,
    reconstruct_geometry,
    solve_tracks,
)
from hyperframes_jax.teachers.rasterization import merge_targets

MAX_GAP_NS = 500_000_000
"""Pixels cannot be tracked across a longer gap between frames, so a window ends there."""
ADAPTATION_LEARNING_RATE = 7e-4


def teach(
    encoded: EncodedClip, config: TeacherConfig | None = None, frames: Sequence[int] | np.ndarray | None = None
) -> Iterator[tuple[int, Targets]]:
    """Yield the index and targets of each of `frames` (by default, all) in order, merged over the cameras."""
    config = config or TeacherConfig()
    clip = encoded.clip
    sample_shape = encoded.sample_shape
    head, encoder_name = load_head(config.depth_model_path)
    # The head reads the features that it was trained on, so the targets do not depend on the student's encoder.
    head_clip = encoded if encoded.encoder.name == encoder_name else EncodedClip(clip, Encoder.load(encoder_name))
    for keyframes, window_frames in assign_frames_to_windows(split_camera_windows(encoded), frames, len(clip)):
        rasterisers = [
            label_window(head_clip, keyframes, camera_index, head, config, sample_shape)
            for camera_index in range(len(clip.cameras))
        ]
        yield from compute_targets_in_batches(partial(_rasterise_frame, rasterisers, clip, keyframes), window_frames)
        del rasterisers  # free this window's memory before the next is built


def label_window(
    encoded: EncodedClip,
    keyframes: FrameIndices,
    camera_index: int,
    head: DepthHead,
    config: TeacherConfig,
    sample_shape: tuple[int, ...],
) -> CameraRasteriser:
    """Run the method on one window of one camera's video."""
    reconstruction = reconstruct_geometry(encoded, keyframes, camera_index)  # flow, poses, sparse depth, ground plane
    head, reconstruction = adapt_depth_head(head, reconstruction, config)  # dense depth, from the static points
    segmentation = detect_movers(reconstruction, head)  # pixels whose flow no static depth explains
    scene = solve_tracks(segmentation, config.moving_m_s)  # one size and one smooth path per mover
    return CameraRasteriser(scene, config, sample_shape)  # the targets of any time in the window


def adapt_depth_head(
    head: DepthHead, reconstruction: Reconstruction, config: TeacherConfig
) -> tuple[DepthHead, Reconstruction]:
    """Fit a copy of `head` to the triangulated points that are not on movers, as the initial `head` detects them.

    Also returns `reconstruction`, with a corrected ground plane if the camera is stationary.
    """
    scene = solve_tracks(detect_movers(reconstruction, head), config.moving_m_s)
    sloped_reconstruction = fit_ground_slope(scene)
    if sloped_reconstruction is not None:
        scene = solve_tracks(detect_movers(sloped_reconstruction, head), config.moving_m_s)
    step_count = round(config.adapt_steps_per_frame * len(reconstruction.sequence))
    return fit_head(head, make_pseudo_labels(scene), step_count, ADAPTATION_LEARNING_RATE), scene.reconstruction


def split_camera_windows(encoded: EncodedClip) -> Iterator[tuple[FrameIndices, range]]:
    """Yield the keyframes of each window of `encoded`, and the range of frames whose targets it provides."""
    return split_windows(encoded.clip.timestamps_ns, encoded.keyframes, encoded.max_keyframes, MAX_GAP_NS)


def _rasterise_frame(
    rasterisers: Sequence[CameraRasteriser], clip: Clip, keyframes: FrameIndices, frame: int
) -> Targets:
    """Merge all cameras' targets for `frame`, whose pose is the nearest keyframe's refined pose plus odometry."""
    nearest_index = np.abs(keyframes - frame).argmin()
    keyframe_from_frame = invert_pose(clip.world_from_base[keyframes[nearest_index]]) @ clip.world_from_base[frame]
    time_s = (clip.timestamps_ns[frame] - clip.timestamps_ns[keyframes[0]]) / 1e9
    camera_targets = [
        rasteriser.compute_targets(time_s, rasteriser.sequence.world_from_base[nearest_index] @ keyframe_from_frame)
        for rasteriser in rasterisers
    ]
    return reduce(merge_targets, camera_targets)
