"""The self-contained HTML page of `hyperframes check`: charts of a clip's motion, and frames with its calibration."""

import tempfile
from collections.abc import Iterator
from html import escape
from itertools import combinations, product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from jaxtyping import Float
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from hyperframes_jax.clips.checks import CheckReport
from hyperframes_jax.clips.checks.diagnosis import CameraComparison
from hyperframes_jax.clips.checks.findings import MotionAgreement
from hyperframes_jax.clips.checks.scans import ScanStack, list_scanned_frames
from hyperframes_jax.clips.clip import Clip
from hyperframes_jax.core.errors import InputError
from hyperframes_jax.geometry.boxes import Box
from hyperframes_jax.geometry.camera import Camera, Image
from hyperframes_jax.geometry.poses import invert_pose, make_planar_pose, transform_points
from hyperframes_jax.viz import drawing
from hyperframes_jax.viz.report import render_image_figure, render_page

Points = Float[np.ndarray, "points 3"]

FRAMES_PER_CAMERA = 3
FRAME_SIZE_PX = 1200
"""The length of a drawn frame's longer side."""
GRID_LINES_PER_SIDE = 12
PATH_DURATION_S = 3.0
MIN_DEPTH_M = 0.05
MAX_RAY_SLOPE = 5.0
"""Lines are clipped to a frustum of this slope, beyond `MIN_DEPTH_M`."""
MAX_SCAN_POINT_COUNT = 200_000
MIN_LABELLED_BOX_HEIGHT_PX = 40
HORIZON_COLOUR = (255, 72, 138)

MAX_CHART_POINT_COUNT = 2000
HEADING_ARROW_COUNT = 12
MIN_NON_GROUND_HEIGHT_M = 0.3
SIDE_VIEW_HALF_WIDTH_M = 1.0

_CUBE_CORNERS = np.array(list(product((-0.5, 0.5), repeat=3)))
_CUBE_EDGES = [[a, b] for a, b in combinations(range(8), 2) if (a ^ b).bit_count() == 1]


def _to_hex_colour(colour: drawing.Colour) -> str:
    return "#{:02x}{:02x}{:02x}".format(*colour)


_PRIMARY_COLOUR = _to_hex_colour(drawing.FREE)
_SECONDARY_COLOUR = _to_hex_colour(drawing.MOVER)
_AXES_COLOUR = _to_hex_colour(drawing.GROUND)
_CHART_STYLE: dict[Any, Any] = {
    **dict.fromkeys(("figure.facecolor", "axes.facecolor"), _to_hex_colour(drawing.BACKGROUND)),
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), _to_hex_colour(drawing.MUTED)),
    "axes.edgecolor": _AXES_COLOUR,
    "axes.titlesize": 11,
    "legend.frameon": False,
}


def write_check_page(report: CheckReport, out: str | Path | None = None) -> Path:
    """Write the page of `report` and return its path.

    `out` is a new HTML file, or a directory to hold one. By default it is a new temporary directory.
    """
    fault_count = len(report.faults)
    title = f"{report.clip.name}: {fault_count or 'no'} fault{'s' if fault_count > 1 else ''} found"
    html = render_page("hyperframes check", title, _render_sections(report))
    path = resolve_page_path(report.clip, tempfile.mkdtemp(prefix="hyperframes-") if out is None else out)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", path.parent) as staging_directory:
        staging_path = Path(staging_directory, path.name)
        staging_path.write_text(html, "utf-8")
        return staging_path.replace(path)


def resolve_page_path(clip: Clip, out: str | Path) -> Path:
    """Return the page's path for `out`, an HTML file or a directory to hold one. An existing file is refused."""
    path = Path(out)
    if path.is_dir() or (path.suffix.lower() not in (".html", ".htm") and not path.exists()):
        path = path / f"{clip.name}-check.html"
    if path.exists():
        raise InputError(f"{path}: already exists; delete it or choose another output")
    return path


