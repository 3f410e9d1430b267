"""The road network: a winding main road, which the robot follows, and the side roads that meet it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from jaxtyping import Bool, Float
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

LAYOUTS = ("town", "suburb", "open")
START_M = 150.0
"""The robot's initial distance along the main road."""
END_MARGIN_M = 170
"""The main road continues this far beyond the end of the drive."""
SIDE_ROAD_M = 90.0
"""The length of a side road on each side of its junction."""
POINT_SPACING_M = 0.5
JUNCTION_SPACING_RANGE_M = (65, 130)
"""The distance between junctions. It is doubled in the `open` layout."""
CORNER_ANGLE_RANGE_RAD = (1.0, 1.6)
RIGHT_HAND_TRAFFIC_PROBABILITY = 0.7
MAX_HALF_WIDTH_M = 20
"""No road's border is farther than this from its centre line."""


@dataclass(frozen=True, eq=False)
class Polyline:
    """A line on the ground, parametrised by arc length."""

    points: Float[np.ndarray, "points 2"]

    @cached_property
    def distances(self) -> Float[np.ndarray, " points"]:
        """The arc length at each point, in metres."""
        return np.r_[0, np.linalg.norm(np.diff(self.points, axis=0), axis=1).cumsum()]

    @cached_property
    def headings(self) -> Float[np.ndarray, " points"]:
        """The unwrapped heading at each point, in radians."""
        dx, dy = np.gradient(self.points, axis=0).T
        return np.unwrap(np.arctan2(dy, dx))

    @property
    def length_m(self) -> float:
        """The total arc length."""
        return self.distances[-1]

    def interpolate_pose(self, distance_m: ArrayLike, left_m: ArrayLike = 0.0) -> Float[np.ndarray, "*n 3"]:
        """Return x, y and heading at `distance_m`, clipped to the line's ends, and `left_m` to its left."""
        distance_m = np.asarray(distance_m)
        x, y, yaw = (np.interp(distance_m, self.distances, values) for values in (*self.points.T, self.headings))
        return np.stack([x - np.sin(yaw) * left_m, y + np.cos(yaw) * left_m, yaw], -1)

    def offset_left(self, left_m: ArrayLike) -> "Polyline":
        """Return the parallel line `left_m` to the left."""
        return Polyline(self.interpolate_pose(self.distances, left_m)[:, :2])

    def reverse_direction(self) -> "Polyline":
        """Return the same line from its end to its start."""
        return Polyline(self.points[::-1])

    def project_point(self, point: np.ndarray) -> float:
        """Return the arc length of the vertex that is nearest to `point`."""
        return self.distances[np.linalg.norm(self.points - point[:2], axis=1).argmin()]

    def make_turn(self, other: "Polyline", junction: np.ndarray, radius_m: float = 9.0) -> "Polyline":
        """Follow this line to `radius_m` before `junction`, and then join `other` by a cubic Bezier curve."""
        exit_m = self.project_point(junction) - radius_m
        entry_m = other.project_point(junction) + radius_m
        start = self.interpolate_pose(exit_m)
        end = other.interpolate_pose(entry_m)
        start_handle = radius_m * 0.6 * np.array([np.cos(start[2]), np.sin(start[2])])
        end_handle = radius_m * 0.6 * np.array([np.cos(end[2]), np.sin(end[2])])
        u = np.linspace(0, 1, 30)[:, None]
        start_term = (1 - u) ** 2 * ((1 + 2 * u) * start[:2] + 3 * u * start_handle)
        end_term = u**2 * ((3 - 2 * u) * end[:2] - 3 * (1 - u) * end_handle)
        points_before = self.points[self.distances < exit_m - 0.1]
        points_after = other.points[other.distances > entry_m + 0.1]
        return Polyline(np.r_[points_before, start_term + end_term, points_after])


