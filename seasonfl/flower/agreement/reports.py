"""What a site reports about its rows, and how the server merges the reports.

A site reads its data with the simulator's readers. At the first hook without an answer, it stops
with a `Report`, and it starts again when the server has answered. A name or a period is reported
only if at least `MIN_ROWS` of the site's rows have it.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from seasonfl.data.agreement import MIN_ROWS, Peers, Result, count_min_examples
from seasonfl.data.dataset import Dataset, Rows, format_list, normalize_name
from seasonfl.data.tabular import labels
from seasonfl.data.tabular.columns import Column
from seasonfl.data.tabular.encodings import HASHED_CATEGORIES, MAX_CATEGORIES, FeatureSchema
from seasonfl.data.tabular.table import Table
from seasonfl.data.time_series.calendars import ALL_WEEKDAYS, Calendar
from seasonfl.data.time_series.series import Series
from seasonfl.data.time_series.stub_periods import find_stubs
from seasonfl.data.time_series.timeline import Timeline, group_into_periods
from seasonfl.settings.data import DataSettings
from seasonfl.utils.errors import InputError, RunFailed

_ALL_DAYS = (-(10**7), 10**7)
_MAX_NAME_WEIGHT = 1000

Sums = dict[tuple[str, str], np.ndarray]
"""Totals over the sites, by the name of the sum and of the phase."""


class Report(NamedTuple):
    topic: str
    content: Any


class MissingAnswer(Exception):
    """Interrupts a site's reading or planning. `reply` is what the server needs to answer."""

    def __init__(self, reply: Report | dict[str, np.ndarray]) -> None:
        self.reply = reply
        self.step: Callable[[], object] | None = None
        """The interrupted call of `Peers.run_step`, if any."""


class ColumnReport(NamedTuple):
    kind: str
    """`numbers`, `categories`, `text`, or `empty` for a column that fits any kind."""
    categories: dict[str, int] | None = None
    """The row counts of the frequent categories, or None if the column is hashed."""


class PeriodReport(NamedTuple):
    client: str
    periods: dict[Any, tuple[str, int, int]]
    """By sort key: the period's name, its row count and its number of distinct times."""
    first_key: Any
    """The period by which the site has `MIN_ROWS` training labels, or None."""


class PeriodAnswer(NamedTuple):
    keys: list[Any]
    names: list[str]
    last_key: Any
    """The last period with rows, which may be a stub that is merged into the last of `keys`."""
    sites: list[str]
    """The site of each client. Clients are in order of their first period, then of their name."""
    clients: list[str]
    first_periods: list[int]


