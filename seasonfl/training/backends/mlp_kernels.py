"""The MLP's forward pass, backward pass and optimizer as one Numba kernel.

All weights are stored in one vector: the matrices, then the biases, each padded with zeros to whole
tiles. Activations are (unit, row) matrices, so that each SIMD lane processes one row of a batch.
A tile of the gradient is applied while it is in registers.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy import float32

from seasonfl.settings.schema import TrainingSettings
from seasonfl.training.backends.jit import compile_kernel
from seasonfl.training.backends.matrix_kernels import (
    TILE_COLUMNS,
    TILE_ROWS,
    TILE_SIZE,
    broadcast_column,
    compute_square_root,
    load_tile,
    mask_nonpositive,
    multiply_tile,
    round_up_to_tile,
    store_tile,
    transpose_matrix,
)
from seasonfl.training.optimizer import ADAM_BETAS, ADAM_EPSILON

VECTORS = range(6)
INITIAL_WEIGHTS, WEIGHTS, FIRST_MOMENTS, SECOND_MOMENTS, GRADIENT, DELTA_SUM = VECTORS
"""The row indices of `vectors`. SGD stores its velocity in `FIRST_MOMENTS`."""
_LAYER_DTYPE = np.dtype(
    [(name, np.int64) for name in ("input_count", "unit_count", "row_count", "column_count")]
    + [(name, np.int64) for name in ("matrix_start", "bias_start", "input_start", "output_start")]
)
"""A layer's shape, its padded matrix shape, and its offsets in the weights and the activations."""
_CONFIG_DTYPE = np.dtype(
    [(name, bool) for name in ("uses_tanh", "uses_cross_entropy", "uses_adam", "keeps_moments")]
    + [(name, float) for name in ("lr", "momentum", "weight_decay", "clip")]
    + [(name, float) for name in ("beta1", "beta2", "epsilon")],
    align=True,
)


def create_step_config(
    uses_tanh: bool, uses_cross_entropy: bool, keeps_moments: bool, training: TrainingSettings
) -> Any:
    """Pack the kernel's options. False flags select ReLU and the L1 loss of one output."""
    flags = uses_tanh, uses_cross_entropy, training.optimizer == "adam", keeps_moments
    hyperparameters = training.lr, training.momentum, training.weight_decay, training.clip or 0
    return np.array([(*flags, *hyperparameters, *ADAM_BETAS, ADAM_EPSILON)], _CONFIG_DTYPE)[0]


