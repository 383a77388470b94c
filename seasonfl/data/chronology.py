"""An order of rows and clients in which a table's later periods renumber no earlier ones."""

from dataclasses import replace

import numpy as np

from seasonfl.data.dataset import Dataset


def sort_rows_by_period(data: Dataset) -> Dataset:
    """Return `data` with a table's training rows stably sorted by their training period."""
    period = data.train.training_period
    if period is None or not data.is_table or (np.diff(period) >= 0).all():
        return data
    return replace(data, train=data.train.select_rows(np.argsort(period, kind="stable")))


def sort_clients_by_period(data: Dataset) -> Dataset:
    """Return `data` with a table's clients, series and groups numbered by their first period."""
    period = data.train.training_period
    if period is None or not data.is_table:
        return data
    for name in ("client", "series", "group"):
        if (codes := getattr(data.train, name)) is None:
            continue
        test_codes = getattr(data.test, name)
        # Codes that occur only in the test set come last.
        code_count = 1 + max(codes.max(), 0 if test_codes is None else test_codes.max(initial=0))
        first_periods = np.full(max(code_count, len(data.clients)), len(data.periods) + 1)
        np.minimum.at(first_periods, codes, period)
        order = np.argsort(first_periods, kind="stable")
        new_codes = np.argsort(order)
        train, test = (
            rows if old is None else replace(rows, **{name: new_codes[old]})
            for rows, old in [(data.train, codes), (data.test, test_codes)]
        )
        data = replace(data, train=train, test=test)
        if name == "client":
            data = replace(data, clients=[data.clients[i] for i in order[: len(data.clients)]])
    return data


def mark_last_step_periods(data: Dataset) -> np.ndarray:
    """Return a mask of the periods that have a label at the last step of the horizon."""
    rows = data.train
    if rows.horizon is None or rows.period is None:
        return np.ones(len(data.periods), bool)
    return np.isin(range(len(data.periods)), rows.period[rows.horizon == len(data.horizons) - 1])


def list_provisional_periods(data: Dataset, has_last_step: np.ndarray) -> list[str]:
    """List the periods that later rows may extend or label, given `mark_last_step_periods`."""
    return data.periods[np.flatnonzero(has_last_step).max(initial=0) :]