class SitePeers(Peers):
    """The hooks at a site, which return the server's `answers` and `sums`."""

    has_all_rows = False

    def __init__(self, settings: DataSettings, answers: dict[str, Any], sums: Sums) -> None:
        self._settings = settings
        self._answers = answers
        self._sums = sums

    def get_answer(self, topic: str, create_report: Callable[[], Any]) -> Any:
        if topic not in self._answers:
            raise MissingAnswer(Report(topic, create_report()))
        return self._answers[topic]

    def agree_on_columns(
        self, columns: FeatureSchema, table: Table, settings: DataSettings
    ) -> FeatureSchema:
        names = [column.name for column in table.columns if column.name in columns]
        reports = {name: _report_column(table[name], columns[name], settings) for name in names}
        agreed: dict[str, ColumnReport] = self.get_answer("columns", lambda: reports)
        _check_columns(reports, agreed)
        schema: FeatureSchema = {}
        for name, (kind, categories) in agreed.items():
            if kind == "categories":
                schema[name] = HASHED_CATEGORIES if categories is None else list(categories)
            else:  # a text encoder comes from the site's own settings
                schema[name] = columns[table.resolve_column_name(name)] if kind == "text" else None
        return dict(sorted(schema.items(), key=lambda item: item[1] is not None))

    def agree_on_classes(self, encoded: labels.EncodedColumn) -> labels.EncodedColumn:
        classes = self.get_answer("classes", lambda: _count_frequent_names(encoded))
        names = Column.from_values("classes", encoded.names)
        indices = labels.find_category_indices(names, classes, self._settings.spelling)
        return labels.EncodedColumn(classes, indices[encoded.codes])

    def agree_on_image_shape(self, shape: tuple[int, int, int]) -> tuple[int, int, int]:
        return self.get_answer(f"image-shape {self._settings.max_side}", lambda: shape)

    def agree_on_calendar(self, calendar: Calendar, series: Series) -> Calendar:
        agreed: Calendar = self.get_answer("calendar", lambda: redact_calendar(calendar))
        if calendar.step and agreed.step and not _is_same_step(calendar, agreed):
            raise RunFailed(
                f"this site's rows are most often {calendar.step} apart, and the other sites' "
                f"{agreed.step}; resample them"
            )
        if not agreed.weekmasks:
            return agreed

        def list_working_days() -> list[int]:
            if not calendar.weekmasks or series.timestamps.local_seconds is None:
                return []
            days = series.timestamps.local_seconds.astype("M8[s]").astype("M8[D]").astype(int)
            return np.intersect1d(agreed.holidays, days).tolist()

        working_days = self.get_answer("working-days", list_working_days)
        local_weekmasks = {name: [(0, ALL_WEEKDAYS)] for name in series.client_names}
        return agreed.model_copy(
            update={
                "weekmasks": agreed.weekmasks | local_weekmasks | calendar.weekmasks,
                "holidays": sorted(set(agreed.holidays) - set(working_days)),
                "day_range": _ALL_DAYS,
            }
        )

    def agree_on_periods(self, data: Dataset, timeline: Timeline | None) -> Dataset:
        keys = _get_period_keys(timeline, self._settings) if timeline else []
        answer: PeriodAnswer = self.get_answer(
            "periods", lambda: _report_periods(data, keys, self._settings)
        )
        names = Column.from_values("clients", data.clients)
        clients = labels.find_category_indices(names, answer.clients, self._settings.spelling)
        clients[clients < 0] = len(answer.clients)
        periods = np.array([_find_period(answer.keys, key) for key in keys], np.int64)
        if data.train.period is not None:
            # A period that has only labels comes after the last one.
            last_key = max(answer.last_key, keys[data.train.period.max()])
            periods[[key > last_key for key in keys]] = len(answer.keys)

        def renumber_rows(rows: Rows) -> Rows:
            mappings = {"client": clients, "period": periods, "label_period": periods}
            fields: dict[str, Any] = {
                name: mapping[codes]
                for name, mapping in mappings.items()
                if (codes := getattr(rows, name)) is not None
            }
            return replace(rows, y=rows.y.astype(np.int64) if data.classes else rows.y, **fields)

        return replace(
            data,
            train=renumber_rows(data.train),
            test=renumber_rows(data.test),
            periods=answer.names,
            clients=answer.clients,
        )

    def holds_anywhere(self, name: str, holds_locally: bool) -> bool:
        return bool(self.sum_by_phase(name, [""], lambda _: np.array([int(holds_locally)]))[0][0])

    def run_step(self, step: Callable[[], Result]) -> Result:
        try:
            return step()
        except MissingAnswer as missing:
            missing.step = step
            raise

    def sum_by_phase(
        self, name: str, phases: list[str], compute: Callable[[int], np.ndarray]
    ) -> list[np.ndarray]:
        missing = [index for index, phase in enumerate(phases) if (name, phase) not in self._sums]
        if missing:
            self._obtain_sums(name, {phases[index]: compute(index) for index in missing})
        return [self._sums[name, phase] for phase in phases]

    def _obtain_sums(self, name: str, terms: dict[str, np.ndarray]) -> None:
        raise MissingAnswer({f"{name}/{phase}": term for phase, term in terms.items()})


class ServerPeers(SitePeers):
    """The hooks on the server, which plans without rows and requests each sum that it lacks."""

    def __init__(self, sums: Sums, request_sums: Callable[[Sums], dict[str, np.ndarray]]) -> None:
        super().__init__(DataSettings(), {}, sums)
        self._request_sums = request_sums

    def _obtain_sums(self, name: str, terms: dict[str, np.ndarray]) -> None:
        totals = self._request_sums(self._sums)
        for phase, zeros in terms.items():
            total = totals.get(f"{name}/{phase}")
            if total is None or total.shape != zeros.shape:
                raise RunFailed(
                    f"the sites did not send the sum {name!r}; every host needs the same version "
                    "of seasonfl, and bundles from the same --prepare"
                )
            self._sums[name, phase] = total


def merge_reports(topic: str, reports: Mapping[str, Any], settings: DataSettings) -> Any:
    """Return the server's answer on `topic`, from the content of each site's report."""
    contents = list(reports.values())
    merge_functions: dict[str, Callable[[], Any]] = {
        "task": lambda: "regression" if "regression" in contents else "classification",
        "columns": lambda: _merge_columns(contents, settings.spelling),
        "classes": lambda: _merge_classes(contents, settings.spelling),
        "image-shape": lambda: (
            max(shape[0] for shape in contents),
            *_get_mode(shape[1:] for shape in contents),
        ),
        "calendar": lambda: _merge_calendars(contents),
        "working-days": lambda: sorted(set().union(*contents)),
        "periods": lambda: _merge_periods(reports, settings),
    }
    return merge_functions[topic.split()[0]]()


