"""What leaves a site: planted values, the minimum number of rows, and the site's log."""

import pickle
import re

import numpy as np
import pytest
import torch
from support.commands import read_metrics
from support.jobs import plan_job, run_job
from support.sales import create_sales

from seasonfl.federation.evaluation.thresholds import sum_reliability
from seasonfl.runner.execution.outputs import describe_arm

pytest.importorskip("flwr")
from support.flower_federation import read_run, run_in_process, to_approx
from support.sites import SETTINGS, SITES, prepare_sites, write_site_files

BASE = {key: value for key, value in SETTINGS.items() if key != "training.epochs"}
CLOSED_FORM = BASE | {"preset": "closed-form", "method.expansion": 0}
ENSEMBLE = BASE | {"preset": "ensemble", "method.exchanges": 20}
PLANTED_NUMBERS = {"pressure": 987654.25, "rate": -0.123046875, "sold": 7654321.5}
PLANTED_TEXT = "Ada Lovelace"


def list_numbers(value):
    """Return every number in the nested `value`."""
    if isinstance(value, torch.Tensor | np.ndarray | int | float | np.number):
        array = np.asarray(value)
        return array.ravel().tolist() if array.dtype.kind in "iuf" else []
    if isinstance(value, dict) or hasattr(value, "__dict__"):
        value = list((value if isinstance(value, dict) else vars(value)).values())
    is_sequence = isinstance(value, list | tuple)
    return [number for item in value for number in list_numbers(item)] if is_sequence else []


@pytest.mark.parametrize(
    "settings",
    [CLOSED_FORM, pytest.param(ENSEMBLE, marks=pytest.mark.slow)],
    ids=["closed form", "ensemble"],
)
def test_planted_row_is_in_nothing_that_the_server_receives_or_writes(tmp_path, settings):
    frame = create_sales(day_count=61)
    # The planted row is also its site's only one in March.
    frame = frame[(frame.store != "b") | (frame.date != "2023-03-01")]
    for day in ("2023-01-20", "2023-03-02"):
        is_planted = (frame.store == "b") & (frame.date == day)
        frame.loc[is_planted, [*PLANTED_NUMBERS, "kind"]] = [
            *PLANTED_NUMBERS.values(),
            PLANTED_TEXT,
        ]
    output_directory = tmp_path / "out"
    bundle_root = prepare_sites(output_directory, settings)
    grid = run_in_process(bundle_root, data_paths=write_site_files(tmp_path, frame))

    received = np.array(list_numbers(grid.replies))
    contents = [pickle.dumps([reply for _, reply in grid.replies])]
    contents += [path.read_bytes() for path in output_directory.rglob("*") if path.is_file()]
    assert len(received) > 1000
    for content in contents:
        assert PLANTED_TEXT.lower().encode() not in content.lower()
    for value in PLANTED_NUMBERS.values():
        assert not np.isclose(received, value, rtol=1e-7, atol=0).any()
        patterns = [str(value).encode(), np.float32(value).tobytes(), np.float64(value).tobytes()]
        assert not any(pattern in content for pattern in patterns for content in contents)


@pytest.mark.slow
def test_horizon_step_with_one_row_does_not_give_its_label(tmp_path):
    frame = create_sales(day_count=45)
    settings = CLOSED_FORM | {"data.horizon": "1d..12d", "baselines": ["mean", "persistence"]}
    grid = run_in_process(
        prepare_sites(tmp_path, settings), data_paths=write_site_files(tmp_path, frame)
    )
    label_sums = sum(reply["labels"] for reply in grid.get_replies("sum labels")[-3:])
    errors = np.abs(frame.sold.to_numpy() - label_sums[1] / label_sums[0])
    received = np.array(list_numbers(grid.get_replies("score period")))
    assert not np.isclose(received[:, None], errors, rtol=1e-9, atol=0).any()
    [metrics] = read_metrics(tmp_path).values()
    assert "step_scores" not in metrics["baselines"]["mean"]["runs"][0]
    assert len(metrics["baselines"]["persistence"]["runs"][0]["step_scores"]) == 12
    expected = describe_arm(plan_job(settings | {"data.source": frame}, {}), tmp_path)["data"]
    assert metrics["arms"]["main"]["data"]["provisional_periods"] == expected["provisional_periods"]


def test_reliability_bin_with_one_row_does_not_give_its_probability():
    outputs = np.array([[0.2345678, 0.7654322]])
    sums = sum_reliability(np.array([1]), outputs, "probabilities")
    assert sums.sum(1).tolist() == [1, 0.765, 1]


def test_site_with_two_rows_in_a_period_sends_nothing_of_them(tmp_path, capsys):
    frame = create_sales(day_count=70)
    frame = frame[(frame.store != "b") | (frame.date.dt.month != 2) | (frame.date.dt.day <= 2)]
    settings = SETTINGS | {"baselines": []}
    run_in_process(prepare_sites(tmp_path, settings), data_paths=write_site_files(tmp_path, frame))
    run = read_run(tmp_path)
    assert run["clients_answering"] == [3, 2, 3]
    assert run["forward"]["rows"][1] == 2 * 28 and run["forward"]["clients"]["b"][1] is None
    output = capsys.readouterr().out
    assert "client b: it trains on no fewer than 3 rows" in output
    assert "the scores of 2023-02 omit 1 of the sites" in output
    job = plan_job(settings | {"data.source": frame, "federation.min_rows": 3}, {})
    expected = run_job(job).record["forward"]["scores"]["mae"]
    assert run["forward"]["scores"]["mae"][2] == to_approx(expected[2])

    for site in SITES:
        lines = (tmp_path / f"flower/{site}/messages.log").read_text().splitlines()
        assert all(re.match(r"\S+Z round \d+, .+, [\d,]+ bytes: ", line) for line in lines)
        update_lines = [
            line for line in lines if re.search(r"train \(train\).*float32\[\d+, ", line)
        ]
        assert len(update_lines) == (2 if site == "b" else 3)
