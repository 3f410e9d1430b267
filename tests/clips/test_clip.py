"""A clip directory is written atomically, read back exactly, and validated with its images."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image as Pillow

from hyperframes_jax import Camera, Clip, InputError
from hyperframes_jax.clips.clip import Frame, Recorded
from hyperframes_jax.clips.images import read_image
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.poses import make_camera_mounting, make_planar_pose, make_pose

CAMERA = Camera("front", 48, 32, np.array([[40.0, 0, 23.5], [0, 40, 15.5], [0, 0, 1]]), make_camera_mounting(0.5, 0.1))
START_NS = 1_700_000_000_123_456_789
CAR = Box(7, 'car, "red"', (10.0, 1.0, 0.75), (4.0, 1.8, 1.5), 0.3, 1)
EXIF_ORIENTATION_TAG = 0x0112


def make_noise_image(seed):
    return np.random.default_rng(seed).integers(0, 256, (32, 48, 3), np.uint8)


def generate_records(frame_boxes=([CAR], [], None)):
    """Yield one record for each of `frame_boxes`. Only the second has a scan."""
    for index, boxes in enumerate(frame_boxes):
        pose = make_planar_pose(5e6 + index / 3, 4e5, index)
        frame = Frame([make_noise_image(index)], pose, START_NS + index * 10**8)
        scan = np.array([[1, 2, 3, 0.5], [np.nan, 0, 0, 0]]) if index == 1 else None
        yield Recorded(frame, scan, boxes)


@pytest.fixture
def clip(tmp_path):
    return Clip.write(tmp_path / "clip", [CAMERA], generate_records(), make_pose(np.eye(3), [0, 0, 2]))


def test_open_reads_everything_that_write_stored(clip):
    for frame, record in zip(Clip.open(clip.path).frames(), generate_records(), strict=True):
        assert frame.timestamp_ns == record.frame.timestamp_ns
        np.testing.assert_array_equal(frame.images[0], record.frame.images[0])
        np.testing.assert_allclose(frame.world_from_base, record.frame.world_from_base, rtol=0, atol=1e-12)
    assert clip.scan(0) is None
    assert clip.scan(1).tolist() == [[1, 2, 5, 0.5]]
    assert clip.labels == [[CAR], [], []]
    assert clip.labelled.tolist() == [True, True, False]


def test_write_distinguishes_empty_frames_from_unlabelled_frames(tmp_path):
    assert Clip.write(tmp_path / "empty", [CAMERA], generate_records([[], []])).labels == [[], []]
    assert Clip.write(tmp_path / "none", [CAMERA], generate_records([None, None]), image_format="jpg").labels is None
    assert len(list(tmp_path.glob("none/images/front/*.jpg"))) == 2


def test_open_accepts_deleted_labels_and_scans(clip):
    (clip.path / "labels.csv").unlink()
    shutil.rmtree(clip.path / "scans")
    reopened = Clip.open(clip.path)
    assert len(list(reopened.frames())) == 3
    assert reopened.labels is None
    assert reopened.scan(1) is None
    assert not reopened.labelled.any()


def test_open_reads_a_manually_written_clip(tmp_path):
    camera = {"name": "head", "width": 48, "height": 32, "intrinsics": [[40, 0, 24], [0, 40, 16], [0, 0, 1]]}
    camera["base_from_camera"] = [[0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0.4], [0, 0, 0, 1]]
    (tmp_path / "clip.json").write_text(json.dumps({"format_version": 1, "cameras": [camera]}))
    (tmp_path / "poses.csv").write_bytes(
        b"\xef\xbb\xbftimestamp_ns, x, y, z, qw, qx, qy, qz\r\n0,0,0,0,1,0,0,0\r\n\r\n100000000,1,0,0,1,0,0,0\r\n"
    )
    (tmp_path / "images/head").mkdir(parents=True)
    Pillow.fromarray(make_noise_image(0)).save(tmp_path / "images/head/000000000.JPG")
    Pillow.fromarray(make_noise_image(1)).save(tmp_path / "images/head/100000000.png")
    (tmp_path / "images/head/._0.png").write_bytes(b"macOS metadata")
    frames = list(Clip.open(tmp_path).frames())
    np.testing.assert_allclose(frames[1].world_from_base, make_planar_pose(1, 0, 0))
    np.testing.assert_array_equal(frames[1].images[0], make_noise_image(1))


@pytest.mark.parametrize(
    ("file_name", "old_text", "new_text", "cause"),
    [
        ("clip.json", '"format_version": 1', '"format_version": 9', "format_version 9"),
        ("clip.json", '"front"', '"../../front"', "not a plain directory name"),
        ("clip.json", '"width"', '"wide"', "lacks width"),
        ("clip.json", "[40.0", "[NaN", "finite"),
        ("clip.json", "{", "[", "line 2"),
        ("poses.csv", "400000.0", "nan", "line 2: 'nan' is not a finite number"),
        ("poses.csv", str(START_NS + 10**8), str(START_NS), "line 3: its time is not later"),
        ("poses.csv", f"{START_NS},", "#", "has no row for 1 of the images"),
        ("labels.csv", "\n0,7", "\n3,7", "line 2: frame 3 is outside"),
        ("labels.csv", "4.0", "-4.0", "must be positive"),
        ("labels.csv", "4.0", "4,0", "has 12 values"),
    ],
)
def test_error_names_the_invalid_file_and_the_cause(clip, file_name, old_text, new_text, cause):
    path = clip.path / file_name
    path.write_text(path.read_text().replace(old_text, new_text, 1))
    with pytest.raises(InputError, match=f"{file_name}.*{cause}"):
        _ = Clip.open(clip.path).labels


def test_open_names_a_missing_image(clip):
    clip.get_image_path(1).unlink()
    with pytest.raises(InputError, match=f"{START_NS + 10**8}.*no such image"):
        Clip.open(clip.path)


@pytest.mark.parametrize("content", [np.zeros((5, 3)), np.array([{}], object), b"", b"text"])
def test_scan_names_an_invalid_file(clip, content):
    (path,) = clip.path.glob("scans/*")
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        np.save(path, content)
    with pytest.raises(InputError, match=path.name):
        clip.scan(1)


def test_write_leaves_no_files_after_rejecting_a_recording(tmp_path):
    first_record, second_record, _ = generate_records()
    for cameras, records, cause in [
        ([CAMERA], [second_record, first_record], "not later"),
        ([CAMERA], [], "no frames"),
        ([CAMERA.resize(24, 16)], [first_record], "is 48x32"),
        ([replace(CAMERA, name="../../escaped")], [first_record], "plain directory name"),
        ([CAMERA], [Recorded(replace(first_record.frame, world_from_base=2 * np.eye(4)))], "rigid"),
    ]:
        with pytest.raises(InputError, match=cause):
            Clip.write(tmp_path / "clip", cameras, records)
        assert not list(tmp_path.iterdir())


def test_read_image_converts_grey_16_bit_and_transparent_images_to_rgb(tmp_path):
    grey_image = make_noise_image(0)[..., 0]
    images_16_bit = [grey_image.astype(np.uint16) * scale for scale in (4, 16, 257)]
    rgba_image = np.dstack([grey_image] * 3 + [make_noise_image(1)[..., 0]])
    for pixels in (grey_image, *images_16_bit, rgba_image):
        Pillow.fromarray(pixels).save(tmp_path / "image.png")
        np.testing.assert_array_equal(read_image(tmp_path / "image.png"), np.dstack([grey_image] * 3))


def test_read_image_applies_exif_orientation(tmp_path):
    exif = Pillow.Exif()
    exif[EXIF_ORIENTATION_TAG] = 6
    Pillow.fromarray(make_noise_image(0)).save(tmp_path / "image.png", exif=exif)
    np.testing.assert_array_equal(read_image(tmp_path / "image.png"), np.rot90(make_noise_image(0), -1))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("fraction", [0, 0.1, 0.6, 0.95])
def test_read_image_rejects_a_truncated_file(tmp_path, suffix, fraction):
    path = tmp_path / f"truncated.{suffix}"
    Pillow.fromarray(make_noise_image(0)).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"truncated.{suffix}: unreadable image"):
        read_image(path)