def redact_calendar(calendar: Calendar) -> Calendar:
    """Return `calendar` without the days on which its clients' rows begin and end."""
    holidays = calendar.holidays
    return calendar.model_copy(
        update={
            "weekmasks": {name: [(0, masks[-1][1])] for name, masks in calendar.weekmasks.items()},
            "day_range": (min(holidays, default=0), max(holidays, default=-1)),
        }
    )


def _get_mode(values: Iterable[Any]) -> Any:
    """Return the most frequent of `values`, or the first among equals, or None."""
    return next((value for value, _ in Counter(values).most_common(1)), None)


def _count_frequent_names(encoded: labels.EncodedColumn) -> dict[str, int]:
    counts = np.bincount(encoded.codes, minlength=len(encoded.names)).tolist()
    pairs = zip(encoded.names, counts, strict=True)
    return {name: count for name, count in pairs if count >= MIN_ROWS}


def _merge_names(reports: list[dict[str, int]], spelling: str) -> list[str]:
    """Return the names in `reports` as the pooled rows would give them, in one spelling each."""
    cells = [
        name
        for counts in reports
        for name, count in counts.items()
        for _ in range(min(count, _MAX_NAME_WEIGHT))
    ]
    # Codes such as CO and Co are different values only if one site has both.
    keeps_case = any(len(set(map(str.casefold, counts))) < len(counts) for counts in reports)
    if spelling == "auto" and not keeps_case:
        ranked = Counter(sorted(cells)).most_common()  # sorting breaks ties as the reader does
        spellings = {name.casefold(): name for name, _ in reversed(ranked)}
        cells = [spellings[name.casefold()] for name in cells]
    return (
        labels.read_categories(Column.from_values("names", cells), spelling).names if cells else []
    )


def _merge_classes(reports: list[dict[str, int]], spelling: str) -> list[str]:
    classes = _merge_names(reports, spelling)
    if len(classes) < 2:
        raise InputError(
            f"{len(classes)} classes have at least {MIN_ROWS} rows at some site, and the minimum "
            'is 2; if the label is a regression target, set data.task = "regression"'
        )
    return classes


def _report_column(column: Column, encoding: Any, settings: DataSettings) -> ColumnReport:
    if isinstance(encoding, list):
        encoded = labels.read_categories(column, settings.spelling)
        return ColumnReport("categories", _count_frequent_names(encoded))
    if encoding is not None:
        return ColumnReport("categories" if encoding == HASHED_CATEGORIES else "text")
    is_empty = not re.search(r"\d", "".join(column.get_first_cells(20)))
    is_empty = is_empty and not re.search(r"\d", "".join(column.distinct[0]))
    return ColumnReport("empty", {"": len(column)}) if is_empty else ColumnReport("numbers", {})


def _merge_columns(
    reports: list[dict[str, ColumnReport]], spelling: str
) -> dict[str, ColumnReport]:
    """Return the columns, their order and their kinds as most sites have them."""
    by_name: dict[str, list[tuple[str, ColumnReport]]] = {}
    for report in reports:
        for name, column in report.items():
            by_name.setdefault(normalize_name(name), []).append((name, column))
    columns = {}
    orders = [tuple(map(normalize_name, report)) for report in reports]
    common_keys = _get_mode(map(frozenset, orders))
    for key in _get_mode(order for order in orders if set(order) == common_keys):
        names, parts = zip(*by_name[key], strict=True)
        kind = _get_mode(part.kind for part in parts if part.kind != "empty") or "numbers"
        categories = None
        if kind == "categories" and all(part.categories is not None for part in parts):
            merged = _merge_names([part.categories for part in parts], spelling)
            categories = dict.fromkeys(merged, 0) if len(merged) <= MAX_CATEGORIES else None
        columns[_get_mode(names)] = ColumnReport(kind, categories)
    return columns


def _check_columns(local: dict[str, ColumnReport], agreed: dict[str, ColumnReport]) -> None:
    """Raise RunFailed, which the server also receives, for each way in which `local` differs."""
    unmatched = {normalize_name(name): (name, column.kind) for name, column in local.items()}
    problems = []
    for name, column in agreed.items():
        _, kind = unmatched.pop(normalize_name(name), (name, None))
        if kind is None:
            problems.append(f"it has no column {name!r} (add or rename it)")
        elif kind not in (column.kind, "empty"):
            problems.append(
                f"its column {name!r} holds {kind}, and theirs {column.kind} (correct it, or list "
                "it in data.categorical)"
            )
    problems += [
        f"they have no column {name!r} (remove or rename it)" for name, _ in unmatched.values()
    ]
    if problems:
        raise RunFailed(f"this site's table differs from the other sites': {'; '.join(problems)}")


