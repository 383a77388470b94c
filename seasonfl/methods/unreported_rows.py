"""Selects the rows that a client has yet to add to the sums of a closed-form method."""

from collections.abc import Callable

import numpy as np


def find_unreported_rows(
    ids: np.ndarray, reported_ids: np.ndarray, is_first_holder: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the ascending indices of the `ids` to report, with one index for each distinct id.

    A row that several phases assign to different clients is reported by its first holder only.
    """
    unique_ids, indices = np.unique(ids, return_index=True)
    return np.sort(indices[~np.isin(unique_ids, reported_ids) & is_first_holder(unique_ids)])


def take_unreported_rows(
    ids: np.ndarray,
    state: dict,
    is_first_holder: Callable[[np.ndarray], np.ndarray],
    recount_returning: bool = False,
) -> np.ndarray:
    """Return the indices of the unreported `ids`, and record them as reported in `state`.

    With `recount_returning`, a row that left the client and returns is reported again.
    """
    reported_ids = state.get("reported", ids[:0])
    if recount_returning:
        state["reported"] = np.unique(ids)
        return find_unreported_rows(ids, reported_ids, lambda ids: np.ones(len(ids), bool))
    state["reported"] = np.union1d(reported_ids, ids)
    return find_unreported_rows(ids, reported_ids, is_first_holder)
