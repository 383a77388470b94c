"""Precision and limits of the numbers in tables."""

import re

import numpy as np
import pytest
from support.forward_metrics import ERRORS, NOISE, make_forward_metrics

from seasonfl.data.metrics import get_builtin_metrics
from seasonfl.report.scale import Scale
from seasonfl.report.tables.metrics import create_main_table
from seasonfl.report.text.findings import describe_difference
from seasonfl.results.estimates import compute_estimate
from seasonfl.results.experiment_result import ExperimentResult


@pytest.mark.parametrize("noise_scale, digits", [(1, 1), (0.1, 2)])
def test_table_uses_one_precision_and_shows_deviations(noise_scale, digits):
    identical_seeds = np.r_[ERRORS, ERRORS] + noise_scale * NOISE
    arms = {"varies": np.r_[ERRORS, ERRORS + 0.02] - 2, "does not": identical_seeds}
    _, *rows = create_main_table(ExperimentResult.model_validate(make_forward_metrics(arms))).cells
    assert all("±" in row[1] for row in rows) and "to" in rows[1][-2]
    numbers = re.findall(r"\.(\d+)", " ".join([*rows[0][1:3], *rows[1][1:3], rows[1][-2]]))
    assert set(map(len, numbers)) == {digits}


def test_intervals_are_clipped_to_valid_range():
    accuracy, error = (Scale(get_builtin_metrics()[name], 0) for name in ("accuracy", "mae"))
    wide = compute_estimate([-60, -70])
    assert str(accuracy.create_difference_cell(wide)) == "-65 (-100 to -1)"
    assert describe_difference(wide, accuracy, "it") == "65 points worse than it (95% CI 1 to 100)"
    assert str(error.create_difference_cell(wide)) == "-65 (-129 to -1)"
    assert str(accuracy.create_cell(compute_estimate([60, 70]), interval=True)) == "65 (1 to 100)"
    assert error.create_cell(compute_estimate([1, 3])).to_csv_fields()[2] == 0
