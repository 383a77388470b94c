"""Grouping of experiments into studies, and of a study's experiments into series."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from seasonfl.report.duplicates import is_duplicate
from seasonfl.report.text.formatting import capitalize_first, format_list
from seasonfl.results.experiment_result import ExperimentResult

Results = dict[str, ExperimentResult]
"""Experiment results, keyed by the stem of their metrics file."""
MAX_DETAILED_EXPERIMENTS = 3
"""The maximum number of experiments that are named or reported individually."""


@dataclass(frozen=True)
class Series:
    """One or more experiments of a study that run the same arms on different data or schedules."""

    study_name: str
    results: Results

    @property
    def has_mixed_metrics(self) -> bool:
        return len({result.score for result in self.results.values()}) > 1

    @property
    def primary_name(self) -> str:
        """The name of the experiment with the most concepts, or of the first one on a tie."""

        def count_concepts(name: str) -> int:
            runs = (arm.first_run for arm in self.results[name].arms.values())
            histories = (history for run in runs for history in (run.concepts or {}).values())
            return len({concept for history in histories for concept in history})

        return max(self.results, key=count_concepts)

    @cached_property
    def _title_parts(self) -> tuple[str, list[str], str]:
        """The titles' common prefix, the distinct part of each title, and their common suffix."""
        titles = [result.title.split() for result in self.results.values()]
        if len({*map(tuple, titles)}) < max(2, len(titles)):
            return " ".join(titles[0]), list(self.results), ""
        prefix_length = len(os.path.commonprefix([words[:-1] for words in titles]))
        # Keep a number with the word before it.
        while prefix_length and not titles[0][prefix_length][0].isalpha():
            prefix_length -= 1
        suffix_length = len(os.path.commonprefix([words[:prefix_length:-1] for words in titles]))
        parts = [" ".join(words[prefix_length : len(words) - suffix_length]) for words in titles]
        return (
            " ".join(titles[0][:prefix_length]),
            parts,
            " ".join(titles[0][len(titles[0]) - suffix_length :]),
        )

    @property
    def short_titles(self) -> dict[str, str]:
        """The distinct part of each experiment's title, by experiment name."""
        return dict(zip(self.results, map(capitalize_first, self._title_parts[1]), strict=True))

    @property
    def title(self) -> str:
        prefix, parts, suffix = self._title_parts
        if parts == list(self.results):
            return prefix
        middle = (
            format_list(parts)
            if len(parts) <= MAX_DETAILED_EXPERIMENTS
            else f"{len(parts)} data sets"
        )
        if not prefix and not suffix:
            prefix = f"{capitalize_first(self.study_name.replace('_', ' '))} on"
        return " ".join(filter(None, [prefix, middle, suffix]))

    @property
    def question(self) -> str:
        """The primary experiment's question, followed by any substantially different ones."""
        primary = self.results[self.primary_name].question
        questions = (result.question for result in self.results.values())
        others = [
            text
            for text in questions
            if SequenceMatcher(a=primary, b=text, autojunk=False).ratio() < 0.8
        ]
        return " ".join(dict.fromkeys([primary, *others[: MAX_DETAILED_EXPERIMENTS - 1]])).strip()

    def is_compatible(self, result: ExperimentResult) -> bool:
        """Return True if `result` shares at least half the arms, and one table can hold both."""
        first = next(iter(self.results.values()))
        intersection = first.arms.keys() & result.arms
        union = first.arms.keys() | result.arms
        kinds = {
            "forward" if experiment.get_arm_forward_scores() else experiment.score
            for experiment in (first, result)
        }
        return len(kinds) == 1 and len(intersection) > 1 and 2 * len(intersection) >= len(union)


def merge_extensions(study: Results) -> Results:
    """Merge each experiment that adds arms to another, and repeats at least one, into that one."""
    merged: Results = {}
    for name, result in sorted(study.items()):
        for base_name, base in merged.items():
            common = [(arm, base.arms[key]) for key, arm in result.arms.items() if key in base.arms]
            added = {
                key: arm.model_copy(update={"run_source": result.title})
                for key, arm in result.arms.items()
                if key not in base.arms and not arm.forward
            }
            if common and added and all(is_duplicate(*arms, False) for arms in common):
                title = f"{base.title}, plus {format_list([arm.label for arm in added.values()])}"
                update = {"title": title, "arms": base.arms | added}
                merged[base_name] = base.model_copy(update=update)
                break
        else:
            merged[name] = result
    return merged


def split_into_series(study_name: str, study: Results) -> list[Series]:
    """Split `study` into series: first the one with the experiment `study_name`, then by length."""
    all_series: list[Series] = []
    for name in sorted(study):
        compatible = [series for series in all_series if series.is_compatible(study[name])]
        if compatible:
            compatible[0].results[name] = study[name]
        else:
            all_series.append(Series(study_name, {name: study[name]}))
    return sorted(
        all_series, key=lambda series: (study_name not in series.results, -len(series.results))
    )


def group_by_study(results: Results) -> dict[str, Results]:
    """Group `results` by study name. An experiment without one is a study by itself."""
    studies: dict[str, Results] = defaultdict(dict)
    for name in sorted(results):
        studies[_get_study_name(results[name]) or name][name] = results[name]
    return dict(studies)


def _get_study_name(result: ExperimentResult) -> str:
    """Return `result.study` or, for older metrics files, the study module in the command."""
    match = re.match(r"python -m studies\.(?:\w+\.)*(\w+)", result.command)
    return result.study or (match[1] if match else "")
