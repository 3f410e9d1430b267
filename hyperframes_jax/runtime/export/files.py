"""Write the step of a camera model to a StableHLO or ONNX file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from hyperframes_jax.core.errors import InputError, require_extra
from hyperframes_jax.core.storage import stage_new_file
from hyperframes_jax.geometry.calibration_entries import MAX_IMAGE_SIDE
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.models.loading import SavedModel
from hyperframes_jax.runtime.export.portable import make_portable
from hyperframes_jax.runtime.export.step import FORMAT_VERSION, ForecasterStep
from hyperframes_jax.runtime.forecaster import check_forecaster_arguments
from hyperframes_jax.runtime.streaming import DEFAULT_BLEND_S

FUNCTION_NAME = f"hyperframes_step_v{FORMAT_VERSION}"
DEFAULT_IMAGE_SIZE = (1242, 375)
"""The width and height of KITTI's images."""
MIN_IMAGE_SIDE = 16
MAX_FPS = 240


def export_model(
    model: str | Path,
    format: Literal["stablehlo", "onnx"],
    out: str | Path,
    cameras: Camera | Sequence[Camera] | None = None,
    *,
    image_size: tuple[int, int] | None = None,
    max_fps: float = 60,
    platform: Literal["cpu", "cuda", "tpu"] = "cpu",
    blend_s: float = DEFAULT_BLEND_S,
    encoder: str | Path | None = None,
) -> None:
    """Export the step from raw images and a pose to a hyperframe as one file, which includes the weights.

    Args:
        model: A run directory, a checkpoint directory, a Hugging Face Hub id, or `sim`.
        format: The file format. `stablehlo` is the serialisation of `jax.export`.
        out: The output file, which must not exist.
        cameras: Raw cameras of one image size, whose lenses and mountings become constants. Without them, the
            intrinsics and the mounting of one pinhole camera are inputs.
        image_size: The width and height of that pinhole camera; by default 1242 by 375.
        max_fps: The state holds one second of frames at this rate.
        platform: The platform that StableHLO is lowered for.
        blend_s: The time constant over which the static map is smoothed.
        encoder: The path of the model's encoder, if it has moved.
    """
    if format not in ("stablehlo", "onnx"):
        raise InputError(f"format must be stablehlo or onnx, not {format!r}")
    if format == "onnx":
        require_extra("onnx", "export")
    if not 1 <= max_fps <= MAX_FPS:
        raise InputError(f"max_fps must be from 1 to {MAX_FPS}, not {max_fps}")
    rig = [_make_placeholder_camera(image_size)] if cameras is None else _validate_cameras(cameras, image_size)
    with stage_new_file(out) as staging_path:
        saved_model = SavedModel.load(model)
        loaded_encoder = saved_model.load_encoder(encoder, jnp.float32)
        check_forecaster_arguments(saved_model, loaded_encoder, rig, blend_s)
        step = ForecasterStep(saved_model, loaded_encoder, rig, cameras is not None, max_fps, blend_s)
        with jax.enable_x64():
            content = _serialize_onnx(step) if format == "onnx" else _serialize_stablehlo(step, platform)
        staging_path.write_bytes(content)


def _make_placeholder_camera(image_size: tuple[int, int] | None) -> Camera:
    """Return a camera of `image_size`, for a step whose calibration is an input."""
    width, height = image_size or DEFAULT_IMAGE_SIZE
    if not MIN_IMAGE_SIDE <= min(width, height) <= max(width, height) <= MAX_IMAGE_SIDE:
        raise InputError(f"the image size must be {MIN_IMAGE_SIDE} to {MAX_IMAGE_SIDE} a side, not {width}x{height}")
    intrinsics = np.array([[width, 0, width / 2], [0, width, height / 2], [0, 0, 1]])
    return Camera("camera", width, height, intrinsics, np.eye(4))


def _validate_cameras(cameras: Camera | Sequence[Camera], image_size: tuple[int, int] | None) -> Sequence[Camera]:
    """Return `cameras` as a sequence, after checking that they and `image_size` have the same size."""
    cameras = [cameras] if isinstance(cameras, Camera) else cameras
    sizes = {(camera.width, camera.height) for camera in cameras}
    if image_size:
        sizes |= {tuple(image_size)}
    if len(sizes) > 1:
        raise InputError(f"an exported step takes images of one size, but these differ: {sorted(sizes)}")
    return cameras


def _serialize_stablehlo(step: ForecasterStep, platform: str) -> bytes:
    function: Any = make_portable(step)
    function.__name__ = FUNCTION_NAME
    # The default matrix precision of an accelerator is too low for the optical flow.
    with jax.default_matmul_precision(None if platform == "cpu" else "highest"):
        exported = jax.export.export(jax.jit(function), platforms=[platform])(step.compute_input_shapes())
        return bytes(exported.serialize())


def _serialize_onnx(step: ForecasterStep) -> bytes:
    from hyperframes_jax.runtime.export.functions import function_to_onnx

    return function_to_onnx(step, step.compute_input_shapes(), FUNCTION_NAME, FORMAT_VERSION).SerializeToString()
