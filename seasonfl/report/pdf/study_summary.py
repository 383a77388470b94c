"""The one-page summary of a study: its questions, the findings, one figure and one table."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from seasonfl.report.alarms import count_alarms_by_rule
from seasonfl.report.arms import (
    describe_seeds,
    find_matched_controls,
    get_first_arm,
    group_by_scenario,
    has_forward_scores,
    has_tasks,
    rank_arms,
    select_candidates,
)
from seasonfl.report.figures.alarms import plot_alarms
from seasonfl.report.figures.assignments import (
    ASSIGNMENTS_CAPTION,
    plot_assignments,
    select_multi_model_arms,
)
from seasonfl.report.figures.comparisons import format_trend_caption, plot_final_scores, plot_trend
from seasonfl.report.figures.curves import MAX_CURVES_PER_PANEL, format_curves_caption, plot_curves
from seasonfl.report.figures.forward import format_forward_caption, plot_forward_scores
from seasonfl.report.figures.style import Styles
from seasonfl.report.pdf.builder import PdfBuilder
from seasonfl.report.pdf.experiment import write_warnings
from seasonfl.report.ranking import Ranking
from seasonfl.report.scale import Scale
from seasonfl.report.studies import (
    MAX_DETAILED_EXPERIMENTS,
    Results,
    Series,
    merge_extensions,
    split_into_series,
)
from seasonfl.report.tables import Cell, Table, columns
from seasonfl.report.tables.alarms import create_alarms_table
from seasonfl.report.tables.forward import create_datasets_table
from seasonfl.report.tables.metrics import create_main_table
from seasonfl.report.text.advice import compare_across_datasets, summarize_advice
from seasonfl.report.text.configuration import (
    describe_arm_settings,
    describe_configuration,
    describe_environment,
)
from seasonfl.report.text.failures import add_failed_rows, summarize_failures
from seasonfl.report.text.findings import Finding, create_findings
from seasonfl.report.text.formatting import format_list
from seasonfl.report.text.labels import quote_label
from seasonfl.report.trends import MAJORITY_SHARE, find_main_trend
from seasonfl.results.estimates import Estimate
from seasonfl.results.experiment_result import ArmResult, ExperimentResult

_MAX_ROWS = 22
_MAX_ASSIGNMENT_ARMS = 3
_LOCAL_LABEL = "Local training"


def write_study_summary(
    builder: PdfBuilder, name: str, study: Results, report_command: str
) -> None:
    """Write the summary page of `study`.

    The figure shows the main series. The table shows another series if one compares arms.
    """
    commands = dict.fromkeys(filter(None, (result.command for result in study.values())))
    study = merge_extensions(study)
    main, *others = split_into_series(name, study)
    all_findings = [_summarize_series(series) for series in [main, *others]]
    builder.start_page()
    caveats = summarize_failures(study.values())
    builder.add_heading(main.title, 1, summary=" ".join([all_findings[0][0].answer, *caveats]))
    write_warnings(builder, list(study.values()))
    builder.add_warnings(caveats)
    for series, series_findings in zip([main, *others], all_findings, strict=True):
        if series.question or series is not main:
            builder.add_question(series.question or series.title)
        builder.add_findings(series_findings)

    primary = study[main.primary_name]
    comparisons = [series for series in others if len(study[series.primary_name].arms) > 1]
    table_series = comparisons[-1] if comparisons and len(main.results) == 1 else main
    figure, caption = _plot_summary(primary, builder.styles, has_table=table_series is main)
    caption = f"{primary.title}. {caption}" if len(study) > 1 else caption
    builder.add_figure(figure, f"{main.primary_name}_summary", caption, primary.quick, fill=True)
    builder.add_table(
        replace(_create_summary_table(table_series), name="summary"),
        f"{main.primary_name}_",
        max_rows=_MAX_ROWS,
    )
    printed: list[tuple[str, str]] = []
    for series in [main] if table_series is main else [main, table_series]:
        result = study[series.primary_name]
        controls = find_matched_controls(result.arms).values()  # these have their arm's settings
        arms = {key: arm for key, arm in result.arms.items() if key not in controls}
        parts = [("", text) for text in describe_configuration(arms, result.classes)]
        parts += describe_arm_settings(arms)
        parts += [("", text) for text in describe_environment(result)]
        heading = f"Setup of “{result.title}”" if len(study) > 1 else "Setup"
        heading += ", where it differs." if printed else "."
        builder.add_setup([(heading, ""), *(part for part in parts if part not in printed)])
        printed += parts
    builder.add_commands(
        "To rerun the study, and to write its full report:", [*commands, report_command]
    )


def _summarize_series(series: Series) -> list[Finding]:
    if len(series.results) == 1:
        return _summarize_experiment(series.results[series.primary_name])
    if len(series.results) > MAX_DETAILED_EXPERIMENTS:
        return [_describe_winners(series), *compare_across_datasets(series)]
    summaries = []
    for name, short_title in series.short_titles.items():
        first, *others = _summarize_experiment(series.results[name])
        detail = " ".join([first.detail, *map(" ".join, others)])
        summaries.append(Finding(f"{short_title}: {first.answer}", detail))
    return summaries


def _summarize_experiment(result: ExperimentResult) -> list[Finding]:
    if has_forward_scores(result.arms):
        return [summarize_advice(Ranking(result))]
    return create_findings(result.arms)


def _describe_winners(series: Series) -> Finding:
    win_counts = Counter[str]()
    significant = []
    for name, short_title in series.short_titles.items():
        arms = series.results[name].arms
        best, *others = (arms[arm] for arm in rank_arms(arms))
        win_counts[quote_label(best.label)] += 1
        margin = _compute_margin(best, others[0]) if others else None
        if margin and margin.ci95 and not margin.contains_zero:
            significant.append(short_title)
    (winner, win_count), *other_winners = win_counts.most_common()
    wins = [f"{winner} ranks first on {win_count}"]
    wins += [f"{label} on {count}" for label, count in other_winners]
    scope = f"significant on {format_list(significant)}" if significant else "never significant"
    return Finding(
        f"{format_list(wins)} of the {len(series.results)} data sets, excluding baselines and "
        f"oracles. The margin over the second method is {scope}."
    )


def _compute_margin(arm: ArmResult, other: ArmResult) -> Estimate | None:
    if arm.forward and other.forward:
        return arm.forward.estimate_difference(other.forward)
    return arm.estimate_final_difference(other)


def _get_scale(result: ExperimentResult) -> Scale:
    if has_forward_scores(result.arms):
        return Ranking(result).scale
    return Scale.from_arms(result.arms)


def _plot_summary(result: ExperimentResult, styles: Styles, has_table: bool) -> tuple[Figure, str]:
    arms = result.arms
    if multi_model_arms := select_multi_model_arms(select_candidates(arms)):
        last_arms = dict([*multi_model_arms.items()][-_MAX_ASSIGNMENT_ARMS:])
        return plot_assignments(last_arms), ASSIGNMENTS_CAPTION
    if has_forward_scores(arms):
        ranking = Ranking(result)
        return plot_forward_scores(ranking, styles), format_forward_caption(ranking)
    if count_alarms_by_rule(arms):
        caption = "Triangles mark the first seed's alarms, and blue the true change points."
        return plot_alarms(arms), caption
    if trend := find_main_trend(arms, MAJORITY_SHARE):
        axis, lines = trend
        return plot_trend(arms, axis, lines, styles), format_trend_caption(arms, lines)
    if not has_table or len(group_by_scenario(select_candidates(arms))) > 1:
        caption = f"Final {Scale.from_arms(arms).name}; {describe_seeds(arms)}."
        return plot_final_scores(arms, styles), caption
    plotted_arms = arms
    if len(arms) > MAX_CURVES_PER_PANEL:
        order = rank_arms(arms)
        selected_names = [*order[:: math.ceil(len(order) / 4)], "replay", next(iter(arms))]
        plotted_arms = {name: arm for name, arm in arms.items() if name in selected_names}
    subset_note = (
        f" {len(plotted_arms)} of the {len(arms)} configurations are shown."
        if plotted_arms is not arms
        else ""
    )
    return plot_curves(plotted_arms, styles), format_curves_caption(plotted_arms) + subset_note


def _create_summary_table(series: Series) -> Table:
    result = series.results[series.primary_name]
    arms = result.arms
    scale = Scale.from_arms(result.arms)
    if series.has_mixed_metrics:
        return create_datasets_table(series)
    if len(series.results) > 1:
        return _create_series_table(series)
    if count_alarms_by_rule(arms):
        return create_alarms_table(arms)
    if has_forward_scores(arms):
        return create_main_table(result)
    if not (trend := find_main_trend(arms)):
        return _create_table_with_controls(result)
    axis, lines = trend
    positions = sorted({position for line in lines for position in line.points.values()})

    def create_rows(column: columns.Column) -> list[list[Cell]]:
        rows: list[list[Cell]] = []
        for line in lines:
            scores = {
                position: column.get_value(arms[name].summary)
                for name, position in line.points.items()
            }
            rows.append(
                [line.label, *(scale.create_cell(scores.get(position)) for position in positions)]
            )
        return rows

    rows = create_rows(columns.FINAL)
    if has_tasks(arms):
        rows += [[columns.AVERAGE_INCREMENTAL.title], *create_rows(columns.AVERAGE_INCREMENTAL)]
    caption = f"{result.title}: final {scale.name_and_unit}; {describe_seeds(arms)}."
    return Table("", caption, ["Method", *map(axis.format_position, positions)], rows)


def _create_table_with_controls(result: ExperimentResult) -> Table:
    """Create the main table, with matched controls in a column instead of separate rows."""
    controls = find_matched_controls(result.arms)
    scale = Scale.from_arms(result.arms)
    arms = {name: arm for name, arm in result.arms.items() if name not in controls.values()}
    table = create_main_table(result.model_copy(update={"arms": arms, "failures": []}))
    if controls:
        table.header.insert(2, "No-drift control")
        for name, row in zip(arms, table.rows, strict=True):
            control = result.arms.get(controls.get(name, ""))
            row.insert(2, scale.create_cell(control.summary.final if control else None))
    return add_failed_rows(table, result)


def _create_series_table(series: Series) -> Table:
    results = list(series.results.values())
    scales = [*map(_get_scale, results)]
    if all(scale.is_percent for scale in scales):
        scales = [max(scales, key=lambda scale: scale.digits)] * len(scales)
    main_column = columns.FINAL
    second_column = columns.AVERAGE_INCREMENTAL
    if has_forward_scores(results[0].arms):
        main_column = columns.FORWARD
        second_column = columns.FORWARD_STEADY

    def create_rows(
        by_result: Sequence[Mapping[str, tuple[str, Estimate | None]]],
    ) -> list[list[Cell]]:
        """Create one row for each name in `by_result`, which maps names to (label, score)."""
        labels = {
            name: label
            for entries in by_result
            for name, (label, score) in entries.items()
            if score
        }
        rows: list[list[Cell]] = []
        for name, label in labels.items():
            scores = [entries[name][1] if name in entries else None for entries in by_result]
            rows.append([label, *map(Scale.create_cell, scales, scores)])
        return rows

    def create_arm_rows(column: columns.Column) -> list[list[Cell]]:
        return create_rows(
            [
                {
                    name: (arm.label, column.get_value(arm.summary))
                    for name, arm in result.arms.items()
                }
                for result in results
            ]
        )

    baselines = [
        {
            name: (_LOCAL_LABEL if name == "local" else baseline.label, baseline.mean)
            for name, baseline in result.get_baseline_forward_scores().items()
        }
        for result in results
    ]
    rows = create_arm_rows(main_column)
    blocks = {
        "Baselines": create_rows(baselines),
        second_column.title: create_arm_rows(second_column),
    }
    for title, block in blocks.items():
        rows += [[title], *block] if block else []
    all_arms = {
        f"{experiment}.{name}": arm
        for experiment, result in series.results.items()
        for name, arm in result.arms.items()
    }
    notes = [
        f"{series.title}: {main_column.title.lower()} {scales[0].name_and_unit}",
        describe_seeds(all_arms),
    ]
    if not get_first_arm(all_arms).score.higher_is_better:
        notes.append("lower is better")
    return Table("", f"{'; '.join(notes)}.", ["Method", *series.short_titles.values()], rows)
