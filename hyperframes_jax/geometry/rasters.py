"""Operations on BEV maps and masks in NumPy and OpenCV: warping, dilation, accumulation and connected components."""

import cv2
import numpy as np
from jaxtyping import Bool, Float, Int

from hyperframes_jax.geometry.grid import Grid
from hyperframes_jax.geometry.poses import Pose

Affine = Float[np.ndarray, "2 3"]
Mask = Bool[np.ndarray, "rows columns"]
CellMask = Bool[np.ndarray, "x y"]
Votes = Float[np.ndarray, "x y 4"]
"""Channels: the weight for free ground, that for an obstacle, the ground's height times the first, and visibility."""


def warp_affine(values: np.ndarray, source_from_target: Affine, shape: tuple[int, ...]) -> np.ndarray:
    """Resample `values` (`[x, y]` or `[x, y, channels]`) bilinearly, with zero padding. The map acts on indices."""
    affine = source_from_target[::-1][:, [1, 0, 2]]  # OpenCV puts the last axis first
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(np.asarray(values, np.float32), affine, shape[::-1], flags=flags)


def compute_index_transform(source: Grid, target: Grid, source_from_target: Pose) -> Affine:
    """Compute the map from the cell indices of `target` to those of `source`, which lies in another base frame."""
    rotation = source_from_target[:2, :2]
    first_centre_m = rotation @ np.add(target.origin_m, target.cell_m / 2) + source_from_target[:2, 3]
    offset_cells = (first_centre_m - source.origin_m) / source.cell_m - 0.5
    return np.column_stack([rotation * target.cell_m / source.cell_m, offset_cells])


def dilate_mask(mask: Mask, radius: int) -> Mask:
    """Dilate `mask` with a square of side `2 * radius + 1`."""
    return cv2.dilate(mask.astype(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)) > 0


def sum_values_by_cell(
    grid: Grid, points: np.ndarray, values: np.ndarray | float, blur_cells: float
) -> Float[np.ndarray, "x y"]:
    """Sum `values` in the cells of `points`, and blur with a Gaussian whose standard deviation is `blur_cells`."""
    cells, is_inside = grid.cells_of(points[:, :2])
    flat_cells = cells[:, 0] * grid.shape[1] + cells[:, 1]
    sums = np.bincount(flat_cells, values * is_inside, grid.shape[0] * grid.shape[1])
    return cv2.GaussianBlur(sums.reshape(grid.shape).astype(np.float32), (0, 0), blur_cells)


class Blobs:
    """The 8-connected components of a mask on `grid`, with the area and centroid of each."""

    def __init__(self, mask: CellMask, grid: Grid) -> None:
        _, labels = cv2.connectedComponents(mask.astype(np.uint8), connectivity=8)
        self._cells = np.nonzero(mask)
        self._blob_indices = labels[self._cells] - 1
        self._cell_counts = np.bincount(self._blob_indices)
        self.areas_m2 = self._cell_counts * grid.cell_m**2
        self.centroids_m = (self._average_columns(self._cells) + 0.5) * grid.cell_m + grid.origin_m

    def __len__(self) -> int:
        return len(self._cell_counts)

    def get_cells(self, blob_index: int) -> Int[np.ndarray, "n 2"]:
        """Return the indices of the cells of one blob."""
        return np.transpose(self._cells)[self._blob_indices == blob_index]

    def compute_mean(self, values: Float[np.ndarray, "x y channels"]) -> Float[np.ndarray, "blobs channels"]:
        """Average `values` over the cells of each blob. A value that is not finite counts as 0."""
        columns = values[self._cells].T
        return self._average_columns(tuple(np.where(np.isfinite(columns), columns, 0)))

    def _average_columns(self, columns: tuple[np.ndarray, ...]) -> Float[np.ndarray, "blobs columns"]:
        return np.stack([np.bincount(self._blob_indices, column) / self._cell_counts for column in columns], -1)
