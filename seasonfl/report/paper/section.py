"""The report section on the paper's five cases. Every statement is computed from the metrics."""

from seasonfl.report import Section
from seasonfl.report.arms import Arms, describe_seeds, get_evaluation_split, get_first_arm
from seasonfl.report.figures.curves import get_class_curves, get_score_curves, plot_curves
from seasonfl.report.figures.heatmaps import format_heatmaps_caption, plot_heatmaps
from seasonfl.report.figures.style import assign_styles
from seasonfl.report.paper.figures import plot_ablation, plot_radar
from seasonfl.report.paper.overview import QUESTION, write_overview
from seasonfl.report.paper.published import (
    ABLATION,
    CASES,
    CENTRALIZED,
    FEDAVG,
    NO_DRIFT,
    REPLAY,
    get_phase_names,
    has_paper_settings,
    write_comparison,
)
from seasonfl.report.pdf.builder import PdfBuilder
from seasonfl.report.pdf.experiment import write_warnings
from seasonfl.report.scale import Scale
from seasonfl.report.tables import columns
from seasonfl.report.tables.metrics import create_cost_table, create_metrics_table
from seasonfl.report.tables.settings import create_arms_table, create_phases_table
from seasonfl.report.text.configuration import (
    describe_arm_settings,
    describe_configuration,
    describe_environment,
)
from seasonfl.report.text.failures import summarize_failures
from seasonfl.report.text.findings import Finding, describe_final_difference
from seasonfl.report.text.formatting import format_list
from seasonfl.report.text.labels import quote_label
from seasonfl.results.experiment_result import ArmResult, ExperimentResult
from seasonfl.utils.errors import InputError


def write_paper(builder: PdfBuilder, cases: dict[str, ExperimentResult], has_studies: bool) -> None:
    missing = [f"{case}.py" for case in CASES if case not in cases]
    caveats = summarize_failures(cases.values())
    cases = {case: cases[case] for case in CASES if case in cases and cases[case].arms}
    case_arms = {case: get_first_arm(result.arms) for case, result in cases.items()}
    main_arms = _collect_main_arms(cases)
    ablation_arms = cases[ABLATION].arms if ABLATION in cases else {}
    quick = any(result.quick for result in cases.values())
    differing = _find_differing_sections(case_arms)
    classes = next(iter(cases.values())).classes
    if any(result.classes != classes for result in cases.values()):
        class_counts = {case: len(result.classes) for case, result in cases.items()}
        raise InputError(
            "the cases were run on different data: their classes must be identical "
            f"(class counts: {class_counts}); run python main.py again"
        )
    if not all(arm.first_run.per_class_accuracy for arm in (main_arms | ablation_arms).values()):
        raise InputError(
            "the paper's cases need each class's accuracy, but a metrics file has no "
            "per_class_accuracy; run python main.py again"
        )

    paper_findings = _create_findings(case_arms, ablation_arms, is_comparable=not differing)
    if has_studies:
        builder.add_heading(
            "The paper's experiments", 1, summary=paper_findings[0].answer if paper_findings else ""
        )
        builder.add_warnings(caveats)
    write_warnings(builder, list(cases.values()))
    if differing:
        builder.add_warning(
            f"The cases were run with different {format_list(differing)} settings, so they "
            "cannot be compared with each other. Run python main.py to rerun them all."
        )
    source = "These are the experiments of Kokkula, David and Baruah (arXiv 2601.13456)."
    builder.add_question(source if has_studies else f"{QUESTION} {source}")
    builder.add_findings(paper_findings)
    if missing:
        builder.add_text(f"Not run yet: {format_list(missing)}.")
    _write_results(builder, case_arms, main_arms, ablation_arms, classes, quick)
    builder.add_heading("Comparison with the paper", 2)
    write_comparison(builder, cases)
    builder.add_heading("Limitations", 2)
    builder.add_bullets(_list_limitations(case_arms, classes))

    builder.add_heading("Setup" if has_studies else "Setup and costs", 2)
    sentences = describe_configuration(main_arms | ablation_arms, classes)
    if has_studies:  # otherwise a table has them
        sentences += map(" ".join, describe_arm_settings(main_arms))
    builder.add_text(" ".join(sentences))
    if drift_arm := case_arms.get(FEDAVG) or case_arms.get(REPLAY) or case_arms.get(ABLATION):
        builder.add_table(create_phases_table(drift_arm, classes), "paper_")
    details = [
        create_arms_table(main_arms | ablation_arms),
        create_cost_table(main_arms | ablation_arms),
    ]
    if ablation_arms:
        table_columns = [columns.FINAL, columns.LOWEST, columns.BUFFER_SIZE]
        split = get_evaluation_split(ablation_arms)
        caption = f"Buffer size: {split} accuracy in percent; {describe_seeds(ablation_arms)}."
        details.append(create_metrics_table("ablation", caption, ablation_arms, table_columns))
    for table in details:
        if has_studies:
            builder.export_table(table, "paper_")
        else:
            builder.add_table(table, "paper_")
    commands = dict.fromkeys(filter(None, (result.command for result in cases.values())))
    environment = " ".join(describe_environment(*cases.values()))
    builder.add_commands(f"{environment} To rerun:", list(commands))


