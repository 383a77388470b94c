"""Tables with one row for each arm and one column for each metric."""

from seasonfl.data.metrics import Metric, get_builtin_metrics
from seasonfl.report import get_score_stem
from seasonfl.report.arms import (
    Arms,
    describe_seeds,
    get_evaluation_split,
    get_first_arm,
    has_forward_scores,
    has_tasks,
    is_imbalanced,
    simulates_privacy,
)
from seasonfl.report.ranking import Ranking
from seasonfl.report.scale import Scale
from seasonfl.report.tables import Cell, Table, columns
from seasonfl.report.tables.columns import Column
from seasonfl.report.tables.forward import create_forward_table
from seasonfl.report.text.failures import add_failed_rows, describe_failure
from seasonfl.results.estimates import Estimate
from seasonfl.results.experiment_result import ExperimentResult
from seasonfl.results.summary import Summary


def create_metrics_table(name: str, caption: str, arms: Arms, table_columns: list[Column]) -> Table:
    """Create a table of `arms`, omitting the `table_columns` for which no arm has a value."""
    table_columns = [
        column
        for column in table_columns
        if any(column.get_value(arm.summary) for arm in arms.values())
    ]
    scale = Scale.from_arms(arms)
    header = ["Method", *(column.title for column in table_columns)]
    rows: list[list[Cell]] = [
        [arm.label, *(column.create_cell(arm, scale) for column in table_columns)]
        for arm in arms.values()
    ]
    if len({len(arm.runs) for arm in arms.values()}) > 1:
        header.append("Seeds")
        rows = [[*row, str(len(arm.runs))] for row, arm in zip(rows, arms.values(), strict=True)]
    return Table(name, caption, header, rows)


def create_main_table(result: ExperimentResult) -> Table:
    """Create the main table of `result`: forward scores if it has any, otherwise final scores."""
    if not result.arms:
        table = Table(
            get_score_stem(result), f"{result.title}: no method finished.", ["Method", "Final"], []
        )
    elif has_forward_scores(result.arms):
        table = create_forward_table(Ranking(result))
    else:
        table = _create_final_table(result)
    return add_failed_rows(table, result)


def format_result(result: ExperimentResult) -> str:
    """Format the main table for the console, with the cause of each failure below it."""
    return "\n".join([create_main_table(result).to_text(), *map(describe_failure, result.failures)])


def create_held_out_table(arms: Arms) -> Table:
    """Create the table of the final model's scores on held-out rows of all periods."""
    caption = (
        f"The final model on held-out {get_evaluation_split(arms)} samples of all periods: "
        f"{Scale.from_arms(arms).name_and_unit}; {describe_seeds(arms)}."
    )
    table_columns = [
        columns.FINAL,
        *_create_secondary_columns(arms),
        columns.WORST_CLASS,
        columns.WORST_CLIENT,
        columns.FORGETTING,
        columns.EPSILON,
    ]
    return create_metrics_table("held_out", caption, arms, table_columns)


def _create_final_table(result: ExperimentResult) -> Table:
    arms = result.arms
    scale = Scale.from_arms(result.arms)
    notes = [f"{get_evaluation_split(arms)} {scale.name_and_unit}", describe_seeds(arms)]
    if not scale.score.higher_is_better:
        notes.append("lower is better")
    if has_tasks(arms):
        notes.append("each round is scored on the classes seen so far")
    if result.quick:
        notes.append("quick run, not a result")
    if simulates_privacy(arms):
        notes.append("privacy is simulated with seeded noise")
    table_columns = [columns.FINAL, columns.AVERAGE_INCREMENTAL]
    if is_imbalanced(arms):
        table_columns.append(_create_score_column(get_builtin_metrics()["balanced_accuracy"], arms))
    worst_round = columns.LOWEST if scale.score.higher_is_better else columns.HIGHEST
    table_columns += [
        columns.MEAN_OVER_ROUNDS,
        worst_round,
        columns.WORST_CLASS,
        columns.EPSILON,
        columns.BUFFER_SHARE,
    ]
    return create_metrics_table(
        get_score_stem(result), f"{result.title}: {'; '.join(notes)}.", arms, table_columns
    )


def create_secondary_metrics_table(arms: Arms) -> Table:
    scale = Scale.from_arms(arms)
    table_columns = [
        *_create_secondary_columns(arms),
        columns.FORGETTING,
        columns.BACKWARD_TRANSFER,
        columns.NEXT_PHASE,
        columns.WORST_CLIENT,
    ]
    if scale.is_percent:
        caption = f"Further metrics, in percent; {describe_seeds(arms)}."
    else:
        caption = (
            f"Further metrics; {describe_seeds(arms)}. "
            f"Columns that name no metric refer to {scale.name_and_unit}."
        )
    return create_metrics_table("measures", caption, arms, table_columns)


def create_cost_table(arms: Arms) -> Table:
    caption = "Costs per run. The buffer size is per client; steps and upload are totals."
    table_columns = [
        columns.STEPS,
        columns.ROWS,
        columns.BUFFER_SIZE,
        columns.BUFFER_SHARE,
        columns.SENT,
        columns.SECONDS,
    ]
    return create_metrics_table("costs", caption, arms, table_columns)


def _create_secondary_columns(arms: Arms) -> list[Column]:
    measured = {name for arm in arms.values() for name in arm.summary.scores}
    measured.remove(get_first_arm(arms).score.name)
    return [
        _create_score_column(score, arms)
        for name, score in get_builtin_metrics().items()
        if name in measured
    ]


def _create_score_column(score: Metric, arms: Arms) -> Column:
    def get_score(summary: Summary) -> Estimate | None:
        return summary.scores.get(score.name)

    scale = Scale.from_values(score, (get_score(arm.summary) for arm in arms.values()))
    return Column(scale.heading, get_score, scale.digits, limits=scale.limits)
