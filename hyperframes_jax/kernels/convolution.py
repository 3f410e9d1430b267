"""A 2D convolution and its weight gradients, computed by im2col with bfloat16 operands.

Images are `[*batch, height, width, channels]` in float32 or int8, and kernels are `[size, size, inputs, outputs]`.
A linear layer is a 1x1 convolution. `jax.vmap` may map over images, but not over kernels. These functions are available
only where `tiles.get_integer_dtype` returns a type.
"""

import jax
import numpy as np
from jaxtyping import Array
from numpy import float32

from hyperframes_jax.kernels.ffi import call_kernel, get_chunk_bounds, get_flat_array, get_options, get_shape
from hyperframes_jax.kernels.intrinsics import LANES, inlined, load_vector, pack_bfloat16_pairs, store_vector
from hyperframes_jax.kernels.tiles import (
    STRIP_ROWS,
    TILE_COLUMNS,
    TILE_ROWS,
    allocate_panels,
    allocate_scratch,
    multiply_bfloat16_tile,
    multiply_strip,
    pack_row_pair,
)

_BLOCK_PIXELS = 96
"""The number of pixels that are accumulated in one pass over a kernel's gradient."""
_OPTION_KERNEL_SIZE, _OPTION_DILATION, _OPTION_IS_INT8 = range(3)


