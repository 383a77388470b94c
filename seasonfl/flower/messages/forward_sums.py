"""The forward scores of the model and of the baselines, as arrays that add over hosts."""

from collections import defaultdict
from typing import Any

import numpy as np

from seasonfl.federation.evaluation.forward import PendingRows, PeriodReply, PeriodScorer
from seasonfl.federation.evaluation.predictor import Predictor
from seasonfl.federation.job import Job
from seasonfl.flower.messages.protocol import ForwardRequest
from seasonfl.runner.baselines import DEFAULT_BASELINES, LOCAL, Baseline
from seasonfl.runner.baselines.constant import Majority
from seasonfl.utils.discovery import find_builtin_classes

MODEL_KEY = "model"
WITHHELD_KEY = "withheld"
"""The key of the number of sites that have too few rows in the period to send scores."""


def create_site_baselines(job: Job, names: list[str] | None) -> dict[str, Baseline]:
    """Create those of the baselines `names` that apply to `job` and need no pooled rows."""
    classes = find_builtin_classes(Baseline)
    baselines = {
        name: classes[name](job)
        for name in (DEFAULT_BASELINES if names is None else names)
        if name != LOCAL and not classes[name].needs_pooled_rows
    }
    return {name: baseline for name, baseline in baselines.items() if baseline.is_applicable()}


def score_period(
    scorer: PeriodScorer,
    predictor: Predictor,
    baselines: dict[str, Baseline],
    request: ForwardRequest,
    pending: dict[str, PendingRows],
) -> dict[str, PeriodReply]:
    """Score the rows of one host. The result and `pending` are keyed by model or baseline."""
    model_pending = pending.setdefault(MODEL_KEY, {})
    replies = {MODEL_KEY: scorer.score_model(request.period, predictor, model_pending)}
    for name, period_request in request.baselines.items():
        predictions = None
        if period_request.is_scored and period_request.period is not None:
            baselines[name].label_sums = request.label_sums
            predictions = baselines[name].predict_period(period_request.period)
        replies[name] = scorer.score_period(
            period_request, predictions, pending.setdefault(name, {})
        )
        if isinstance(baselines[name], Majority):
            # The server knows this prediction, so a step with one row would give its label.
            replies[name].statistics.pop("steps.scores", None)
    return replies


def flatten_statistics(replies: dict[str, PeriodReply], has_scores: bool) -> dict[Any, np.ndarray]:
    """Return the sums in `replies`. Without `has_scores`, those of this period are zeros."""
    arrays: dict[Any, np.ndarray] = {}
    for model, reply in replies.items():
        for name, array in reply.statistics.items():
            # The calibration sums wait on the site until they cover enough rows.
            is_released = has_scores or name.startswith(("calibration.", "train_label_count"))
            arrays[model, name] = array if is_released else np.zeros_like(array)
    return arrays


def flatten_client_scores(replies: dict[str, PeriodReply]) -> dict[Any, np.ndarray]:
    """Return the scalar scores of each client in `replies`. None becomes NaN."""
    return {
        (model, client, name): np.array(np.nan if score is None else score)
        for model, reply in replies.items()
        for client, scores in reply.clients.items()
        for name, score in scores.items()
    }


def unflatten_replies(arrays: dict[Any, np.ndarray]) -> dict[str, PeriodReply]:
    """Invert `flatten_statistics` and `flatten_client_scores`."""
    replies: dict[str, PeriodReply] = defaultdict(lambda: PeriodReply({}, {}))
    for (model, *client, name), array in arrays.items():
        if client:
            score = None if np.isnan(array) else array.item()
            replies[model].clients.setdefault(client[0], {})[name] = score
        else:
            replies[model].statistics[name] = array
    return dict(replies)
