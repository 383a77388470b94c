"""The server's half of the linear members: L-BFGS on summed gradients, one step an exchange."""

from collections import deque
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from seasonfl.federation.algorithms.ensemble.protocol import AGE_COUNT, LinearRequest, Setup, Sums
from seasonfl.training.ensemble_model import LINEAR_MEMBERS

_HISTORY_SIZE = 6
_MAX_STEPS = 12
_MAX_CLASSIFICATION_STEPS = 24
_TOLERANCE = 1e-3
"""A member has converged when a step would lower its loss by less than this share."""
_BIAS_PENALTY = 0.1
_LAG_COUNT = 3
"""The autoregression takes the naive forecasts and this many columns after them: recent labels."""


class Regularization(NamedTuple):
    decay: float
    """The factor on a row's weight for each period of age."""
    input_penalty: float
    """The L2 penalty beside the summed loss, which is a prior's precision. inf omits the inputs."""
    feature_penalty: float = np.inf
    """The same for the random features."""


_CLASSIFICATION = {
    "simple": Regularization(0.5, np.inf),
    "linear": Regularization(1.0, 1.0),
    "linear-shrunk": Regularization(0.9, 30.0),
    "linear-recent": Regularization(0.5, 3.0),
    "linear-latest": Regularization(0.05, 3.0),
    "random-features": Regularization(1.0, 10.0, 10.0),
    "random-features-recent": Regularization(0.5, 3.0, 3.0),
}
_REGRESSION = {
    "simple": Regularization(0.5, np.inf),
    "linear": Regularization(1.0, 100.0),
    "linear-shrunk": Regularization(1.0, 2000.0),
    "linear-recent": Regularization(0.5, 300.0),
    "linear-latest": Regularization(0.05, 30.0),
    "random-features": Regularization(1.0, 300.0, 500.0),
    "random-features-recent": Regularization(0.7, 100.0, 100.0),
}
_AUTOREGRESSION = Regularization(1.0, 100.0)
_INDEPENDENT_ROW_FACTOR = 0.1
"""The factor on the penalties of a regression that is no forecast, whose rows say more each."""


class _Solver:
    """L-BFGS for one member, preconditioned by the Gram matrix and with backtracking."""

    def __init__(
        self,
        start: np.ndarray,
        penalties: np.ndarray,
        gram: np.ndarray,
        squares: np.ndarray,
        scale: float,
    ) -> None:
        self.inputs = np.flatnonzero(np.isfinite(penalties))
        self.point = start[self.inputs]
        self.trial = self.point
        self.has_converged = False
        self._penalties = penalties[self.inputs, None]
        dense = self.inputs[self.inputs < len(gram)]
        self._dense_count = len(dense)
        hessian = scale * gram.take(dense, 0).take(dense, 1)
        hessian[np.diag_indices(len(dense))] += penalties[dense]
        # The transpose has the column-major layout of LAPACK, and the values in its upper half.
        self._factor = cho_factor(hessian.T, overwrite_a=True, check_finite=False)
        self._diagonal = (scale * np.r_[gram.diagonal(), squares] + penalties)[self.inputs, None]
        self._loss = np.inf
        self._gradient = np.zeros_like(self.point)
        self._history: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=_HISTORY_SIZE)

    def apply_gradient(self, loss: float, gradient: np.ndarray) -> None:
        """Accept or reject `trial`, given its unpenalized `loss` and `gradient`, and replace it."""
        penalty_gradient = self._penalties * self.trial
        loss += np.vdot(penalty_gradient, self.trial) / 2
        gradient = gradient[self.inputs] + penalty_gradient
        step = self.trial - self.point
        slope = np.vdot(self._gradient, step)
        if loss > self._loss + 1e-4 * slope:
            share = -slope / (2 * (loss - self._loss - slope))  # the minimum of a parabola
            self.trial = self.point + np.clip(share, 0.1, 0.5) * step
            return
        change = gradient - self._gradient
        if (curvature := np.vdot(step, change)) > 0:
            self._history.append((step, change, curvature))
        self.point = self.trial
        self._loss = loss
        self._gradient = gradient
        direction = self._apply_inverse_hessian(gradient)
        self.trial = self.point - direction
        self.has_converged = np.vdot(direction, gradient) <= _TOLERANCE * loss

    def _apply_inverse_hessian(self, vector: np.ndarray) -> np.ndarray:
        factors = []
        for step, change, curvature in reversed(self._history):
            factors.append(np.vdot(step, vector) / curvature)
            vector = vector - factors[-1] * change
        vector = self._precondition(vector)
        if self._history:
            _, change, curvature = self._history[-1]
            vector *= curvature / np.vdot(change, self._precondition(change))
        for step, change, curvature in self._history:
            vector += (factors.pop() - np.vdot(change, vector) / curvature) * step
        return vector

    def _precondition(self, vector: np.ndarray) -> np.ndarray:
        result = vector / self._diagonal
        dense = slice(self._dense_count)
        result[dense] = cho_solve(self._factor, vector[dense], check_finite=False)
        return result


