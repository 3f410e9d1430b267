"""`check_clip`, `require_teachable` and `hyperframes check`, on a simulated clip with injected faults."""

import os
import re
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest

from hyperframes_jax.cli.main import main
from hyperframes_jax.clips.checks import check_clip, require_teachable
from hyperframes_jax.clips.checks.motion import TRIPLET_COUNT
from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.camera import unproject_raw_pixels
from hyperframes_jax.geometry.poses import compute_yaw, invert_pose, make_planar_pose, make_pose
from hyperframes_jax.sim.simulate import simulate
from hyperframes_jax.viz import drawing
from hyperframes_jax.viz.check_page import FRAME_SIZE_PX, HORIZON_COLOUR, draw_frame, resolve_page_path
from scripts import plant_faults
from tests.support import synthetic

WIDTH = 224
HEIGHT = 168


@pytest.fixture(scope="module")
def clean_report(tmp_path_factory):
    """The report on a clip without faults, whose directory name needs HTML escaping."""
    directory = tmp_path_factory.mktemp("check") / "院子 & <b>"
    clip = simulate(directory, "rover", 102, 3.2, fps=5, image_size=(WIDTH, HEIGHT), behaviour="drive", layout="street")
    return check_clip(clip)


@pytest.fixture(scope="module")
def clip(clean_report):
    return clean_report.clip


def get_finding_types(findings):
    return [finding.kind for finding in findings]


def copy_clip(clip, path, frame_indices, poses, cameras=None):
    """Write a clip with the timestamps of `clip`, its images at `frame_indices` for each camera, and `poses`."""
    cameras = cameras or clip.cameras
    recording = (
        Recorded(Frame([clip.image(frame_index)] * len(cameras), pose, int(timestamp_ns)))
        for frame_index, pose, timestamp_ns in zip(frame_indices, poses, clip.timestamps_ns, strict=False)
    )
    return Clip.write(path, cameras, recording, image_format="jpg")


@pytest.mark.slow
def test_check_clip_accepts_clean_clip_and_noisy_odometry(clean_report):
    assert clean_report.findings == []
    assert clean_report.stacks
    assert clean_report.comparisons[0].confirms_poses
    for _, noisy_clip in plant_faults.degrade_odometry(clean_report.clip):
        assert check_clip(noisy_clip, False, clean_report.tracks).faults == []


@pytest.mark.slow
def test_check_clip_reports_each_injected_fault(clean_report, tmp_path):
    cases = [case for case in plant_faults.inject_faults(clean_report, tmp_path) if case.offset_s in (None, 0.3)]
    assert len(cases) == 20
    for case in cases:
        report = case.check_clip(clean_report)
        assert case.is_reported(report), (case.name, report.findings)
        assert bool(report.faults) == case.fault
        if case.offset_s:
            assert report.faults[0].estimate == pytest.approx(case.offset_s, abs=0.05)
            assert "Subtract" in report.faults[0].message


@pytest.mark.slow
def test_check_clip_reports_degrees_and_wrong_time_units(clip, clean_report):
    poses = clip.world_from_base
    poses_in_degrees = make_planar_pose(*poses[:, :2, 3].T, np.degrees(compute_yaw(poses)))
    (fault,) = check_clip(replace(clip, world_from_base=poses_in_degrees), False, clean_report.tracks).faults
    assert "degrees" in fault.message
    for time_scale in (1e3, 1e-3, 1e-6):
        times_ns = (clip.timestamps_ns * time_scale).astype(np.int64)
        rescaled_clip = replace(clip, timestamps_ns=times_ns)
        file_names = {int(time_ns): clip.get_image_path(index).name for index, time_ns in enumerate(times_ns)}
        vars(rescaled_clip)["_image_files"] = [file_names]
        assert "unit of the times" in check_clip(rescaled_clip, False, clean_report.tracks).faults[0].message


@pytest.mark.slow
def test_check_clip_accepts_sideways_camera_and_distant_origin(clip, clean_report):
    new_from_base = make_planar_pose(0.2, 0, np.pi / 2)
    sideways_clip = plant_faults.replace_camera(clip, base_from_camera=new_from_base @ clip.cameras[0].base_from_camera)
    distant_poses = make_planar_pose(500_000, 4_000_000, 2) @ clip.world_from_base @ invert_pose(new_from_base)
    assert check_clip(replace(sideways_clip, world_from_base=distant_poses), False, clean_report.tracks).findings == []