def _render_sections(report: CheckReport) -> Iterator[str]:
    clip = report.clip
    for finding in (*report.faults, *report.notes):
        label = "Fault" if finding.fault else "Note"
        yield f'<p class="finding {label.lower()}"><b>{label}:</b> {escape(str(finding))}.</p>'
    if clip.pose_source == "video":
        yield "<p>The poses were estimated from these images, so agreeing with them proves little. Go by the grid.</p>"
    yield "<h2>Path and timing</h2>"
    caption = f"{len(clip)} frames in {np.ptp(clip.timestamps_ns) / 1e9:.1f} s. The arrows are the base's x axis."
    yield render_image_figure(_plot_path_and_timing(clip), caption)

    frame_indices = _select_frames(clip)
    for camera, comparison in zip(clip.cameras, report.comparisons, strict=True):
        yield f"<h2>Camera {escape(camera.name)}</h2>"
        yield (
            f"<p>The green grid of {choose_grid_spacing(camera):g} m should lie on the ground, and the pink line on "
            f"the horizon. White is the path of the next {PATH_DURATION_S:g} s. Scans run from red (near) to blue, and "
            "should end at the edges of things. Labels are yellow.</p>"
        )
        for index in frame_indices:
            yield render_image_figure(draw_frame(clip, index, comparison.camera_index), f"Frame {index}", "jpeg")
        if len(comparison.agreement.motion):
            caption = "The dots should lie on the lines, and the fit should peak at no offset."
            yield render_image_figure(_plot_motion_comparison(clip, comparison), caption)

    if report.stacks:
        yield "<h2>Stacked scans</h2>"
        worst_stack = max(report.stacks, key=lambda stack: np.nansum(stack.gaps_m))
        caption = "The two scans that agree least. Walls and the ground should show once; only movers show twice."
        yield render_image_figure(_plot_stacked_scans(worst_stack), caption)


