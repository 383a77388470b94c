"""Schema inference for `init`: the role of each table column, from its name and values."""

import json
import re
from contextlib import suppress
from itertools import combinations, count
from typing import Any

import numpy as np

from seasonfl.data.dataset import MAX_PERIODS, format_list, normalize_name
from seasonfl.data.tabular import numbers
from seasonfl.data.tabular.columns import Column
from seasonfl.data.tabular.encodings import MAX_CATEGORIES
from seasonfl.data.tabular.hashing import CJK_CHARACTER
from seasonfl.data.tabular.table import Table
from seasonfl.data.tabular.table_dataset import get_column_roles
from seasonfl.data.targets import guess_task
from seasonfl.data.time_series import dates
from seasonfl.data.time_series.numbered_periods import (
    SEASON_SPAN,
    SEASON_WORDS,
    WEEK_WORDS,
    read_numbered_periods,
)
from seasonfl.data.time_series.series import Series, combine_codes
from seasonfl.data.time_series.timeline import (
    DATE_FIELD_NAMES,
    PERIODS,
    get_date_field,
    group_into_periods,
    read_timeline,
)
from seasonfl.settings.data import DataSettings
from seasonfl.settings.durations import parse_horizon
from seasonfl.utils.errors import InputError

_LABEL_NAMES = ["label", "class", "target", "outcome", "category", "diagnosis", "y"]
_DATE_NAMES = ["date", "datetime", "date time", "timestamp", "time stamp"]
_COUNTER_NAMES = ["time", "period", "batch", "year", "quarter", "month", "week", "day"]
_CLIENT_WORDS = [
    "client",
    "site",
    "hospital",
    "clinic",
    "station",
    "store",
    "device",
    "centre",
    "center",
]
_CLIENT_NAMES = [word + suffix for word in _CLIENT_WORDS for suffix in ("", " id", " name")]
_MAX_GUESSED_PERIODS = 24
_MAX_UNGROUPED_STEPS = 40
_MAX_SERIES_COLUMNS = 3
_MAX_SERIES_CANDIDATES = 8
_MAX_SERIES_CODES = 20
_MIN_MEAN_SERIES_LENGTH = 3
_MIN_SORTED_SHARE = 0.8
_MAX_CATEGORY_GUESS = 20
_MIN_PHRASE_WORDS = 2.5
_MIN_SENTENCE_WORDS = 4.5
# A word is about 2 Chinese or Japanese characters, or 4 of Thai, Lao, Burmese or Khmer.
_WORD = re.compile(
    rf"{CJK_CHARACTER.pattern}{{2}}|[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]{{4}}|(?<!\S)[^\W\d]"
)
_OTHER_PERIOD_WORDS = "quarter|quartal|trimestre|period|yyyyww|yyyymm"
_OTHER_YEARS = "birth|born|dob|buil|model"
_ROW_NUMBER_NAME = r"row ?(names?|id|index|no|num|number)"
_COMPACT_DATE = r"(19|20)\d{6}(\d\d){0,3}"


