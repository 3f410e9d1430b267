"""Drive a simulated robot through a random world, and write its sensor data as a clip."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from hyperframes_jax.clips.clip import Clip, Frame, Recorded
from hyperframes_jax.core.errors import InputError, require_within
from hyperframes_jax.core.storage import stage_new_directory
from hyperframes_jax.geometry.camera import Camera
from hyperframes_jax.geometry.poses import Pose, make_pose
from hyperframes_jax.sim.lidars import LIDARS, RealisticLidar
from hyperframes_jax.sim.platforms import PLATFORMS, Platform
from hyperframes_jax.sim.render import Renderer
from hyperframes_jax.sim.sensors import DriftingOdometry, Imager, PlainLidar
from hyperframes_jax.sim.warehouse import make_warehouse
from hyperframes_jax.sim.weather import Conditions
from hyperframes_jax.sim.world import LABEL_RANGE_M, World, check_choice, make_world

TRUE_POSES_PATH = Path("truth", "poses.txt")
PLAIN_LIDAR_OFFSET_M = (0, 0, 0.1)
REALISTIC_LIDAR_OFFSET_RANGE_M = ((-0.4, 0, 0.05), (0, 0, 0.5))
"""The LiDAR's offset from the camera."""
_OPTION_RANGES = {
    "seconds": (0.1, 120),
    "fps": (1, 120),
    "image width": (16, 2048),
    "image height": (16, 2048),
    "sector": (10, 360),
}


def simulate(
    out: str | Path,
    platform: str = "car",
    seed: int = 0,
    seconds: float = 10.0,
    fps: float = 10.0,
    lidar: bool = True,
    *,
    image_size: tuple[int, int] | None = None,
    behaviour: str | None = None,
    layout: str | None = None,
    world: World | None = None,
    weather: str = "day",
    traffic: str = "usual",
    sensor: str | None = None,
    camera: bool = True,
    sector_deg: float = 360.0,
) -> Clip:
    """Write a labelled clip into the new directory `out`. Its poses are drifting odometry; see `true_poses`.

    Args:
        out: The clip's directory.
        platform: `car`, `rover`, `quadruped` or `drone`.
        seed: Determines the world and the sensors.
        seconds: The clip's duration.
        fps: The frame rate.
        lidar: Whether to record scans.
        image_size: The image's width and height. By default the platform's.
        behaviour: `drive`, `turn`, `stop-and-go` or `standing`. By default `seed` chooses it.
        layout: By default `indoors` for the rover, and otherwise `street`, for which `seed` chooses the type.
        world: Replaces the random world. `seed` then determines only the sensors.
        weather: `day`, `dusk`, `rain` or `fog`. It changes only the images.
        traffic: `usual`, or `junction` for more crossing, turning and braking vehicles.
        sensor: The LiDAR: `plain`, `kitti64` or `long128`. By default `long128` in the `far` layout, else `plain`.
        camera: Whether to record images. Without them, the labels' occlusion is the LiDAR's.
        sector_deg: The width of the scans, centred on the robot's heading.
    """
    if platform not in PLATFORMS:
        raise InputError(f"no platform {platform!r}; choose from {', '.join(PLATFORMS)}")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, not {seed}")
    robot = PLATFORMS[platform]
    option_values = (seconds, fps, *(image_size or robot.image_size), sector_deg)
    require_within(dict(zip(_OPTION_RANGES, option_values, strict=True)), _OPTION_RANGES)
    layout = layout or ("indoors" if platform == "rover" and not world else "street")
    sensor = sensor or ("long128" if layout == "far" else "plain")
    if layout == "indoors" and (platform not in ("rover", "quadruped") or (weather, traffic) != ("day", "usual")):
        raise InputError(
            "indoors is for the rover and the quadruped, and has no weather or traffic; try --layout street"
        )
    _check_sensor_options(sensor, camera, lidar, sector_deg)
    if layout == "far" and traffic != "usual":
        raise InputError("the far layout has traffic of its own")

    with stage_new_directory(out) as directory:
        world = world or _make_random_world(seed, seconds, robot, behaviour, layout, traffic)
        if weather != "day":
            world = world.in_weather(weather)
        rng = np.random.default_rng([seed, 3, list(PLATFORMS).index(platform)])
        front_camera = robot.make_camera(rng, image_size)
        imager = Imager.random(rng)
        odometry = DriftingOdometry(world.ego, rng)
        lidar_sensor = _make_lidar(sensor, world, robot, front_camera, sector_deg, rng)
        rig = _SensorRig(
            world=world,
            seed=seed,
            renderer=Renderer(world, front_camera) if camera else None,
            imager=replace(imager, noise=imager.noise + world.weather.noise),
            lidar=lidar_sensor if lidar else None,
            odometry=odometry,
            label_range_m=LABEL_RANGE_M if sensor == "plain" else LIDARS[sensor].range_m,
        )
        timestamps_ns = [round(index * 1e9 / fps) for index in range(max(round(seconds * fps), 1))]
        poses = np.array([robot.compute_pose(world.ego, timestamp_ns / 1e9) for timestamp_ns in timestamps_ns])
        frames = map(rig.record_frame, poses, timestamps_ns)
        Clip.write(directory, [front_camera] if camera else [], frames, lidar_sensor.base_from_lidar)
        Conditions(world.weather.name).write(directory)
        _write_true_poses(directory, poses)
    return Clip.open(out)


