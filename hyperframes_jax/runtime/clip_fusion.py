"""Run temporal LiDAR fusion over a clip, and write each frame's volumes and a video."""

from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile

import numpy as np
from jaxtyping import Bool

from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.progress import track_progress
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.lidar.config import FUSION_OUTPUTS, FusionConfig, FusionOutput
from hyperframes_jax.lidar.fusion import Outcome, TemporalFusion, Volume
from hyperframes_jax.viz.drawing import draw_fused_bev
from hyperframes_jax.viz.recording import open_clip_video

FORMAT_VERSION = 1


def fuse_clip(
    clip: Clip, out: str | Path, config: FusionConfig | None = None, outputs: Collection[FusionOutput] = FUSION_OUTPUTS
) -> Counter[Outcome]:
    """Fuse the scans of `clip`, and return the number of scans with each outcome.

    The new directory `out` receives `video.mp4`, and `frames/NNNNNN.npz` with `outputs` for each frame that has a scan.
    """
    frame_indices = clip.require(camera=False, scans=True).scanned.tolist()
    fusion = TemporalFusion(config, clip.base_from_lidar)
    outcome_counts = Counter[Outcome]()
    with (
        stage_new_directory(out) as output_directory,
        open_clip_video(clip, output_directory) as video_writer,
        track_progress(f"Fusing {clip.name}", len(frame_indices)) as update_progress,
    ):
        (output_directory / "frames").mkdir()
        for completed_count, index in enumerate(frame_indices, 1):
            points = clip.scan(index)
            assert points is not None
            outcome = fusion.add_points(points, int(clip.timestamps_ns[index]), clip.world_from_base[index])
            outcome_counts[outcome] += 1
            _save_arrays(output_directory / "frames" / f"{index:06d}.npz", _collect_outputs(fusion, outputs))
            title = f"{clip.name}, frame {index}: {len(fusion)} scans"
            video_writer.write(draw_fused_bev(fusion.bev(), fusion.grid, title))
            update_progress(completed_count, "")
    return outcome_counts


def _collect_outputs(fusion: TemporalFusion, outputs: Collection[FusionOutput]) -> dict[str, Any]:
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "timestamp_ns": fusion.timestamp_ns,
        "world_from_base": fusion.world_from_base,
        "origin_m": fusion.config.origin_m,
        "voxel_m": fusion.config.voxel_m,
        "scans": len(fusion),
    }
    if "occupancy" in outputs:
        arrays["occupancy"] = _to_float16(fusion.occupancy, fusion.occupancy > 0, 0)
    if "tsdf" in outputs:
        distance_m, weight = fusion.distance_field()
        arrays["tsdf_m"] = _to_float16(distance_m, weight > 0, np.nan)
    if "voxels" in outputs:
        arrays |= {f"voxel_{name}": values for name, values in vars(fusion.voxels()).items()}
    if "bev" in outputs:
        arrays["bev"] = fusion.bev()
    return arrays


def _to_float16(volume: Volume, is_known: Bool[np.ndarray, "x y z"], fill_value: float) -> Volume:
    """Convert the few voxels that are known, and set the others to `fill_value`."""
    converted = np.full(volume.shape, fill_value, np.float16)
    z, x, y = np.nonzero(is_known.transpose(2, 0, 1))  # In memory, z is the outermost axis.
    converted[x, y, z] = volume[x, y, z]
    return converted


def _save_arrays(path: Path, arrays: dict[str, Any]) -> None:
    """Write the format of `np.savez_compressed` at the fastest compression level, which that function lacks."""
    with ZipFile(path, "w", ZIP_DEFLATED, compresslevel=1) as archive:
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w") as file:
                np.save(file, values)