def to_toml(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def guess_roles(table: Table, settings: DataSettings) -> DataSettings:
    """Infer the unset fields of `settings` from `table`, and print each inferred value."""

    def set_default(key: str, value: Any) -> None:
        nonlocal settings
        if value and key not in settings.model_fields_set:
            print(f"Guessed data.{key} = {to_toml(value)}; change it in the file if that is wrong.")
            settings = settings.model_copy(update={key: value})

    def get_unassigned_columns() -> list[Column]:
        roles = get_column_roles(table, settings)
        return [column for column in table.columns if column.name not in roles]

    if (
        isinstance(settings.time, str)
        and "," in settings.time
        and table.find_column(settings.time) is None
    ):
        parts = [name.strip() for name in settings.time.split(",")]
        settings = settings.model_copy(update={"time": parts})
    set_default("label", _find_column_name(get_unassigned_columns(), _LABEL_NAMES))
    if not settings.time:
        set_default("time", _guess_time_columns(get_unassigned_columns(), settings))
    set_default(
        "client",
        _find_column_name(
            [c for c in get_unassigned_columns() if c.name not in table.column_errors],
            _CLIENT_NAMES,
        ),
    )
    named_columns = [
        column for column in get_unassigned_columns() if column.name not in table.unnamed_columns
    ]
    non_feature_names = [column.name for column in named_columns if _is_non_feature(column, table)]
    features = [column for column in named_columns if column.name not in non_feature_names]
    declared_names = set(map(table.resolve_column_name, [*settings.text, *settings.categorical]))
    text_names = [c.name for c in features if c.name not in declared_names and _is_free_text(c)]
    categorical_columns = [
        column
        for column in features
        if column.name not in [*text_names, *map(table.resolve_column_name, settings.text)]
        and not numbers.is_numeric(column)
        and len(column.distinct[0]) > 1
    ]
    if not settings.label and len(categorical_columns) != 1:
        names = format_list([column.name for column in named_columns], 20)
        raise InputError(f"give the label column with --label; it has {names}")
    set_default("label", None if settings.label else categorical_columns[0].name)
    set_default(
        "task", guess_task(table[settings.label or ""], is_forecast=bool(settings.horizon)).task
    )
    if settings.time and not settings.time_order and "period" not in settings.model_fields_set:
        set_default(
            "period", _guess_period([table[name] for name in settings.time_columns], settings)
        )
    if settings.time and not settings.horizon:  # a forecast has calendar features by default
        set_default("calendar", _guess_calendar_features(table, settings))
    if not settings.client:
        set_default("client", _guess_client_from_paths(table, settings))
    if settings.time and settings.is_forecast and not settings.group:
        set_default("series", _guess_series_columns(table, get_unassigned_columns(), settings))
    categorical_names = [
        name for name in settings.series if len(table[name].distinct[0]) <= _MAX_SERIES_CODES
    ]
    set_default("categorical", categorical_names)  # so that each series can have its own pattern
    set_default("text", [name for name in text_names if name not in settings.series])
    listed = [*settings.categorical, *settings.text, *settings.series, *settings.future_covariates]
    used = [settings.client, *map(table.resolve_column_name, listed)]
    set_default("ignore", [name for name in non_feature_names if name not in used])
    _print_candidates(
        [column for column in get_unassigned_columns() if column in categorical_columns],
        get_unassigned_columns(),
        settings,
    )
    return settings


def _find_column_name(columns: list[Column], names: list[str]) -> str | None:
    known = {normalize_name(column.name): column.name for column in columns}
    return next((known[name] for name in names if name in known), None)


def _has_dates(column: Column) -> bool:
    if column.is_datetime:
        return True
    sample = column.sample_cells(10) if column.is_text else column.get_first_cells(10)
    if all(re.fullmatch(_COMPACT_DATE, cell) for cell in sample):
        return dates.parse_dates(column.distinct[0], "ymd") is not None
    non_numeric_cells = [cell for cell in sample if not re.fullmatch(r"[-+]?\d*[.,]?\d*", cell)]
    return 2 * sum(map(_is_date_or_numbered_period, non_numeric_cells)) > len(sample)


def _is_date_or_numbered_period(cell: str) -> bool:
    if re.fullmatch(r"(19|20)\d\d\W?[wmq]\d\d?|q\d\W?(19|20)\d\d", cell.lower()):
        return read_numbered_periods([cell]) is not None
    return dates.is_date(cell, required_parts="ym")


def _is_season(column: Column) -> bool:
    """Return True if `column` holds spans of two consecutive years, such as 2021-22."""
    if not column.is_text or not re.fullmatch(SEASON_SPAN, column.get_first_cells(1)[0]):
        return False
    spans = [re.fullmatch(SEASON_SPAN, value) for value in column.distinct[0]]
    return all(span and (int(span[2]) - int(span[1])) % 100 == 1 for span in spans)


def _guess_numbered_period(columns: list[Column], settings: DataSettings) -> str | list[str] | None:
    """Find a year or season column with a week, month or quarter column, or YYYYWW or YYYYMM.

    Columns without a known name qualify only if the rows are mostly sorted by them.
    """
    year_words = "|".join([*DATE_FIELD_NAMES["year"], SEASON_WORDS])
    number_words = "|".join([WEEK_WORDS, *DATE_FIELD_NAMES["month"], _OTHER_PERIOD_WORDS])

    def has_name(column: Column, words: str) -> bool:
        pattern = rf"((epi|iso|mmwr|flu|calendar|year) ?)?({words})( (no|nr|num|number))?"
        return bool(re.fullmatch(pattern, normalize_name(column.name)))

    years = [
        column
        for column in columns
        if _is_season(column)
        or (
            _matches_pattern(column, r"(19|20)\d\d")
            and not re.search(_OTHER_YEARS, normalize_name(column.name))
        )
    ]
    candidates = [
        [year, column]
        for year in years
        for column in columns
        if _matches_pattern(column, r"[0-5]?\d")
    ]
    candidates += [
        [column]
        for column in columns
        if has_name(column, number_words) and _matches_pattern(column, r"\d{6}")
    ]
    matches = []
    for *year, number in candidates:
        is_named = has_name(number, number_words)
        is_named &= all(has_name(column, year_words) or _is_season(column) for column in year)
        try:
            timeline = read_timeline([*year, number], settings)
        except InputError as error:
            if is_named and isinstance(error, dates.AmbiguousTimeError):
                raise
            continue
        if timeline.dates and (
            is_named or _is_mostly_sorted(timeline.dates.local_seconds[timeline.rows])
        ):
            matches.append((len(timeline.values), [column.name for column in [*year, number]]))
    names = max(matches, key=lambda match: match[0])[1] if matches else None
    return names[0] if names and len(names) == 1 else names


def _matches_pattern(column: Column, pattern: str) -> bool:
    is_match = re.compile(rf"{pattern}(\.0)?").fullmatch
    return bool(is_match(column.get_first_cells(1)[0])) and all(map(is_match, column.distinct[0]))


def _is_mostly_sorted(values: np.ndarray) -> bool:
    signs = np.sign(np.diff(values))
    return bool(abs(signs.sum()) > _MIN_SORTED_SHARE * np.count_nonzero(signs))


def _guess_series_columns(
    table: Table, unassigned_columns: list[Column], settings: DataSettings
) -> list[str]:
    """Find a minimal set of columns that makes (client, series, time) unique."""
    timeline = read_timeline([table[name] for name in settings.time_columns], settings)
    client_codes = [table[settings.client].distinct[1]] if settings.client else []
    time_keys = combine_codes([timeline.rows, *client_codes])
    row_count = len(time_keys)
    if time_keys.max() + 1 == row_count:
        return []
    candidates = [column for column in unassigned_columns if _may_identify_series(column)]
    candidates.sort(key=lambda column: (numbers.is_numeric(column), len(column.distinct[0])))
    timestamps = timeline.get_timestamps(np.arange(row_count))
    for size in range(_MAX_SERIES_COLUMNS + 1):
        for columns in combinations(candidates[:_MAX_SERIES_CANDIDATES], size):
            series = Series.from_codes(
                timestamps, [*client_codes, *(column.distinct[1] for column in columns)]
            )
            if row_count >= _MIN_MEAN_SERIES_LENGTH * (series.series_ids.max() + 1):
                with suppress(InputError):
                    series.check_unique_times(table[settings.time_columns[0]])
                    return [column.name for column in columns]
    return []


def _may_identify_series(column: Column) -> bool:
    """Return True if `column` holds recurring names or integers, and no empty cell."""
    values = column.distinct[0]
    if "" in values or not 1 < len(values) <= len(column) / _MIN_MEAN_SERIES_LENGTH:
        return False
    return not numbers.is_numeric(column) or all(map(str.isdecimal, values))


def _guess_time_columns(columns: list[Column], settings: DataSettings) -> str | list[str] | None:
    """Find the time columns: a date, else date fields, else a counter with a known name."""
    units = {
        unit: column.name
        for column in columns
        if (unit := get_date_field(column.name)) == "month" or (unit and numbers.is_numeric(column))
    }
    by_name = {normalize_name(column.name): column for column in columns}
    date_names = [
        c.name
        for c in columns
        if _has_dates(c)
        and not re.search("birth|dob", normalize_name(c.name))
        and not _is_season(c)
    ]
    if date := _find_column_name(columns, _DATE_NAMES) or next(iter(date_names), None):
        time_of_day_columns = (
            c
            for c in columns
            if normalize_name(c.name) == "time" and c.name not in [date, *date_names]
        )
        time_of_day = next(
            (c.name for c in time_of_day_columns if dates.is_date(c.get_first_cells(1)[0])), None
        )
        if (
            settings.is_forecast
            and not time_of_day
            and ":" not in by_name[normalize_name(date)].get_first_cells(1)[0]
        ):
            time_of_day = units.get("hour")
        return [date, time_of_day] if time_of_day else date
    if "year" in units and "month" in units:
        has_field = [unit in units for unit in DATE_FIELD_NAMES] + [False]
        return [units[unit] for unit in list(DATE_FIELD_NAMES)[: has_field.index(False)]]
    if numbered := _guess_numbered_period(columns, settings):
        return numbered
    for name in (name for name in _COUNTER_NAMES if name in by_name):
        time_columns = [by_name[name]]
        if name == "year":
            time_columns += [by_name[part] for part in ("quarter", "week") if part in by_name][:1]
        try:
            timeline = read_timeline(time_columns, settings)
        except dates.AmbiguousTimeError:
            raise
        except InputError:
            continue
        has_repeats = len(timeline.values) <= min(MAX_PERIODS, len(time_columns[0]) // 2)
        if timeline.dates or has_repeats or len(time_columns) > 1 or settings.is_forecast:
            return (
                time_columns[0].name
                if len(time_columns) == 1
                else [column.name for column in time_columns]
            )
    return None


def _guess_period(columns: list[Column], settings: DataSettings) -> str | int | None:
    """Return the finest period that gives few enough groups, or None to keep the raw values."""
    has_step_horizon = settings.horizon and parse_horizon(settings.horizon)[0].unit == "count"
    trial_settings = settings if has_step_horizon else settings.model_copy(update={"period": "day"})
    timeline = read_timeline(columns, trial_settings)
    if timeline.is_numbered and len(timeline.values) <= _MAX_UNGROUPED_STEPS:
        return None
    if not timeline.dates and timeline.counts and len(timeline.values) > _MAX_UNGROUPED_STEPS:
        min_width = np.ptp(timeline.counts) / (_MAX_UNGROUPED_STEPS / 2)
        widths = (factor * 10**power for power in count() for factor in (1, 2, 5))
        return next(width for width in widths if width >= min_width)
    if timeline.dates is None or len(timeline.values) <= _MAX_GUESSED_PERIODS:
        return None
    day_seconds = np.unique(timeline.dates.local_seconds // dates.DAY) * dates.DAY
    days = timeline._replace(rows=timeline.rows[:0], dates=dates.Dates(day_seconds))
    counts = {period: len(group_into_periods(days, period).periods) for period in PERIODS}
    if counts["month"] >= _MAX_GUESSED_PERIODS / 4:  # a few days of many months are not weekly data
        del counts["week"]
    return next((period for period in counts if counts[period] <= _MAX_GUESSED_PERIODS), "year")


def _guess_calendar_features(table: Table, settings: DataSettings) -> list[str]:
    """Return ["hour"] if the times of day vary by more than an hour."""
    parsed = read_timeline([table[name] for name in settings.time_columns], settings).dates
    hour_count = len(np.unique(parsed.local_seconds % dates.DAY // 3600)) if parsed else 0
    return ["hour"] if hour_count > 2 else []


def _is_free_text(column: Column) -> bool:
    """Return True if `column` holds sentences, or phrases that are too many to be categories."""
    if numbers.is_numeric(column) or _has_dates(column):
        return False
    values = column.distinct[0]
    if len(values) <= _MAX_CATEGORY_GUESS:
        return False
    sample = values[:: len(values) // 200 + 1]
    word_count = np.mean([len(_WORD.findall(value)) for value in sample])
    is_varied = len(values) > min(MAX_CATEGORIES, len(column) / 2)
    return bool(word_count >= (_MIN_PHRASE_WORDS if is_varied else _MIN_SENTENCE_WORDS))


def _is_non_feature(column: Column, table: Table) -> bool:
    """Return True if `column` holds identifiers, row numbers or dates."""
    if normalize_name(column.name).split()[-1:] == ["id"] or _has_dates(column):
        return True
    if not numbers.is_numeric(column):
        is_unique = len(column.distinct[0]) > max(_MAX_CATEGORY_GUESS, len(column) / 2)
        return is_unique and not _is_free_text(column)
    if re.fullmatch(_ROW_NUMBER_NAME, normalize_name(column.name)):
        return True
    if column.get_first_cells(3) not in (list("012"), list("123")):
        return False
    with suppress(InputError):
        steps = np.diff(numbers.read_numbers(column, "."))
        file_count = len(table.origin_columns["file"].distinct[0]) if table.origin_columns else 1
        # Row numbers may restart in each file.
        return len(steps) >= 20 and bool((steps != 1).sum() < file_count)
    return False


def _guess_client_from_paths(table: Table, settings: DataSettings) -> str | None:
    """Return "folder" or "file" if those are clients, and not shards or time ranges."""
    for name in ("folder", "file"):
        origin = table.origin_columns.get(name)
        if origin is None or table.find_column(name) is not origin:
            continue
        values, index = origin.distinct
        is_shard = any(
            not value or re.search(r"=|^(part|data|chunk)\W?_?\d", value) for value in values
        )
        if len(values) < 2 or is_shard:
            continue
        if not settings.time:
            return name
        timeline = read_timeline(
            [table[column_name] for column_name in settings.time_columns], settings
        )
        period = group_into_periods(timeline, settings.period).period
        if len(np.unique(period * len(values) + index)) >= period.max() + 1 + len(values):
            return name
    return None


def _print_candidates(
    categorical_columns: list[Column], unassigned_columns: list[Column], settings: DataSettings
) -> None:
    if not settings.time:
        time_pattern = re.compile("|".join(["date", "season", *_COUNTER_NAMES]))
        if names := [
            c.name
            for c in unassigned_columns
            if time_pattern.search(normalize_name(c.name)) or _has_dates(c)
        ]:
            print(f"These columns could be the time, with --time: {format_list(names)}.")
    if not settings.client:
        names = [column.name for column in categorical_columns]
        client_pattern = re.compile("|".join(_CLIENT_WORDS))
        names = [
            c.name for c in unassigned_columns if client_pattern.search(normalize_name(c.name))
        ] + names
        if names:
            candidates = format_list(list(dict.fromkeys(names)))
            print(f"These could be the clients, with --client: {candidates}.")
