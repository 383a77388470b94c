"""An experiment's arms and baselines, ranked by forward score."""

from functools import cached_property

import numpy as np

from seasonfl.report.arms import rank_arms
from seasonfl.report.scale import Scale
from seasonfl.results.estimates import Estimate
from seasonfl.results.experiment_result import ExperimentResult
from seasonfl.results.forgetting import get_metric_sign
from seasonfl.results.forward import ForwardScores

_LOCAL = "local"
_POOLED = ("linear", "boosting")


class Ranking:
    """The ranking of an experiment that has forward scores. Arms and baselines are best first."""

    def __init__(self, result: ExperimentResult) -> None:
        self.result = result
        self.order = rank_arms(result.arms)
        forward_arms = result.get_arm_forward_scores()
        self.best_name = self.order[0]
        self.best = forward_arms[self.best_name]
        self.provisional_periods = result.arms[self.best_name].data.provisional_periods
        self.paired_arms = self._select_paired(forward_arms)
        """All arms scored on the same rows as the best arm, including controls."""
        self.baselines = self._select_paired(result.get_baseline_forward_scores())
        others = [*self.paired_arms.values(), *self.baselines.values()]
        differences = (scores.estimate_difference(self.best) for scores in others)
        self.scale = Scale.from_values(self.best.score, [self.best.mean]).adjust_precision(
            differences
        )

    @property
    def local_baseline(self) -> ForwardScores | None:
        """The scores of local-only training, unless that is the best arm."""
        arms = self.result.arms
        controls = (
            scores
            for name, scores in self.paired_arms.items()
            if arms[name].config.control == _LOCAL
        )
        baseline = self.baselines.get(_LOCAL) or next(controls, None)
        return None if baseline is self.best else baseline

    @property
    def ensemble(self) -> ForwardScores | None:
        """The best arm that records the weights of its members."""
        arms = self.paired_arms.values()
        return next((scores for scores in arms if scores.runs[0].member_weights), None)

    @property
    def simple_baselines(self) -> list[ForwardScores]:
        """The baselines that train no neural network."""
        return [scores for name, scores in self.baselines.items() if name != _LOCAL]

    @property
    def pooled_baselines(self) -> list[ForwardScores]:
        """The baselines that are fitted on the pooled rows of all clients."""
        return [scores for name, scores in self.baselines.items() if name in _POOLED]

    @property
    def reference_baselines(self) -> list[ForwardScores]:
        """The simple baselines and local-only training."""
        return (
            [*self.simple_baselines, self.local_baseline]
            if self.local_baseline
            else self.simple_baselines
        )

    @property
    def strongest_baselines(self) -> list[ForwardScores]:
        """The best simple baseline and local-only training."""
        return (
            [*self.simple_baselines[:1], self.local_baseline]
            if self.local_baseline
            else self.simple_baselines[:1]
        )

    @cached_property
    def client_scores(self) -> dict[str, Estimate]:
        """The best arm's score on each client, worst first."""
        scores = {
            name: self.best.estimate_client_score(name) for name in self.best.runs[0].clients or {}
        }
        defined_scores = {name: score for name, score in scores.items() if score}
        return dict(
            sorted(defined_scores.items(), key=lambda pair: self.orient_score(pair[1].mean))
        )

    @property
    def period_unit(self) -> str:
        """The name of one period, such as "month"."""
        period = self.get_data_setting("period")
        return period if period.isalpha() and period != "value" else "period"

    def get_data_setting(self, key: str) -> str:
        return str(self.result.arms[self.best_name].config.written["data"].get(key) or "")

    def orient_score(self, value: float) -> float:
        """Flip the sign of `value`, a score or a difference, if lower scores are better."""
        return get_metric_sign(self.best.score) * value

    def _select_paired(self, scores: dict[str, ForwardScores]) -> dict[str, ForwardScores]:
        paired = [(name, entry) for name, entry in scores.items() if entry.is_comparable(self.best)]
        return dict(sorted(paired, key=lambda pair: -self.orient_score(pair[1].mean.mean)))


def compute_member_weights(scores: ForwardScores) -> dict[str, np.ndarray]:
    """Return each member's mean weight in each evaluated period, by descending mean weight."""
    weights = {
        member: np.array([(run.member_weights or {})[member] for run in scores.runs], float)
        for member in scores.runs[0].member_weights or {}
    }
    means = {
        member: np.nan_to_num(values[:, scores.evaluated_periods]).mean(0)
        for member, values in weights.items()
    }
    return dict(sorted(means.items(), key=lambda item: -item[1].mean()))
