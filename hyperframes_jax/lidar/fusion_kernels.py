"""The Numba kernels of temporal fusion. They access only occupied voxels, never the whole volume.

Positions are in voxels, from the volume's corner. A volume is a flat array in `[z, x, y]` order, so that the ground is
contiguous in memory. `table` has one row of sums per occupied voxel, and `table_voxels` each row's flat voxel index.
`row_lookup` maps a flat voxel index to its row plus 1, or to 0 if it has no row. Indices are cast to `uint32`, which
removes Numba's check for negative indices.
"""

import numpy as np
from numpy import float32, uint32

from hyperframes_jax.kernels.intrinsics import compiled, inlined

COLUMN_COUNT = 8
X, Y, Z, INTENSITY, WEIGHT, LIDAR_X, LIDAR_Y, LAST_SCAN = range(COLUMN_COUNT)
"""The columns of `table`. `LAST_SCAN` is the number of the last scan that was added; the others are weighted sums."""

BEV_CHANNEL_COUNT = 4
BEV_OCCUPANCY, BEV_OBSTACLE, BEV_HEIGHT, BEV_INTENSITY = range(BEV_CHANNEL_COUNT)

_RAY_FIELD_COUNT = 7
_RAY_X, _RAY_Y, _RAY_Z, _RAY_DX, _RAY_DY, _RAY_DZ, _RAY_STEP = range(_RAY_FIELD_COUNT)
"""A voxel's mean return, the unit direction of its ray, and the distance that advances the ray by one voxel."""
_RAY_BLOCK_SIZE = 1024

VolumeShape = tuple[int, int, int]


@inlined
def _compute_voxel_index(x: np.float32, y: np.float32, z: np.float32, shape: VolumeShape) -> np.int32 | int:
    """Return the flat index of the voxel that contains a position, or -1 outside the volume and for NaN."""
    is_inside = (x >= 0) & (x < float32(shape[0])) & (y >= 0) & (y < float32(shape[1]))
    is_inside = is_inside & (z >= 0) & (z < float32(shape[2]))
    return (np.int32(z) * shape[0] + np.int32(x)) * shape[1] + np.int32(y) if is_inside else -1


