"""The client's half of a fit: its additive replies to the server's requests, from arrays."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse

from seasonfl.federation.algorithms.ensemble.protocol import (
    AGE_COUNT,
    LinearRequest,
    NetworkRequest,
    Setup,
    StepRequest,
    Sums,
)
from seasonfl.federation.algorithms.trees import replies as trees
from seasonfl.federation.algorithms.trees.losses import create_loss
from seasonfl.training.ensemble_model import InputMap

_HUBER_WIDTH = 0.1
"""The residual, in units of the targets, below which the absolute error is smoothed."""
_MAX_WEIGHT = 16.0
_NETWORK_DECAY = 0.97
"""The factor on a row's weight in the network's loss for each period of age."""


class Rows(NamedTuple):
    """Training rows in the order of their keys. The first four fields are `TrainingRows`."""

    x: np.ndarray
    targets: np.ndarray
    weights: np.ndarray
    keys: np.ndarray
    ages: np.ndarray
    """The number of periods since each row's label arrived."""

    def select_rows(self, index: np.ndarray | slice) -> "Rows":
        return Rows(*(values[index] for values in self))


class Design(NamedTuple):
    """What a client keeps between the steps of a round."""

    class_count: int
    rows: Rows
    """The sample. Its `x` has a constant, the dense inputs and the random features."""
    sparse_inputs: tuple[np.ndarray, np.ndarray, np.ndarray]
    """The values, column indices and row starts of a CSR matrix."""
    tree_rows: trees.TrainingRows | None
    binned: trees.BinnedRows | None = None


def sum_column_statistics(rows: trees.TrainingRows, input_map: InputMap, class_count: int) -> Sums:
    """Sum the terms of each column's correlation with the targets."""
    inputs = _encode_sparse(rows.x, np.arange(rows.x.shape[1]), input_map)
    targets = np.eye(class_count)[rows.targets] if class_count else np.sign(rows.targets)[:, None]
    terms = np.column_stack([np.ones(len(targets)), targets])
    return {
        "column_products": inputs.T @ terms,
        "column_squares": (inputs * inputs).sum(0),
        "column_counts": np.bincount(inputs.indices, minlength=inputs.shape[1]),
        "target_sums": terms.sum(0),
    }


def is_sampled(keys: np.ndarray, ages: np.ndarray, rates: np.ndarray) -> np.ndarray:
    # The leading digits of a key choose the batches of the trees and the network.
    return keys * 2**10 % 1 < rates[ages]


def create_design(rows: Rows, setup: Setup, has_trees: bool) -> Design:
    """Encode `rows`, which must include both samples of `setup`."""
    if len(setup.classes):
        rows = rows._replace(targets=setup.classes.searchsorted(rows.targets))
    tree_rows = None
    if has_trees:
        tree_rows = trees.TrainingRows(rows.x.take(setup.dense_columns, 1), *rows[1:4])
    if not (is_kept := is_sampled(rows.keys, rows.ages, setup.sample_rates)).all():
        rows = rows.select_rows(is_kept)
    dense = setup.input_map.transform(
        torch.from_numpy(rows.x.take(setup.dense_columns, 1)),
        torch.from_numpy(setup.dense_columns),
        torch.float64,
    )
    dense_width, feature_count = setup.projection.shape
    x = np.empty((len(dense), dense_width + feature_count))
    x[:, 0] = 1
    x[:, 1:dense_width] = dense.numpy()
    np.maximum(x[:, :dense_width] @ setup.projection, 0, out=x[:, dense_width:])
    # The root keeps a few large series from reducing the effective sample size.
    weights = np.sqrt(np.minimum(rows.weights / setup.mean_weight, _MAX_WEIGHT))
    other = _encode_sparse(rows.x, setup.sparse_columns, setup.input_map)
    return Design(
        len(setup.classes),
        rows._replace(x=x, weights=weights / setup.sample_rates[rows.ages]),
        (other.data, other.indices, other.indptr),
        tree_rows,
    )


