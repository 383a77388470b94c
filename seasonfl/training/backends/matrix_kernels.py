"""Products, transposes and sums of small matrices, for Numba kernels.

At these sizes BLAS spends much of its time packing operands. These kernels keep a tile of the
result in vector registers, which Numba does not do by itself, so the innermost loops are LLVM IR.
There are no bounds checks. Numba's disk cache does not track this file as a dependency of its
callers, so delete the adjacent `__pycache__` after editing it.
"""

import operator
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features

intrinsic: Any = extending.intrinsic
"""The decorated function receives a typing context before the caller's arguments."""

_CPU_FEATURES = os.environ.get("NUMBA_CPU_FEATURES", get_host_cpu_features())
TILE_ROWS, TILE_COLUMNS = (8, 32) if "+avx512f" in _CPU_FEATURES else (4, 16)
"""The shape of a tile, which occupies half of the vector registers."""
TILE_SIZE = TILE_ROWS * TILE_COLUMNS
_ROW_TYPE = ir.VectorType(ir.FloatType(), TILE_COLUMNS)
_TILE_TYPE = ir.ArrayType(_ROW_TYPE, TILE_ROWS)
_BLOCK_SIZE = TILE_COLUMNS // 2
_INTERLEAVE_MASK = [lane for i in range(_BLOCK_SIZE) for lane in (i, _BLOCK_SIZE + i)]
SEGMENT_SIZE = 5 * TILE_COLUMNS
"""The number of floats that `add_scaled_segments` keeps in registers."""
_CACHE_LINE_SIZE = 16
"""The number of floats in a cache line."""