def convolve_images(images: Array, kernel: Array, bias: Array, dilation: int) -> Array:
    """Convolve `images` with `kernel` and add `bias`. Zero padding preserves the height and width."""
    output_count = len(bias)
    matrix = kernel.reshape(-1, output_count)
    panel_shape = (-(-output_count // TILE_COLUMNS), -(-len(matrix) // 2), TILE_COLUMNS)
    panels = call_kernel(_pack_kernel_chunk, jax.ShapeDtypeStruct(panel_shape, np.int32), matrix)
    result_shape = jax.ShapeDtypeStruct((*images.shape[:-1], output_count), float32)
    options = [len(kernel), dilation, images.dtype == np.int8]
    return call_kernel(_convolve_chunk, result_shape, images, panels, bias, options=options)


def compute_kernel_gradients(
    images: Array, output_gradient: Array, kernel_size: int, dilation: int
) -> tuple[Array, Array]:
    """Return the gradients of the kernel and the bias of `convolve_images`, given the gradient of its output."""
    *batch_shape, _, _, input_count = images.shape
    output_count = output_gradient.shape[-1]
    row_count = kernel_size * kernel_size * input_count + 1
    result_shape = jax.ShapeDtypeStruct((*batch_shape, row_count, output_count), float32)
    options = [kernel_size, dilation, images.dtype == np.int8]
    per_image = call_kernel(_compute_gradient_chunk, result_shape, images, output_gradient, options=options)
    gradients = per_image.sum(range(len(batch_shape)))
    return gradients[:-1].reshape(kernel_size, kernel_size, input_count, output_count), gradients[-1]


def _pack_kernel_chunk(frame: int, chunk: int) -> None:
    """Pack the kernel matrix into bfloat16 panels. The call's arrays are the matrix and the panels."""
    row_count, column_count = get_shape(frame, 0)[-2:]
    matrix = get_flat_array(frame, 0, float32)
    panels = get_flat_array(frame, 1, np.int32).reshape(-1, get_shape(frame, 1)[-2], TILE_COLUMNS)
    for word in range(*get_chunk_bounds(chunk, panels.shape[1])):
        first_start = 2 * word * column_count
        second_start = first_start + column_count if 2 * word + 1 < row_count else -1
        pack_row_pair(matrix, first_start, second_start, column_count, panels, word)


@inlined
def _copy_patches(frame: int, images: np.ndarray, first_pixel: int, pixel_count: int, patches: np.ndarray) -> None:
    """Implement `_read_patches` for flat `images` of one dtype."""
    height, width, input_count = get_shape(frame, 0)[-3:]
    kernel_size = int(get_options(frame)[_OPTION_KERNEL_SIZE])
    dilation = int(get_options(frame)[_OPTION_DILATION])
    for tap in range(kernel_size * kernel_size):
        dy = (tap // kernel_size - kernel_size // 2) * dilation
        dx = (tap % kernel_size - kernel_size // 2) * dilation
        row = first_pixel // width % height
        column = first_pixel % width
        for pixel in range(pixel_count):
            is_inside = (row + dy >= 0) & (row + dy < height) & (column + dx >= 0) & (column + dx < width)
            source = (first_pixel + pixel + (dy * width + dx) * is_inside) * input_count
            for channel in range(0, input_count, LANES):
                values = load_vector(images, source + channel, (input_count - channel) * is_inside)
                target = pixel * patches.shape[1] + tap * input_count + channel
                store_vector(patches, target, input_count - channel, values)
            column += 1
            if column == width:
                row = (row + 1) % height
                column = 0


@inlined
def _read_patches(frame: int, first_pixel: int, pixel_count: int, patches: np.ndarray) -> None:
    """Write the receptive fields of `pixel_count` consecutive pixels to the rows of `patches` (im2col)."""
    if get_options(frame)[_OPTION_IS_INT8]:
        _copy_patches(frame, get_flat_array(frame, 0, np.int8), first_pixel, pixel_count, patches)
    else:
        _copy_patches(frame, get_flat_array(frame, 0, float32), first_pixel, pixel_count, patches)


def _convolve_chunk(frame: int, chunk: int) -> None:
    """Convolve a range of pixel strips. The call's arrays are the images, the panels, the bias and the output."""
    word_count = get_shape(frame, 1)[-2]
    panels = get_flat_array(frame, 1, np.int32).reshape(-1, word_count, TILE_COLUMNS)
    bias = get_flat_array(frame, 2, float32)
    output = get_flat_array(frame, 3, float32)
    output_count = len(bias)
    pixel_count = len(output) // output_count

    strip = np.zeros((STRIP_ROWS, word_count), np.int32)
    strip_bfloat16 = strip.view(np.uint16)
    sums = allocate_scratch(STRIP_ROWS, output_count)
    for strip_index in range(*get_chunk_bounds(chunk, -(-pixel_count // STRIP_ROWS))):
        first_pixel = strip_index * STRIP_ROWS
        row_count = min(STRIP_ROWS, pixel_count - first_pixel)
        _read_patches(frame, first_pixel, row_count, strip_bfloat16)
        multiply_strip(strip, row_count, panels, output_count, sums, False)
        for row in range(row_count):
            for channel in range(0, output_count, LANES):
                products = load_vector(sums, row * sums.shape[1] + channel, LANES)
                values = products + load_vector(bias, channel, output_count - channel)
                store_vector(output, (first_pixel + row) * output_count + channel, output_count - channel, values)


def _compute_gradient_chunk(frame: int, chunk: int) -> None:
    """Compute `patches.T @ output_gradient` for each image of a range.

    The call's arrays are the images, the output gradient and the result. The bias is treated as the kernel's last row,
    with a constant input of 1.
    """
    height, width, output_count = get_shape(frame, 1)[-3:]
    row_count = get_shape(frame, 2)[-2]
    output_gradient = get_flat_array(frame, 1, float32)
    result = get_flat_array(frame, 2, float32)
    for image in range(*get_chunk_bounds(chunk, len(result) // (row_count * output_count))):
        patches = allocate_scratch(_BLOCK_PIXELS, row_count + TILE_ROWS)
        patch_pairs = allocate_scratch(_BLOCK_PIXELS // 2, row_count + TILE_ROWS)
        panels = allocate_panels(_BLOCK_PIXELS // 2, output_count)
        sums = allocate_scratch(row_count + TILE_ROWS, output_count)
        patches[:, row_count - 1 :] = 1
        patch_pairs[:, row_count:] = 0
        stride = patch_pairs.shape[1]
        start = image * height * width
        stop = (image + 1) * height * width
        for first_pixel in range(start, stop, _BLOCK_PIXELS):
            pixel_count = min(_BLOCK_PIXELS, stop - first_pixel)
            pair_count = (pixel_count + 1) // 2
            _read_patches(frame, first_pixel, pixel_count, patches)
            # Pixels are the contracted axis, so both operands are packed as pairs of pixels.
            for pair in range(pair_count):
                first_start = (first_pixel + 2 * pair) * output_count
                has_second = 2 * pair + 1 < pixel_count
                second_start = first_start + output_count if has_second else -1
                pack_row_pair(output_gradient, first_start, second_start, output_count, panels, pair)
                for index in range(2 * pair * stride, 2 * pair * stride + row_count, LANES):
                    first_patch = load_vector(patches, index, LANES)
                    second_patch = load_vector(patches, index + stride, LANES * has_second)
                    packed = pack_bfloat16_pairs(first_patch, second_patch)
                    store_vector(patch_pairs, index - pair * stride, LANES, packed)
            for panel in range(len(panels)):
                for row in range(0, row_count, TILE_ROWS):
                    multiply_bfloat16_tile(
                        patch_pairs[0, row:],
                        1,
                        stride,
                        panels[panel],
                        pair_count,
                        output_count - panel * TILE_COLUMNS,
                        sums[row, panel * TILE_COLUMNS :],
                        sums.shape[1],
                        first_pixel > start,
                    )
        for row in range(row_count):
            for channel in range(0, output_count, LANES):
                values = load_vector(sums, row * sums.shape[1] + channel, LANES)
                store_vector(result, (image * row_count + row) * output_count + channel, output_count - channel, values)


FORWARD_KERNELS = (_pack_kernel_chunk, _convolve_chunk)
"""The kernels that must be registered before a cached inference program runs."""
