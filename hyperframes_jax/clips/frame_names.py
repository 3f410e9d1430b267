"""Match the image names and frame numbers in label files to the frames of a recording.

This includes reversing the changes that a Roboflow export makes to file names and image sizes.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from jaxtyping import Float

from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.text_files import read_text

MAX_FRAME_NUMBER_DIGITS = 18
MAX_FIRST_FRAME = 1_000_000
ROBOFLOW_README_NAME = "README.roboflow.txt"

_OPTION_HINT = "(an option of `hyperframes import labels`, `images` and `video`)"
_ROBOFLOW_STEM_PATTERN = re.compile(r"(?P<stem>.+?)(?:_(?:png|jpe?g|bmp|webp|tiff?|p[gp]m))*\.rf\.\w+", re.IGNORECASE)
_ROBOFLOW_VIDEO_FRAME_PATTERN = re.compile(r"_(?:mp4|mov|avi|mkv|webm)-\d+_\w+\.rf\.", re.IGNORECASE)
"""Matches an image that Roboflow sampled from a video. Its number counts samples, at a rate that is not stored."""
_GEOMETRIC_OPERATION_PATTERN = re.compile(r"(?im)^\* .*\b(?:crop|tile|isolate|flip|rotations?|shear)\b.*(?<!\))$")


class FrameMismatchError(InputError):
    """The names or numbers in a label file do not identify frames of the recording."""


@dataclass(frozen=True)
class FrameMatchConfig:
    """How a label file's names and numbers are matched to frames."""

    first_frame: int | None = None
    """The number that the label file gives to the first frame. By default it is inferred."""
    skip_unmatched: bool = False
    """Whether labels that match no frame are skipped with a note. Otherwise they are an error."""
    skip_unmatched_numbers: bool = False
    """As `skip_unmatched`, but only for formats that number their frames."""
    exact_names: bool = False
    """Whether only the frames' own names match, and no frame numbers."""
    notes: list[str] = field(default_factory=list)
    """Receives the notes on skipped labels."""

    def __post_init__(self) -> None:
        if self.first_frame is not None and not 0 <= self.first_frame <= MAX_FIRST_FRAME:
            raise InputError(f"--first-frame must be from 0 to {MAX_FIRST_FRAME:,}, not {self.first_frame}")


def match_names[T](
    source: Path,
    named_items: Iterable[tuple[str, T]],
    frame_names: Sequence[str],
    options: FrameMatchConfig | None = None,
) -> list[T | None]:
    """Return each frame's item or None. Directories, extensions, letter case and leading zeros are ignored.

    Frames that are named 0, 1, 2 and so on, as a video's are, also match names that end in their number.
    Without `options`, names that match no frame are skipped.
    """
    options = options or FrameMatchConfig(skip_unmatched=True)
    named_items = list(named_items)
    names = [name for name, _ in named_items]
    frame_items: list[T | None] = [None] * len(frame_names)
    matched_names: dict[int, str] = {}
    unmatched_names = []
    for (name, item), frame in zip(named_items, _find_frames(source, names, frame_names, options), strict=True):
        if frame is None:
            unmatched_names.append(name)
        elif frame in matched_names:
            raise InputError(
                f"{source}: {matched_names[frame]!r} and {name!r} are both frame {frame}; keep one camera's, and no "
                "augmented copies"
            )
        else:
            matched_names[frame] = name
            frame_items[frame] = item
    if not matched_names:
        examples = f": it has names such as {names[0][:80]!r}, and they such as {frame_names[0]!r}" if names else ""
        raise FrameMismatchError(f"{source}: labels none of the frames{examples}")
    if unmatched_names:
        cause = f"{len(unmatched_names)} of its {len(names)} names, such as {unmatched_names[0][:80]!r}, match no frame"
        _report_unmatched(source, cause, frame_names, options.skip_unmatched, options.notes)
    return frame_items


def match_numbers[T](
    source: Path,
    numbered_items: Mapping[int, T],
    frame_names: Sequence[str],
    default_first_number: int,
    options: FrameMatchConfig,
) -> list[T | None]:
    """Return each frame's item or None, for a format that numbers its frames from `default_first_number`."""
    if options.exact_names:
        raise FrameMismatchError(f"{source}: numbers its frames, and does not name them")
    first_number = default_first_number if options.first_frame is None else options.first_frame
    frame_numbers = range(first_number, first_number + len(frame_names))
    unmatched_numbers = [number for number in numbered_items if number not in frame_numbers]
    if unmatched_numbers:
        cause = (
            f"{len(unmatched_numbers)} of its {len(numbered_items)} frame numbers, such as {unmatched_numbers[0]}, "
            f"are outside {frame_numbers[0]} to {frame_numbers[-1]}"
        )
        skip = options.skip_unmatched or options.skip_unmatched_numbers
        _report_unmatched(source, cause, frame_names, skip, options.notes)
    return [numbered_items.get(number) for number in frame_numbers]


def describe_skipped_boxes(box_count: int) -> str:
    """Return the note on `box_count` boxes whose frames are not in the clip."""
    return f"Skipped {box_count} labelled box(es) in source frames that the import left out, or put in another clip."


def _report_unmatched(source: Path, cause: str, frame_names: Sequence[str], skip: bool, notes: list[str]) -> None:
    """Append `cause` to `notes` if `skip`, and otherwise raise `FrameMismatchError`."""
    if not skip:
        raise FrameMismatchError(
            f"{source}: {cause}; the {len(frame_names)} frames are {frame_names[0]!r} to {frame_names[-1]!r}. If its "
            f"numbering starts elsewhere, pass --first-frame; to omit those labels, --skip-unmatched {_OPTION_HINT}"
        )
    notes.append(f"{source}: {cause}, and were skipped.")


