"""The camera's mounting and odometry are estimated from images of a corridor with exact geometry."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hyperframes_jax import Clip, FootageOptions, InputError, import_images
from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.pose_tables import write_poses
from hyperframes_jax.geometry.poses import make_camera_mounting, make_planar_pose, make_pose
from tests.support.corridor import CAMERA, CAMERA_HEIGHT_M, TEXTURE, render_corridor

FRAME_COUNT = 14
TIMES_NS = np.arange(FRAME_COUNT) * 10**8
YAWS_RAD = 0.012 * np.arange(FRAME_COUNT)
STEP_LENGTHS_M = np.linspace(0.2, 0.35, FRAME_COUNT)
TRAJECTORY = make_planar_pose(
    np.cumsum(STEP_LENGTHS_M * np.cos(YAWS_RAD)), np.cumsum(STEP_LENGTHS_M * np.sin(YAWS_RAD)), YAWS_RAD
)


def write_corridor_images(directory, world_from_camera, overlay_opacity=0):
    """Write one image for each pose, blended with a texture that is fixed in the image."""
    directory.mkdir()
    for time_ns, pose in zip(TIMES_NS, world_from_camera, strict=True):
        image = render_corridor(pose)[0] * (1 - overlay_opacity) + overlay_opacity * TEXTURE[:160, :256]
        cv2.imwrite(str(directory / f"{time_ns}.png"), image.clip(0, 255).astype(np.uint8))
    return directory


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    """The images along `TRAJECTORY`, whose poses are in base.csv beside the directory."""
    directory = tmp_path_factory.mktemp("drive") / "走廊 1"
    write_corridor_images(directory, TRAJECTORY @ CAMERA.base_from_camera)
    write_poses(directory.parent / "base.csv", TIMES_NS, TRAJECTORY)
    return directory


def test_import_estimates_and_prints_camera_height_and_tilt(image_directory, tmp_path, capsys):
    flags = ["--fov", "80", "--poses", str(image_directory.parent / "base.csv"), "--pose-frame", "base"]
    assert main(["import", "images", str(image_directory), *flags, "--out", str(tmp_path / "clip")]) == 0
    clip = Clip.open(tmp_path / "clip")
    output = capsys.readouterr().out
    np.testing.assert_allclose(clip.cameras[0].base_from_camera, CAMERA.base_from_camera, atol=0.03)
    np.testing.assert_allclose(clip.world_from_base, TRAJECTORY, atol=1e-9)
    assert f"{clip.cameras[0].base_from_camera[2, 3]:.2f} m" in output
    assert "degrees down" in output
    assert clip.pose_source == "recorded"


@pytest.mark.parametrize(("direction", "reflection_opacity"), [(1, 0), (-1, 0), (1, 0.25)])
def test_visual_odometry_works_forwards_in_reverse_and_with_a_reflection(tmp_path, direction, reflection_opacity):
    true_poses = TRAJECTORY[::direction]
    directory = write_corridor_images(tmp_path / "images", true_poses @ CAMERA.base_from_camera, reflection_opacity)
    (clip,) = import_images(directory, tmp_path / "clip", FootageOptions(fov=80, camera_height=CAMERA_HEIGHT_M)).clips
    expected = np.linalg.inv(true_poses[0]) @ true_poses
    assert Clip.open(clip.path).pose_source == "video"
    np.testing.assert_allclose(clip.world_from_base[:, :3, 3], expected[:, :3, 3], atol=0.08 * STEP_LENGTHS_M.sum())
    np.testing.assert_allclose(clip.world_from_base[:, :3, :3], expected[:, :3, :3], atol=0.04)


def test_stationary_camera_has_no_drift_and_requires_its_height(tmp_path):
    directory = write_corridor_images(tmp_path / "images", [CAMERA.base_from_camera] * FRAME_COUNT)
    options = FootageOptions(fov=80, camera_height=CAMERA_HEIGHT_M)
    (clip,) = import_images(directory, tmp_path / "clip", options).clips
    np.testing.assert_allclose(clip.world_from_base, make_planar_pose(np.zeros(FRAME_COUNT), 0, 0), atol=1e-12)
    for stationary in (False, True):
        with pytest.raises(InputError, match="--camera-height"):
            import_images(directory, tmp_path / "other", replace(options, camera_height=None, stationary=stationary))


def test_import_of_a_seven_scenes_directory_finds_the_floor_below_a_table(tmp_path):
    directory = tmp_path / "room"
    directory.mkdir()
    np.savetxt(directory / "camera-intrinsics.txt", CAMERA.intrinsics)
    world_from_room = make_pose(Rotation.from_rotvec([1, 2, 0]).as_matrix(), [5, 6, 7])
    base_from_camera = make_camera_mounting(1.4, 0.5)
    for index in range(8):
        room_from_camera = make_planar_pose(0, 0.05 * index, 0.05 * index) @ base_from_camera
        image, depth_m = render_corridor(room_from_camera, table_height_m=0.7)
        cv2.imwrite(str(directory / f"frame-{index:06}.color.jpg"), image)
        cv2.imwrite(str(directory / f"frame-{index:06}.depth.png"), (1000 * depth_m).astype(np.uint16))
        np.savetxt(directory / f"frame-{index:06}.pose.txt", world_from_room @ room_from_camera)
    (clip,) = import_images(directory, tmp_path / "clip", FootageOptions(fps=10)).clips
    assert len(clip) == 8
    np.testing.assert_allclose(clip.cameras[0].base_from_camera, base_from_camera, atol=0.04)
    (directory / "frame-000003.pose.txt").unlink()
    with pytest.raises(InputError, match=r"frame-000003\.color\.jpg would get the pose in frame-000004"):
        import_images(directory, tmp_path / "other", FootageOptions(fps=10, trim=True))


def test_import_estimates_camera_roll(image_directory, tmp_path):
    base_from_camera = CAMERA.base_from_camera @ make_planar_pose(0, 0, np.radians(10))
    directory = write_corridor_images(tmp_path / "images", TRAJECTORY @ base_from_camera)
    options = FootageOptions(fov=80, poses=image_directory.parent / "base.csv", pose_frame="base")
    (clip,) = import_images(directory, tmp_path / "clip", options).clips
    np.testing.assert_allclose(clip.cameras[0].base_from_camera, base_from_camera, atol=0.04)
