"""Tables of forward (prequential) scores."""

import math
from dataclasses import replace

from seasonfl.data.metrics import get_builtin_metrics
from seasonfl.report import get_score_stem
from seasonfl.report.arms import describe_seeds, simulates_privacy
from seasonfl.report.ranking import Ranking, compute_member_weights
from seasonfl.report.scale import Scale
from seasonfl.report.studies import Series
from seasonfl.report.tables import Cell, NumericCell, Table
from seasonfl.report.tables.columns import EPSILON, FINAL, FORWARD_STEADY, Column
from seasonfl.results.estimates import (
    compute_estimate,
    compute_estimate_if_complete,
)
from seasonfl.results.forward import ForwardScores, average_periods


def create_forward_table(ranking: Ranking) -> Table:
    result = ranking.result
    best = ranking.best
    scale = ranking.scale
    other_scales = _create_secondary_scales(ranking)
    extra_columns = _select_extra_columns(ranking)

    def create_row(label: str, scores: ForwardScores) -> list[Cell]:
        return [
            label,
            scale.create_cell(scores.mean),
            scale.create_cell(scores.estimate_period_score(scores.periods_worst_first[0])),
            *(
                other_scale.create_cell(scores.estimate_mean(other_scale.score))
                for other_scale in other_scales
            ),
            scale.create_difference_cell(
                None if scores is best else scores.estimate_difference(best)
            ),
            NumericCell(compute_estimate([scores.steps]) if scores.steps else None, 0),
        ]

    header = ["Method", "Prequential", f"Worst {ranking.period_unit}"]
    header += [
        *(other_scale.heading for other_scale in other_scales),
        "Difference from best",
        "Steps",
    ]
    rows = []
    for name in dict.fromkeys([*ranking.paired_arms, *result.arms]):
        arm = result.arms[name]
        if arm.forward is None:
            blanks = [NumericCell(None)] * (len(header) - 2)
            cells: list[Cell] = [arm.label, *blanks, NumericCell(arm.summary.steps, 0)]
        else:
            is_paired = name in ranking.paired_arms
            cells = create_row(
                arm.label if is_paired else f"{arm.label} (on other samples)", arm.forward
            )
        rows.append(cells + [column.create_cell(arm, scale) for column in extra_columns])
    for scores in ranking.baselines.values():
        rows.append(
            create_row(f"Baseline: {scores.label}", scores)
            + [NumericCell(None) for _ in extra_columns]
        )
    header += [column.title for column in extra_columns]
    notes = [
        f"prequential (test-then-train) {scale.name_and_unit}, averaged over {ranking.period_unit}s"
    ]
    if not scale.score.higher_is_better:
        notes.append("lower is better")
    notes.append(describe_seeds(result.arms))
    if len(best.runs) > 1 and ranking.simple_baselines:
        notes.append("a baseline without ± is the same for every seed")
    notes.append("95% CIs in parentheses")
    if result.tuning_periods:
        notes.append(f"excluding the {result.tuning_periods} periods used for tuning")
    if simulates_privacy(result.arms):
        notes.append("privacy is simulated with seeded noise")
    for federated, local in result.get_sample_comparisons().values():
        means = f"{scale.format_value(local.mean)}, against {scale.format_value(federated.mean)}"
        notes.append(f"“{local.label}” has {means} for {federated.label} on those clients")
    if result.quick:
        notes.append("quick run, not a result")
    return Table(get_score_stem(result), f"{result.title}: {'; '.join(notes)}.", header, rows)


def _select_extra_columns(ranking: Ranking) -> list[Column]:
    """Select the optional columns, including the final score if any arm has no forward score."""
    arms = ranking.result.arms.values()
    columns = [FORWARD_STEADY] if any(arm.summary.forward_steady for arm in arms) else []
    if not all(arm.forward for arm in arms):
        columns.append(replace(FINAL, title="Final, held out"))
    if any(arm.summary.epsilon for arm in arms):
        columns.append(EPSILON)
    return columns


def _create_secondary_scales(ranking: Ranking) -> list[Scale]:
    best = ranking.best
    names = [name for name in get_builtin_metrics() if name in best.runs[0].scores]
    scores = [
        get_builtin_metrics()[name] for name in names if name not in (best.score.name, "macro_f1")
    ]
    return [Scale.from_values(score, [best.estimate_mean(score)]) for score in scores]


def create_forward_clients_table(ranking: Ranking) -> Table:
    series = [ranking.best, *ranking.strongest_baselines]
    rows: list[list[Cell]] = [
        [
            client,
            *(ranking.scale.create_cell(scores.estimate_client_score(client)) for scores in series),
        ]
        for client in ranking.client_scores
    ]
    header = ["Client", *(scores.label for scores in series)]
    if ranking.best.coverage:
        header.append("Coverage (%)")
        for client, row in zip(ranking.client_scores, rows, strict=True):
            row.append(NumericCell(ranking.best.estimate_client_coverage(client)))
    caption = f"Prequential {ranking.scale.name_and_unit} by client, worst first."
    return Table("clients", caption, header, rows)