def _find_frames(
    source: Path, names: Sequence[str], frame_names: Sequence[str], options: FrameMatchConfig
) -> list[int | None]:
    """Return the index of the frame that each of `names` identifies, or None."""
    normalise = str if options.exact_names else _strip_leading_zeros
    frame_indices = {normalise(get_stem(name)): index for index, name in enumerate(frame_names)}
    if not options.exact_names and all(stem == str(index) for stem, index in frame_indices.items()):
        return _find_numbered_frames(source, names, frame_names, options.first_frame)
    roboflow_indices: dict[str, int | None] = {}
    for stem, index in frame_indices.items():
        roboflow_stem = _normalise_punctuation(stem)
        is_ambiguous = roboflow_stem in roboflow_indices
        roboflow_indices[roboflow_stem] = None if is_ambiguous else index

    def find_frame(stem: str) -> int | None:
        if normalise(stem) in frame_indices:
            return frame_indices[normalise(stem)]
        original_stem = parse_original_stem(stem)
        return roboflow_indices.get(normalise(_normalise_punctuation(original_stem))) if original_stem else None

    return [find_frame(get_stem(name)) for name in names]


def _find_numbered_frames(
    source: Path, names: Sequence[str], frame_names: Sequence[str], first_number: int | None
) -> list[int | None]:
    """Match `names` by their trailing numbers to frames that are named by their index."""
    numbers = [_parse_trailing_number(parse_original_stem(stem) or stem) for stem in map(get_stem, names)]
    if first_number is None and frame_names[0] == "0":
        valid_numbers = {number for number in numbers if number is not None}
        first_number = _infer_first_number(source, names, valid_numbers, len(frame_names))
    indices = [None if number is None else number - (first_number or 0) for number in numbers]
    return [index if index is not None and 0 <= index < len(frame_names) else None for index in indices]


def _infer_first_number(source: Path, names: Sequence[str], numbers: Collection[int], frame_count: int) -> int:
    """Infer whether a video's frames were extracted from 0, as by CVAT and OpenCV, or from 1, as by ffmpeg."""
    if len(numbers) < frame_count and any(map(_ROBOFLOW_VIDEO_FRAME_PATTERN.search, names)):
        raise FrameMismatchError(
            f"{source}: Roboflow sampled these frames from the video, so their numbers may not be the video's. If it "
            f"sampled every frame, pass --first-frame 0 {_OPTION_HINT}; otherwise import its images"
        )
    if 0 in numbers or all(number > frame_count for number in numbers):
        return 0
    if frame_count in numbers:
        return 1
    raise FrameMismatchError(
        f"{source}: names such as {names[0][:80]!r} may count the video's frames from 0, or from 1 as ffmpeg does; "
        f"pass --first-frame 0 or --first-frame 1 {_OPTION_HINT}"
    )


def get_stem(name: str) -> str:
    """Return a file name in lower case, without its directories and extension."""
    file_name = re.split(r"[/\\]", unicodedata.normalize("NFC", name).casefold())[-1]
    stem = re.sub(r"(?:\.pcd(?=\.bin$))?\.[a-z]\w{1,3}$", "", file_name)
    return stem.removesuffix(".png").removesuffix(".jpg")


def _strip_leading_zeros(stem: str) -> str:
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem


def _parse_trailing_number(stem: str) -> int | None:
    digits = _strip_leading_zeros(re.split(r"\D", stem)[-1])
    return int(digits) if 0 < len(digits) <= MAX_FRAME_NUMBER_DIGITS else None


def parse_original_stem(stem: str) -> str | None:
    """Return `name` for `name_png.rf.HASH`, and None for a stem that Roboflow did not write."""
    match = _ROBOFLOW_STEM_PATTERN.fullmatch(stem)
    return match["stem"] if match else None


def _normalise_punctuation(stem: str) -> str:
    """Replace spaces, dots and other punctuation with hyphens, as Roboflow does."""
    return re.sub(r"[\W_]+", "-", stem).strip("-")


def read_roboflow_readme(annotation_path: Path) -> str:
    """Read the export's list of image operations, beside `annotation_path` or one directory above; empty if absent.

    Raise `ValueError` if an operation other than a resize changes the boxes' coordinates.
    """
    for directory in annotation_path.resolve().parents[:2]:
        if (directory / ROBOFLOW_README_NAME).is_file():
            text = read_text(directory / ROBOFLOW_README_NAME)
            if operation := _GEOMETRIC_OPERATION_PATTERN.search(text):
                raise ValueError(
                    f"{ROBOFLOW_README_NAME} lists {operation[0][2:80]!r}, which moves boxes; export without it"
                )
            return text
    return ""


def compute_resize_scale(
    readme: str, exported_size: tuple[float, float], original_size: tuple[int, int]
) -> Float[np.ndarray, " 2"]:
    """Return the original pixels per exported pixel in x and y. Every resize mode preserves the image's centre."""
    scale = np.divide(original_size, exported_size)
    match = re.search(r"Resize to \d+x\d+ \((Stretch|Fit|Fill)", readme)
    resize_mode = match[1] if match else None
    has_same_aspect = abs(original_size[1] / scale[0] - exported_size[1]) <= 1
    if has_same_aspect or resize_mode == "Stretch":
        return scale
    if resize_mode:
        return np.full(2, scale.max() if resize_mode == "Fit" else scale.min())
    raise ValueError(
        f"Roboflow resized the {original_size[0]}x{original_size[1]} images to {exported_size[0]:g}x"
        f"{exported_size[1]:g}, by stretching, padding or cropping; put the export's {ROBOFLOW_README_NAME} beside "
        "this file, or export without Resize"
    )
