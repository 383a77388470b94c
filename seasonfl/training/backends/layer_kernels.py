"""Vectorized float32 kernels for convolutional and linear layers.

Images have the shape (batch, height, width, channels). The last axis of a vectorized operand must
be contiguous, and its length a multiple of `TILE_COLUMNS`. There are no bounds checks.
The inner loops are LLVM IR, because Numba does not keep a tile of results in registers.
"""

from collections.abc import Callable, Iterable
from functools import cache, lru_cache, partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from seasonfl.training.backends.jit import compile_kernel
from seasonfl.training.backends.matrix_kernels import TILE_COLUMNS

_INTERPOLATION_POINTS = {
    6: (1, -1, 0, 2, -0.5),
    8: (1, -1, 0, 2, -2, 0.5, -0.5),
    9: (1, -1, 0.25, -0.25, 0.625, -0.625, 2.5, -2.5),
}
"""By the size of a Winograd input tile, finite points that keep the rounding error small."""
_BLOCK_VALUE_COUNT = 2**15
"""The size of the block of a right operand that stays in the cache for all rows of a product."""
_ROW_BLOCK_SIZE = 48
_CHANNEL_BLOCK_SIZE = 64
_LANE_COUNT = TILE_COLUMNS // 2
_INDEX = ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), _LANE_COUNT)
_BROADCAST_MASK = ir.VectorType(ir.IntType(32), _LANE_COUNT)(None)
_PIXEL = ir.ArrayType(_VECTOR, _CHANNEL_BLOCK_SIZE // _LANE_COUNT + 2)
"""A block of channels, padded so that the pixels of a tile map to different cache sets."""
_OFFSETS = types.intp[::1]
_IMAGES = types.float32[:, :, :, :]
_MATRICES = types.float32[:, :, :]


class _VectorArray:
    """A Numba array whose last axis is contiguous, in the IR that `builder` generates."""

    def __init__(self, builder: Any, array: Any) -> None:
        self._builder = builder
        self._data = array.data
        self._strides = cgutils.unpack_tuple(builder, array.strides)
        self.shape = cgutils.unpack_tuple(builder, array.shape)

    def get_pointer(self, *indices: Any) -> Any:
        builder = self._builder
        pointer = builder.bitcast(self._data, cgutils.voidptr_t)
        for index, stride in zip(indices[:-1], self._strides[:-1], strict=True):
            pointer = builder.gep(pointer, [builder.mul(index, stride)])
        return builder.gep(builder.bitcast(pointer, self._data.type), indices[-1:])

    def get_vector_pointer(self, *indices: Any) -> Any:
        return self._builder.bitcast(self.get_pointer(*indices), _VECTOR.as_pointer())


def _define_intrinsic(emit: Callable[..., None]) -> Any:
    """Wrap `emit(builder, *arguments)` as a function that Numba kernels can call."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arguments = list(cgutils.unpack_tuple(builder, values[0]))
        for i, numba_type in enumerate(signature.args[0]):
            if isinstance(numba_type, types.Array):
                array = context.make_array(numba_type)(context, builder, arguments[i])
                arguments[i] = _VectorArray(builder, array)
            elif isinstance(numba_type, types.StringLiteral):
                arguments[i] = numba_type.literal_value
        emit(builder, *arguments)

    def infer_types(_: Any, *argument_types: Any) -> Any:
        return types.void(types.StarArgTuple.from_types(argument_types)), generate_code

    return extending.intrinsic(prefer_literal=True)(infer_types)


def _compile_for(*argument_types: Any) -> Callable[[Callable], Any]:
    """Create a decorator that compiles a single version of a kernel for all array layouts."""

    def compile_function(function: Callable) -> Any:
        kernel = compile_kernel(function)
        kernel.compile(argument_types)
        kernel.disable_compile()
        return kernel

    return compile_function


def _emit_multiply_add(builder: Any, total: Any, scale: Any, vector: Any) -> Any:
    return builder.fadd(total, builder.fmul(scale, vector, flags=["contract"]), flags=["contract"])


def _emit_prefetch(builder: Any, pointer: Any) -> None:
    """Prefetch the values that are two tiles to the right of `pointer`."""
    address = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [_INDEX(8 * TILE_COLUMNS)])
    arguments = [address, *map(cgutils.int32_t, (0, 3, 1))]  # a data read, into all cache levels
    function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    prefetch = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
    builder.call(prefetch, arguments)


def _emit_loads(builder: Any, pointers: Iterable) -> list:
    return [builder.load(pointer, align=4) for pointer in pointers]


def _emit_product_tile(row_count: int, builder: Any, *arguments: Any) -> None:
    a, row_offsets, inner_offsets, b, result, n, first_row, column, start, stop, adds = arguments
    # A tile that extends past the last row computes that row again.
    last_row = builder.sub(result.shape[1], _INDEX(1))
    rows = [builder.add(first_row, _INDEX(i)) for i in range(row_count)]
    rows = [builder.select(builder.icmp_signed("<", row, last_row), row, last_row) for row in rows]
    a_rows = [a.get_pointer(n, builder.load(row_offsets.get_pointer(row))) for row in rows]
    columns = [column, builder.add(column, _INDEX(_LANE_COUNT))]
    targets = [result.get_vector_pointer(n, row, j) for row in rows for j in columns]
    sums = [cgutils.alloca_once_value(builder, _VECTOR(None)) for _ in targets]
    for target in targets[::2]:
        _emit_prefetch(builder, target)
    with cgutils.for_range(builder, stop, start) as loop:
        _emit_prefetch(builder, b.get_pointer(n, loop.index, column))
        offset = builder.load(inner_offsets.get_pointer(loop.index))
        vectors = _emit_loads(builder, (b.get_vector_pointer(n, loop.index, j) for j in columns))
        for i, a_row in enumerate(a_rows):
            value = builder.load(builder.gep(a_row, [offset]))
            scale = builder.insert_element(_VECTOR(None), value, _INDEX(0))
            scale = builder.shuffle_vector(scale, scale, _BROADCAST_MASK)
            for total, vector in zip(sums[2 * i : 2 * i + 2], vectors, strict=True):
                new_total = _emit_multiply_add(builder, builder.load(total), scale, vector)
                builder.store(new_total, total)
    with builder.if_then(adds):
        for total, previous in zip(sums, _emit_loads(builder, targets), strict=True):
            builder.store(builder.fadd(builder.load(total), previous), total)
    for total, target in zip(sums, targets, strict=True):
        builder.store(builder.load(total), target, align=4)


_multiply_4_rows = _define_intrinsic(partial(_emit_product_tile, 4))
_multiply_6_rows = _define_intrinsic(partial(_emit_product_tile, 6))


@_compile_for(types.float32[:, :], _OFFSETS, _OFFSETS, _MATRICES, _MATRICES, types.boolean)
def multiply_batches(
    a: np.ndarray,
    rows: np.ndarray,
    inner: np.ndarray,
    b: np.ndarray,
    result: np.ndarray,
    accumulates: bool,
) -> None:
    """Set `result[n]` to `a[n, rows[:, None] + inner] @ b[n]`, or add to it if `accumulates`.

    The offsets `rows` and `inner` can describe a transposed matrix or the patches of an image.
    """
    batch_size, row_count, column_count = result.shape
    block_size = max(128, _BLOCK_VALUE_COUNT // column_count)
    for n in range(batch_size):
        for start in range(0, len(inner), block_size):
            stop = min(start + block_size, len(inner))
            adds = accumulates or start > 0
            for first_row in range(0, row_count, _ROW_BLOCK_SIZE):
                end_row = min(first_row + _ROW_BLOCK_SIZE, row_count)
                for j in range(0, column_count, TILE_COLUMNS):
                    i = first_row
                    while i < end_row:
                        if end_row - i <= 4 or end_row - i == 8:
                            _multiply_4_rows(a, rows, inner, b, result, n, i, j, start, stop, adds)
                            i += 4
                        else:
                            _multiply_6_rows(a, rows, inner, b, result, n, i, j, start, stop, adds)
                            i += 6


@lru_cache(maxsize=256)
def list_offsets(*axes: tuple[int, int]) -> np.ndarray:
    """List the element offsets of a strided array, whose `axes` are (length, stride) pairs."""
    return np.ravel(sum(np.ix_(*(np.arange(length) * stride for length, stride in axes))))


def _create_transform_matrix(name: str, kernel_size: int, output_tile_size: int) -> np.ndarray:
    """Derive a matrix of Winograd's algorithm from polynomial interpolation (Toom-Cook).

    `name` is input, weight or output. The prefix d_ selects the transpose, which maps gradients.
    The last point is infinity. The first point is 1, so its product contributes to all outputs.
    """
    points = np.array(_INTERPOLATION_POINTS[output_tile_size + kernel_size - 1])
    basis = [np.poly(np.delete(points, i)) for i in range(len(points))]
    scales = np.array([*map(np.polyval, basis, points), 1])
    output, weight = (
        np.vstack([np.vander(points, size, increasing=True), np.eye(size)[-1]])
        for size in (output_tile_size, kernel_size)
    )
    matrix = {
        "input": np.array([*(np.append(row[::-1], 0) for row in basis), np.poly(points)[::-1]]),
        "weight": weight / scales[:, None],
        "output": output.T,
    }[name.removeprefix("d_")]
    return matrix.T if name.startswith("d_") else matrix


def _emit_linear_combination(builder: Any, coefficients: np.ndarray, vectors: list) -> Any:
    """Sum even and odd terms separately, which lets LLVM share both between the points p and -p."""
    parts = []
    for parity in (0, 1):
        pairs = zip(coefficients.tolist()[parity::2], vectors[parity::2], strict=True)
        terms = sorted((term for term in pairs if term[0]), key=lambda term: abs(term[0]) != 1)
        sign = -1 if terms and terms[0][0] < 0 else 1
        total = _VECTOR([-0.0] * _LANE_COUNT)  # LLVM removes an addition of -0
        for coefficient, vector in terms:
            scale = _VECTOR([sign * coefficient] * _LANE_COUNT)
            total = _emit_multiply_add(builder, total, scale, vector)
        parts.append(builder.fneg(total) if sign < 0 else total)
    return builder.fadd(*parts, flags=["contract"])


@_define_intrinsic
def _transform_tile(builder: Any, name: str, *arguments: Any) -> None:
    source, source_positions, target, target_positions, tile, channel, vector_count = arguments
    matrix_name, *sizes = name.rsplit("_", 2)
    matrix = _create_transform_matrix(matrix_name, *map(int, sizes))
    target_indices, source_indices = ([_INDEX(i) for i in range(size)] for size in matrix.shape)
    scratch_type = ir.ArrayType(ir.ArrayType(_PIXEL, len(source_indices)), len(target_indices))
    scratch = cgutils.alloca_once(builder, scratch_type)
    zeros = cgutils.global_constant(builder, "zeros", _PIXEL(None))
    discarded = cgutils.alloca_once(builder, _PIXEL)

    def get_pixel(images: Any, positions: Any, i: Any, j: Any, outside: Any) -> Any:
        image, y, x = (builder.load(positions.get_pointer(tile, _INDEX(k))) for k in range(3))
        pixel = builder.add(y, i), builder.add(x, j)
        in_bounds = map(partial(builder.icmp_unsigned, "<"), pixel, images.shape[1:3])
        pointer = images.get_vector_pointer(image, *pixel, channel)
        fallback = cgutils.gep(builder, outside, 0, 0)
        return builder.select(builder.and_(*in_bounds), pointer, fallback)

    def emit_product(sources: list, targets: list, accumulates: bool) -> None:
        with cgutils.for_range(builder, vector_count) as loop:
            vectors = _emit_loads(builder, (builder.gep(start, [loop.index]) for start in sources))
            pointers = [builder.gep(start, [loop.index]) for start in targets]
            values = [_emit_linear_combination(builder, row, vectors) for row in matrix]
            if accumulates:
                values = list(map(builder.fadd, values, _emit_loads(builder, pointers)))
            for value, pointer in zip(values, pointers, strict=True):
                builder.store(value, pointer, align=4)

    with cgutils.for_range(builder, _INDEX(len(source_indices))) as column:
        j = column.index
        sources = [get_pixel(source, source_positions, i, j, zeros) for i in source_indices]
        targets = [cgutils.gep(builder, scratch, 0, i, j, 0) for i in target_indices]
        emit_product(sources, targets, accumulates=False)
    with cgutils.for_range(builder, _INDEX(len(target_indices))) as row:
        i = row.index
        sources = [cgutils.gep(builder, scratch, 0, i, j, 0) for j in source_indices]
        targets = [get_pixel(target, target_positions, i, j, discarded) for j in target_indices]
        emit_product(sources, targets, accumulates=matrix_name == "d_input")  # input tiles overlap


@cache
def compile_transform(matrix_name: str, kernel_size: int, output_tile_size: int) -> Callable:
    """Compile the kernel that maps each tile `X` of a source to `M @ X @ M.T` in a target.

    A position is the image, row and column of a tile's first pixel. Pixels outside the source are
    zero, and pixels outside the target are discarded.
    """
    name = f"{matrix_name}_{kernel_size}_{output_tile_size}"

    def transform_tiles(
        source: np.ndarray,
        source_positions: np.ndarray,
        target: np.ndarray,
        target_positions: np.ndarray,
    ) -> None:
        for tile in range(min(len(source_positions), len(target_positions))):
            for channel in range(0, target.shape[3], _CHANNEL_BLOCK_SIZE):
                count = min(_CHANNEL_BLOCK_SIZE, target.shape[3] - channel) // _LANE_COUNT
                _transform_tile(
                    name, source, source_positions, target, target_positions, tile, channel, count
                )

    transform_tiles.__qualname__ = f"transform_{name}"  # the name of Numba's cache files
    return _compile_for(*[_IMAGES, types.intp[:, ::1]] * 2)(transform_tiles)
