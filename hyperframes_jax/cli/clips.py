"""The commands that render and check clips: `simulate` and `check`."""

from pathlib import Path
from typing import Literal


def run_simulate(
    out: Path,
    platform: Literal["car", "rover", "quadruped", "drone"] = "car",
    seed: int = 0,
    seconds: float = 10.0,
    fps: float = 10.0,
    lidar: bool = True,
    image_size: tuple[int, int] | None = None,
    behaviour: Literal["drive", "turn", "stop-and-go", "standing"] | None = None,
    layout: Literal["indoors", "street", "town", "suburb", "open", "far"] | None = None,
    weather: Literal["day", "dusk", "rain", "fog"] = "day",
    traffic: Literal["usual", "junction"] = "usual",
    sensor: Literal["plain", "kitti64", "long128"] | None = None,
    camera: bool = True,
    sector_deg: float = 360.0,
) -> None:
    """Render a simulated drive as a clip, with labels, LiDAR and drifting odometry.

    Args:
        out: The new clip's directory.
        platform: The robot.
        seed: Determines the world and the sensors.
        seconds: The clip's duration, up to 120.
        fps: Frames a second. The world does not depend on it.
        lidar: Whether to record scans.
        image_size: Width and height. By default the platform's own.
        behaviour: How the robot moves. By default the seed chooses.
        layout: The surroundings. By default `indoors` for the rover, and otherwise `street`, whose type the seed
            chooses. `far` is an open road with people, cones and clutter out to 250 m.
        weather: Changes only the images. The streets, traffic, labels and scans stay the same.
        traffic: `junction` puts a junction just ahead, with more vehicles that cross, turn and brake.
        sensor: The LiDAR. The last two have real beam layouts, dropout and dust. By default `long128` in the `far`
            layout, and otherwise `plain`.
        camera: Whether to render images. Without them, the labels' occlusion is the LiDAR's.
        sector_deg: The azimuth range that the scans cover, centred on the robot's heading.
    """
    from hyperframes_jax.sim.simulate import simulate

    clip = simulate(
        out,
        platform,
        seed,
        seconds,
        fps,
        lidar,
        image_size=image_size,
        behaviour=behaviour,
        layout=layout,
        weather=weather,
        traffic=traffic,
        sensor=sensor,
        camera=camera,
        sector_deg=sector_deg,
    )
    print(f"{clip.path}: {len(clip)} frames")


def run_check(clip: Path, /, out: Path | None = None) -> None:
    """Compare a clip's images, odometry and scans, draw them on a page, and report any faults.

    A fault exits with status 2. A note does not.

    Args:
        clip: A clip directory.
        out: A new .html file, or a directory for it. By default the page goes into a new temporary directory.
    """
    from hyperframes_jax.clips.checks import check_clip
    from hyperframes_jax.clips.clip import Clip
    from hyperframes_jax.viz.check_page import resolve_page_path, write_check_page

    opened_clip = Clip.open(clip).require()
    path = out and resolve_page_path(opened_clip, out)
    report = check_clip(opened_clip)
    for note in report.notes:
        print(f"Note: {note}")
    print(f"The page is {write_check_page(report, path)}", flush=True)
    report.require_no_faults()
    print(f"{clip}: no fault found")