@dataclass(frozen=True, eq=False)
class _SensorRig:
    """The sensors of one clip. `renderer` and `lidar` are None if they are switched off."""

    world: World
    seed: int
    renderer: Renderer | None
    imager: Imager
    lidar: PlainLidar | RealisticLidar | None
    odometry: DriftingOdometry
    label_range_m: float

    def record_frame(self, world_from_base: Pose, timestamp_ns: int) -> Recorded:
        """Return one frame's sensor data and labels. Its noise depends on its time, not on the frame rate."""
        time_s = timestamp_ns / 1e9
        rng = np.random.default_rng([self.seed, 4, timestamp_ns])
        rendered = self.renderer.picture(world_from_base, time_s) if self.renderer else None
        images = [self.imager.expose(rendered.brightness, time_s, rng)] if rendered else []
        scan = None
        visible_fraction = np.zeros(0)
        if isinstance(self.lidar, PlainLidar):
            scan = self.lidar.capture_scan(self.world, world_from_base, time_s, rng)
        elif isinstance(self.lidar, RealisticLidar):
            scan, visible_fraction = self.lidar.capture_scan(world_from_base, time_s, rng)
        if rendered:
            visible_fraction = rendered.visible_fraction
        boxes = self.world.boxes(time_s, world_from_base, visible_fraction, self.label_range_m)
        return Recorded(Frame(images, self.odometry.measure_pose(world_from_base, time_s), timestamp_ns), scan, boxes)


def _check_sensor_options(sensor: str, has_camera: bool, has_lidar: bool, sector_deg: float) -> None:
    check_choice("sensor", sensor, ("plain", *LIDARS))
    if not has_camera and not has_lidar:
        raise InputError("with neither a camera nor a LiDAR there is nothing to record")
    if sensor == "plain" and (not has_camera or sector_deg != 360):
        raise InputError(f"a sector, or a clip with no camera, needs the sensor {' or '.join(LIDARS)}")


def _make_random_world(
    seed: int, seconds: float, robot: Platform, behaviour: str | None, layout: str, traffic: str
) -> World:
    if layout == "indoors":
        return make_warehouse(seed, seconds, robot.speed_range_mps, behaviour)
    return make_world(seed, seconds, robot.speed_range_mps, behaviour, None if layout == "street" else layout, traffic)


def _make_lidar(
    sensor: str, world: World, robot: Platform, camera: Camera, sector_deg: float, rng: np.random.Generator
) -> PlainLidar | RealisticLidar:
    """Return the LiDAR named `sensor`, mounted above `camera`."""
    camera_position = camera.base_from_camera[:3, 3]
    if sensor == "plain":
        return PlainLidar(make_pose(np.eye(3), np.add(camera_position, PLAIN_LIDAR_OFFSET_M)), robot.beam_count)
    base_from_lidar = make_pose(np.eye(3), camera_position + rng.uniform(*REALISTIC_LIDAR_OFFSET_RANGE_M))
    return RealisticLidar(LIDARS[sensor], world, base_from_lidar, rng, sector_deg)


def _write_true_poses(clip_directory: Path, poses: Float[np.ndarray, "frames 4 4"]) -> None:
    path = clip_directory / TRUE_POSES_PATH
    path.parent.mkdir()
    np.savetxt(path, poses[:, :3].reshape(-1, 12), header="format_version 1: world_from_base, 3x4")


def true_poses(clip: Clip) -> Float[np.ndarray, "frames 4 4"]:
    """Return the exact `world_from_base` of each frame of a simulated `clip`."""
    path = clip.path / TRUE_POSES_PATH
    if not path.exists():
        raise InputError(f"{path}: missing; only simulated clips have true poses")
    matrices = np.loadtxt(path).reshape(-1, 3, 4)
    return make_pose(matrices[..., :3], matrices[..., 3])