class LinearFit:
    """The fit of all linear members on one cohort, from the coefficients `start`."""

    def __init__(self, setup: Setup, start: np.ndarray, naive_columns: np.ndarray) -> None:
        self._setup = setup
        self._start = start
        settings = _CLASSIFICATION if len(setup.classes) else _REGRESSION
        self._settings = [settings[name] for name in LINEAR_MEMBERS]
        self._autoregression_inputs: np.ndarray | None = None
        if len(naive_columns):
            lag_columns = naive_columns[-1] + 1 + np.arange(_LAG_COUNT)
            is_history = np.isin(setup.dense_columns, [*naive_columns, *lag_columns])
            self._autoregression_inputs = 1 + np.flatnonzero(is_history)
            self._settings[0] = _AUTOREGRESSION
        self._penalty_factor = (
            1.0 if len(naive_columns) or len(setup.classes) else _INDEPENDENT_ROW_FACTOR
        )
        self._solvers: list[_Solver] = []
        self._step = 0
        self._active = list(range(len(LINEAR_MEMBERS)))

    def get_coefficients(self, name: str = "point") -> np.ndarray:
        """Return the accepted coefficients by input, member and output, or those of the `trial`."""
        coefficients = self._start.copy()
        for member, solver in enumerate(self._solvers):
            coefficients[solver.inputs, member] = getattr(solver, name)
        return coefficients

    def create_request(self) -> LinearRequest | None:
        max_steps = _MAX_CLASSIFICATION_STEPS if len(self._setup.classes) else _MAX_STEPS
        if not self._active or self._step == max_steps:
            return None
        decays = np.array([self._settings[member].decay for member in self._active])
        return LinearRequest(self.get_coefficients("trial").take(self._active, 1), decays)

    def apply_sums(self, sums: Sums) -> None:
        self._step += 1
        self._solvers = self._solvers or self._create_solvers(sums)
        for index, member in enumerate(self._active):
            gradient = sums["linear_gradients"][:, index]
            self._solvers[member].apply_gradient(sums["linear_losses"][index], gradient)
        self._active = [index for index in self._active if not self._solvers[index].has_converged]

    def _create_solvers(self, sums: Sums) -> list[_Solver]:
        setup = self._setup
        dense_width, feature_count = setup.projection.shape
        gram = np.zeros((dense_width + feature_count,) * 2)
        gram[np.tri(len(gram), dtype=bool)] = sums["gram"]
        input_counts = [1, dense_width - 1, feature_count, len(setup.sparse_columns)]
        # The mean second derivative of a row's loss near the optimum, roughly.
        curvature = 0.3 / len(setup.classes) if len(setup.classes) else 1.5
        solvers = []
        for member, (decay, input_penalty, feature_penalty) in enumerate(self._settings):
            weights = sums["age_weights"]
            scale = curvature * (weights @ decay ** np.arange(AGE_COUNT)) / (weights.sum() or 1)
            penalties = self._penalty_factor * np.repeat(
                [_BIAS_PENALTY, input_penalty, feature_penalty, input_penalty], input_counts
            )
            if member == 0 and self._autoregression_inputs is not None:
                # Without a bias, the forecast does not depend on the series scale.
                penalties[:] = np.inf
                penalties[self._autoregression_inputs] = input_penalty
            start = self._start[:, member]
            solvers.append(_Solver(start, penalties, gram, sums["sparse_squares"], scale))
        return solvers
