"""Serialization between processes: pickle, with tensors as raw buffers."""

import io
import mmap
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import IO, Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

_ALIGNMENT = 64
"""The byte alignment of torch's allocator. A matrix product's rounding can depend on it."""


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # torch's default reducer costs 0.1 ms per tensor, regardless of its size.
        if type(value) is Tensor:
            with suppress(TypeError, RuntimeError):  # the tensor has no NumPy equivalent
                array = value.numpy()
                order = sorted(range(value.dim()), key=value.stride, reverse=True)
                return _rebuild_tensor, (np.asarray(array.transpose(order), order="C"), order)
        return super().reducer_override(value)


def _rebuild_tensor(array: np.ndarray, order: list[int]) -> Tensor:
    """Rebuild a tensor and its memory format. `order` lists its axes, outermost in memory first."""
    tensor = torch.from_numpy(array.transpose([order.index(axis) for axis in range(array.ndim)]))
    return tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor


def serialize_value(
    value: Any, buffer_callback: Callable[[pickle.PickleBuffer], Any] | None = None
) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5, buffer_callback=buffer_callback).dump(value)
    return stream.getvalue()


def dump_value(value: Any, file: IO[bytes]) -> None:
    """Pickle `value` into `file`, without a copy of its tensors in memory."""
    _Pickler(file, protocol=5).dump(value)


def clone_value(value: Any) -> Any:
    """Copy `value` as a transfer to a worker would, but share its classes and functions."""
    shared: list[Any] = []

    class Writer(_Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, type | FunctionType):
                return None
            shared.append(item)
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return shared[index]

    stream = io.BytesIO()
    Writer(stream, protocol=5).dump(value)
    stream.seek(0)
    return Reader(stream).load()


def save_value(value: Any, path: Path) -> None:
    """Write `value` to `path`: aligned buffers, the pickle with their spans, then its offset."""
    buffers: list[pickle.PickleBuffer] = []
    payload = serialize_value(value, buffers.append)
    spans = []
    with path.open("wb") as file:
        for buffer in buffers:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            spans.append((file.tell(), file.write(buffer.raw())))
        file.writelines([pickle.dumps((payload, spans)), file.tell().to_bytes(8)])


def load_value(path: Path) -> Any:
    """Load `path` with its arrays memory-mapped copy-on-write, so that workers share them."""
    with path.open("rb") as file:
        memory = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    payload, spans = pickle.loads(memory[int.from_bytes(memory[-8:]) :])
    return pickle.loads(payload, buffers=[memory[start : start + size] for start, size in spans])
