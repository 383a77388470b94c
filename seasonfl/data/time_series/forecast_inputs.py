"""A saved forecasting model's inputs, from a history and from rows with future covariates."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seasonfl.data.dataset import format_list
from seasonfl.data.tabular import labels
from seasonfl.data.tabular.columns import Column
from seasonfl.data.time_series.history_features import Origins
from seasonfl.data.time_series.series import Series, combine_codes, gather_values
from seasonfl.data.time_series.time_features import TimeFeatures
from seasonfl.data.time_series.timeline import Timestamps
from seasonfl.utils.errors import InputError


class History(NamedTuple):
    """The source features and the labels of the rows that a model is given."""

    x: Tensor
    label: np.ndarray
    series: Series
    time: list[Column]
    key_columns: list[Column]


class FutureRows(NamedTuple):
    covariates: Tensor
    timestamps: Timestamps
    time: Column
    key_columns: list[Column | None]
    """The counterpart of each of `History.key_columns`, or None if the table lacks it."""


def select_origins(history: History, steps: list[int]) -> Origins:
    """Return all `steps` from the last labelled row of each series, or else from its last row."""
    series = history.series
    order = np.lexsort((series.timestamps.utc_seconds, ~np.isnan(history.label), series.series_ids))
    rows = order[np.diff(series.series_ids[order], append=-1) != 0]
    return Origins(rows.repeat(len(steps)), np.tile(steps, len(rows)))


def append_future(
    history: History, origins: Origins, future: FutureRows, columns: list[int], spelling: str
) -> tuple[History, Origins]:
    """Replace the rows after each series' origin by the rows of `future` that apply to it.

    They have no label, and of the source features only `columns`.
    """
    series = history.series
    times = series.timestamps.utc_seconds
    last_rows = origins.rows[np.unique(series.series_ids[origins.rows], return_index=True)[1]]
    codes = [np.zeros(len(last_rows) + len(future.time), np.int64)]
    for known, given in zip(history.key_columns, future.key_columns, strict=True):
        if given is not None:
            names = Column.concatenate([known.reindex_rows(last_rows), given])
            codes.append(labels.encode_names(names, spelling).codes)
    series_keys, future_keys = np.split(combine_codes(codes), [len(last_rows)])
    order = np.argsort(future_keys, kind="stable")
    starts, ends = (
        future_keys[order].searchsorted(series_keys, side) for side in ("left", "right")
    )
    future_rows = np.concatenate(
        [order[start:end] for start, end in zip(starts, ends, strict=True)]
    )
    origin_rows = last_rows.repeat(ends - starts)
    is_later = future.timestamps.utc_seconds[future_rows] > times[origin_rows]
    future_rows = future_rows[is_later]
    kept_rows = np.flatnonzero(times <= times[last_rows][series.series_ids])
    key_rows = np.r_[kept_rows, origin_rows[is_later]]
    timestamps = (
        None if past is None or later is None else np.r_[past[kept_rows], later[future_rows]]
        for past, later in zip(series.timestamps, future.timestamps, strict=True)
    )
    series = replace(
        series,
        timestamps=Timestamps._make(timestamps),
        series_ids=series.series_ids[key_rows],
        client=series.client[key_rows],
    )
    time = Column.concatenate(
        [history.time[0].take_rows(kept_rows), future.time.reindex_rows(future_rows)]
    )
    series.check_unique_times(time)
    future_x = history.x.new_full((len(future_rows), history.x.shape[1]), torch.nan)
    future_x[:, columns] = future.covariates[future_rows]
    label = np.r_[history.label[kept_rows], np.full(len(future_rows), np.nan)]
    extended = History(torch.cat([history.x[kept_rows], future_x]), label, series, [time], [])
    return extended, origins._replace(rows=kept_rows.searchsorted(origins.rows))


def build_inputs(
    features: TimeFeatures, history: History, origins: Origins
) -> tuple[Tensor, np.ndarray | None, np.ndarray, np.ndarray | None]:
    """Return the fields of `Inputs` for `origins`. Raise if none can be predicted, or else warn."""
    x, label, series, time, _ = history
    is_missing, is_short = (mask[origins.rows] for mask in features.check_history(label, series))
    requirement = f"each row needs {features.describe_history()}, so include the earlier rows"
    problems = {"history is missing": (is_missing, requirement)}
    future_values = None
    if features.future_columns and features.horizon_step:
        target_rows = series.find_later_rows(features.horizon_step, *origins)
        future_values = gather_values(x.numpy()[:, features.future_columns], target_rows)
        names = format_list(list(map(repr, features.settings["future_covariates"])))
        problems["future row is missing"] = (
            target_rows < 0,
            f"each target time needs a row with {names}, so pass them as future, or append them "
            "with an empty label",
        )
    for problem, (mask, advice) in problems.items():
        if mask.all():
            raise InputError(f"the {problem}: {advice}")
        if mask.any():
            first_row = time[0].locate_row(int(origins.rows[mask.argmax()]))
            warnings.warn(
                f"no prediction for {mask.sum():,} of {len(mask):,} rows, from "
                f"{first_row}, whose {problem}: {advice}",
                stacklevel=2,
            )
        is_missing = is_missing | mask
    if is_short.any():
        warnings.warn(
            f"{is_short.sum():,} of {len(is_short):,} rows have a short history, so their "
            f"predictions are less accurate: include {features.describe_full_history()}",
            stacklevel=2,
        )
    horizon = origins.steps - features.steps[0] if len(features.steps) > 1 else None
    return *features.add_features(x, label, series, origins, future_values), is_missing, horizon
