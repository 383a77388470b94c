"""Tables of the arms' settings and of the phases."""

from seasonfl.report.arms import Arms
from seasonfl.report.tables import Cell, Table
from seasonfl.report.text.configuration import split_settings
from seasonfl.report.text.formatting import format_list
from seasonfl.report.text.settings import format_settings
from seasonfl.report.used_settings import PHASE_DEFAULTS
from seasonfl.results.experiment_result import ArmResult


def create_arms_table(arms: Arms) -> Table:
    rows: list[list[Cell]] = [
        [
            arms[name].label,
            str(len(arms[name].runs)),
            format_settings(settings) or "the common settings",
        ]
        for name, settings in split_settings(arms)[1].items()
    ]
    caption = "The settings that differ from the common ones, including tuned values."
    return Table("arms", caption, ["Method", "Seeds", "Settings"], rows, is_text=True)


def create_phases_table(arm: ArmResult, classes: list[str]) -> Table:
    phases = arm.config.phases
    row_counts = arm.data.phase_rows or []
    rows: list[list[Cell]] = []
    for index, phase in enumerate(phases):
        changes = phase.model_dump(exclude={"name", "rounds", "samples", "fraction", "classes"})
        changes = {key: value for key, value in changes.items() if value != PHASE_DEFAULTS.get(key)}
        # A period of time-stamped data may lack classes without any setting saying so.
        labels = arm.first_run.phase_classes.get(phase.name, range(len(classes)))
        class_names = (
            [classes[label] for label in labels] if len(labels) < len(classes) else ["all"]
        )
        description = format_list(phase.classes or (class_names if classes else []))
        row_count = f"{row_counts[index]:,}" if len(row_counts) == len(phases) else "–"
        description = "; ".join(filter(None, [description, format_settings(changes)]))
        rows.append([phase.name, str(phase.rounds), row_count, description])
    header = [
        "Phase",
        "Rounds",
        "Samples",
        "Classes and shifts" if classes else "Target deciles and shifts",
    ]
    if not any(description for *_, description in rows):
        header = header[:-1]
        rows = [row[:-1] for row in rows]
    caption = "The phases of the first seed." if arm.config.drift.tasks else "The phases."
    return Table("phases", caption, header, rows, is_text=True)