def rotate_to_portrait(camera, images, poses):
    (fx, _, cx), (_, fy, cy), _ = camera.intrinsics
    portrait_camera = replace(
        camera,
        width=HEIGHT,
        height=WIDTH,
        intrinsics=np.array([[fy, 0, cy], [0, fx, camera.width - 1 - cx], [0, 0, 1]]),
        base_from_camera=camera.base_from_camera @ make_planar_pose(0, 0, np.pi / 2),
    )
    return portrait_camera, [np.rot90(image) for image in images], poses


def crop_top_left(camera, images, poses):
    intrinsics = camera.intrinsics - np.outer((50, 40, 0), (0, 0, 1))
    cropped_camera = replace(camera, width=WIDTH - 50, height=HEIGHT - 40, intrinsics=intrinsics)
    return cropped_camera, [image[40:, 50:] for image in images], poses


def warp_to_fisheye(camera, images, poses):
    (fx, _, cx), (_, fy, cy), _ = camera.intrinsics
    fisheye_camera = replace(
        camera,
        intrinsics=camera.intrinsics @ np.diag([1.2, 1.2, 1]),
        distortion=(0.02, 0, 0, 0),
        distortion_model="equidistant",
    )
    pixels = np.indices((WIDTH, HEIGHT)).T.reshape(-1, 2)
    slopes = unproject_raw_pixels(pixels, fisheye_camera.intrinsics, fisheye_camera.distortion, "equidistant")
    source_pixels = (slopes.reshape(HEIGHT, WIDTH, 2) * (fx, fy) + (cx, cy)).astype(np.float32)
    return fisheye_camera, [cv2.remap(image, source_pixels, None, cv2.INTER_CUBIC) for image in images], poses


def reverse_frames(camera, images, poses):
    return camera, images[::-1], poses[::-1]


@pytest.mark.slow
@pytest.mark.parametrize("transform_recording", [rotate_to_portrait, crop_top_left, warp_to_fisheye, reverse_frames])
def test_check_clip_accepts_unusual_valid_recordings(clip, tmp_path, transform_recording):
    pinhole_images = [clip.cameras[0].undistort(clip.image(index)) for index in range(len(clip))]
    camera, images, poses = transform_recording(clip.cameras[0].to_pinhole(), pinhole_images, clip.world_from_base)
    recording = (
        Recorded(Frame([np.ascontiguousarray(image)], pose, timestamp_ns))
        for image, pose, timestamp_ns in zip(images, poses, clip.timestamps_ns, strict=True)
    )
    assert check_clip(Clip.write(tmp_path / "clip", [camera], recording)).findings == []


@pytest.mark.slow
def test_check_clip_reports_only_miscalibrated_camera_of_two(clip, tmp_path):
    front = clip.cameras[0]
    rear = replace(front, name="rear", base_from_camera=make_planar_pose(0, 0, np.pi) @ front.base_from_camera)
    two_camera_clip = copy_clip(clip, tmp_path / "clip", range(len(clip)), clip.world_from_base, [front, rear])
    assert [(fault.kind, fault.camera) for fault in check_clip(two_camera_clip).faults] == [("motion mismatch", "rear")]


@pytest.mark.slow
def test_require_teachable_accepts_stationary_short_and_low_resolution_clips(clip, tmp_path):
    stationary_clip = copy_clip(clip, tmp_path / "stationary", [0] * 10, [np.eye(4)] * 10)
    assert get_finding_types(require_teachable(stationary_clip)) == ["too little parallax"]
    report = check_clip(stationary_clip)
    for case in plant_faults.inject_calibration_faults(stationary_clip):
        assert case.is_reported(case.check_clip(report)), case.name
    for frame_count in (1, 2, 5):
        short_clip = copy_clip(clip, tmp_path / str(frame_count), range(frame_count), clip.world_from_base)
        assert get_finding_types(require_teachable(short_clip)) == (["not compared"] if frame_count < 4 else [])
    assert get_finding_types(require_teachable(synthetic.write_clip(tmp_path / "small"))) == ["not compared"]


@pytest.mark.slow
def test_check_clip_reports_stationary_odometry_and_out_of_range_scans(clip, clean_report):
    stationary_clip = replace(clip, world_from_base=np.tile(np.eye(4), (len(clip), 1, 1)))
    assert "is constant" in check_clip(stationary_clip, False, clean_report.tracks).faults[0].message
    distant_lidar_clip = replace(clip, base_from_lidar=make_pose(np.eye(3), (0, 0, 500)))
    assert get_finding_types(check_clip(distant_lidar_clip, True, clean_report.tracks).faults) == ["likely wrong unit"]