@compiled
def _transform_to_volume(flat_points: np.ndarray, pose: np.ndarray, shape: VolumeShape) -> tuple[np.ndarray, ...]:
    """Transform flattened 4-column points by `pose`, and return the `[3, points]` positions and their voxel indices.

    This loop is separate from the scatter that follows it, so that it vectorises.
    """
    positions = np.empty((3, len(flat_points) // 4), float32)
    voxels = np.empty(len(flat_points) // 4, np.int32)
    r00, r01, r02, tx = pose[0]
    r10, r11, r12, ty = pose[1]
    r20, r21, r22, tz = pose[2]
    for point in range(len(voxels)):
        px, py, pz = flat_points[4 * point], flat_points[4 * point + 1], flat_points[4 * point + 2]
        x = r00 * px + r01 * py + r02 * pz + tx
        y = r10 * px + r11 * py + r12 * pz + ty
        z = r20 * px + r21 * py + r22 * pz + tz
        voxel = _compute_voxel_index(x, y, z, shape)
        positions[0, point], positions[1, point], positions[2, point] = x, y, z
        voxels[point] = voxel
    return positions, voxels


@compiled
def downsample_scan(
    points: np.ndarray, volume_from_base: np.ndarray, shape: VolumeShape, row_lookup: np.ndarray
) -> np.ndarray:
    """Return the centroid of `points` in each voxel, and every finite point outside the volume, with intensities.

    `row_lookup` must be zero, and is zero again on return.
    """
    positions, voxels = _transform_to_volume(points.ravel(), volume_from_base, shape)
    sums = np.empty((len(points), 4), float32)
    point_counts = np.empty(len(points), float32)
    row_count = 0
    for point in range(len(points)):
        x, y, z = positions[0, point], positions[1, point], positions[2, point]
        voxel = voxels[point]
        intensity = points[point, 3] if np.isfinite(points[point, 3]) else float32(0)
        if voxel >= 0 and row_lookup[uint32(voxel)]:
            row = uint32(row_lookup[uint32(voxel)] - 1)
            sums[row, X] += x
            sums[row, Y] += y
            sums[row, Z] += z
            sums[row, INTENSITY] += intensity
            point_counts[row] += 1
        elif np.isfinite(x + y + z):
            sums[row_count, X], sums[row_count, Y], sums[row_count, Z] = x, y, z
            sums[row_count, INTENSITY] = intensity
            point_counts[row_count] = 1
            voxels[row_count] = voxel  # Compacts `voxels` in place, since `row_count <= point`.
            row_count += 1
            if voxel >= 0:
                row_lookup[uint32(voxel)] = row_count
    for row in range(row_count):
        for column in range(4):
            sums[row, column] /= point_counts[row]
        if voxels[row] >= 0:
            row_lookup[uint32(voxels[row])] = 0
    return sums[:row_count].copy()


@compiled
def accumulate_scan(
    centroids: np.ndarray,
    volume_from_scan: np.ndarray,
    lidar_position: np.ndarray,
    weight: np.float32,
    scan_number: np.float32,
    shape: VolumeShape,
    row_lookup: np.ndarray,
    table: np.ndarray,
    table_voxels: np.ndarray,
    row_count: int,
) -> int:
    """Add one scan's `centroids` to `table` with `weight`, at most once per voxel, and return the new `row_count`."""
    positions, voxels = _transform_to_volume(centroids.ravel(), volume_from_scan, shape)
    weighted_lidar_x = weight * lidar_position[0]
    weighted_lidar_y = weight * lidar_position[1]
    for point in range(len(centroids)):
        voxel = voxels[point]
        if voxel < 0:
            continue
        if not row_lookup[uint32(voxel)]:
            for column in range(COLUMN_COUNT):
                table[uint32(row_count), column] = 0
            table_voxels[uint32(row_count)] = voxel
            row_count += 1
            row_lookup[uint32(voxel)] = row_count
        row = uint32(row_lookup[uint32(voxel)] - 1)
        if table[row, LAST_SCAN] != scan_number:
            table[row, X] += weight * positions[0, point]
            table[row, Y] += weight * positions[1, point]
            table[row, Z] += weight * positions[2, point]
            table[row, INTENSITY] += weight * centroids[point, INTENSITY]
            table[row, WEIGHT] += weight
            table[row, LIDAR_X] += weighted_lidar_x
            table[row, LIDAR_Y] += weighted_lidar_y
            table[row, LAST_SCAN] = scan_number
    return row_count


@compiled
def write_occupancy(table: np.ndarray, table_voxels: np.ndarray, occupancy: np.ndarray) -> None:
    """Write the weight of each row of `table`, capped at 1, to its voxel of `occupancy`."""
    for row in range(len(table_voxels)):
        occupancy[uint32(table_voxels[row])] = min(table[row, WEIGHT], float32(1))


@compiled
def fill_voxels(volume: np.ndarray, voxels: np.ndarray, value: np.generic) -> None:
    """Set `volume` to `value` at the flat indices `voxels`."""
    for voxel in voxels:
        volume[uint32(voxel)] = value


@compiled
def write_distances(
    table: np.ndarray,
    lidar_z: np.float32,
    truncation: np.float32,
    voxel_m: np.float32,
    shape: VolumeShape,
    field: np.ndarray,
) -> np.ndarray:
    """Integrate the signed distances along each row's ray into `field`, and return the voxels that were written.

    `field` has the weighted mean distance in metres and the total weight of each voxel. `truncation` is in voxels.
    """
    step_count = int(truncation + 0.5)
    written_voxels = np.empty(len(table) * (2 * step_count + 1), np.int32)
    written_count = 0
    rays = np.empty((_RAY_FIELD_COUNT, _RAY_BLOCK_SIZE), float32)
    voxels = np.empty(_RAY_BLOCK_SIZE, np.int32)
    distances_m = np.empty(_RAY_BLOCK_SIZE, float32)
    for start in range(0, len(table), _RAY_BLOCK_SIZE):
        block = table[start : start + _RAY_BLOCK_SIZE]
        _compute_rays(block.ravel(), lidar_z, rays)
        for step in range(-step_count, step_count + 1):
            for ray in range(len(block)):
                dx, dy, dz = rays[_RAY_DX, ray], rays[_RAY_DY, ray], rays[_RAY_DZ, ray]
                offset = float32(step) * rays[_RAY_STEP, ray]
                x = rays[_RAY_X, ray] + offset * dx
                y = rays[_RAY_Y, ray] + offset * dy
                z = rays[_RAY_Z, ray] + offset * dz
                # The distance of the voxel's centre behind the surface, along the ray.
                depth = _get_centre_offset(x) * dx + _get_centre_offset(y) * dy + _get_centre_offset(z) * dz + offset
                voxel_index = _compute_voxel_index(x, y, z, shape)
                distance_m = -voxel_m * min(max(depth, -truncation), truncation)
                voxels[ray] = voxel_index
                distances_m[ray] = distance_m
            for ray in range(len(block)):
                if voxels[ray] >= 0:
                    voxel = uint32(voxels[ray])
                    weight = block[ray, WEIGHT]
                    mean_m = field[voxel, 0]
                    total_weight = field[voxel, 1]
                    written_voxels[uint32(written_count)] = voxel
                    written_count += total_weight == 0
                    field[voxel, 0] = mean_m + (distances_m[ray] - mean_m) * weight / (total_weight + weight)
                    field[voxel, 1] = total_weight + weight
    return written_voxels[:written_count]


@compiled
def _compute_rays(flat_table: np.ndarray, lidar_z: np.float32, rays: np.ndarray) -> None:
    """Write the ray from the mean LiDAR position to the mean return of each row of `flat_table` to `rays`."""
    for row in range(len(flat_table) // COLUMN_COUNT):
        start = COLUMN_COUNT * row
        inverse_weight = float32(1) / flat_table[start + WEIGHT]
        x = flat_table[start + X] * inverse_weight
        y = flat_table[start + Y] * inverse_weight
        z = flat_table[start + Z] * inverse_weight
        dx = x - flat_table[start + LIDAR_X] * inverse_weight
        dy = y - flat_table[start + LIDAR_Y] * inverse_weight
        dz = z - lidar_z + float32(1e-4)
        length = np.sqrt(dx * dx + dy * dy + dz * dz) + float32(1e-9)
        rays[_RAY_X, row], rays[_RAY_Y, row], rays[_RAY_Z, row] = x, y, z
        rays[_RAY_DX, row], rays[_RAY_DY, row], rays[_RAY_DZ, row] = dx / length, dy / length, dz / length
        rays[_RAY_STEP, row] = length / max(abs(dx), abs(dy), abs(dz), float32(1e-9))


@inlined
def _get_centre_offset(coordinate: np.float32) -> np.float32:
    """Return the offset from `coordinate` to the centre of its voxel."""
    return np.floor(coordinate) + float32(0.5) - coordinate


@compiled
def write_bev(
    table: np.ndarray,
    table_voxels: np.ndarray,
    floor_m: float,
    voxel_m: float,
    obstacle_heights_m: tuple,
    bev: np.ndarray,
) -> None:
    """Reduce each column of voxels into `bev`, which is `[columns, BEV_CHANNEL_COUNT]` and must be zero."""
    for row in range(len(table_voxels)):
        column = uint32(table_voxels[row]) % uint32(len(bev))
        weight = table[row, WEIGHT]
        height_m = floor_m + voxel_m * table[row, Z] / weight
        occupancy = min(weight, float32(1))
        if bev[column, BEV_OCCUPANCY] == 0 or height_m > bev[column, BEV_HEIGHT]:
            bev[column, BEV_HEIGHT] = height_m
            bev[column, BEV_INTENSITY] = table[row, INTENSITY] / weight
        bev[column, BEV_OCCUPANCY] = max(bev[column, BEV_OCCUPANCY], occupancy)
        if obstacle_heights_m[0] < height_m < obstacle_heights_m[1]:
            bev[column, BEV_OBSTACLE] = max(bev[column, BEV_OBSTACLE], occupancy)


@compiled
def list_voxels(
    table: np.ndarray,
    table_voxels: np.ndarray,
    shape: VolumeShape,
    origin_m: np.ndarray,
    voxel_m: float,
    indices: np.ndarray,
    points: np.ndarray,
) -> None:
    """Write each row's `[x, y, z]` voxel index to `indices`, and its mean return in the base frame to `points`."""
    for row in range(len(table_voxels)):
        zx_index, indices[row, 1] = divmod(uint32(table_voxels[row]), uint32(shape[1]))
        indices[row, 2], indices[row, 0] = divmod(zx_index, uint32(shape[0]))
        for axis in range(3):
            points[row, axis] = origin_m[axis] + voxel_m * table[row, axis] / table[row, WEIGHT]
        points[row, INTENSITY] = table[row, INTENSITY] / table[row, WEIGHT]
