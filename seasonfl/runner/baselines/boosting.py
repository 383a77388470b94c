"""scikit-learn's gradient boosting with default settings, refitted on the pooled earlier rows."""

from importlib.util import find_spec

import numpy as np

from seasonfl.data.dataset import Rows
from seasonfl.federation.job import Job
from seasonfl.runner.baselines import Baseline
from seasonfl.utils.errors import InputError

_MAX_ROWS = 100_000
_BIN_COUNT = 255
"""scikit-learn's default `max_bins`."""
_MIN_PROBABILITY = 1e-6


class Boosting(Baseline):
    name = "boosting"
    label = "Pooled gradient boosting"
    output_kind = "logits"

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if not find_spec("sklearn"):
            raise InputError('the baseline boosting needs scikit-learn: pip install ".[boosting]"')

    def fit(self, train_indices: np.ndarray) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

        rows = self.job.data.train.select_rows(self.subsample_indices(train_indices, _MAX_ROWS))
        if self.task.has_classes:
            # Early stopping uses a stratified split, which needs two rows of each class.
            early_stopping = "auto" if 1 not in np.bincount(rows.y) else False
            self._model = HistGradientBoostingClassifier(
                early_stopping=early_stopping, random_state=0
            )
        else:
            self._model = HistGradientBoostingRegressor(loss="absolute_error", random_state=0)
        x = rows.x.flatten(1).double().numpy()
        self._observed_columns = ~np.isnan(x).all(0)
        weights = self.get_weights(rows)
        self._edges = {} if weights is None else _find_bin_edges(x, weights)
        self._model.fit(self._encode_inputs(rows), self.get_targets(rows), weights)

    def predict(self, rows: Rows) -> np.ndarray:
        x = self._encode_inputs(rows)
        if not self.task.has_classes:
            return self.get_predictions(self._model.predict(x)[:, None], rows)
        seen_classes = self._model.classes_
        probabilities = np.zeros((len(x), self.task.output_size))
        probabilities[:, seen_classes] = self._model.predict_proba(x)[:, : len(seen_classes)]
        return np.log(probabilities.clip(min=_MIN_PROBABILITY))

    def _encode_inputs(self, rows: Rows) -> np.ndarray:
        x = rows.x.flatten(1).numpy().astype(np.float64, order="F")
        for column, edges in self._edges.items():
            values = x[:, column]
            x[:, column] = np.where(np.isnan(values), np.nan, edges.searchsorted(values))
        return x[:, self._observed_columns]


def _find_bin_edges(x: np.ndarray, weights: np.ndarray) -> dict[int, np.ndarray]:
    """Return the weighted quantiles of each column that has more values than bins.

    scikit-learn 1.9 would sort the column again for each quantile, which dominates its fit.
    """
    edges = {}
    for column, values in enumerate(x.T):
        is_used = ~np.isnan(values) & (weights > 0)
        distinct, indices = np.unique(values[is_used], return_inverse=True)
        if len(distinct) > _BIN_COUNT:
            totals = np.bincount(indices, weights[is_used]).cumsum()
            levels = totals[-1] * np.arange(1, _BIN_COUNT) / _BIN_COUNT
            edges[column] = np.unique(distinct[totals.searchsorted(levels)])
    return edges
