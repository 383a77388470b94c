"""The results of an experiment: the settings, runs and summary of each arm."""

from dataclasses import asdict, replace
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

from seasonfl.data.metrics import Metric, get_builtin_metrics
from seasonfl.results.arm_config import ArmConfig
from seasonfl.results.estimates import Estimate, compute_estimate_if_complete
from seasonfl.results.fields import Count, Number, StoredRecord
from seasonfl.results.forward import BaselineResult, ForwardScores, PeriodScores
from seasonfl.results.run_result import RunResult
from seasonfl.results.summary import Summary, summarize_runs

FORMAT = 1


class DataSizes(StoredRecord):
    test_rows: Count
    held_out: bool
    """Whether the test rows were held out from the training data."""
    input_shape: list[Count] = Field(strict=False)
    rows: Count | None = None
    """The total number of rows read."""
    phase_rows: list[Count] | None = None
    label_digest: str | None = None
    """For time-stamped data: a digest of the labels, to detect arms with different targets."""
    provisional_periods: list[str] = []
    """The last periods, whose scores change when later rows extend or label them."""


class Trial(StoredRecord):
    values: dict[str, Any]
    validation_accuracy: Number | None
    """The main metric on the validation rows or tuning periods. None if the trial failed."""
    chosen: bool
    error: str | None = None
    """The error message, if the trial raised an exception rather than diverged."""


class RunError(StoredRecord):
    seed: Count | None
    """The seed of the failed run. None for a baseline without a seed."""
    message: str


class Failure(StoredRecord):
    """An arm, sweep trial or baseline with a failed run. It has no summary and no rank."""

    kind: Literal["arm", "trial", "baseline"]
    name: str
    """The name of the arm (also for a trial) or of the baseline."""
    label: str
    errors: list[RunError] = Field(min_length=1)
    finished_runs: list[RunResult] = []
    """The runs of the other seeds. Their mean would be biased, so it is not computed."""


class ArmResult(StoredRecord):
    """The results of one arm. `ExperimentResult` sets its `_score` and `_tuning_periods`."""

    label: str
    config: ArmConfig
    citations: list[str] = []
    data: DataSizes
    runs: list[RunResult] = Field(min_length=1)
    sweep: list[Trial] = []
    _score: Metric = PrivateAttr()
    _tuning_periods: int = PrivateAttr()

    @property
    def score(self) -> Metric:
        return self._score

    @cached_property
    def summary(self) -> Summary:
        return summarize_runs(self.runs, self.config, self.score, self._tuning_periods)

    @cached_property
    def forward(self) -> ForwardScores | None:
        """The prequential scores.

        None without time-stamped data, under privacy, and for a control that trains on future
        periods.
        """
        runs = [run.forward for run in self.runs if run.forward]
        steps = self.summary.steps
        if self.summary.forward is None:
            return None
        scores = ForwardScores(
            self.label,
            runs,
            [run.seed for run in self.runs],
            [phase.name for phase in self.config.phases[: len(runs[0].rows)]],
            [*self.config.target, self.data.label_digest],
            self.score,
            self._tuning_periods,
            steps.mean if steps else None,
        )
        return scores if scores.evaluated_periods else None

    @property
    def first_run(self) -> RunResult:
        """A representative run. All runs have the same phases and metrics."""
        return self.runs[0]

    def estimate_final_difference(self, other: "ArmResult") -> Estimate | None:
        """Estimate the difference from `other` in the final score, paired by common seed."""
        other_scores = {run.seed: run.get_final_score(other.score) for run in other.runs}
        return compute_estimate_if_complete(
            run.get_final_score(self.score) - other_scores[run.seed]
            for run in self.runs
            if run.seed in other_scores
        )

    @model_validator(mode="before")
    @classmethod
    def _drop_stored_summary(cls, values: Any) -> Any:
        """Drop the stored summary. It is recomputed, so it always matches the runs."""
        if not isinstance(values, dict):
            return values
        return {key: value for key, value in values.items() if key != "summary"}

    @model_validator(mode="after")
    def _validate_runs(self) -> Self:
        def get_structure(run: RunResult) -> list[Any]:
            measured_keys = [set(run.scores), not run.per_class_accuracy]
            periods = run.forward and len(run.forward.rows)  # row counts may differ between seeds
            return [run.phase, list(run.phase_classes), periods, measured_keys]

        if len({run.seed for run in self.runs}) < len(self.runs):
            raise ValueError(
                f"runs must have distinct seeds; got {[run.seed for run in self.runs]}"
            )
        if any(get_structure(run) != get_structure(self.first_run) for run in self.runs):
            raise ValueError("all runs of an arm must have the same phases, periods and metrics")
        if (forward := self.first_run.forward) and len(forward.rows) > len(self.config.phases):
            raise ValueError(
                f"forward has {len(forward.rows)} periods, "
                f"but config.phases has only {len(self.config.phases)}"
            )
        return self