@pytest.mark.slow
def test_require_teachable_reads_few_images_and_no_scans_or_labels(clip, tmp_path, monkeypatch):
    frame_count = 2000
    image_directory = tmp_path / "images" / "front"
    image_directory.mkdir(parents=True)
    times_ns = np.arange(frame_count) * 100_000_000
    for time_ns in times_ns:
        os.link(clip.get_image_path(0), image_directory / f"{time_ns}.png")
    poses = np.tile(np.eye(4), (frame_count, 1, 1))
    long_clip = replace(clip, path=tmp_path, timestamps_ns=times_ns, world_from_base=poses)

    image_calls = []
    read_image = Clip.image

    def record_image_call(*arguments):
        image_calls.append(arguments)
        return read_image(*arguments)

    monkeypatch.setattr(Clip, "image", record_image_call)
    monkeypatch.delattr(Clip, "scan")
    monkeypatch.delattr(Clip, "labels")
    require_teachable(long_clip)
    assert 0 < len(image_calls) <= 4 * TRIPLET_COUNT
    inverted_clip = plant_faults.replace_camera(clip, base_from_camera=invert_pose(clip.cameras[0].base_from_camera))
    with pytest.raises(InputError, match="inverted extrinsic"):
        require_teachable(inverted_clip)


def test_draw_frame_projects_horizon_and_ground_grid(tmp_path):
    clip = synthetic.write_clip(tmp_path / "clip", 2)
    camera = clip.cameras[0].to_pinhole().resize(FRAME_SIZE_PX, FRAME_SIZE_PX // 2)
    image = draw_frame(clip, 0, 0).astype(int)
    horizon_rows, _ = np.nonzero((image == HORIZON_COLOUR).all(-1))
    assert np.abs(horizon_rows - camera.intrinsics[1, 2]).max() < 2
    x, y = camera.project(np.array([-1, 1.2, 4])).round().astype(int)
    assert np.abs(image[y - 1 : y + 2, x - 1 : x + 2] - drawing.FREE).sum(-1).min() < 60


@pytest.mark.slow
def test_check_command_writes_page_without_modifying_clip(clip, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    expected_paths = sorted(clip.path.parent.rglob("*"))
    assert main(["check", str(clip.path)]) == 0
    (page_path,) = tmp_path.rglob("*.html")
    assert str(page_path) in capsys.readouterr().out
    assert sorted(clip.path.parent.rglob("*")) == expected_paths

    html = page_path.read_text("utf-8")
    assert "院子 &amp; &lt;b&gt;: no fault found" in html
    assert [url[:11] for url in re.findall(r'(?:src|href)="([^"]*)', html)] == ["data:,", *["data:image/"] * 6]
    for output_path in (page_path, page_path.parent):
        assert main(["check", str(clip.path), "--out", str(output_path)]) == 2
        assert "already exists" in capsys.readouterr().err
    assert page_path.read_text("utf-8") == html
    assert resolve_page_path(clip, tmp_path / "new") == tmp_path / "new" / page_path.name


@pytest.mark.slow
def test_check_command_writes_page_and_exits_with_2_on_fault(clip, tmp_path, capsys):
    camera = clip.cameras[0]
    inverted_camera = replace(camera, base_from_camera=invert_pose(camera.base_from_camera))
    copy_clip(clip, tmp_path / "clip", [0], clip.world_from_base, [inverted_camera])
    page_path = tmp_path / "pages" / "fault.html"
    assert main(["check", str(tmp_path / "clip"), "--out", str(page_path)]) == 2
    assert "inverted extrinsic (camera front)" in capsys.readouterr().err
    assert "Invert it" in page_path.read_text("utf-8")
    shutil.rmtree(tmp_path / "clip")
    assert main(["check", str(tmp_path / "clip")]) == 2


@pytest.mark.slow
def test_prepare_command_rejects_faulty_clip_before_writing(clip, tmp_path, capsys):
    reversed_clip = copy_clip(clip, tmp_path / "clip", range(len(clip)), clip.world_from_base[::-1])
    assert main(["prepare", str(reversed_clip.path), "--out", str(tmp_path / "dataset")]) == 2
    assert str(reversed_clip.path) in capsys.readouterr().err
    assert not (tmp_path / "dataset").exists()