@dataclass(frozen=True, eq=False)
class Road:
    """A symmetric road. From the centre line outwards: lanes, a parking strip, the kerb, a verge and a pavement."""

    centre: Polyline
    lane_count: int
    """The number of lanes in each direction."""
    lane_width_m: Float[np.ndarray, " points"]
    parking_m: float
    verge_m: float
    pavement_m: float

    @property
    def kerb_m(self) -> Float[np.ndarray, " points"]:
        """The distance from the centre line to the kerb."""
        return self.lane_count * self.lane_width_m + self.parking_m

    @property
    def border_m(self) -> Float[np.ndarray, " points"]:
        """The distance from the centre line to the pavement's outer edge."""
        return self.kerb_m + self.verge_m + self.pavement_m

    def make_parallel(self, side: int, offset_m: ArrayLike) -> Polyline:
        """Return the line at `offset_m` from the centre line, on the left (`side` = 1) or right (-1)."""
        return self.centre.offset_left(side * np.asarray(offset_m))


@dataclass(frozen=True, eq=False)
class Streets:
    """A main road and its side roads."""

    layout: str
    roads: tuple[Road, ...]
    """The main road, and then the side roads."""
    junctions_m: tuple[float, ...]
    """The distance of each side road along the main road."""
    driving_side: int
    """1 for left-hand traffic, and -1 for right-hand traffic."""

    def make_lane(self, road: Road, direction: int, offset_m: ArrayLike) -> Polyline:
        """Return the path of traffic along (`direction` = 1) or against (-1) `road`, at `offset_m` from its centre."""
        line = road.make_parallel(direction * self.driving_side, offset_m)
        return line if direction > 0 else line.reverse_direction()

    def is_off_road(
        self,
        points: Float[np.ndarray, "*n 2"],
        boundary: Literal["kerb", "border"] = "border",
        ignored_road: Road | None = None,
    ) -> Bool[np.ndarray, "*n"]:
        """Return which `points` lie outside the `boundary` of every road except `ignored_road`."""
        is_outside = np.ones(points.shape[:-1], bool)
        for road, kd_tree in zip(self.roads, self._kd_trees, strict=True):
            if road is not ignored_road:
                distance_m, index = kd_tree.query(points, distance_upper_bound=MAX_HALF_WIDTH_M)
                boundary_m = road.kerb_m if boundary == "kerb" else road.border_m
                is_outside &= distance_m > boundary_m.take(index, mode="clip")
        return is_outside

    @cached_property
    def _kd_trees(self) -> list[KDTree]:
        return [KDTree(road.centre.points) for road in self.roads]


def sample_smooth_noise(rng: np.random.Generator, count: int, period: float) -> Float[np.ndarray, " count"]:
    """Return `count` samples from -1 to 1: the mean of three sinusoids with periods of about `period` samples."""
    angles = np.arange(count)[:, None] * 2 * np.pi / (period * rng.uniform(0.6, 1.8, 3))
    return np.sin(angles + rng.uniform(0, 2 * np.pi, 3)).mean(1)


