"""The first page of a report that has studies as well as the paper's cases."""

from seasonfl.report.arms import Arms, get_first_arm
from seasonfl.report.duplicates import get_run_source
from seasonfl.report.figures.curves import format_curves_caption, plot_curves
from seasonfl.report.paper.published import FEDAVG, REPLAY, get_phase_names
from seasonfl.report.pdf.builder import PdfBuilder
from seasonfl.report.scale import Scale
from seasonfl.results.experiment_result import ArmResult, ExperimentResult

QUESTION = (
    "How much does federated averaging (FedAvg) forget when the clients' class distribution "
    "shifts with the seasons, and which methods prevent it?"
)
_SCENARIO_PREFIXES = ("data.", "federation.", "phases.", "drift.", "privacy.")
_ALL_SETTINGS = ("",)
_HEADLINE_TEMPLATES = {
    "fedavg": "FedAvg has a final test accuracy of {}.",
    "replay": "With client-side experience replay, as in “the paper” (Kokkula, David and Baruah "
    "2026), it reaches {}.",
    "recommended": "Federated logit-adjusted replay, the recommended preset, reaches {}.",
    "matched": "Its control, on the same samples without drift, reaches {}.",
    "closed-form": "Streaming federated ridge, a closed-form classifier on frozen features, "
    "reaches {}.",
}
"""Sentence templates, keyed by the arm names of the cases and the studies."""


def write_overview(builder: PdfBuilder, results: dict[str, ExperimentResult]) -> None:
    arms = _select_overview_arms(results)
    if not arms:
        return
    builder.add_question(QUESTION)
    scale = Scale.from_arms(arms)
    quick = any(result.quick for result in results.values())
    sentences = [
        _HEADLINE_TEMPLATES[name].format(scale.format_value(arm.summary.final))
        for name, arm in arms.items()
    ]
    builder.add_text(" ".join(sentences))
    caption = format_curves_caption(arms)
    builder.add_figure(plot_curves(arms, builder.styles), "overview", caption, quick, fill=True)
    builder.add_heading("Summary of the studies", 2, min_height=0)
    builder.add_small_print(
        [
            "A prequential score is measured on each period before training on it. Differences "
            "are in percentage points, and significant if their paired 95% confidence interval "
            "(CI), over seeds and any periods, excludes zero. A configuration that several "
            "studies contain has the same runs throughout: those with the most seeds."
        ]
    )


def _select_overview_arms(results: dict[str, ExperimentResult]) -> Arms:
    """Select the arms with the cases' data, drift and network, preferring those with most seeds."""
    cases = [results[case_arm] for case_arm in (FEDAVG, REPLAY) if case_arm in results]
    if not cases:
        return {}

    selected = {}
    case_arm = get_first_arm(cases[0].arms)
    case_arms = {name: arm for result in cases for name, arm in result.arms.items()}
    for name in _HEADLINE_TEMPLATES:
        candidates = [result.arms[name] for result in results.values() if name in result.arms]
        if name in case_arms:
            matching = [
                arm for arm in candidates if _has_same_settings(arm, case_arms[name], _ALL_SETTINGS)
            ]
        else:
            prefixes = (
                _SCENARIO_PREFIXES if name == "closed-form" else (*_SCENARIO_PREFIXES, "model.")
            )
            matching = [arm for arm in candidates if _has_same_settings(arm, case_arm, prefixes)]
        if matching:
            selected[name] = max(matching, key=lambda arm: (len(arm.runs), not get_run_source(arm)))
    return selected


def _has_same_settings(arm: ArmResult, other: ArmResult, prefixes: tuple[str, ...]) -> bool:
    """Compare the settings that start with `prefixes`, skipping keys that either file lacks."""
    settings = arm.config.to_flat_settings()
    other_settings = other.config.to_flat_settings()
    shared = [key for key in settings.keys() & other_settings.keys() if key.startswith(prefixes)]
    same_phases = get_phase_names(arm.config) == get_phase_names(other.config)
    return same_phases and all(settings[key] == other_settings[key] for key in shared)