PAPER_SECTION = Section(
    title="Federated learning under seasonal drift",
    experiments=CASES,
    write_overview=write_overview,
    write_body=write_paper,
    file_pattern=(
        "figures/(fig1_recovery_curve|fig2_fedavg_heatmap|fig3_replay_heatmap"
        "|fig4_robustness_radar|fig5_buffer_ablation|overview)"
        "|tables/paper_(ablation|arms|costs|phases|published|summary)"
    ),
)


def _find_differing_sections(arms: Arms) -> list[str]:
    """Return the settings sections in which `arms` differ, skipping keys that a file lacks."""
    first, *others = (arm.config for arm in arms.values())
    differing = set()
    settings = first.to_flat_settings()
    for other in others:
        differing |= {
            key.partition(".")[0]
            for key, value in other.to_flat_settings().items()
            if settings.get(key, value) != value
        }
        if get_phase_names(other) != get_phase_names(first):
            differing.add("phases")
    return [
        section for section in ("data", "federation", "phases", "model") if section in differing
    ]


def _collect_main_arms(cases: dict[str, ExperimentResult]) -> Arms:
    """Collect the arms of all `cases` except the ablation."""
    arms: Arms = {}
    for case, result in cases.items():
        if case != ABLATION:
            for name, arm in result.arms.items():
                arms[f"{case}.{name}" if name in arms else name] = arm
    return arms


def _format_final_accuracy(arm: ArmResult) -> str:
    return f"{arm.summary.final.mean:.1f}%"


def _create_findings(case_arms: Arms, ablation_arms: Arms, is_comparable: bool) -> list[Finding]:
    findings = []
    if drift_arms := [case_arms[case] for case in (FEDAVG, REPLAY) if case in case_arms]:
        phrases = [
            f"{_format_final_accuracy(arm)} for {quote_label(arm.label)}" for arm in drift_arms
        ]
        detail = [*map(_describe_forgetting, drift_arms)]
        if is_comparable and len(drift_arms) == 2:
            fedavg, replay = drift_arms
            comparison = describe_final_difference(
                replay,
                fedavg,
                Scale.from_arms(case_arms),
                quote_label(fedavg.label),
            )
            detail.append(f"Its final accuracy is {comparison}.")
        findings.append(
            Finding(
                f"Under drift, the final accuracy is {' and '.join(phrases)}.", " ".join(detail)
            )
        )
    if stationary_arms := [
        case_arms[case] for case in (NO_DRIFT, CENTRALIZED) if case in case_arms
    ]:
        phrases = [
            f"{quote_label(arm.label)} reaches {_format_final_accuracy(arm)}"
            for arm in stationary_arms
        ]
        findings.append(Finding("", f"For reference, {' and '.join(phrases)}."))
    if len(ablation_arms) > 1:
        counts = format_list([str(arm.config.buffer.per_class) for arm in ablation_arms.values()])
        finals = format_list([*map(_format_final_accuracy, ablation_arms.values())])
        detail_text = f"With {counts} stored images per class, replay reaches {finals}."
        findings.append(Finding("", detail_text))
    return findings


