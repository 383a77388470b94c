"""Winograd's convolution (Lavin and Gray, 2016) for 3x3 and 5x5 kernels, and its gradients.

It takes a quarter to an eighth of the direct multiplications. Tiles are transformed and multiplied
in blocks that stay in the cache. Images have the shape (batch, height, width, channels).
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from seasonfl.training.backends.layer_kernels import (
    compile_transform,
    list_offsets,
    multiply_batches,
)
from seasonfl.training.backends.matrix_kernels import TILE_COLUMNS

_OUTPUT_TILE_SIZES = {3: [4], 5: [4, 5]}
"""By kernel size. Larger tiles save more multiplications, and have larger rounding errors."""
_BLOCK_TILE_COUNT = 36
_MAX_MULTIPLY_RATIO = 1 / 3
"""The fraction of the direct multiplications above which the transforms cancel the gain."""
_CACHE_LINE_SIZE = 16


class Tiling(NamedTuple):
    kernel_size: int
    output_tile_size: int
    padding: int
    output_shape: tuple[int, ...]
    blocks: list[tuple[np.ndarray, np.ndarray]]
    """The positions of the input tiles and of the output tiles in each block."""


@lru_cache(maxsize=256)
def plan_tiling(
    weight_shape: tuple[int, ...], padding: int, output_shape: tuple[int, ...]
) -> Tiling | None:
    """Tile `output_shape`, (batch, height, width). Return None if that would not be faster."""
    filter_count, channel_count, kernel_size, _ = weight_shape
    _, height, width = output_shape
    products = {
        size: math.ceil(height / size) * math.ceil(width / size) * (size + kernel_size - 1) ** 2
        for size in _OUTPUT_TILE_SIZES.get(kernel_size, [])
    }
    padded_size = math.prod(
        count + -count % TILE_COLUMNS for count in (filter_count, channel_count)
    )
    max_products = _MAX_MULTIPLY_RATIO * height * width * math.prod(weight_shape) / padded_size
    # Few pixels do not amortize the weight transform, which is slower once it exceeds the cache.
    has_few_pixels = math.prod(output_shape) < max(256, 2.5 * math.sqrt(padded_size))
    if has_few_pixels or min(products.values(), default=math.inf) > max_products:
        return None
    size = min(products, key=products.__getitem__)
    positions = _list_positions(*output_shape, size)
    blocks = np.split(positions, range(_BLOCK_TILE_COUNT, len(positions), _BLOCK_TILE_COUNT))
    pairs = [(block - [0, padding, padding], block) for block in blocks]
    return Tiling(kernel_size, size, padding, output_shape, pairs)


@np.errstate(all="ignore")  # the trainer reports divergence
def convolve(
    tiling: Tiling, x: np.ndarray, weight: np.ndarray, bias: np.ndarray, output: np.ndarray
) -> None:
    """Compute `output`. `weight` has the shape (channels, height, width, filters)."""
    channel_count, _, _, filter_count = weight.shape
    weights = _Tiles(tiling, channel_count, filter_count)
    inputs = _Tiles(tiling, _BLOCK_TILE_COUNT, channel_count)
    products = _Tiles(tiling, _BLOCK_TILE_COUNT, filter_count)
    weights.load("weight", weight, weights.positions)
    for input_positions, output_positions in tiling.blocks:
        inputs.load("input", x, input_positions)
        inputs.multiply(weights, products)
        products.matrices[0] += bias  # this element is a term of every output
        products.store("output", output, output_positions)


@np.errstate(all="ignore")
def compute_gradients(
    tiling: Tiling, x: np.ndarray, weight: np.ndarray, d_output: np.ndarray, d_x: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the gradients of `weight` and the bias, and add the gradient of `x` to `d_x`.

    `weight` has the shape (filters, height, width, channels).
    """
    filter_count, _, _, channel_count = weight.shape
    weights, d_weights = (_Tiles(tiling, filter_count, channel_count) for _ in range(2))
    inputs = _Tiles(tiling, _BLOCK_TILE_COUNT, channel_count)
    d_products = _Tiles(tiling, _BLOCK_TILE_COUNT, filter_count)
    d_weight = np.empty_like(weight)
    d_bias = np.zeros(filter_count, np.float32)
    weights.load("weight", weight, weights.positions)
    for i, (input_positions, output_positions) in enumerate(tiling.blocks):
        inputs.load("input", x, input_positions)
        d_products.load("d_output", d_output, output_positions)
        d_products.multiply_transposed(inputs, d_weights, accumulates=i > 0)
        d_bias += d_products.matrices[0, : len(output_positions)].sum(0)
        if d_x is not None:
            d_products.multiply(weights, inputs)
            inputs.store("d_input", d_x, input_positions)
    d_weights.store("d_weight", d_weight, d_weights.positions)
    return d_weight, d_bias


class _Tiles:
    """Transformed tiles, as one (tiles, channels) matrix for each element of a tile."""

    def __init__(self, tiling: Tiling, tile_count: int, channel_count: int) -> None:
        size = tiling.output_tile_size + tiling.kernel_size - 1
        length = tile_count * channel_count
        self._sizes = tiling.kernel_size, tiling.output_tile_size
        # The padding maps the matrices to different cache sets.
        self._values = torch.empty(size * size, length + _CACHE_LINE_SIZE).numpy()
        self.matrices = self._values[:, :length].reshape(-1, tile_count, channel_count)
        self._tiles = self.matrices.reshape(size, size, tile_count, -1).transpose(2, 0, 1, 3)
        self.positions = _list_positions(tile_count, 1, 1, 1)
        self._rows = list_offsets((tile_count, channel_count))
        self._columns = list_offsets((channel_count, 1))
        self._loaded_count = 0

    def load(self, transform: str, images: np.ndarray, positions: np.ndarray) -> None:
        compile_transform(transform, *self._sizes)(images, positions, self._tiles, self.positions)
        self._loaded_count = len(positions)

    def store(self, transform: str, images: np.ndarray, positions: np.ndarray) -> None:
        compile_transform(transform, *self._sizes)(self._tiles, self.positions, images, positions)

    def multiply(self, other: "_Tiles", result: "_Tiles") -> None:
        target = result.matrices[:, : self._loaded_count]
        multiply_batches(self._values, self._rows, self._columns, other.matrices, target, False)

    def multiply_transposed(self, other: "_Tiles", result: "_Tiles", accumulates: bool) -> None:
        offsets = self._columns, self._rows[: self._loaded_count]
        multiply_batches(self._values, *offsets, other.matrices, result.matrices, accumulates)


@lru_cache(maxsize=64)
def _list_positions(batch_size: int, height: int, width: int, step: int) -> np.ndarray:
    return np.ascontiguousarray(np.mgrid[:batch_size, :height:step, :width:step].reshape(3, -1).T)
