"""Assembly of a `Dataset` from a reader's output: labels, times, clients and the test split."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from seasonfl.data import targets
from seasonfl.data.agreement import MIN_ROWS, get_peers
from seasonfl.data.dataset import MAX_CLASSES, Dataset, Rows, format_count, format_list
from seasonfl.data.holdout import split_holdout
from seasonfl.data.tabular import labels
from seasonfl.data.tabular.columns import Column
from seasonfl.data.time_series.forecasts import add_time_features
from seasonfl.data.time_series.series import combine_codes
from seasonfl.data.time_series.stub_periods import merge_stub_periods
from seasonfl.data.time_series.timeline import read_periods, read_timeline
from seasonfl.settings.data import DataSettings, TaskName
from seasonfl.utils.errors import InputError, create_unknown_name_error


@dataclass(frozen=True)
class RawDataset:
    """A reader's output. The columns after `label` may cover the training rows only."""

    x: Tensor
    label: Column
    task: TaskName
    test_row_count: int = 0
    """The number of trailing rows that form the source's test set."""
    time: list[Column] = field(default_factory=list)
    client: Column | None = None
    group: Column | None = None
    concept: Column | None = None
    classes: list[str] | None = None
    """The class names, if the source lists them."""
    notes: list[str] = field(default_factory=list)
    numeric_count: int | None = None
    """The number of leading numeric features, as in `Dataset`."""
    series: list[Column] = field(default_factory=list)
    """The `data.series` columns. With `client`, they identify a time series."""
    future_columns: list[int] = field(default_factory=list)
    """The indices of the features that encode `data.future_covariates`."""


def assemble_dataset(
    raw: RawDataset, settings: DataSettings, reject_similar_names: bool = False
) -> Dataset:
    """Build a dataset from `raw`, holding out test rows if the source has none.

    With `reject_similar_names`, names such as `a` and `A` in one column raise an error.
    """
    notes = list(raw.notes)
    measured = []
    if raw.task == "regression":
        classes: list[str] = []
        y = targets.parse_regression_targets(raw.label, settings.decimal).array
        if not settings.task:
            measured.append("whether this is regression (set data.task)")
    else:
        classes, y = _encode_classes(raw, settings, reject_similar_names, notes)
    _check_empty_labels(raw.label, np.isnan(y), settings, notes)
    if classes and not 2 <= len(classes) <= MAX_CLASSES:
        raise InputError(
            f"{raw.label.name!r} has {len(classes)} distinct labels; "
            f"there must be 2 to {MAX_CLASSES}"
        )
    # A forecast uses the features of unlabelled rows as lags.
    kept_rows = np.flatnonzero(settings.is_forecast | ~np.isnan(y))
    train_count = int(np.searchsorted(kept_rows, len(raw.x) - raw.test_row_count))

    fields = {}
    periods: list[str] = []
    clients: list[str] = []
    timeline = None
    time = [column.take_rows(kept_rows[kept_rows < min(map(len, raw.time))]) for column in raw.time]
    if time:
        timeline = read_timeline(time, settings)
        times = read_periods(timeline, time, settings)
        periods = times.periods
        fields["period"] = times.period
        if times.seconds is not None:
            fields["time"] = times.seconds
        if times.mixes_zones:
            measured.append("the time zone of the periods (write all times in UTC)")
    if raw.client is not None:
        clients, fields["client"], _ = _encode_names(
            raw.client.take_rows(kept_rows), settings, reject_similar_names
        )
        notes += _describe_unlabelled_clients(raw.client, clients, settings)
    series_columns = raw.series
    group = raw.group
    if settings.is_forecast and group is not None and not series_columns:
        # A grouped holdout would exclude whole series from training.
        notes.append(
            f"Took data.group = {group.name!r} as data.series, so every series is trained on; to "
            "hold out whole groups, set both"
        )
        series_columns = [group]
        group = None
    series_names: list[str] = []
    if series_columns:
        series_names, fields["series"] = _read_series(series_columns, kept_rows, settings)
    for key, column in {"group": group, "concept": raw.concept}.items():
        if column is not None:
            fields[key] = labels.encode_names(column.take_rows(kept_rows), settings.spelling).codes

    x = raw.x
    if len(kept_rows) < len(raw.x):
        x = x[kept_rows]
        y = y[kept_rows]
    train = Rows(
        x[:train_count],
        y[:train_count],
        **{key: values[:train_count] for key, values in fields.items()},
    )
    test_fields = {
        key: values[train_count:] for key, values in fields.items() if len(values) > train_count
    }
    data = Dataset(
        train, Rows(x[train_count:], y[train_count:], **test_fields), classes, periods, clients
    )
    data = replace(data, task=raw.task, numeric_count=raw.numeric_count, rows_read=len(raw.x))
    data = replace(data, notes=notes, pooled_choices=measured)
    if not len(data.train) or (raw.test_row_count and not len(data.test)):
        raise InputError(
            f"the training set or the test set has no rows; got {len(data.train):,} training "
            f"rows and {len(data.test):,} test rows"
        )
    if settings.is_forecast or settings.calendar:
        data = add_time_features(
            data, timeline, time, settings, series_names, future_columns=raw.future_columns
        )
    peers = get_peers()
    if peers.has_all_rows:
        data = _renumber_by_training_rows(merge_stub_periods(data))
    data = peers.agree_on_periods(data, timeline)
    if not classes and peers.has_all_rows and not np.ptp(data.train.y):
        raise InputError(f"{raw.label.name!r} is the same in all rows; there is nothing to learn")
    if not raw.test_row_count:
        return split_holdout(data, settings.test_share)
    if classes and len(untrained := np.setdiff1d(data.test.y, data.train.y)):
        names = format_list([repr(classes[label]) for label in untrained])
        raise InputError(
            f"the test set has classes with no training rows: {names}; "
            "spell them as in training, or remove them"
        )
    return data


