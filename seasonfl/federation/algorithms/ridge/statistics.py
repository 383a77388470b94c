"""Ridge regression from additive sufficient statistics.

A row consists of its features followed by its targets. Only the lower triangle of a symmetric
matrix is used.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seasonfl.utils.tensor_utils import Tensors, select_by_prefix

_BLOCK_SIZE = 512
_CHUNK_ROWS = 4 * _BLOCK_SIZE
_MAX_FLOAT64_WIDTH = 2048
_RIDGE_FACTOR = 4.0
_RIDGE_EXPONENTS = range(-8, 9)
_INITIAL_EXPONENT = -2
"""The start of the search over `_RIDGE_EXPONENTS`, which are exponents of `_RIDGE_FACTOR`."""


def summarize_rows(rows: Tensor, sender: str) -> Tensors:
    """Return the count, mean and scatter matrix of `rows`, keyed by `sender` where not additive.

    With no more rows than columns, return the scatter's triangular factor, which is smaller.
    """
    row_count, width = rows.shape
    mean = rows.mean(0)
    reply = {f"mean.{sender}": F.pad(mean, (1, 0), value=row_count)}
    if row_count > width:
        scatter = rows.new_zeros(width, width)
        add_products(scatter, rows - mean)
        return reply | {"scatter": pack_triangle(scatter.T)}
    # The constant column absorbs the rank that centring removed.
    factor = torch.linalg.qr(F.pad(rows - mean, (1, 0), value=1), mode="r").R[1:, 1:]
    return reply | {f"factor.{sender}": pack_triangle(factor)}


@dataclass
class RidgeStatistics:
    """The cumulative row count, sum of rows, and sum of the rows' outer products."""

    count: float
    total: Tensor
    products: Tensor

    @classmethod
    def create_empty(cls, width: int) -> Self:
        total = torch.zeros(width, dtype=torch.float64)
        return cls(0.0, total, total.new_zeros(width, width))

    def add_replies(self, summaries: Tensors) -> None:
        width = len(self.total)
        counts_and_means = torch.stack(list(select_by_prefix("mean", summaries).values())).double()
        counts = counts_and_means[:, 0]
        means = counts_and_means[:, 1:]
        self.count += float(counts.sum())
        self.total += counts @ means
        self.products.addmm_(means.T * counts, means)
        if "scatter" in summaries:
            self.products += unpack_triangle(summaries["scatter"], width).T
        for chunk in _unpack_factors(select_by_prefix("factor", summaries).values(), width):
            add_products(self.products, chunk)

    def apply_affine(self, slope: Tensor, intercept: Tensor) -> None:
        """Update the sums as if every row had been `slope * row + intercept`."""
        scaled_total = slope * self.total
        self.total = scaled_total + self.count * intercept
        self.products *= slope[:, None] * slope
        self.products.addr_(scaled_total, intercept).addr_(intercept, self.total)

    def apply_decay(self, factor: float) -> None:
        self.count *= factor
        self.total *= factor
        self.products *= factor

    def get_class_counts(self, feature_count: int) -> Tensor:
        return self.total[feature_count:].float()

    def solve_weights(
        self, feature_count: int, ridge: float | None, is_classification: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of a Linear layer. `ridge` is in units of total variance."""
        mean = self.total / self.count
        dtype = torch.float64 if feature_count <= _MAX_FLOAT64_WIDTH else torch.float32
        solver = _RidgeSolver(
            partial(self._compute_scatter, dtype, 0, feature_count),
            self._compute_scatter(dtype, feature_count, len(mean)),
            self.count,
        )
        weights = (
            solver.maximize_evidence(is_classification)
            if ridge is None
            else solver.solve_with_min_ridge(ridge)
        )
        return weights.T.float(), (
            mean[feature_count:] - mean[:feature_count] @ weights.double()
        ).float()

    def _compute_scatter(self, dtype: torch.dtype, start: int, stop: int) -> Tensor:
        """Return the rows `start:stop` and the columns `:stop` of the centred products."""
        mean = self.total[:stop] / self.count
        scatter = torch.empty(stop - start, stop, dtype=dtype)
        parts = scatter, self.products[start:stop, :stop], self.total[start:stop]
        # Blocks avoid a float64 copy of the whole matrix.
        for block, products, total in zip(*(x.split(_BLOCK_SIZE) for x in parts), strict=True):
            block.copy_(torch.addr(products, total, mean, alpha=-1))
        return scatter


class _RidgeSolver:
    """A solver for the centred regression, which caches its fit for each ridge penalty."""

    def __init__(
        self, compute_gram: Callable[[], Tensor], target_scatter: Tensor, row_count: float
    ) -> None:
        feature_count = target_scatter.shape[1] - len(target_scatter)
        self._compute_gram = compute_gram
        self._cross = target_scatter[:, :feature_count].T
        self._target_squares = float(target_scatter.diagonal(feature_count).sum())
        self._variance = max(float(compute_gram().trace()) / row_count, 1e-12)
        self._row_count = row_count
        self._fits: dict[float, tuple[float, Tensor] | None] = {}

    def maximize_evidence(self, is_classification: bool) -> Tensor:
        """Return the weights at the ridge with the highest marginal likelihood (MacKay 1992)."""

        def get_negative_log_evidence(exponent: int) -> float:
            fit = self._get_fit(_RIDGE_FACTOR**exponent) if exponent in _RIDGE_EXPONENTS else None
            return math.inf if fit is None else fit[0]

        exponent = _INITIAL_EXPONENT
        for direction in (-1, 1):
            while get_negative_log_evidence(exponent + direction) < get_negative_log_evidence(
                exponent
            ):
                exponent += direction
        # The argmax is less sensitive to noise than the squared error, so regularize less.
        return self.solve_with_min_ridge(
            _RIDGE_FACTOR ** (exponent - 1 if is_classification else exponent)
        )

    def solve_with_min_ridge(self, ridge: float) -> Tensor:
        """Return the weights at `ridge`, increased until the Cholesky factorization succeeds."""
        while (fit := self._get_fit(ridge)) is None:
            ridge *= _RIDGE_FACTOR
        return fit[1]

    def _get_fit(self, ridge: float) -> tuple[float, Tensor] | None:
        """Return the negative log evidence and the weights at `ridge`, or None if singular."""
        if ridge not in self._fits:
            self._fits[ridge] = self._compute_fit(ridge * self._variance)
        return self._fits[ridge]

    def _compute_fit(self, penalty: float) -> tuple[float, Tensor] | None:
        factor = self._compute_gram()
        factor.diagonal().add_(penalty)
        if not _factorize_in_place(factor):
            return None
        half_solved = torch.linalg.solve_triangular(factor, self._cross, upper=False)
        residual_squares = max(
            self._target_squares - float(half_solved.square().sum()),
            1e-6 * self._target_squares,
            1e-30,
        )
        log_determinant = float((factor.diagonal().double().square() / penalty).log().sum())
        negative_log_evidence = (
            max(self._row_count - 1, 0) * math.log(residual_squares) + log_determinant
        )
        return negative_log_evidence, torch.linalg.solve_triangular(
            factor.T, half_solved, upper=True
        )


def _multiply_transposed(a: Tensor, b: Tensor) -> Tensor:
    """Return `a @ b.T`. On AMD CPUs, oneDNN is twice as fast as torch's default kernel."""
    if a.is_cpu and a.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return F.linear(a.to_mkldnn(), b.to_mkldnn()).to_dense()
    return a @ b.T


def add_products(lower: Tensor, rows: Tensor) -> None:
    """Add the lower triangle of `rows.T @ rows` to `lower`, at half the cost."""
    for chunk in rows.split(_CHUNK_ROWS) if len(rows) else ():
        columns = chunk.T.contiguous()
        for start in range(0, len(columns), _BLOCK_SIZE):
            block = slice(start, start + _BLOCK_SIZE)
            lower[start:, block] += _multiply_transposed(columns[start:], columns[block])


def _unpack_factors(factors: Iterable[Tensor], width: int) -> Iterator[Tensor]:
    """Yield the concatenated rows of the packed `factors`, `_CHUNK_ROWS` at a time."""
    pending: list[Tensor] = []
    row_count = 0
    for factor in factors:
        pending.append(unpack_triangle(factor, width))
        row_count += len(pending[-1])
        while row_count >= _CHUNK_ROWS:
            row_count -= _CHUNK_ROWS
            last = pending.pop()
            head, tail = last.split([len(last) - row_count, row_count])
            yield torch.cat([*pending, head])
            pending = [tail]
    if row_count:
        yield torch.cat(pending)


def _factorize_in_place(matrix: Tensor) -> bool:
    """Factorize `matrix` in place by blocked Cholesky, and return whether that succeeded."""
    for start in range(0, len(matrix), _BLOCK_SIZE):
        end = start + _BLOCK_SIZE
        if start:
            correction = _multiply_transposed(matrix[start:, :start], matrix[start:end, :start])
            matrix[start:, start:end] -= correction
        diagonal_block, error_code = torch.linalg.cholesky_ex(matrix[start:end, start:end])
        if error_code:
            return False
        matrix[start:end, start:end] = diagonal_block
        matrix[end:, start:end] = torch.linalg.solve_triangular(
            diagonal_block.T, matrix[end:, start:end], upper=True, left=False
        )
    return True


def pack_triangle(upper: Tensor) -> Tensor:
    """Flatten the upper triangle of `upper`, including the diagonal, in row-major order."""
    return torch.cat([upper.new_zeros(0), *(row[i:] for i, row in enumerate(upper))])


def unpack_triangle(flat: Tensor, width: int) -> Tensor:
    lengths = np.arange(width, 0, -1)
    lengths = lengths[lengths.cumsum() <= len(flat)]
    upper = flat.new_zeros(len(lengths), width)
    for i, entries in enumerate(flat.split(lengths.tolist()) if len(flat) else ()):
        upper[i, i:] = entries
    return upper