def create_intervals_table(ranking: Ranking) -> Table:
    scale = Scale.from_values(get_builtin_metrics()["mae"], [ranking.best.interval_score])
    rows: list[list[Cell]] = [
        [
            scores.label,
            NumericCell(scores.coverage),
            NumericCell(scores.worst_period_coverage),
            scale.create_cell(scores.interval_score),
        ]
        for scores in [*ranking.paired_arms.values(), *ranking.baselines.values()]
        if scores.coverage
    ]
    caption = (
        "The 90% prediction intervals, each calibrated on earlier periods. The interval score is "
        "the width plus a penalty for misses; lower is better."
    )
    header = [
        "Method",
        "Coverage (%)",
        f"Coverage in the worst {ranking.period_unit} (%)",
        "Interval score",
    ]
    return Table("intervals", caption, header, rows)


def create_steps_table(ranking: Ranking) -> Table:
    series = [ranking.best, *ranking.strongest_baselines]
    rows: list[list[Cell]] = [
        [
            step,
            *(ranking.scale.create_cell(scores.estimate_step_score(step)) for scores in series),
            NumericCell(ranking.best.estimate_step_coverage(step)),
        ]
        for step in ranking.best.runs[0].step_scores or {}
    ]
    caption = f"Prequential {ranking.scale.name_and_unit} by forecast step."
    header = ["Step", *(scores.label for scores in series), "Coverage (%)"]
    return Table("steps", caption, header, rows)


def create_members_table(ranking: Ranking) -> Table:
    rows: list[list[Cell]] = []
    if ensemble := ranking.ensemble:
        for member, weights in compute_member_weights(ensemble).items():
            curves = ((run.member_scores or {}).get(member, []) for run in ensemble.runs)
            score = compute_estimate_if_complete(
                average_periods(curve, ensemble.tuning_periods) for curve in curves
            )
            shares = (compute_estimate([100 * float(w)]) for w in (weights.mean(), weights[-1]))
            rows.append([member, ranking.scale.create_cell(score), *map(NumericCell, shares)])
    caption = f"The ensemble's members, with the prequential {ranking.scale.name_and_unit} of each."
    return Table(
        "members", caption, ["Member", "Prequential", "Mean weight (%)", "Last weight (%)"], rows
    )


def create_datasets_table(series: Series) -> Table:
    """Create a table with a row for each experiment of `series`, each in its own metric."""
    rankings = {title: Ranking(series.results[name]) for name, title in series.short_titles.items()}
    labels = {
        name: scores.label
        for ranking in rankings.values()
        for name, scores in ranking.paired_arms.items()
    }
    rows: list[list[Cell]] = []
    for title, ranking in rankings.items():
        pooled = ranking.pooled_baselines
        naive = [scores for scores in ranking.simple_baselines if scores not in pooled]
        entries = [
            *map(ranking.paired_arms.get, labels),
            ranking.local_baseline,
            *(next(iter(baselines), None) for baselines in (naive, pooled)),
        ]
        scale = Scale.from_values(ranking.best.score, [ranking.best.mean])
        cells = (scale.create_cell(scores.mean if scores else None) for scores in entries)
        rows.append([f"{title}, {scale.name}", *cells, NumericCell(ranking.best.coverage)])
    header = ["Data set", *labels.values(), "Local training", "Best naive baseline"]
    header += ["Best pooled baseline", "Coverage (%)"]
    arms = series.results[series.primary_name].arms
    caption = (
        f"Prequential scores; {describe_seeds(arms)}. Accuracy and AUC are in percent; for errors, "
        "lower is better. Coverage is that of the best method's 90% prediction intervals."
    )
    return Table("", caption, header, rows)


def create_periods_table(ranking: Ranking) -> Table:
    best = ranking.best
    scale = ranking.scale
    series = [*ranking.paired_arms.values(), *ranking.baselines.values()]

    def create_cell(scores: ForwardScores, period: int) -> NumericCell:
        return scale.create_cell(
            None
            if math.isnan(scores.curves[:, period].sum())
            else scores.estimate_period_score(period)
        )

    rows: list[list[Cell]] = [
        [name, str(best.runs[0].rows[period]), *(create_cell(scores, period) for scores in series)]
        for period, name in enumerate(best.periods)
    ]
    for row in rows:
        row.append("yes" if row[0] in ranking.provisional_periods else "")
    caption = f"Prequential {scale.name_and_unit} on each {ranking.period_unit}."
    header = ["Period", "Test samples", *(scores.label for scores in series), "Provisional"]
    return Table("periods", caption, header, rows)