class Environment(StoredRecord):
    """The environment keys that the report shows. The file contains more."""

    seasonfl: str
    commit: str | None = None
    torch: str
    hardware: str


class ExperimentResult(StoredRecord):
    """The content of one metrics file."""

    format: int = FORMAT
    title: str
    question: str = ""
    study: str = ""
    quick: bool = False
    command: str = ""
    score: str = "accuracy"
    """The name of the main metric, by which arms are ranked."""
    classes: list[str]
    """The class names. Empty for regression."""
    environment: Environment
    arms: dict[str, ArmResult]
    """The arms whose seeds all finished, by name."""
    tuning_periods: Count = 0
    """The number of initial periods that sweeps were scored on. Prequential means exclude them."""
    baselines: dict[str, BaselineResult] = {}
    failures: list[Failure] = []

    def get_metrics(self) -> dict[str, Metric]:
        """Return the built-in metrics, and the user's metric if the runs have one, by name."""
        definitions = (arm.first_run.custom_metric for arm in self.arms.values())
        custom_metrics = {item.name: item.create_metric() for item in definitions if item}
        return get_builtin_metrics() | custom_metrics

    def get_arm_forward_scores(self) -> dict[str, ForwardScores]:
        return {name: arm.forward for name, arm in self.arms.items() if arm.forward}

    def get_baseline_forward_scores(self) -> dict[str, ForwardScores]:
        """Return the prequential scores of each baseline that is scored on all clients."""
        scores = self._truncate_baselines().items()
        return {name: entry for name, entry in scores if not self.baselines[name].sampled_clients}

    def get_sample_comparisons(self) -> dict[str, tuple[ForwardScores, ForwardScores]]:
        """Return for each baseline on a sample of clients its arm's scores there, and its own."""
        comparisons = {}
        for name, scores in self._truncate_baselines().items():
            baseline = self.baselines[name]
            if baseline.sampled_clients and (arm := self._get_reference_arm(baseline)):
                runs = [
                    PeriodScores(scores={arm.score.name: run.sample_scores or []}, rows=other.rows)
                    for run, other in zip(arm.runs, scores.runs, strict=True)
                ]
                comparisons[name] = replace(arm, runs=runs), scores
        return comparisons

    def _truncate_baselines(self) -> dict[str, ForwardScores]:
        """Return the prequential scores of each baseline, truncated to the periods of its arm."""
        truncated = {}
        for name, baseline in self.baselines.items():
            if arm := self._get_reference_arm(baseline):
                truncated[name] = replace(
                    arm,
                    label=baseline.label,
                    runs=[run.truncate_periods(len(arm.periods)) for run in baseline.runs],
                    seeds=arm.seeds if baseline.arm else None,
                    steps=baseline.steps,
                )
        return {
            name: baseline for name, baseline in truncated.items() if baseline.evaluated_periods
        }

    def _get_reference_arm(self, baseline: BaselineResult) -> ForwardScores | None:
        """Return the arm on whose rows `baseline` is scored: `baseline.arm`, or else the first."""
        arms = self.get_arm_forward_scores()
        return arms.get(baseline.arm or next(iter(arms), ""))

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON-serializable dicts and lists, including the summaries."""
        values = self.model_dump()
        baselines = self.get_baseline_forward_scores()
        for name, arm in self.arms.items():
            others = {key: other for key, other in self.arms.items() if key != name}
            differences = {
                key: arm.estimate_final_difference(other) for key, other in others.items()
            }
            record = values["arms"][name]
            record["data"] = arm.data.model_dump(exclude_defaults=True)
            record["summary"] = arm.summary.to_dict() | {
                "final_minus": _serialize_estimates(differences)
            }
            if arm.forward:
                other_forward_scores = {key: other.forward for key, other in others.items()}
                record["summary"] |= _summarize_forward_scores(
                    arm.forward, other_forward_scores, baselines
                )
            if not arm.sweep:
                del record["sweep"]
            for trial in record.get("sweep", []):
                if trial["error"] is None:
                    del trial["error"]
        if not self.failures:
            del values["failures"]
        for name, (federated, alone) in self.get_sample_comparisons().items():
            baselines[name] = alone
            values["baselines"][name]["arm_forward"] = federated.mean.mean
            differences = {name: federated.estimate_difference(alone)}
            summary = values["arms"][self.baselines[name].arm]["summary"]
            summary["forward_minus_baseline"] |= _serialize_estimates(differences)
        for name, record in values["baselines"].items():
            if record["sampled_clients"] is None:
                del record["sampled_clients"]
            record["forward"] = baselines[name].mean.mean if name in baselines else None
            for key in ("coverage", "interval_score"):
                if estimate := getattr(baselines.get(name), key, None):
                    record[key] = estimate.mean
        return values

    @model_validator(mode="after")
    def _validate_arms(self) -> Self:
        if not self.arms and not self.failures:
            raise ValueError("arms and failures must not both be empty")
        metric = self.get_metrics().get(self.score)
        for name, arm in self.arms.items():
            if metric is None:
                raise ValueError(f"this version of seasonfl has no score {self.score!r}")
            arm._score = metric
            arm._tuning_periods = self.tuning_periods
            for run in arm.runs:
                if len(run.get_curve(metric)) != len(run.phase):
                    raise ValueError(f"a run of arm {name} lacks its {metric.name} in some round")
                if not _is_consistent_with_classes(run, len(self.classes)):
                    raise ValueError(f"a run of arm {name} does not fit the list of classes")
        for name, baseline in self.baselines.items():
            if not _is_consistent_with_arm(baseline, self._get_reference_arm(baseline)):
                raise ValueError(f"baseline {name} does not fit the arms' periods and seeds")
        return self


def _summarize_forward_scores(
    forward: ForwardScores,
    arms: dict[str, ForwardScores | None],
    baselines: dict[str, ForwardScores],
) -> dict[str, Any]:
    metrics = {
        name: metric
        for name, metric in (get_builtin_metrics() | {forward.score.name: forward.score}).items()
        if name in forward.runs[0].scores
    }
    return {
        "forward_scores": _serialize_estimates(
            {name: forward.estimate_mean(metric) for name, metric in metrics.items()}
        ),
        "worst_period": asdict(forward.estimate_period_score(forward.periods_worst_first[0])),
        **_serialize_estimates(
            {
                "worst_period_coverage": forward.worst_period_coverage,
                "worst_period_interval_score": forward.worst_period_interval_score,
            }
        ),
        "forward_minus": _serialize_estimates(
            {name: forward.estimate_difference(arm) if arm else None for name, arm in arms.items()}
        ),
        "forward_minus_baseline": _serialize_estimates(
            {name: forward.estimate_difference(baseline) for name, baseline in baselines.items()}
        ),
    }


def _serialize_estimates(estimates: dict[str, Estimate | None]) -> dict[str, Any]:
    return {name: estimate and asdict(estimate) for name, estimate in estimates.items()}


def _is_consistent_with_arm(baseline: BaselineResult, arm: ForwardScores | None) -> bool:
    return arm is None or (
        len(baseline.runs) == (len(arm.runs) if baseline.arm else 1)
        and all(len(run.rows) >= len(arm.periods) for run in baseline.runs)
        and (not baseline.sampled_clients or all(run.sample_scores for run in arm.runs))
    )


def _is_consistent_with_classes(run: RunResult, class_count: int) -> bool:
    labels = (label for classes in run.phase_classes.values() for label in classes)
    widths = {len(row) for row in run.per_class_accuracy or []}
    return (
        widths <= {class_count} and 0 not in widths and all(label < class_count for label in labels)
    )