def create_layout(widths: list[int]) -> tuple[np.ndarray, int]:
    """Return a `_LAYER_DTYPE` record for each layer, and the size of the weight vector."""
    shapes = [
        (-(-unit_count // TILE_ROWS) * TILE_ROWS, _get_row_stride(input_count))
        for input_count, unit_count in pairwise(widths)
    ]
    matrix_start = 0
    bias_start = sum(row_count * column_count for row_count, column_count in shapes)
    input_start = 0
    layers = []
    for counts, (row_count, column_count) in zip(pairwise(widths), shapes, strict=True):
        starts = matrix_start, bias_start, input_start, input_start + column_count
        layers.append((*counts, row_count, column_count, *starts))
        matrix_start += row_count * column_count
        bias_start += row_count
        input_start += column_count
    return np.array(layers, _LAYER_DTYPE), -(-bias_start // TILE_SIZE) * TILE_SIZE


def _get_row_stride(column_count: int) -> int:
    """Pad a row to whole tiles, avoiding strides that map a column to a few cache sets."""
    stride = round_up_to_tile.py_func(column_count)
    return stride if stride % 256 else stride + TILE_COLUMNS


def get_parameter_views(layers: np.ndarray, vector: np.ndarray) -> list[np.ndarray]:
    """Return each layer's matrix and bias in `vector`, without their padding."""
    views = []
    for layer in layers:
        unit_count = layer["unit_count"]
        views.append(_get_matrix.py_func(vector, layer)[:unit_count, : layer["input_count"]])
        views.append(vector[layer["bias_start"] :][:unit_count])
    return views


def get_scratch_size(layers: np.ndarray, batch_size: int) -> int:
    unit_count = layers[-1]["output_start"] + layers[-1]["row_count"]
    return (2 * unit_count + layers["column_count"].max()) * round_up_to_tile.py_func(batch_size)


class _Update(NamedTuple):
    """The coefficients of one optimizer step, and the vectors that it reads and writes."""

    source: int
    """The vector of the current weights."""
    loads_moments: bool
    stores_moments: bool
    uses_adam: bool
    client_weight: float32
    """If nonzero, the weighted delta is added to `DELTA_SUM`, and `WEIGHTS` is not written."""
    step_size: float32
    weight_decay: float32
    momentum: float32
    one_minus_beta1: float32
    beta2: float32
    one_minus_beta2: float32
    epsilon: float32


@compile_kernel
def train_mlp(
    layers: np.ndarray,
    config: Any,
    vectors: np.ndarray,
    previous_step_count: int,
    x: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    batch_sizes: np.ndarray,
    logit_offset: np.ndarray,
    client_weight: float,
    scratch: np.ndarray,
) -> float:
    """Train from `INITIAL_WEIGHTS`, splitting `rows` and `targets` into `batch_sizes`.

    If `client_weight` is 0, leave the result in `WEIGHTS`. Otherwise, add `client_weight` times
    the weight delta to `DELTA_SUM`. Return the sum of the rows' losses.
    """
    last_layer = layers[-1]
    gradient = vectors[GRADIENT]
    loss_sum = 0.0
    for step, batch_size in enumerate(batch_sizes):
        is_last_step = step == len(batch_sizes) - 1
        update = _create_update(config, previous_step_count, step, is_last_step, client_weight)
        weights = vectors[update.source]
        lane_count = round_up_to_tile(batch_size)
        activation_size = (last_layer.output_start + last_layer.row_count) * lane_count
        activations = scratch[:activation_size].reshape(-1, lane_count)
        gradients = scratch[activation_size : 2 * activation_size].reshape(-1, lane_count)
        workspace = scratch[2 * activation_size :]

        # Forward.
        inputs = workspace[: lane_count * layers[0].column_count].reshape(lane_count, -1)
        _gather_rows(x, rows[:batch_size], inputs)
        transpose_matrix(inputs, activations)
        for index, layer in enumerate(layers):
            is_hidden = index < len(layers) - 1
            _compute_layer(layer, weights, activations, is_hidden, config.uses_tanh)

        # Backward.
        outputs = activations[last_layer.output_start :][: last_layer.unit_count]
        output_gradients = gradients[last_layer.output_start :]
        output_gradients[last_layer.unit_count :] = 0
        if config.uses_cross_entropy:
            loss_sum += _compute_cross_entropy_gradient(
                outputs, logit_offset, targets[:batch_size], output_gradients
            )
        else:
            loss_sum += _compute_l1_gradient(
                outputs, logit_offset, targets[:batch_size], output_gradients
            )
        for index in range(len(layers) - 1, 0, -1):
            _backpropagate_layer(layers[index], weights, activations, gradients, config.uses_tanh)

        # Clipping needs the whole gradient before any of it is applied.
        for index, layer in enumerate(layers):
            inputs = workspace[: lane_count * layer.column_count].reshape(lane_count, -1)
            if index:
                transpose_matrix(activations[layer.input_start : layer.output_start], inputs)
            unit_gradients = gradients[layer.output_start :]
            _sum_lanes(unit_gradients, batch_size, gradient[layer.bias_start :][: layer.row_count])
            _update_matrix(
                layer, unit_gradients, inputs, batch_size, vectors, update, config.clip != 0
            )
        if config.clip:
            scale = config.clip / (np.sqrt(_compute_squared_norm(gradient)) + 1e-6)
            _apply_stored_gradient(vectors, 0, 1.0 if scale > 1 else scale, update)
        else:
            _apply_stored_gradient(vectors, layers[0].bias_start, 1.0, update)
        rows = rows[batch_size:]
        targets = targets[batch_size:]
    return loss_sum


@njit
def _create_update(
    config: Any, previous_step_count: int, step: int, is_last_step: bool, client_weight: float
) -> _Update:
    step_number = previous_step_count + step + 1
    has_moments = config.uses_adam or config.momentum != 0
    step_size = config.lr
    epsilon = config.epsilon
    if config.uses_adam:
        bias_correction = np.sqrt(1 - config.beta2**step_number)
        step_size *= bias_correction / (1 - config.beta1**step_number)
        epsilon *= bias_correction
    return _Update(
        WEIGHTS if step else INITIAL_WEIGHTS,
        has_moments and step_number > 1,
        has_moments and (config.keeps_moments or not is_last_step),
        config.uses_adam,
        float32(client_weight if is_last_step else 0),
        float32(step_size),
        float32(config.weight_decay),
        float32(config.momentum),
        float32(1 - config.beta1),
        float32(config.beta2),
        float32(1 - config.beta2),
        float32(epsilon),
    )


@njit
def _get_matrix(weights: np.ndarray, layer: Any) -> np.ndarray:
    size = layer["row_count"] * layer["column_count"]
    return weights[layer["matrix_start"] :][:size].reshape(-1, layer["column_count"])


@njit
def _gather_rows(x: np.ndarray, batch: np.ndarray, result: np.ndarray) -> None:
    for lane in range(len(result)):
        row = batch[min(lane, len(batch) - 1)]  # padding lanes are computed but ignored
        for i in range(x.shape[1]):
            result[lane, i] = x[row, i]
        result[lane, x.shape[1] :] = 0


@njit(inline="always")
def _compute_exp(x: float) -> float:
    """Compute exp(`x`) for `x` <= 0 as exp(x / 256) ** 256, which vectorizes, unlike libm."""
    scaled = (-100.0 if x < -100 else x) / 256
    result = 1.0
    for term in (9, 8, 7, 6, 5, 4, 3, 2, 1):
        result = 1 + result * (scaled * (1 / term))
    for _ in range(8):
        result *= result
    return 0.0 if x < -80 else result


@compile_kernel
def _compute_layer(
    layer: Any, weights: np.ndarray, activations: np.ndarray, is_hidden: bool, uses_tanh: bool
) -> None:
    matrix = _get_matrix(weights, layer)
    inputs = activations[layer.input_start :]
    outputs = activations[layer.output_start :][: round_up_to_tile(layer.unit_count)]
    lane_count = outputs.shape[1]
    for unit in range(0, layer.row_count, TILE_ROWS):
        for lane in range(0, lane_count, TILE_COLUMNS):
            tile = multiply_tile(matrix, inputs, layer.input_count, unit, lane)
            tile = tile + broadcast_column(weights, layer.bias_start + unit)
            if is_hidden and not uses_tanh:
                tile = mask_nonpositive(tile, tile)
            store_tile(outputs, unit * lane_count + lane, lane_count, tile)
    outputs[layer.unit_count :] = 0
    if is_hidden and uses_tanh:
        flat = outputs[: layer.unit_count].reshape(-1)
        for i in range(len(flat)):
            decay = _compute_exp(-2.0 * abs(flat[i]))
            flat[i] = np.copysign((1 - decay) / (1 + decay), flat[i])


@compile_kernel
def _backpropagate_layer(
    layer: Any, weights: np.ndarray, activations: np.ndarray, gradients: np.ndarray, uses_tanh: bool
) -> None:
    """Compute the gradient of the previous layer's outputs, before their activation."""
    matrix = _get_matrix(weights, layer).T
    output_gradients = gradients[layer.output_start :]
    lane_count = gradients.shape[1]
    for unit in range(0, layer.input_count, TILE_ROWS):
        for lane in range(0, lane_count, TILE_COLUMNS):
            tile = multiply_tile(matrix, output_gradients, layer.unit_count, unit, lane)
            start = (layer.input_start + unit) * lane_count + lane
            inputs = load_tile(activations, start, lane_count)
            tile = tile * (1 - inputs * inputs) if uses_tanh else mask_nonpositive(tile, inputs)
            store_tile(gradients, start, lane_count, tile)


@compile_kernel
def _compute_cross_entropy_gradient(
    outputs: np.ndarray, logit_offset: np.ndarray, targets: np.ndarray, result: np.ndarray
) -> float:
    """Write the gradient of the mean loss to `result`, and return the sum of the losses."""
    class_count, lane_count = outputs.shape
    max_logits = np.full(lane_count, -np.inf, float32)
    exp_sums = np.zeros(lane_count, float32)
    for label in range(class_count):
        for lane in range(lane_count):
            outputs[label, lane] += logit_offset[label]
            max_logits[lane] = max(max_logits[lane], outputs[label, lane])
    for label in range(class_count):
        for lane in range(lane_count):
            result[label, lane] = _compute_exp(outputs[label, lane] - max_logits[lane])
            exp_sums[lane] += result[label, lane]
    inverse_batch_size = float32(1 / len(targets))
    for label in range(class_count):
        for lane in range(lane_count):
            result[label, lane] = result[label, lane] / exp_sums[lane] * inverse_batch_size
    loss_sum = 0.0
    exp_product = 1.0  # one logarithm serves many rows
    for lane, label in enumerate(targets):
        result[int(label), lane] -= inverse_batch_size
        loss_sum += max_logits[lane] - outputs[int(label), lane]
        exp_product *= exp_sums[lane]
        if exp_product > 1e200:
            loss_sum += np.log(exp_product)
            exp_product = 1.0
    return loss_sum + np.log(exp_product)


@compile_kernel
def _compute_l1_gradient(
    outputs: np.ndarray, logit_offset: np.ndarray, targets: np.ndarray, result: np.ndarray
) -> float:
    """Write the gradient of the mean loss to `result`, and return the sum of the losses."""
    loss_sum = 0.0
    for lane, target in enumerate(targets):
        error = outputs[0, lane] + logit_offset[0] - target
        result[0, lane] = np.sign(error) / len(targets)
        loss_sum += abs(error)
    return loss_sum


@njit(fastmath={"reassoc"})
def _sum_lanes(gradients: np.ndarray, lane_count: int, result: np.ndarray) -> None:
    for unit in range(len(result)):
        total = float32(0)
        for lane in range(lane_count):
            total += gradients[unit, lane]
        result[unit] = total


@njit(fastmath={"reassoc", "contract"})
def _compute_squared_norm(values: np.ndarray) -> float32:
    total = float32(0)
    for i in range(len(values)):
        total += values[i] * values[i]
    return total


@compile_kernel
def _update_matrix(
    layer: Any,
    unit_gradients: np.ndarray,
    inputs: np.ndarray,
    batch_size: int,
    vectors: np.ndarray,
    update: _Update,
    is_deferred: bool,
) -> None:
    """Compute the gradient of `layer`'s matrix, and apply it, or store it if `is_deferred`."""
    stride = layer.column_count
    matrix_start = layer.matrix_start
    for unit in range(0, layer.row_count, TILE_ROWS):
        for column in range(0, layer.input_count, TILE_COLUMNS):
            gradient = multiply_tile(unit_gradients, inputs, batch_size, unit, column)
            start = matrix_start + unit * stride + column
            if is_deferred:
                store_tile(vectors, GRADIENT * vectors.shape[1] + start, stride, gradient)
            else:
                _update_tile(vectors, start, stride, gradient, update)


@compile_kernel
def _apply_stored_gradient(vectors: np.ndarray, offset: int, scale: float, update: _Update) -> None:
    """Apply `scale` times `GRADIENT` to the weights from `offset` on."""
    for start in range(offset, vectors.shape[1], TILE_SIZE):
        gradient = load_tile(vectors, GRADIENT * vectors.shape[1] + start, TILE_COLUMNS)
        _update_tile(vectors, start, TILE_COLUMNS, scale * gradient, update)


@njit(forceinline=True)
def _update_tile(
    vectors: np.ndarray, start: int, stride: int, gradient: Any, update: _Update
) -> None:
    """Apply `update` to the tile of weights at `start`, with no unnecessary load or store."""

    def load_vector(vector: int) -> Any:
        return load_tile(vectors, vector * vectors.shape[1] + start, stride)

    def store_vector(vector: int, tile: Any) -> None:
        store_tile(vectors, vector * vectors.shape[1] + start, stride, tile)

    if update.weight_decay:
        gradient = gradient + update.weight_decay * load_vector(update.source)
    if update.uses_adam:
        first_moment = update.one_minus_beta1 * gradient
        second_moment = update.one_minus_beta2 * gradient * gradient
        if update.loads_moments:
            first_moment = first_moment + (1 - update.one_minus_beta1) * load_vector(FIRST_MOMENTS)
            second_moment = second_moment + update.beta2 * load_vector(SECOND_MOMENTS)
        if update.stores_moments:
            store_vector(FIRST_MOMENTS, first_moment)
            store_vector(SECOND_MOMENTS, second_moment)
        direction = first_moment / (compute_square_root(second_moment) + update.epsilon)
    else:
        direction = gradient
        if update.loads_moments:
            direction = direction + update.momentum * load_vector(FIRST_MOMENTS)
        if update.stores_moments:
            store_vector(FIRST_MOMENTS, direction)

    if update.client_weight:
        delta = -update.step_size * direction
        if update.source == WEIGHTS:
            delta = delta + (load_vector(WEIGHTS) - load_vector(INITIAL_WEIGHTS))
        store_vector(DELTA_SUM, load_vector(DELTA_SUM) + update.client_weight * delta)
    else:
        store_vector(WEIGHTS, load_vector(update.source) - update.step_size * direction)