@njit
def round_up_to_tile(size: int) -> int:
    """Round `size` up to a multiple of `TILE_COLUMNS`."""
    return -(-size // TILE_COLUMNS) * TILE_COLUMNS


def allocate_aligned_zeros(size: int) -> np.ndarray:
    """Allocate `size` float32 zeros that are aligned to a cache line."""
    buffer = np.zeros(size + _CACHE_LINE_SIZE, np.float32)
    start = -buffer.ctypes.data // buffer.itemsize % _CACHE_LINE_SIZE
    return buffer[start : start + size]


@njit
def transpose_matrix(a: np.ndarray, result: np.ndarray) -> None:
    """Set `result` to `a.T`. Both dimensions must be multiples of `TILE_COLUMNS`."""
    for row in range(0, a.shape[0], _BLOCK_SIZE):
        for column in range(0, a.shape[1], _BLOCK_SIZE):
            _transpose_block(a, result, row, column)


class _IRArray:
    """A Numba array in the IR that `builder` generates."""

    def __init__(self, context: Any, builder: Any, array_type: Any, value: Any) -> None:
        self.context = context
        self.builder = builder
        self.array_type = array_type
        self.array = context.make_array(array_type)(context, builder, value)
        self.shape = cgutils.unpack_tuple(builder, self.array.shape)

    def get_pointer(self, *indices: Any, pointee_type: Any = None) -> Any:
        start = cgutils.get_item_pointer(
            self.context, self.builder, self.array_type, self.array, indices
        )
        return self.builder.bitcast(start, pointee_type.as_pointer()) if pointee_type else start


def _emit_broadcast(builder: Any, value: Any) -> Any:
    vector_type = ir.VectorType(value.type, TILE_COLUMNS)
    lane_type = ir.IntType(32)
    first = builder.insert_element(vector_type(ir.Undefined), value, lane_type(0))
    return builder.shuffle_vector(first, first, ir.VectorType(lane_type, TILE_COLUMNS)(None))


def _emit_multiply_add(builder: Any, total: Any, scale: Any, vector: Any) -> None:
    product = builder.fmul(_emit_broadcast(builder, scale), vector, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def _create_int_vector(values: Sequence[int]) -> Any:
    return ir.VectorType(ir.IntType(32), len(values))(list(values))


def _emit_bfloat16_load(builder: Any, address: Any) -> Any:
    """Load bfloat16 values from `address` as float32, even indices first and then odd ones."""
    pairs = builder.load(
        builder.bitcast(address, _create_int_vector([0] * _BLOCK_SIZE).type.as_pointer()), align=2
    )
    even = builder.shl(pairs, _create_int_vector([16] * _BLOCK_SIZE))
    odd = builder.and_(pairs, _create_int_vector([-(2**16)] * _BLOCK_SIZE))
    combined = builder.shuffle_vector(even, odd, _create_int_vector(range(TILE_COLUMNS)))
    return builder.bitcast(combined, ir.VectorType(ir.FloatType(), TILE_COLUMNS))


@intrinsic
def add_scaled_segments(
    _: Any,
    result: Any,
    result_offset: Any,
    source: Any,
    source_offset: Any,
    starts: Any,
    scales: Any,
    count: Any,
) -> Any:
    """Add `count` scaled segments of `source` to the segment of `result` at `result_offset`.

    Segment i starts at `source_offset + starts[i]` and is multiplied by `scales[i]`.
    `source` holds float32 values or bfloat16 bit patterns.
    """

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        result, source, starts, scales = (
            _IRArray(context, builder, signature.args[i], values[i]) for i in (0, 2, 4, 5)
        )
        result_offset, source_offset, count = (values[i] for i in (1, 3, 6))
        vector_type = ir.VectorType(ir.FloatType(), TILE_COLUMNS)
        offsets = range(0, SEGMENT_SIZE, TILE_COLUMNS)
        is_bfloat16 = signature.args[2].dtype.bitwidth == 16
        sums = [cgutils.alloca_once_value(builder, vector_type(None)) for _ in offsets]
        with cgutils.for_range(builder, count) as loop:
            start = builder.add(source_offset, builder.load(starts.get_pointer(loop.index)))
            scale = builder.load(scales.get_pointer(loop.index))
            for offset, total in zip(offsets, sums, strict=True):
                address = source.get_pointer(
                    builder.add(start, result_offset.type(offset)), pointee_type=vector_type
                )
                segment = (
                    _emit_bfloat16_load(builder, address)
                    if is_bfloat16
                    else builder.load(address, align=4)
                )
                _emit_multiply_add(builder, total, scale, segment)
        for offset, total in zip(offsets, sums, strict=True):
            target = result.get_pointer(
                builder.add(result_offset, result_offset.type(offset)), pointee_type=vector_type
            )
            increment = builder.load(total)
            if is_bfloat16:
                increment = builder.shuffle_vector(
                    increment, increment, _create_int_vector(_INTERLEAVE_MASK)
                )
            builder.store(builder.fadd(builder.load(target, align=4), increment), target, align=4)

    index_type = types.intp
    argument_types = (result, index_type, source, index_type, starts, scales, index_type)
    return types.void(*argument_types), generate_code


class _Tile(types.Type):
    """The Numba type of a float32 tile in registers. It supports +, -, * and / by a scalar."""


_TILE = _Tile("Tile")


@extending.register_model(_Tile)
class _TileModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, tile_type: _Tile) -> None:
        super().__init__(manager, tile_type, _TILE_TYPE)


def _create_elementwise_generator(emit_row: Callable[..., Any]) -> Callable[..., Any]:
    """Create a code generator that applies `emit_row` to the rows of tile or scalar operands."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = [
            cgutils.unpack_tuple(builder, value, TILE_ROWS)
            if value_type == _TILE
            else TILE_ROWS
            * [_emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))]
            for value, value_type in zip(values, signature.args, strict=True)
        ]
        rows = [emit_row(builder, *row) for row in zip(*operands, strict=True)]
        return cgutils.pack_array(builder, rows)

    return generate_code


def _register_operator(function: Callable[..., Any], instruction: str) -> None:
    generate_code = _create_elementwise_generator(
        lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])
    )
    extending.type_callable(function)(lambda _: lambda a, b: _TILE if _TILE in (a, b) else None)
    for operand_types in ((_Tile, _Tile), (_Tile, types.Number), (types.Number, _Tile)):
        extending.lower_builtin(function, *operand_types)(generate_code)


_register_operator(operator.add, "fadd")
_register_operator(operator.sub, "fsub")
_register_operator(operator.mul, "fmul")
_register_operator(operator.truediv, "fdiv")


@intrinsic
def compute_square_root(_: Any, tile: Any) -> Any:
    def emit_row(builder: Any, row: Any) -> Any:
        function_type = ir.FunctionType(_ROW_TYPE, [_ROW_TYPE])
        name = f"llvm.sqrt.v{TILE_COLUMNS}f32"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, name), [row]
        )

    return _TILE(tile), _create_elementwise_generator(emit_row)


@intrinsic
def mask_nonpositive(_: Any, tile: Any, condition: Any) -> Any:
    """Return `tile` with zeros where `condition` <= 0."""

    def emit_row(builder: Any, row: Any, condition_row: Any) -> Any:
        zeros = _ROW_TYPE(None)
        return builder.select(builder.fcmp_ordered("<=", condition_row, zeros), zeros, row)

    return _TILE(tile, condition), _create_elementwise_generator(emit_row)


def _emit_row_pointers(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    """Return a tile's row addresses, given the leading arguments `array`, `start` and `stride`."""
    data = _IRArray(context, builder, signature.args[0], values[0]).array.data
    start, stride = values[1:3]
    indices = [builder.add(start, builder.mul(stride, stride.type(i))) for i in range(TILE_ROWS)]
    return [builder.bitcast(builder.gep(data, [i]), _ROW_TYPE.as_pointer()) for i in indices]


@intrinsic
def load_tile(_: Any, array: Any, start: Any, stride: Any) -> Any:
    """Load the tile whose row i is at the flat index `start + i * stride` of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointers = _emit_row_pointers(context, builder, signature, values)
        return cgutils.pack_array(builder, [builder.load(row, align=4) for row in pointers])

    return _TILE(array, types.intp, types.intp), generate_code


@intrinsic
def store_tile(_: Any, array: Any, start: Any, stride: Any, tile: Any) -> Any:
    """Store row i of `tile` at the flat index `start + i * stride` of `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for i, row in enumerate(_emit_row_pointers(context, builder, signature, values)):
            builder.store(builder.extract_value(values[3], i), row, align=4)

    return types.void(array, types.intp, types.intp, tile), generate_code


@intrinsic
def broadcast_column(_: Any, vector: Any, start: Any) -> Any:
    """Return the tile whose row i is filled with `vector[start + i]`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = _IRArray(context, builder, signature.args[0], values[0])
        indices = [builder.add(values[1], values[1].type(i)) for i in range(TILE_ROWS)]
        rows = [_emit_broadcast(builder, builder.load(vector.get_pointer(i))) for i in indices]
        return cgutils.pack_array(builder, rows)

    return _TILE(vector, types.intp), generate_code


@intrinsic
def multiply_tile(_: Any, a: Any, b: Any, depth: Any, row: Any, column: Any) -> Any:
    """Return the tile at (`row`, `column`) of `a[:, :depth] @ b[:depth]`."""

    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        a, b = (_IRArray(context, builder, signature.args[i], values[i]) for i in range(2))
        depth, row, column = values[2:]
        sums = [cgutils.alloca_once_value(builder, _ROW_TYPE(None)) for _ in range(TILE_ROWS)]
        with cgutils.for_range(builder, depth) as loop:
            b_row = builder.load(b.get_pointer(loop.index, column, pointee_type=_ROW_TYPE), align=4)
            for i, total in enumerate(sums):
                scale = builder.load(a.get_pointer(builder.add(row, row.type(i)), loop.index))
                _emit_multiply_add(builder, total, scale, b_row)
        return cgutils.pack_array(builder, [builder.load(total) for total in sums])

    return _TILE(a, b, types.intp, types.intp, types.intp), generate_code


@intrinsic
def _transpose_block(_: Any, a: Any, result: Any, row: Any, column: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
        a, result = (_IRArray(context, builder, signature.args[i], values[i]) for i in range(2))
        row, column = values[2:]
        vector_type = ir.VectorType(ir.FloatType(), _BLOCK_SIZE)
        half = _BLOCK_SIZE // 2
        vectors = [
            builder.load(
                a.get_pointer(builder.add(row, row.type(i)), column, pointee_type=vector_type),
                align=4,
            )
            for i in range(_BLOCK_SIZE)
        ]
        # Interleaving the upper and lower rows log2(_BLOCK_SIZE) times transposes the block.
        for _ in range(half.bit_length()):
            vectors = [
                builder.shuffle_vector(vectors[i], vectors[half + i], _create_int_vector(lanes))
                for i in range(half)
                for lanes in (_INTERLEAVE_MASK[:_BLOCK_SIZE], _INTERLEAVE_MASK[_BLOCK_SIZE:])
            ]
        for i, row_vector in enumerate(vectors):
            builder.store(
                row_vector,
                result.get_pointer(builder.add(column, row.type(i)), row, pointee_type=vector_type),
                align=4,
            )

    return types.void(a, result, types.intp, types.intp), generate_code
