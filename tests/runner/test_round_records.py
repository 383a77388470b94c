"""The records of rounds: as a list, through the callback, and in TensorBoard."""

import pytest
from support.datasets import make_stream_settings

from seasonfl import Experiment, run
from seasonfl.results.round_records import build_round_record

pytestmark = pytest.mark.usefixtures("in_process")
SETTINGS = make_stream_settings(periods=2, rows=40) | {"baselines": []}


def test_callback_receives_records_once_for_new_identical_and_cached_runs(tmp_path):
    experiment = Experiment(**SETTINGS, seeds=2, arms={"a": {}, "identical": {}})
    for _ in ("new", "cached"):
        received = []
        results = run(experiment, tmp_path, report=False, on_round=received.append)
        records = results.to_records()
        assert sorted(received, key=lambda record: (record["arm"], record["seed"])) == records
    assert [record["round"] for record in records] == [1, 2, 3, 4, 5, 6] * 4
    for key in ("phase", "accuracy", "auc", "train_loss"):
        assert [record[key] for record in records[6:12]] == results["a"]["runs"][1][key]


def test_logged_value_does_not_replace_builtin_column():
    values = {
        "seed": 3,
        "phase": ["a", "b"],
        "mae": [2, 1],
        "logged": {"mae": [8, 9], "x": [0, None]},
    }
    expected = {"arm": "main", "seed": 3, "round": 2, "phase": "b", "mae": 1, "logged.mae": 9}
    assert build_round_record("main", values, ["mae"], 1) == expected


def test_tensorboard_logs_all_rounds(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    results = run(Experiment(**SETTINGS), tmp_path / "out", report=False, tensorboard=tmp_path)
    accumulator = events.EventAccumulator(str(tmp_path / "experiment" / "main-seed0")).Reload()
    accuracies = [scalar.value for scalar in accumulator.Scalars("accuracy")]
    assert accuracies == pytest.approx(results["main"]["runs"][0]["accuracy"])