def make_streets(
    rng: np.random.Generator,
    layout: str,
    travel_m: float,
    corner_m: float | None,
    junction_range_m: tuple[float, float] = (10, 100),
    bend_amplitudes_rad: tuple[float, ...] = (0.03, 0.3, 0.6),
) -> Streets:
    """Return random streets for a drive of up to `travel_m`, with a sharp corner after `corner_m` unless that is None.

    Without a corner, the first junction is within `junction_range_m` of the start. The main road's heading varies by
    up to one of `bend_amplitudes_rad`.
    """
    point_count = round((START_M + travel_m + END_MARGIN_M) / POINT_SPACING_M)
    is_rural = layout == "open"
    lane_count = 2 if rng.random() < 0.18 else 1
    has_parking = rng.random() < (0.25 if is_rural else 0.85)
    parking_m = rng.uniform(2, 2.7) if has_parking else 0.5
    verge_m = 0.7 if layout == "town" else rng.uniform(0.8, 2.5)
    lane_width_m = rng.uniform(2.75, 3.4) + 0.3 * sample_smooth_noise(rng, point_count, 240)
    pavement_m = rng.uniform(1.8, 3.2)
    roadside_widths_m = (parking_m, verge_m, pavement_m)
    corner_radius_m = lane_count * lane_width_m.max() + sum(roadside_widths_m) + 1

    if corner_m is None:
        first_junction_m = START_M + rng.uniform(*junction_range_m)
    else:
        first_junction_m = START_M + (corner_m + corner_radius_m * 0.8)
    junctions_m = _sample_junctions(rng, first_junction_m, point_count, is_rural)
    headings = rng.choice(bend_amplitudes_rad) * sample_smooth_noise(rng, point_count, 500)
    first_corner_m = None if corner_m is None else first_junction_m
    corner_flags = _add_corners(rng, headings, junctions_m, first_corner_m, corner_radius_m)
    headings = gaussian_filter1d(headings, 4) + rng.uniform(-np.pi, np.pi)
    points = POINT_SPACING_M * np.stack([np.cos(headings), np.sin(headings)], 1).cumsum(0)
    centre = Polyline(points - points[round(START_M / POINT_SPACING_M)])

    roads = [Road(centre, lane_count, lane_width_m, *roadside_widths_m)]
    for junction_m, is_corner in zip(junctions_m, corner_flags, strict=True):
        side_centre = _make_side_road_centre(
            rng, centre.interpolate_pose(junction_m + corner_radius_m * is_corner), is_corner
        )
        roads.append(Road(side_centre, 1, np.full(len(side_centre.points), rng.uniform(2.8, 3.3)), *roadside_widths_m))
    driving_side = -1 if rng.random() < RIGHT_HAND_TRAFFIC_PROBABILITY else 1
    return Streets(layout, tuple(roads), tuple(junctions_m), driving_side)


def _sample_junctions(
    rng: np.random.Generator, first_junction_m: float, point_count: int, is_rural: bool
) -> np.ndarray:
    """Return distances along the main road: one junction before `first_junction_m`, that one, and those after it."""
    spacings_m = rng.uniform(*JUNCTION_SPACING_RANGE_M, point_count // 100) * (2 if is_rural else 1)
    junctions_m = first_junction_m + np.r_[-spacings_m[0], 0, spacings_m[1:].cumsum()]
    return junctions_m[(junctions_m > 20) & (junctions_m < point_count * POINT_SPACING_M - 30)]


def _add_corners(
    rng: np.random.Generator,
    headings: np.ndarray,
    junctions_m: np.ndarray,
    first_corner_m: float | None,
    radius_m: float,
) -> list[bool]:
    """Add corners of alternating direction to `headings` in place, and return which junctions have one.

    There is a corner at `first_corner_m` and at some later junctions, or none if that is None.
    """
    distances_m = np.arange(len(headings)) * POINT_SPACING_M
    direction = rng.choice([-1, 1])
    corner_flags = []
    for junction_m in junctions_m:
        if first_corner_m is None or junction_m < first_corner_m:
            is_corner = False
        else:
            is_corner = junction_m == first_corner_m or rng.random() < 0.4
        angle = direction * rng.uniform(*CORNER_ANGLE_RANGE_RAD) * is_corner
        headings += angle * np.clip((distances_m - junction_m) / (radius_m * 1.6) + 0.5, 0, 1)
        if is_corner:
            direction = -direction
        corner_flags.append(bool(is_corner))
    return corner_flags


def _make_side_road_centre(rng: np.random.Generator, junction_pose: np.ndarray, is_corner: bool) -> Polyline:
    """Return a straight line that crosses the main road, or at a corner extends the main road's exit backwards."""
    x, y, yaw = junction_pose
    distances_m = np.arange(-SIDE_ROAD_M, SIDE_ROAD_M, POINT_SPACING_M)
    if is_corner:
        distances_m -= SIDE_ROAD_M
    else:
        yaw += np.pi / 2 + rng.uniform(-0.3, 0.3)
    return Polyline((x, y) + distances_m[:, None] * np.array([np.cos(yaw), np.sin(yaw)]))