def _describe_forgetting(arm: ArmResult) -> str:
    first_span = arm.first_run.phase_spans[0]
    lowest = arm.summary.lowest_after_init
    final = get_class_curves(arm)[:, -1].mean(0)
    forgotten_count = (final < 5).sum()
    outcome = f"ends with {forgotten_count or 'none'} of the {len(final)} classes below 5%"
    if lowest is None:
        return f"{quote_label(arm.label)} {outcome}."
    initial_accuracy = get_score_curves(arm)[:, first_span.stop - 1].mean()
    return (
        f"{quote_label(arm.label)} has {initial_accuracy:.1f}% after the {first_span.phase} phase, "
        f"later a minimum of {lowest.mean:.1f}%, and {outcome}."
    )


def _write_results(
    builder: PdfBuilder,
    case_arms: Arms,
    main_arms: Arms,
    ablation_arms: Arms,
    classes: list[str],
    quick: bool,
) -> None:
    all_arms = main_arms | ablation_arms
    styles = assign_styles([list(all_arms)])
    seeds = describe_seeds(all_arms)
    metric_name = f"{get_evaluation_split(all_arms)} accuracy"
    bands = "" if seeds == "one seed" else " Mean and range over seeds."
    if main_arms:
        caption = f"{metric_name.capitalize()} after every round (or epoch, if centralized).{bands}"
        builder.add_figure(
            plot_curves(main_arms, styles, 2.8), "fig1_recovery_curve", caption, quick
        )
        table_columns = [columns.FINAL, columns.PEAK, columns.LOWEST, columns.WORST_CLASS]
        table_columns.append(columns.FORGETTING)
        caption = f"{metric_name.capitalize()} in percent; {seeds}."
        builder.add_table(
            create_metrics_table("summary", caption, main_arms, table_columns), "paper_"
        )
    for case, name in {FEDAVG: "fig2_fedavg_heatmap", REPLAY: "fig3_replay_heatmap"}.items():
        if case in case_arms:
            arm = {case: case_arms[case]}
            caption = f"{case_arms[case].label}. {format_heatmaps_caption(arm)}"
            builder.add_figure(plot_heatmaps(arm, classes), name, caption, quick)
    if main_arms:
        caption = f"Final per-class {metric_name}. The rings are at 25, 50, 75 and 100%."
        builder.add_figure(
            plot_radar(main_arms, classes, styles), "fig4_robustness_radar", caption, quick
        )
    if ablation_arms:
        caption = f"Buffer size ablation.{bands}"
        builder.add_figure(
            plot_ablation(ablation_arms, styles), "fig5_buffer_ablation", caption, quick
        )


def _list_limitations(case_arms: Arms, classes: list[str]) -> list[str]:
    limitations = []
    drift_arm = case_arms.get(REPLAY) or case_arms.get(FEDAVG)
    if drift_arm:
        run = drift_arm.first_run
        first_phase = run.phase[0]
        if len(run.phase_classes[first_phase]) == len(classes):
            limitations.append(
                f"{first_phase} contains all {len(classes)} classes, so no later class is new."
            )
    if REPLAY in case_arms and has_paper_settings(REPLAY, case_arms[REPLAY]):
        limitations.append(
            "The fill-up buffer is full after round 1, so it never stores a seasonal image."
        )
    steps = {
        case: arm.summary.steps.mean
        for case, arm in case_arms.items()
        if arm.summary.steps and arm.summary.steps.mean
    }
    if steps.get(REPLAY, 0) > steps.get(FEDAVG, float("inf")):
        limitations.append(
            f"Replay takes {steps[REPLAY] / steps[FEDAVG] - 1:.0%} more gradient steps than "
            "FedAvg. studies.memory has a control with equal steps."
        )
    if any(arm.config.drift.first_phase_only for arm in case_arms.values()):
        limitations.append(
            "The cases without drift train on the first phase's images only, so they are not "
            "an upper bound for a method under drift. studies.methods has a no-drift control."
        )
    if min(len(arm.runs) for arm in case_arms.values()) < 3:
        limitations.append("Fewer than 3 seeds do not show the variance. Add --seeds 3.")
    return [*limitations, "The drift is simulated, on one data set and one network."]
