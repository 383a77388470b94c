"""The full report on one experiment."""

from seasonfl.report import get_score_stem
from seasonfl.report.arms import (
    Arms,
    get_evaluation_split,
    get_first_arm,
    has_forward_scores,
    rank_arms,
    simulates_privacy,
)
from seasonfl.report.figures.assignments import (
    ASSIGNMENTS_CAPTION,
    plot_assignments,
    select_multi_model_arms,
)
from seasonfl.report.figures.comparisons import format_trend_caption, plot_trend
from seasonfl.report.figures.curves import MAX_CURVES_PER_PANEL, format_curves_caption, plot_curves
from seasonfl.report.figures.forward import format_forward_caption, plot_forward_scores
from seasonfl.report.figures.heatmaps import (
    format_heatmaps_caption,
    plot_heatmaps,
    select_heatmap_arms,
)
from seasonfl.report.figures.members import plot_member_weights
from seasonfl.report.figures.style import truncate_text
from seasonfl.report.figures.training import (
    TRAINING_CAPTION,
    collect_training_curves,
    plot_training_curves,
)
from seasonfl.report.figures.uncertainty import (
    RELIABILITY_CAPTION,
    plot_example_forecasts,
    plot_reliability,
)
from seasonfl.report.pdf.builder import PdfBuilder
from seasonfl.report.ranking import Ranking
from seasonfl.report.tables import Table
from seasonfl.report.tables.alarms import create_alarms_table
from seasonfl.report.tables.comparisons import (
    create_changes_table,
    create_differences_table,
    create_final_clients_table,
    create_sweep_table,
)
from seasonfl.report.tables.forward import (
    create_forward_clients_table,
    create_intervals_table,
    create_members_table,
    create_periods_table,
    create_steps_table,
)
from seasonfl.report.tables.metrics import (
    create_cost_table,
    create_held_out_table,
    create_main_table,
    create_secondary_metrics_table,
)
from seasonfl.report.tables.settings import create_arms_table, create_phases_table
from seasonfl.report.text.advice import create_advice, describe_client_scores
from seasonfl.report.text.configuration import describe_configuration, describe_environment
from seasonfl.report.text.failures import summarize_failures
from seasonfl.report.text.findings import create_findings
from seasonfl.report.text.labels import quote_label
from seasonfl.report.trends import find_trends
from seasonfl.results.experiment_result import ExperimentResult

_MAX_CURVES_PER_FIGURE = 24
_MAX_DETAILED_ARMS = 4
_MAX_ROWS = 20


def create_tables(result: ExperimentResult) -> dict[str, Table]:
    """Create the non-empty tables of `result`, keyed by name."""
    arms = result.arms
    first = get_first_arm(result.arms)
    tables = [
        create_main_table(result),
        create_cost_table(arms),
        create_alarms_table(arms),
        create_sweep_table(arms, result.tuning_periods),
    ]
    if len(arms) > 1 or first.sweep:
        tables.append(create_arms_table(arms))
    if all(arm.config.phases == first.config.phases for arm in arms.values()):
        tables.append(create_phases_table(first, result.classes))
    if has_forward_scores(arms):
        ranking = Ranking(result)
        if held_out_arms := _select_held_out(result).arms:
            tables.append(create_held_out_table(held_out_arms))
        tables += [
            create_periods_table(ranking),
            create_intervals_table(ranking),
            create_steps_table(ranking),
            create_members_table(ranking),
        ]
        if len(ranking.client_scores) > 1:
            tables.append(create_forward_clients_table(ranking))
    else:
        tables += [
            create_secondary_metrics_table(arms),
            create_changes_table(arms),
            create_differences_table(arms),
            create_final_clients_table(_select_detailed_arms(arms)),
        ]
    return {table.name: table for table in tables if table.rows and len(table.header) > 1}


def write_warnings(builder: PdfBuilder, results: list[ExperimentResult]) -> None:
    if any(result.quick for result in results):
        builder.add_warning(
            "Quick run, with little data and few rounds: do not report its numbers."
        )
    if any(simulates_privacy(result.arms) for result in results):
        builder.add_warning(
            "Privacy is simulated: the noise is seeded, so these runs give no privacy guarantee."
        )


