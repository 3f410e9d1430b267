"""Train the camera teacher's depth head from scratch on unlabelled clips, with geometric pseudo-labels."""

from collections.abc import Sequence
from pathlib import Path

from flax import nnx

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.models.encoder import Encoder
from hyperframes_jax.teachers.camera import split_camera_windows
from hyperframes_jax.teachers.config import TeacherConfig
from hyperframes_jax.teachers.encoded_clip import EncodedClip
from hyperframes_jax.teachers.monocular.depth import DepthHead, fit_head, save_head
from hyperframes_jax.teachers.monocular.scene import (
    MOVER_WEIGHT,
    Reconstruction,
    detect_movers,
    make_pseudo_labels,
    reconstruct_geometry,
    solve_tracks,
)

BOOTSTRAP_LEARNING_RATE = 2e-3
BOOTSTRAP_ROUNDS = ((0.07, 0.0), (0.1, 20.0), (0.23, 8.0), (0.6, MOVER_WEIGHT))
"""Each round's fraction of the steps, and the loss weight of a mover's pixel. The first round learns depth only. With
that depth the second detects the most obvious movers, and later rounds generalise from their appearance."""
MIN_BOOTSTRAP_STEPS = 10
MAX_BOOTSTRAP_KEYFRAMES = 4000
"""All keyframes stay in memory, at about 3 MB each."""


def train_depth_model(clips: Sequence[Clip], path: str | Path, encoder: Encoder, steps: int = 4000) -> None:
    """Train a depth head from random weights on unlabelled `clips`, and write it to the new file `path`."""
    if not clips or steps < MIN_BOOTSTRAP_STEPS:
        raise InputError(f"a depth model needs at least one clip and {MIN_BOOTSTRAP_STEPS} steps")
    if Path(path).exists():
        raise InputError(f"{path}: already exists; delete it or choose another file")
    keyframe_count = sum(len(EncodedClip(clip, encoder).keyframes) * len(clip.cameras) for clip in clips)
    if keyframe_count > MAX_BOOTSTRAP_KEYFRAMES:
        raise InputError(
            f"a depth model trains on {MAX_BOOTSTRAP_KEYFRAMES} keyframes at most, and these clips have "
            f"{keyframe_count}"
        )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    reconstructions = [
        reconstruct_geometry(encoded, keyframes, camera_index)
        for encoded in (EncodedClip(clip, encoder) for clip in clips)
        for keyframes, _ in split_camera_windows(encoded)
        for camera_index in range(len(encoded.cameras))
    ]
    save_head(bootstrap_head(reconstructions, encoder.feature_dim, steps), encoder.name, Path(path))


def bootstrap_head(reconstructions: Sequence[Reconstruction], feature_dim: int, step_count: int) -> DepthHead:
    """Train a new head by self-training: each round fits the pseudo-labels that the previous round's head yields."""
    head = DepthHead(feature_dim, nnx.Rngs(0))
    for step_fraction, mover_weight in BOOTSTRAP_ROUNDS:
        segmentations = (detect_movers(reconstruction, head) for reconstruction in reconstructions)
        scenes = (solve_tracks(segmentation, TeacherConfig.moving_m_s) for segmentation in segmentations)
        examples = [example for scene in scenes for example in make_pseudo_labels(scene, mover_weight)]
        head = fit_head(head, examples, round(step_fraction * step_count), BOOTSTRAP_LEARNING_RATE)
    return head
