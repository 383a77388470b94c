"""Decision offsets for rare classes, and reliability bins, from counts of past predictions.

The offsets are a multiple of those that would undo the class frequencies in a calibrated model.
Clients count their decisions under each multiple on a fixed grid, and the server picks the best.
With two classes, that is a search over thresholds.
"""

from typing import Literal

import numpy as np

from seasonfl.data.metrics import Metric, get_builtin_metrics
from seasonfl.federation.evaluation.intervals import Arrays
from seasonfl.results.calibration import LEAST_SQUARES_METHODS, Calibration
from seasonfl.training.run_spec import RunSpec

OutputKind = Literal["logits", "probabilities", "decisions"]
"""What a classifier outputs. Least squares estimates probabilities, and naive baselines decide."""

RARE_SHARE = 0.4
"""A class is rare below this fraction of an equal share: 20% of the labels with two classes."""
_MULTIPLES = np.linspace(-0.5, 2, 126)
_SMOOTHING_WIDTH = 0.03
_MIN_GAIN = 30.0
"""The points that a multiple must gain over 1, times the root of the rarest class's label count.

That is about one standard error of the score.
"""
_RELIABILITY_EDGES = np.r_[0.01, 0.02, 0.05, np.arange(1, 10) / 10, 0.95, 0.98, 0.99]
_MIN_PROBABILITY = 1e-6


def get_output_kind(spec: RunSpec) -> OutputKind:
    return "probabilities" if spec.settings.method.name in LEAST_SQUARES_METHODS else "logits"


def sum_decisions(rows: Arrays, calibration: Calibration, output_kind: OutputKind) -> Arrays:
    """Count the labels, and by multiple and class the correct, true and predicted labels."""
    class_count = rows["outputs"].shape[1]
    counts = np.zeros((len(_MULTIPLES), 3, class_count), np.int64)
    if calibration.class_shares:
        is_predicted = ~np.isnan(rows["outputs"][:, 0])
        labels = rows["labels"][is_predicted]
        outputs = rows["outputs"][is_predicted]
        offsets = _get_prior_offsets(np.array(calibration.class_shares), output_kind)
        metric = get_builtin_metrics()["macro_f1"]
        for index, multiple in enumerate(_MULTIPLES):
            counts[index] = metric.compute_statistics(labels, outputs + multiple * offsets)
    return {
        "row_count": np.array([len(rows["labels"])]),
        "label_counts": np.bincount(rows["labels"], minlength=class_count),
        "decision_counts": counts,
    }


def fit_offsets(totals: Arrays, metric: Metric, output_kind: OutputKind) -> Calibration:
    """Fit to the discounted `totals`. Without past predictions the multiple is 1."""
    label_counts = totals["label_counts"]
    is_seen = label_counts > 0
    # A class without labels is treated as the commonest, so that nothing favours it.
    shares = np.where(is_seen, label_counts, label_counts.max()) / label_counts.sum()
    if shares.min() >= RARE_SHARE / is_seen.sum():
        return Calibration(class_shares=shares.tolist())
    multiple = 1.0
    support = totals["decision_counts"][0, 1]
    if np.count_nonzero(support) > 1:
        objective = get_builtin_metrics()[str(metric.threshold_objective)]
        scores = np.array(list(map(objective.score_statistics, totals["decision_counts"])))
        kernel = np.exp(-0.5 * np.square((_MULTIPLES[:, None] - _MULTIPLES) / _SMOOTHING_WIDTH))
        # Of equally good multiples, the nearest to 1 wins.
        scores = kernel @ scores / kernel.sum(1) - 1e-3 * np.abs(_MULTIPLES - 1)
        gain = scores.max() - np.interp(1, _MULTIPLES, scores)
        if gain * np.sqrt(support[support > 0].min()) > _MIN_GAIN:
            multiple = _MULTIPLES[scores.argmax()]
    offsets = multiple * _get_prior_offsets(shares, output_kind)
    return Calibration(class_shares=shares.tolist(), class_offsets=offsets.tolist())


def _get_prior_offsets(shares: np.ndarray, output_kind: OutputKind) -> np.ndarray:
    """Return the offsets that favour the classes that are more probable than their `shares`."""
    values = np.log(shares) if output_kind == "logits" else shares
    return np.asarray(values.max() - values)


def sum_reliability(labels: np.ndarray, outputs: np.ndarray, output_kind: OutputKind) -> np.ndarray:
    """Sum the rows, probabilities and outcomes by bin: of class 1 of two, else of the top class."""
    outputs = outputs.astype(float)
    if output_kind == "logits":
        weights = np.exp(outputs - outputs.max(1, keepdims=True))
    else:
        weights = outputs.clip(min=_MIN_PROBABILITY)
    classes = np.ones(len(labels), int) if outputs.shape[1] == 2 else outputs.argmax(1)
    probabilities = weights[np.arange(len(labels)), classes] / weights.sum(1)
    bins = np.searchsorted(_RELIABILITY_EDGES, probabilities)
    # A bin may hold one row, whose exact probability would confirm a guess of its inputs.
    columns = (np.ones(len(labels)), probabilities.round(3), labels == classes)
    sums = [np.bincount(bins, column, len(_RELIABILITY_EDGES) + 1) for column in columns]
    return np.array(sums, float)