def _is_same_step(first: Calendar, second: Calendar) -> bool:
    """Compare the steps. A day and a business day are the same step under different weekmasks."""
    lengths = [calendar.step.mean_length for calendar in (first, second) if calendar.step]
    return max(lengths) < 1.5 * min(lengths)


def _merge_calendars(calendars: list[Calendar]) -> Calendar:
    """Merge `calendars`. The holidays are candidates, until no site reports working on them."""
    business_calendars = [calendar for calendar in calendars if calendar.weekmasks]
    steps = (calendar.step for calendar in business_calendars or calendars)
    return Calendar(
        step=_get_mode(filter(None, steps)),
        weekmasks={name: masks for part in calendars for name, masks in part.weekmasks.items()},
        holidays=sorted({day for calendar in calendars for day in calendar.holidays}),
        extra_weeks=sorted({week for calendar in calendars for week in calendar.extra_weeks}),
    )


def _get_period_keys(timeline: Timeline, settings: DataSettings) -> list[Any]:
    """Return a sort key for each local period, which is the same however a site spells times."""
    names, period, *_ = group_into_periods(timeline, settings.period)
    if settings.period == "value":
        values = timeline.rows[np.unique(period, return_index=True)[1]]
        return [timeline.order[value] for value in values]
    return [float(name) if isinstance(settings.period, int) else name for name in names]


def _find_period(kept_keys: list[Any], key: Any) -> int:
    """Return the index of `key`, or of the period that takes its rows: the next, or the last."""
    return min(bisect_left(kept_keys, key), len(kept_keys) - 1)


def _report_periods(data: Dataset, keys: list[Any], settings: DataSettings) -> PeriodReport:
    train = data.train
    assert train.client is not None
    client = data.clients[train.client[0]]
    if train.period is None or train.training_period is None:
        return PeriodReport(client, {}, None)
    min_count = count_min_examples(data, settings)
    row_counts = np.bincount(train.period, minlength=len(keys))
    time_counts = np.ones(len(keys), int)
    if train.time is not None:
        first_rows = np.unique(train.time, return_index=True)[1]
        time_counts = np.bincount(train.period[first_rows], minlength=len(keys))
    periods = {
        keys[index]: (data.periods[index], int(row_counts[index]), int(time_counts[index]))
        for index in np.flatnonzero(row_counts >= min_count)
    }
    first_keys = [keys[index] for index in np.sort(train.training_period)[min_count - 1 :][:1]]
    return PeriodReport(client, periods, next(iter(first_keys), None))


def _merge_periods(reports: Mapping[str, PeriodReport], settings: DataSettings) -> PeriodAnswer:
    by_key: dict[Any, list[tuple[str, int, int]]] = {}
    for report in reports.values():
        for key, period in report.periods.items():
            by_key.setdefault(key, []).append(period)
    if settings.time and not by_key:
        raise InputError(f"no site has {MIN_ROWS} rows in one period; lengthen data.period")
    if len({type(key) in (int, float) for key in by_key}) > 1:
        raise InputError("the sites' times are of different kinds, such as dates and counters")
    all_keys = sorted(by_key)
    is_stub = find_stubs(
        np.array([sum(period[1] for period in by_key[key]) for key in all_keys]),
        np.array([max(period[2] for period in by_key[key]) for key in all_keys]),
    )
    keys = [all_keys[index] for index in np.flatnonzero(~is_stub)]
    site_names = Column.from_values("sites", [report.client for report in reports.values()])
    ranks = labels.encode_names(site_names, settings.spelling).codes.tolist()
    if len(set(ranks)) < len(ranks):
        sites = [site for site, rank in zip(reports, ranks, strict=True) if ranks.count(rank) > 1]
        raise InputError(f"the sites {format_list(sites)} have the rows of the same client")
    first_periods = [
        len(keys) if report.first_key is None else _find_period(keys, report.first_key)
        for report in reports.values()
    ]
    order = sorted(zip(first_periods, ranks, reports, strict=True))
    return PeriodAnswer(
        keys,
        [by_key[key][0][0] for key in keys],
        max(all_keys, default=None),
        [site for *_, site in order],
        [reports[site].client for *_, site in order],
        [first_period for first_period, *_ in order],
    )