def compute_step_sums(request: StepRequest, design: Design) -> tuple[Sums, Design]:
    """Return the reply to `request`, and the `design` argument of the next call."""
    sums: Sums = {}
    rows = design.rows
    if request.setup:
        scaled = rows.x * np.sqrt(rows.weights)[:, None]
        sums["gram"] = (scaled.T @ scaled)[np.tri(rows.x.shape[1], dtype=bool)]
        sums["age_weights"] = np.bincount(rows.ages, rows.weights, AGE_COUNT).astype(float)
        inputs = _get_sparse_inputs(design, len(request.setup.sparse_columns))
        sums["sparse_squares"] = rows.weights @ (inputs * inputs)
    if request.linear:
        sums |= _sum_linear_gradients(request.linear, design)
    if request.network:
        sums |= _sum_network_gradients(request.network, design)
    if request.trees:
        tree_rows = design.tree_rows
        assert tree_rows is not None
        loss = create_loss(design.class_count)
        tree_sums = trees.create_sums(request.trees, loss)
        binned = trees.add_reply(request.trees, loss, lambda: tree_rows, design.binned, tree_sums)
        design = design._replace(binned=binned)
        sums |= tree_sums
    return sums, design


def _encode_sparse(x: np.ndarray, columns: np.ndarray, input_map: InputMap) -> sparse.csr_array:
    """Map `columns` of `x`, without computing on the values that equal their column's mean."""
    shape = len(x), len(columns)
    if not len(columns):
        return sparse.csr_array(shape)
    x = x.take(columns, 1)
    rows, indices = np.nonzero(x != input_map.mean.numpy()[columns].astype(x.dtype))
    values = input_map.transform(
        torch.from_numpy(x[rows, indices]), torch.from_numpy(columns[indices]), torch.float64
    )
    return sparse.csr_array(
        (values.numpy(), indices, rows.searchsorted(np.arange(len(x) + 1))), shape
    )


def _get_sparse_inputs(design: Design, column_count: int) -> sparse.csr_array:
    return sparse.csr_array(design.sparse_inputs, (len(design.rows.x), column_count))


def _compute_losses(
    outputs: np.ndarray, targets: np.ndarray, has_classes: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the losses and their gradients for `outputs`, by model, output and row."""
    if not has_classes:
        residuals = outputs - targets
        losses = np.sqrt(residuals**2 + _HUBER_WIDTH**2)
        return losses[:, 0] - _HUBER_WIDTH, residuals / losses
    rows = np.arange(len(targets))
    outputs = outputs - outputs.max(1, keepdims=True)
    gradients = np.exp(outputs)
    totals = gradients.sum(1)
    gradients /= totals[:, None]
    gradients[:, targets, rows] -= 1
    return np.log(totals) - outputs[:, targets, rows], gradients


def _sum_linear_gradients(request: LinearRequest, design: Design) -> Sums:
    rows = design.rows
    input_count, member_count, output_count = request.coefficients.shape
    coefficients = request.coefficients.reshape(input_count, -1)
    dense_width = rows.x.shape[1]
    outputs = coefficients[:dense_width].T @ rows.x.T
    inputs = None
    if input_count > dense_width:
        inputs = _get_sparse_inputs(design, input_count - dense_width)
        outputs += (inputs @ coefficients[dense_width:]).T
    outputs = outputs.reshape(member_count, output_count, len(rows.x))
    losses, gradients = _compute_losses(outputs, rows.targets, design.class_count > 0)
    weights = rows.weights * (request.decays[:, None] ** np.arange(AGE_COUNT))[:, rows.ages]
    gradients = (gradients * weights[:, None]).reshape(member_count * output_count, len(rows.x))
    parts = [(gradients @ rows.x).T]
    if inputs is not None:
        parts.append(inputs.T @ gradients.T)
    return {
        "linear_losses": (losses * weights).sum(1),
        "linear_gradients": np.concatenate(parts).reshape(request.coefficients.shape),
    }


def _sum_network_gradients(request: NetworkRequest, design: Design) -> Sums:
    rows = design.rows.select_rows(slice(*design.rows.keys.searchsorted(request.key_interval)))
    masks = request.dropout_masks[(rows.keys * 2**28).astype(np.int64) % len(request.dropout_masks)]
    activations = [rows.x[:, 1 : len(request.layers[0])] * masks]
    for layer in request.layers[:-1]:
        activations.append(np.maximum(activations[-1] @ layer[1:] + layer[0], 0))
    outputs = activations[-1] @ request.layers[-1][1:] + request.layers[-1][0]
    _, gradients = _compute_losses(outputs.T[None], rows.targets, design.class_count > 0)
    weights = rows.weights * _NETWORK_DECAY**rows.ages
    upstream = (gradients[0] * weights).T
    sums = {"network_weight": weights.sum(keepdims=True)}
    for index in reversed(range(len(request.layers))):
        sums[f"layer_{index}"] = np.vstack([upstream.sum(0), activations[index].T @ upstream])
        if index:
            upstream = upstream @ request.layers[index][1:].T * (activations[index] > 0)
    return sums