def _select_frames(clip: Clip) -> list[int]:
    """Return one frame from each of `FRAMES_PER_CAMERA` segments of `clip`, preferring scans, and then labels."""
    priority = np.array([bool(boxes) for boxes in clip.labels or [[]] * len(clip)], int)
    priority[list_scanned_frames(clip)] += 2
    frame_indices = []
    for segment in np.array_split(np.arange(len(clip)), min(FRAMES_PER_CAMERA, len(clip))):
        candidates = segment[priority[segment] == priority[segment].max()]
        frame_indices.append(int(candidates[len(candidates) // 2]))
    return frame_indices


@rc_context(_CHART_STYLE)
def _plot_path_and_timing(clip: Clip) -> Image:
    figure, (path_axes, height_axes, interval_axes) = _make_subplots(3)
    stride = len(clip) // MAX_CHART_POINT_COUNT + 1
    poses = clip.world_from_base[::stride]
    times_s = _compute_times(clip)
    x, y, z = (poses[:, :3, 3] - poses[0, :3, 3]).T
    arrows = np.s_[:: len(poses) // HEADING_ARROW_COUNT + 1]
    path_axes.plot(x, y, color=_PRIMARY_COLOUR)
    path_axes.quiver(x[arrows], y[arrows], *poses[arrows, :2, 0].T, color=_SECONDARY_COLOUR, scale=14, width=0.007)
    path_axes.set(title="Path, and where the robot faces", xlabel="x (m)", ylabel="y (m)")
    path_axes.set_aspect("equal", "datalim")
    height_axes.plot(times_s[::stride], z, color=_PRIMARY_COLOUR)
    height_axes.set(title="Height of the path (m)", xlabel="time (s)")
    intervals_s = np.diff(times_s)
    interval_axes.plot(times_s[1:], intervals_s * 1000, color=_PRIMARY_COLOUR)
    interval_axes.set(
        title="Time between frames (ms)", xlabel="time (s)", ylim=(0, 1200 * intervals_s.max(initial=1e-3))
    )
    return _render_chart(figure)


@rc_context(_CHART_STYLE)
def _plot_motion_comparison(clip: Clip, comparison: CameraComparison) -> Image:
    """Plot the yaw rate and speed from the odometry and from the images, and the fit of each clock offset."""
    figure, (yaw_axes, speed_axes, offset_axes) = _make_subplots(3)
    times_s = _compute_times(clip)
    agreement = comparison.agreement
    image_motion = agreement.motion
    base_from_camera = agreement.base_from_camera
    stride = max(int(np.diff(image_motion.frames).min()), len(clip) // MAX_CHART_POINT_COUNT)
    frame_pairs = np.arange(len(clip) - stride)[::stride, None] + (0, stride)
    odometry = MotionAgreement(image_motion, clip.world_from_base[frame_pairs], base_from_camera)
    odometry_times_s = times_s[frame_pairs]
    image_times_s = times_s[image_motion.frames]
    for axes, title, odometry_changes, image_changes in (
        (yaw_axes, "Turn rate (°/s)", np.degrees(odometry.yaws[1]), np.degrees(agreement.yaws[0])),
        (speed_axes, "Speed (m/s)", odometry.length_m, image_motion.step_in_heights * base_from_camera[2, 3]),
    ):
        odometry_rates = odometry_changes / np.ptp(odometry_times_s, 1)
        image_rates = image_changes / np.ptp(image_times_s, 1)
        axes.plot(odometry_times_s.mean(1), odometry_rates, color=_PRIMARY_COLOUR, label="odometry")
        axes.plot(image_times_s.mean(1), image_rates, ".", color=_SECONDARY_COLOUR, label="images")
        axes.set(title=title, xlabel="time (s)")
    speed_axes.set_ylim(0, 1.1 * speed_axes.get_ylim()[1])
    speed_axes.legend()

    clock_fit = comparison.clock_fit
    if clock_fit:
        offset_axes.plot(clock_fit.offsets_s, clock_fit.gains, color=_PRIMARY_COLOUR)
        if clock_fit.is_significant:
            offset_axes.axvline(clock_fit.offset_s, color=_SECONDARY_COLOUR)
        else:
            offset_axes.axvline(0, color=_AXES_COLOUR)
    offset_axes.set(title="Fit, if the poses are this late", xlabel="offset (s)")
    return _render_chart(figure)


@rc_context(_CHART_STYLE)
def _plot_stacked_scans(stack: ScanStack) -> Image:
    figure, (top_axes, side_axes) = _make_subplots(2, height_inches=5)
    for points, frame_index, colour in zip(
        stack.points, stack.frames, (_PRIMARY_COLOUR, _SECONDARY_COLOUR), strict=True
    ):
        non_ground_points = points[points[:, 2] > MIN_NON_GROUND_HEIGHT_M]
        slice_points = points[np.abs(points[:, 1]) < SIDE_VIEW_HALF_WIDTH_M]
        top_axes.plot(non_ground_points[:, 0], non_ground_points[:, 1], ".", markersize=1, alpha=0.6, color=colour)
        side_axes.plot(
            slice_points[:, 0], slice_points[:, 2], ".", markersize=2, color=colour, label=f"frame {frame_index}"
        )
    top_axes.set(title="From above, without the ground", xlabel="x (m)", ylabel="y (m)")
    top_axes.set_aspect("equal", "datalim")
    side_axes.set(title="From the side, along the robot", xlabel="x (m)", ylabel="z (m)", ylim=(-1.5, 2.5))
    side_axes.legend(markerscale=4)
    return _render_chart(figure)


def _compute_times(clip: Clip) -> np.ndarray:
    """Return each frame's time in seconds since the first."""
    return (clip.timestamps_ns - clip.timestamps_ns[0]) / 1e9


def _make_subplots(column_count: int, height_inches: float = 3.6) -> tuple[Figure, list[Axes]]:
    figure = Figure((12, height_inches), dpi=100)
    margins = {"left": 0.06, "right": 0.99, "bottom": 0.55 / height_inches, "top": 1 - 0.35 / height_inches}
    return figure, list(figure.subplots(1, column_count, gridspec_kw=margins | {"wspace": 0.2}))


def _render_chart(figure: Figure) -> Image:
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def choose_grid_spacing(camera: Camera) -> float:
    """Return the ground grid's spacing in metres: the 1, 2 or 5 times a power of ten nearest to the camera's height."""
    spacings_m = np.outer(10.0 ** np.arange(-1, 3), (1, 2, 5)).ravel()
    return float(spacings_m[np.abs(spacings_m - camera.base_from_camera[2, 3]).argmin()])


def draw_frame(clip: Clip, frame_index: int, camera_index: int) -> Image:
    """Return an undistorted frame with the ground grid, scan, horizon, path and labels projected by the calibration."""
    raw_camera = clip.cameras[camera_index]
    scale = FRAME_SIZE_PX / max(raw_camera.width, raw_camera.height)
    size = max(round(raw_camera.width * scale), 1), max(round(raw_camera.height * scale), 1)
    image = raw_camera.rectify(clip.image(frame_index, camera_index), *size)
    camera = raw_camera.to_pinhole().resize(*size)

    ticks_m = np.arange(-GRID_LINES_PER_SIDE, GRID_LINES_PER_SIDE + 1) * choose_grid_spacing(camera)
    for tick_m in ticks_m:
        _draw_line_3d(image, camera, np.array([[tick_m, ticks_m[0], 0], [tick_m, ticks_m[-1], 0]]), drawing.FREE)
        _draw_line_3d(image, camera, np.array([[ticks_m[0], tick_m, 0], [ticks_m[-1], tick_m, 0]]), drawing.FREE)
    scan = clip.scan(frame_index)
    if scan is not None:
        _draw_scan_points(image, camera, scan[:: len(scan) // MAX_SCAN_POINT_COUNT + 1, :3])
    angles = np.linspace(0, 2 * np.pi, 73)
    horizon = np.c_[np.cos(angles), np.sin(angles), 0 * angles] + camera.base_from_camera[:3, 3]
    _draw_line_3d(image, camera, horizon, HORIZON_COLOUR, 2)
    end_index = np.searchsorted(clip.timestamps_ns, clip.timestamps_ns[frame_index] + round(PATH_DURATION_S * 1e9))
    base_from_world = invert_pose(clip.world_from_base[frame_index])
    path = transform_points(base_from_world, clip.world_from_base[frame_index:end_index, :3, 3])
    _draw_line_3d(image, camera, path, drawing.FOREGROUND, 3)
    if clip.labels:
        for box in clip.labels[frame_index]:
            _draw_box(image, camera, box)
    return image


def _draw_line_3d(image: Image, camera: Camera, base_points: Points, colour: drawing.Colour, width: int = 1) -> None:
    """Draw a polyline, with each segment clipped to a wide frustum (Liang and Barsky, 1984)."""
    points = transform_points(invert_pose(camera.base_from_camera), base_points)
    x, y, z = points.T
    margins = np.c_[z - MIN_DEPTH_M, MAX_RAY_SLOPE * z[:, None] + np.c_[x, -x, y, -y]]  # Negative outside a plane.
    for start, end, start_margins, end_margins in zip(points, points[1:], margins, margins[1:], strict=False):
        if ((start_margins < 0) & (end_margins < 0)).any():
            continue
        crossings = start_margins / np.where(start_margins == end_margins, 1, start_margins - end_margins)
        fractions = np.array([crossings[start_margins < 0].max(initial=0), crossings[end_margins < 0].min(initial=1)])
        if fractions[0] < fractions[1]:
            drawing.draw_line(image, camera.project(start + fractions[:, None] * (end - start)), colour, width)


def _draw_scan_points(image: Image, camera: Camera, base_points: Points) -> None:
    """Draw `base_points` coloured by depth, from red (near) to blue."""
    points = transform_points(invert_pose(camera.base_from_camera), base_points)
    points = points[points[:, 2] > MIN_DEPTH_M]
    pixels = camera.project(points)
    is_inside = ((pixels >= 0) & (pixels < (camera.width - 1, camera.height - 1))).all(1)
    if not is_inside.any():
        return
    columns, rows = pixels[is_inside].astype(int).T
    log_depth = np.log(points[is_inside, 2])
    colour_indices = np.interp(log_depth, np.percentile(log_depth, (1, 99)), (255, 20)).astype(np.uint8)
    colours = cv2.applyColorMap(colour_indices[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1]
    image[rows, columns] = image[rows, columns + 1] = colours


def _draw_box(image: Image, camera: Camera, box: Box) -> None:
    """Draw the edges of `box`, and its class name if it is large enough in the image."""
    corners = transform_points(make_planar_pose(0, 0, box.yaw), _CUBE_CORNERS * box.size_m) + box.centre_m
    for edge in _CUBE_EDGES:
        _draw_line_3d(image, camera, corners[edge], drawing.MOVER, 1)
    height_m = box.size_m[2]
    top = transform_points(invert_pose(camera.base_from_camera), np.add(box.centre_m, (0, 0, height_m / 2)))
    if top[2] > MIN_DEPTH_M and height_m / top[2] * camera.intrinsics[1, 1] > MIN_LABELLED_BOX_HEIGHT_PX:
        x, y = camera.project(top)
        if 0 <= x < camera.width and 0 <= y < camera.height:
            drawing.draw_label(image, box.class_name[:24], x - 20, y - 16, drawing.MOVER)
