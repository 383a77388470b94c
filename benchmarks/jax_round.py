"""A round as one compiled JAX function, for a `Shape` or a network workload.

The rows are batched in advance. Clients run sequentially (`scan`) or vectorized (`vmap`).
"""

import sys
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.networks import WORKLOADS
from benchmarks.shapes import (
    CLASS_COUNT,
    HIDDEN_WIDTHS,
    LEARNING_RATE,
    MOMENTUM,
    Shape,
    initialize_layers,
    serve_rounds,
)


class Convolution(NamedTuple):
    kernel_shape: tuple[int, int, int, int]
    padding: str
    is_pooled: bool


NETWORKS = {
    "paper-cnn": (
        [Convolution((5, 5, 1, 32), "SAME", True), Convolution((5, 5, 32, 64), "SAME", True)],
        [3136, 512],
    ),
    "user-cnn": (
        [Convolution((3, 3, 3, 32), "VALID", False), Convolution((3, 3, 32, 64), "VALID", True)],
        [12544, 128],
    ),
}
"""By workload, its convolutions and the input width of each linear layer."""
convolutions: list[Convolution] = []


def compute_loss(layers: Any, x: Any, y: Any) -> Any:
    if convolutions and jax.default_backend() == "gpu":  # as seasonfl does by default
        layers, x = jax.tree.map(lambda array: array.astype(jnp.bfloat16), (layers, x))
    for convolution, (kernel, bias) in zip(convolutions, layers, strict=False):
        x = bias + jax.lax.conv_general_dilated(
            x, kernel, (1, 1), convolution.padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        if convolution.is_pooled:
            batch_size, height, width, _ = x.shape
            x = x.reshape(batch_size, height // 2, 2, width // 2, 2, -1).max((2, 4))
        x = jax.nn.relu(x)
    x = x.reshape(len(x), -1)
    *hidden, (last_matrix, last_bias) = layers[len(convolutions) :]
    for matrix, bias in hidden:
        x = jax.nn.relu(x @ matrix + bias)
    log_probabilities = jax.nn.log_softmax((x @ last_matrix + last_bias).astype(jnp.float32))
    return -jnp.take_along_axis(log_probabilities, y[:, None], axis=1).mean()


def take_step(state: Any, batch: Any) -> Any:
    layers, velocity = state
    gradient = jax.grad(compute_loss)(layers, *batch)
    velocity = jax.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradient)
    return (jax.tree.map(lambda w, v: w - LEARNING_RATE * v, layers, velocity), velocity), None


def train_client(layers: Any, batches: Any) -> Any:
    (trained, _), _ = jax.lax.scan(
        take_step, (layers, jax.tree.map(jnp.zeros_like, layers)), batches
    )
    return trained


def run_vectorized_round(layers: Any, clients: Any) -> Any:
    return jax.tree.map(lambda w: w.mean(0), jax.vmap(train_client, (None, 0))(layers, clients))


def run_sequential_round(layers: Any, clients: Any) -> Any:
    def accumulate_weights(total: Any, batches: Any) -> Any:
        return jax.tree.map(jnp.add, total, train_client(layers, batches)), None

    total, _ = jax.lax.scan(accumulate_weights, jax.tree.map(jnp.zeros_like, layers), clients)
    return jax.tree.map(lambda w: w / len(clients[0]), total)


def create_inputs(name: str) -> tuple[Any, Any]:
    """Return the layers and the batches of the shape or workload `name`."""
    if name not in WORKLOADS:
        shape = Shape.from_string(name)
        return shape.initialize_layers(), shape.generate_batches()
    x, y = WORKLOADS[name].generate_batches()
    convolutions[:], widths = NETWORKS.get(name, ([], [x.shape[-1], *HIDDEN_WIDTHS]))
    shapes = [*(layer.kernel_shape for layer in convolutions), *pairwise([*widths, CLASS_COUNT])]
    return initialize_layers(shapes), (np.moveaxis(x, 3, -1), y)


def main(name: str, strategy: str) -> None:
    fedavg = jax.jit({"vmap": run_vectorized_round, "scan": run_sequential_round}[strategy])
    layers, clients = jax.device_put(create_inputs(name))

    def run_round() -> int:
        nonlocal layers
        layers = jax.block_until_ready(fedavg(layers, clients))
        return clients[1].size

    serve_rounds(run_round)


if __name__ == "__main__":
    main(*sys.argv[1:])
