"""The inputs of an exported model: their names and types, and how they make a row of features."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from seasonfl.data.dataset import format_list
from seasonfl.data.feature_names import list_feature_names
from seasonfl.data.images.pixels import scale_pixels
from seasonfl.data.input_format import InputFormat
from seasonfl.data.tabular.encodings import list_feature_blocks

OUTPUT_NAMES = ("prediction", "probabilities")
_UNSEEN_CATEGORY = "<unseen category>"


class OnnxInput(NamedTuple):
    name: str
    kind: str
    """`array`, `time`, `history`, or the kind of a `FeatureBlock`."""
    dtype: torch.dtype
    """The type in the traced graph, in which a category is an index."""
    shape: tuple[int, ...]
    """The shape of one row."""
    columns: list[int]
    """The indices of the features that it gives."""
    description: str
    categories: list[str] = []


def list_onnx_inputs(input_format: InputFormat) -> list[OnnxInput]:
    """List one input for each feature column or array, and one for the time features."""
    features = input_format.time_features
    start = features.added_numeric_count if features else 0
    inputs = []
    for name, kind, indices in list_feature_blocks(input_format.columns):
        columns = list(range(start + indices.start, start + indices.stop))
        if kind == "number":
            inputs.append(OnnxInput(name, kind, torch.float64, (), columns, "NaN if missing"))
        elif isinstance(categories := input_format.columns[name], list):
            text = f'{format_list(list(map(repr, categories)))}, or any other; "" if missing'
            inputs.append(OnnxInput(name, kind, torch.int64, (), columns, text, categories))
        else:
            text = f"the column's {kind} features, from model.build_onnx_inputs"
            inputs.append(OnnxInput(name, kind, torch.float32, (len(columns),), columns, text))
    if not inputs and (not features or features.numbers):
        inputs.append(_describe_array(input_format, start))
    if features:
        source_columns = {column for item in inputs for column in item.columns}
        columns = sorted(set(range(input_format.input_shape[0])) - source_columns)
        if features.uses_history:
            names = list_feature_names(features, [n for i in inputs for n in _name_columns(i)])
            text = "from model.build_onnx_inputs, or computed as docs/python.md defines:"
            text += "".join(f"\n    {i}: {names[column]}" for i, column in enumerate(columns))
            item = OnnxInput("history", "history", torch.float64, (len(columns),), columns, text)
        else:
            text = "the seconds since 1970-01-01 00:00 on the local clock"
            item = OnnxInput("time", "time", torch.float64, (), columns, text)
        inputs.append(item)
    used_names = set(OUTPUT_NAMES)
    for index, item in enumerate(inputs):
        while item.name in used_names:
            item = item._replace(name=f"{item.name}_input")
        used_names.add(item.name)
        inputs[index] = item
    return inputs


def _name_columns(item: OnnxInput) -> list[str]:
    if item.categories:
        return [f"({item.name} == {category!r})" for category in item.categories]
    return [f"{item.name}.{index}" for index in range(*item.shape)] if item.shape else [item.name]


def _describe_array(input_format: InputFormat, start: int) -> OnnxInput:
    features = input_format.time_features
    shape = (features.numbers,) if features else input_format.input_shape
    dtype = torch.float64 if input_format.float64 else torch.float32
    text = "unscaled values, NaN if missing"
    if len(shape) > 1:
        dtype = torch.uint8 if input_format.bytes else dtype
        text = "unscaled pixels by channel, row and column, resized to this shape"
    return OnnxInput("x", "array", dtype, shape, list(range(start, start + shape[0])), text)


def assemble_features(input_format: InputFormat, values: list[Tensor]) -> Tensor:
    """Return the unscaled features for the `values` of `list_onnx_inputs`. An export traces it."""
    inputs = list_onnx_inputs(input_format)
    if len(input_format.input_shape) > 1:
        pixel_range = None if input_format.bytes else input_format.pixel_range
        return scale_pixels(values[0], list(pixel_range)) if pixel_range else values[0]
    parts = []
    for item, value in zip(inputs, values, strict=True):
        if item.kind == "one-hot":
            parts.append(value[:, None] == torch.arange(len(item.categories)))
        elif item.kind == "time" and (features := input_format.time_features):
            parts += features.encode_calendar(value, torch.float32)  # ONNX Runtime's cosine type
        else:
            parts.append(value if item.shape else value[:, None])
    dtype = torch.float64 if input_format.float64 else torch.float32
    order = np.argsort([column for item in inputs for column in item.columns]).tolist()
    return torch.cat([part.to(dtype) for part in parts], 1)[:, order]


def build_onnx_inputs(input_format: InputFormat, data: Any, **options: Any) -> dict[str, Any]:
    """Return the arrays for the rows of `data` by input name, as ONNX Runtime takes them."""
    inputs = input_format.read_inputs(data, **options)
    arrays = {}
    for item in list_onnx_inputs(input_format):
        values = inputs.x[:, item.columns]
        if item.kind == "one-hot":
            names = np.array([*item.categories, _UNSEEN_CATEGORY], object)
            arrays[item.name] = names[torch.where(values.any(1), values.argmax(1), -1).numpy()]
        elif item.kind == "time":
            arrays[item.name] = input_format.read_local_seconds(inputs, **options)
        else:
            if input_format.pixel_range and not input_format.bytes:
                black, white = input_format.pixel_range
                values = black + (white - black) * values
            arrays[item.name] = values.reshape(-1, *item.shape).to(item.dtype).numpy()
    return arrays