def write_experiment(builder: PdfBuilder, name: str, result: ExperimentResult, level: int) -> None:
    arms = result.arms
    prefix = f"{name}_"
    tables = create_tables(result)

    def add_tables(*names: str, max_rows: int | None = None) -> None:
        for table in filter(None, (tables.pop(name, None) for name in names)):
            builder.add_table(table, prefix, max_rows=max_rows)

    builder.add_heading(result.title, level, min_height=200)
    write_warnings(builder, [result])
    if level:  # below the document's title, `write_report` lists the failures in full
        builder.add_warnings(summarize_failures([result]))
    if result.question:
        builder.add_question(result.question)
    if get_evaluation_split(arms) == "validation" and "sweep" in tables:
        add_tables("sweep")
    elif has_forward_scores(arms):
        ranking = _write_forward_results(builder, name, result)
        add_tables(get_score_stem(result))
        _write_uncertainty(builder, ranking, prefix)
        add_tables("intervals", "steps", max_rows=_MAX_ROWS)
        if ensemble := ranking.ensemble:
            figure = plot_member_weights(ensemble, ranking.period_unit)
            caption = (
                f"The member weights of {quote_label(ensemble.label)}, fitted on earlier periods."
            )
            builder.add_figure(figure, f"{prefix}weights", caption, result.quick)
            add_tables("members")
        _write_trends_and_assignments(builder, result, prefix)
        if "clients" in tables:
            builder.add_heading("Per-client results", 2)
            builder.add_text(describe_client_scores(ranking))
            add_tables("clients", max_rows=_MAX_ROWS)
        if (held_out := _select_held_out(result)).arms:
            builder.add_heading("Forgetting", 2)
            builder.add_text(
                "These scores are on held-out samples of all periods. They measure retention of "
                "the past, and not performance on the next period."
            )
        add_tables("held_out", "alarms")
        _write_curves(builder, held_out, prefix, height=2.4)
    else:
        builder.add_findings(create_findings(arms))
        if "differences" in tables:
            builder.add_small_print(
                ["Confidence intervals (CI) reflect the variation between seeds."]
            )
        _write_trends_and_assignments(builder, result, prefix)
        if len(arms) > MAX_CURVES_PER_PANEL:  # the curves will fill a page
            add_tables(get_score_stem(result), "alarms")
        _write_curves(builder, result, prefix, height=3.2)
        add_tables(get_score_stem(result), "alarms")
        if heatmap_arms := select_heatmap_arms(_select_detailed_arms(arms)):
            figure = plot_heatmaps(heatmap_arms, result.classes)
            caption = format_heatmaps_caption(heatmap_arms)
            builder.add_figure(figure, f"{prefix}classes", caption, result.quick)
        add_tables("differences", "measures", "changes", "clients")

    if collect_training_curves(arms):
        figure = plot_training_curves(arms, builder.styles)
        builder.add_figure(figure, f"{prefix}training", TRAINING_CAPTION, result.quick)

    builder.add_heading("Setup", 2)
    builder.add_text(" ".join(describe_configuration(arms, result.classes)))
    if not has_forward_scores(arms):  # otherwise the first figure shows the periods
        add_tables("phases", max_rows=_MAX_ROWS)
    add_tables("arms", "sweep", "costs")
    for table in tables.values():
        builder.export_table(table, prefix)
    sentences = describe_environment(result) + (["To rerun:"] if result.command else [])
    builder.add_commands(" ".join(sentences), [*filter(None, [result.command])])


def _write_forward_results(builder: PdfBuilder, name: str, result: ExperimentResult) -> Ranking:
    ranking = Ranking(result)
    if label := ranking.get_data_setting("label"):
        horizon = ranking.get_data_setting("horizon")
        horizon_text = f" at a horizon of {horizon}" if horizon else ""
        builder.add_text(
            f"Each method (an arm of the experiment) predicts “{truncate_text(label)}”"
            f"{horizon_text}. Scores are prequential: each {ranking.period_unit} is "
            "evaluated before training on it."
        )
    builder.add_findings(create_advice(ranking, name))
    figure = plot_forward_scores(ranking, builder.styles)
    caption = format_forward_caption(ranking)
    builder.add_figure(figure, f"{name}_forward", caption, result.quick)
    return ranking


def _write_uncertainty(builder: PdfBuilder, ranking: Ranking, prefix: str) -> None:
    result = ranking.result
    run = result.arms[ranking.best_name].first_run
    if run.examples:
        caption = (
            f"The latest forecasts of {quote_label(ranking.best.label)} for a few series, by "
            "target time. Each was made before training on its period."
        )
        builder.add_figure(plot_example_forecasts(run), f"{prefix}forecasts", caption, result.quick)
    if ranking.best.get_reliability():
        figure = plot_reliability(ranking, builder.styles)
        name = quote_label(result.classes[1]) if len(result.classes) == 2 else "predicted"
        caption = RELIABILITY_CAPTION.format(name)
        builder.add_figure(figure, f"{prefix}reliability", caption, result.quick)


def _write_trends_and_assignments(
    builder: PdfBuilder, result: ExperimentResult, prefix: str
) -> None:
    arms = result.arms
    for number, (axis, lines) in enumerate(find_trends(arms).items(), 1):
        figure = plot_trend(arms, axis, lines, builder.styles)
        caption = format_trend_caption(arms, lines)
        builder.add_figure(figure, f"{prefix}trend{number}", caption, result.quick)
    if multi_model_arms := select_multi_model_arms(arms):
        figure = plot_assignments(multi_model_arms)
        builder.add_figure(figure, f"{prefix}models", ASSIGNMENTS_CAPTION, result.quick)


def _write_curves(
    builder: PdfBuilder, result: ExperimentResult, prefix: str, height: float
) -> None:
    arms = list(result.arms.items())
    for number, start in enumerate(range(0, len(arms), _MAX_CURVES_PER_FIGURE)):
        chunk = dict(arms[start : start + _MAX_CURVES_PER_FIGURE])
        figure = plot_curves(chunk, builder.styles, height)
        caption = format_curves_caption(chunk)
        builder.add_figure(
            figure, f"{prefix}{get_score_stem(result)}{number or ''}", caption, result.quick
        )


def _select_held_out(result: ExperimentResult) -> ExperimentResult:
    """Select the arms that have test rows. With `data.test_share = 0` an arm has none."""
    arms = {name: arm for name, arm in result.arms.items() if arm.data.test_rows}
    return result.model_copy(update={"arms": arms})


def _select_detailed_arms(arms: Arms) -> Arms:
    names = (
        list(arms) if len(arms) <= _MAX_DETAILED_ARMS else [next(iter(arms)), rank_arms(arms)[0]]
    )
    return {name: arms[name] for name in names}
