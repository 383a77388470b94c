"""The small benchmark workloads: one epoch of SGD with momentum on an MLP."""

import math
import sys
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from benchmarks.harness import report_timings

HIDDEN_WIDTHS = [128, 64]
CLASS_COUNT = 10
BATCH_SIZE = 32
LEARNING_RATE = 0.01
MOMENTUM = 0.9
_MEASUREMENT_SECONDS = 0.5


class Shape(NamedTuple):
    client_count: int
    rows_per_client: int
    feature_count: int

    def __str__(self) -> str:
        return f"{self.client_count}x{self.rows_per_client}x{self.feature_count}"

    @classmethod
    def from_string(cls, text: str) -> "Shape":
        return cls(*map(int, text.split("x")))

    def generate_rows(self) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(0)
        row_count = self.client_count * self.rows_per_client
        return rng.standard_normal((row_count, self.feature_count), "f4"), rng.integers(
            CLASS_COUNT, size=row_count
        )

    def generate_batches(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the generated rows, with the leading dimensions (client, step, batch)."""
        x, y = self.generate_rows()
        return x.reshape(self.client_count, -1, BATCH_SIZE, self.feature_count), y.reshape(
            self.client_count, -1, BATCH_SIZE
        )

    def initialize_layers(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return initialize_layers(pairwise([self.feature_count, *HIDDEN_WIDTHS, CLASS_COUNT]))


def initialize_layers(shapes: Iterable[tuple[int, ...]]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return a weight and a bias for each of `shapes`, whose last dimension is the outputs."""
    rng = np.random.default_rng(1)
    return [
        (rng.standard_normal(shape, "f4") / math.prod(shape[:-1]) ** 0.5, np.zeros(shape[-1], "f4"))
        for shape in shapes
    ]


SHAPES = [Shape(100, 512, 30), Shape(10, 4096, 30), Shape(300, 32, 784), Shape(20, 1024, 784)]


def serve_rounds(run_round: Callable[[], int]) -> None:
    """Time `run_round`, which returns its row count, for 0.5 s per line of standard input."""
    for _ in sys.stdin:
        start_time = time.perf_counter()
        row_counts: list[int] = []
        while not row_counts or time.perf_counter() < start_time + _MEASUREMENT_SECONDS:
            row_counts.append(run_round())
        report_timings(
            seconds=(time.perf_counter() - start_time) / len(row_counts),
            rows=sum(row_counts) / len(row_counts),
        )
