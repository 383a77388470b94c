"""The network workloads: FedAvg rounds on random rows, which the peers hold on their device."""

from typing import NamedTuple

import numpy as np

from benchmarks.shapes import CLASS_COUNT


class Workload(NamedTuple):
    client_count: int
    cohort_size: int
    rows_per_client: int
    batch_size: int
    input_shape: tuple[int, ...]

    def generate_rows(self, client_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows of `client_count` clients. Images are bytes."""
        rng = np.random.default_rng(0)
        size = (client_count * self.rows_per_client, *self.input_shape)
        is_image = len(self.input_shape) > 1
        x = rng.integers(256, size=size, dtype="u1") if is_image else rng.normal(size=size)
        return x if is_image else x.astype("f4"), np.arange(len(x)) % CLASS_COUNT

    def generate_batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a cohort's scaled rows, with the leading dimensions (client, step, batch)."""
        x, y = self.generate_rows(self.cohort_size)
        x = x.astype("f4") / 255 if x.dtype == np.uint8 else x
        leading_shape = self.cohort_size, -1, self.batch_size
        return x.reshape(*leading_shape, *self.input_shape), y.reshape(leading_shape)


WORKLOADS = {
    "paper-cnn": Workload(10, 10, 1984, 32, (1, 28, 28)),
    "mlp": Workload(100, 100, 512, 32, (30,)),
    "user-cnn": Workload(1000, 50, 50, 10, (3, 32, 32)),  # pfl-research's CIFAR-10 benchmark
    "resnet18-cifar": Workload(10, 10, 512, 64, (3, 32, 32)),
}
