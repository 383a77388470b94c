"""Encodes arrays as signed fixed-point digits, which a secure sum adds exactly."""

import math
from collections.abc import Hashable, Mapping

import numpy as np

from seasonfl.utils.errors import RunFailed

Arrays = Mapping[Hashable, np.ndarray]
Layout = dict[Hashable, tuple[str, tuple[int, ...]]]
"""The dtype and the shape of each array, in the order of the vector."""

_INTEGER_FORMAT = (45, 0)
_FLOAT_FORMATS = {"float16": (16, 24), "float32": (38, 48), "float64": (112, 112)}
"""By dtype, the number of bits before and after the binary point."""


def get_layout(arrays: Arrays) -> Layout:
    return {name: (array.dtype.name, array.shape) for name, array in arrays.items()}


def count_digits(layout: Layout, digit_bits: int) -> int:
    return sum(
        math.prod(shape) * len(_list_digit_units(dtype, digit_bits))
        for dtype, shape in layout.values()
    )


def encode_arrays(arrays: Arrays, layout: Layout, digit_bits: int) -> np.ndarray:
    """Encode `arrays` as integers within ±2**(digit_bits - 1). A missing array counts as zeros."""
    digits = []
    for name, (dtype, shape) in layout.items():
        remainder = np.array(arrays.get(name, np.zeros(shape)), np.float64).ravel()
        limit = 2.0 ** _FLOAT_FORMATS.get(dtype, _INTEGER_FORMAT)[0]
        if not (np.abs(remainder) < limit).all():
            raise RunFailed(f"a secure sum holds values below {limit:.0e}, and {name} exceeds that")
        for unit in _list_digit_units(dtype, digit_bits):
            digits.append(np.rint(remainder / unit).astype(np.int32))
            remainder -= digits[-1] * unit  # exact, since `unit` is a power of two
    return np.concatenate(digits)


def decode_sum(vector: np.ndarray, layout: Layout, digit_bits: int) -> dict[Hashable, np.ndarray]:
    """Decode a sum of encoded vectors."""
    start = 0
    sums = {}
    for name, (dtype, shape) in layout.items():
        total = np.zeros(math.prod(shape))
        for unit in _list_digit_units(dtype, digit_bits):
            total += vector[start : start + total.size] * unit
            start += total.size
        sums[name] = total.astype(dtype).reshape(shape)
    return sums


def _list_digit_units(dtype: str, digit_bits: int) -> list[float]:
    """List the value of a unit in each digit, from the most significant."""
    integer_bits, fraction_bits = _FLOAT_FORMATS.get(dtype, _INTEGER_FORMAT)
    exponents = range(-fraction_bits, integer_bits + 1, digit_bits)
    return [2.0**exponent for exponent in reversed(exponents)]
