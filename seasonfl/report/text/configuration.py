"""The description of an experiment's data, training settings and environment."""

import statistics
from collections import defaultdict

from seasonfl.report.arms import Arms, get_first_arm, has_forward_scores
from seasonfl.report.duplicates import get_run_source
from seasonfl.report.figures.style import truncate_text
from seasonfl.report.text.formatting import format_count, format_list
from seasonfl.report.text.labels import quote_label
from seasonfl.report.text.settings import format_setting, format_settings
from seasonfl.report.trends import find_main_trend
from seasonfl.report.used_settings import EXPLICIT_KEYS, get_swept_keys, select_used_settings
from seasonfl.results.experiment_result import ExperimentResult
from seasonfl.settings.layers import FlatSettings

# The labels name these, and the full report's table of settings has their values.
_SCENARIO_PREFIXES = ("phases.", "drift.", "detection.")
# As a common setting, one of these would contradict the common SGD settings of the other arms.
_MODELS_WITHOUT_SGD = ("ridge", "ensemble", "boosted-trees")


def split_settings(arms: Arms) -> tuple[FlatSettings, dict[str, FlatSettings]]:
    """Return the common settings of `arms`, and each arm's differing or tuned ones by name."""
    used = {name: select_used_settings(arm) for name, arm in arms.items()}
    swept_keys = {key for arm in arms.values() for key in get_swept_keys(arm)}
    common = {}
    for key in dict.fromkeys(key for settings in used.values() for key in settings):
        values = [settings[key] for settings in used.values() if key in settings]
        mode = statistics.mode(map(repr, values))
        matches = [value for value in values if repr(value) == mode]
        # An arm states each of `EXPLICIT_KEYS` that it uses, so it can override a majority.
        has_majority = key in EXPLICIT_KEYS and 2 * len(matches) > len(values)
        has_majority &= not (key == "model.name" and matches[0] in _MODELS_WITHOUT_SGD)
        if key not in swept_keys and (has_majority or len(matches) == len(arms)):
            common[key] = matches[0]
    return common, {
        name: {key: value for key, value in settings.items() if (key, value) not in common.items()}
        for name, settings in used.items()
    }


def describe_configuration(arms: Arms, classes: list[str]) -> list[str]:
    """Describe the data, the evaluation, the common settings and the tuning, a sentence each."""
    common, _ = split_settings(arms)
    first = get_first_arm(arms)
    source = str(common.get("data.source", "several sources"))
    name = format_setting("data.source", source.replace("\\", "/").rpartition("/")[2])
    task = f"{len(classes)} classes" if classes else "regression"
    split = "held-out" if first.data.held_out else "test"
    split = "validation" if first.config.data.evaluate_on == "validation" else split
    evaluation = f"after every round, on {first.data.test_rows:,} {split} samples"
    if has_forward_scores(arms):
        past = f", and {evaluation}" if first.data.test_rows else ""
        evaluation = f"prequential (test-then-train), on all samples of each period{past}"
    stated = {
        key: value
        for key, value in common.items()
        if key != "data.source" and not key.startswith("phases.")
    }
    scope = ", unless stated for a method" if len(arms) > 1 else ""
    sentences = [f"Data: {name} ({task}).", f"Evaluation: {evaluation}."]
    if stated:
        sentences.append(f"Settings{scope}: {format_settings(stated)}.")
    if trial_counts := [len(arm.sweep) for arm in arms.values() if arm.sweep]:
        qualifier = "up to " if len(set(trial_counts)) > 1 else ""
        max_trials = format_count(max(trial_counts), "trial")
        tuned_arms = format_count(len(trial_counts), "configuration")
        sentences.append(f"Tuning: {qualifier}{max_trials} for each of {tuned_arms}.")
    if any(arm.summary.epsilon for arm in arms.values()):
        sentences.append("ε is per run, and excludes tuning and other runs on the same data.")
    return sentences


def describe_arm_settings(arms: Arms) -> list[tuple[str, str]]:
    """Describe the differing settings of `arms`, as (label, text) for each arm or trend line."""
    _, arm_specific = split_settings(arms)
    entries = []
    if trend := find_main_trend(arms, min_share=0):
        axis, lines = trend
        for line in lines:
            points = [arm_specific.pop(name) for name in line.points]
            merged = {}
            for key in points[0]:
                values = [settings.get(key) for settings in points]
                if values.count(values[0]) == len(values):
                    merged[key] = values[0]
                elif not key.startswith(axis.keys):
                    merged[key] = values
            first, *_, last = map(axis.format_position, line.points.values())
            entries.append((f"{truncate_text(line.label)} ({first} to {last})", merged))
    entries += [
        (truncate_text(arms[name].label, 50), settings) for name, settings in arm_specific.items()
    ]
    sentences = []
    for label, settings in entries:
        stated = {key: settings[key] for key in settings if not key.startswith(_SCENARIO_PREFIXES)}
        if stated:
            sentences.append((f"{label}:", f"{format_settings(stated)}."))
    return sentences


def describe_environment(*results: ExperimentResult) -> list[str]:
    """Describe where the runs were computed, and which of them are another experiment's."""
    sentences = []
    labels_by_source = defaultdict(list)
    for result in results:
        precisions = set()
        for arm in result.arms.values():
            if source := get_run_source(arm):
                labels_by_source[source].append(quote_label(arm.label))
            else:
                precisions |= {run.precision for run in arm.runs}
        build = result.environment
        commit = f" (commit {build.commit})" if build.commit else ""
        if precisions:
            sentences.append(
                f"Computed on {build.hardware} in {format_list(sorted(precisions))}, "
                f"with seasonfl {build.seasonfl}{commit} and torch {build.torch}."
            )
    return [*dict.fromkeys(sentences)] + [
        f"The runs of {format_list(labels)} are from “{source}”."
        for source, labels in labels_by_source.items()
    ]