def _encode_names(
    column: Column, settings: DataSettings, reject_similar_names: bool
) -> labels.EncodedColumn:
    coded = labels.encode_names(column, settings.spelling)
    if coded.case_conflict and reject_similar_names:
        raise InputError(
            f"column {column.name!r} has both {coded.case_conflict}; {labels.MERGE_ADVICE}, "
            'and if they are two, "exact"'
        )
    return coded


def _read_series(
    columns: list[Column], rows: np.ndarray, settings: DataSettings
) -> tuple[list[str], np.ndarray]:
    """Return the name of each combination of the columns' values, and each row's code."""
    encodings = [
        labels.encode_names(column.take_rows(rows), settings.spelling) for column in columns
    ]
    codes = combine_codes([encoding.codes for encoding in encodings])
    first_rows = np.unique(codes, return_index=True)[1]
    return [
        "/".join(encoding.names[encoding.codes[row]] for encoding in encodings)
        for row in first_rows
    ], codes


def _describe_unlabelled_clients(
    column: Column, clients: list[str], settings: DataSettings
) -> list[str]:
    """Describe the values of `column` that are not in `clients`, the clients with labels."""
    values, index = column.distinct
    if len(values) == len(clients):
        return []
    is_dropped = labels.find_category_indices(column, clients, settings.spelling) < 0
    names = [values[code] for code in np.unique(index[is_dropped]) if values[code]]
    return [f"Left out the clients that have no label: {format_list(names, 20)}"] if names else []


def _encode_classes(
    raw: RawDataset, settings: DataSettings, reject_similar_names: bool, notes: list[str]
) -> tuple[list[str], np.ndarray]:
    """Return the class names, and each row's class index or NaN."""
    labelled_rows = np.flatnonzero(labels.has_label(raw.label, settings.spelling))
    encoded = _encode_names(raw.label.take_rows(labelled_rows), settings, reject_similar_names)
    classes, codes, _ = encoded
    if raw.classes is not None:
        codes = _get_class_indices(classes, raw.classes)[codes]
        classes = raw.classes
    else:
        classes, codes, _ = get_peers().agree_on_classes(encoded)
        if rare := [encoded.names[code] for code in np.unique(encoded.codes[codes < 0])]:
            notes.append(
                f"No site has {MIN_ROWS} rows of {format_list(rare)}, so they count as unlabelled"
            )
    y = np.full(len(raw.label), np.nan)
    y[labelled_rows] = np.where(codes < 0, np.nan, codes)
    return classes, y


def _check_empty_labels(
    label: Column, is_empty: np.ndarray, settings: DataSettings, notes: list[str]
) -> None:
    """Raise if most labels are empty, or else append to `notes`. A horizon allows sparse labels."""
    if not (empty_count := int(is_empty.sum())):
        return
    first_cell = label.describe_cell(int(is_empty.argmax()))
    if empty_count == len(label) or (2 * empty_count > len(label) and not settings.horizon):
        raise InputError(
            f"{first_cell} is empty, as most labels are ({empty_count:,} of {len(label):,}); "
            'if an empty cell means a value such as "no" or 0, fill it in; else remove those rows'
        )
    if not settings.horizon:
        notes.append(
            f"Left out {format_count(empty_count, 'row')} without a label, from {first_cell}"
        )


def _get_class_indices(label_names: list[str], classes: list[str]) -> np.ndarray:
    """Map `label_names`, which are class names or integer indices, to indices into `classes`."""
    if len(set(classes)) < len(classes):
        raise InputError(
            f"classes names a class twice: {format_list(list(map(repr, classes)), 20)}"
        )
    are_integers = all(name.removeprefix("-").isdecimal() for name in label_names)
    if are_integers and all(0 <= int(name) < len(classes) for name in label_names):
        return np.array([int(name) for name in label_names])
    for name in label_names:
        if name not in classes and are_integers:
            raise InputError(f"y must run from 0 to {len(classes) - 1} to match classes")
        if name not in classes:
            raise create_unknown_name_error("class", name, classes)
    return np.array([classes.index(name) for name in label_names])


def _renumber_by_training_rows(data: Dataset) -> Dataset:
    """Renumber the periods and clients that have training rows. All others share the next index."""
    train = data.train
    periods = np.unique([] if train.period is None else train.period)
    clients = np.unique([] if train.client is None else train.client)

    def renumber_codes(codes: np.ndarray | None, kept: np.ndarray) -> np.ndarray | None:
        if codes is None:
            return None
        return np.where(np.isin(codes, kept), np.searchsorted(kept, codes), len(kept))

    def renumber_rows(rows: Rows) -> Rows:
        # A label from a period without rows becomes available in the next period with rows.
        label_periods = rows.label_period
        return replace(
            rows,
            y=rows.y.astype(np.int64) if data.classes else rows.y,
            period=renumber_codes(rows.period, periods),
            client=renumber_codes(rows.client, clients),
            label_period=None if label_periods is None else np.searchsorted(periods, label_periods),
        )

    return replace(
        data,
        train=renumber_rows(train),
        test=renumber_rows(data.test),
        periods=[data.periods[i] for i in periods],
        clients=[data.clients[i] for i in clients],
    )
