"""The code of docs/extending.md, loaded from a file as a user's would be."""

import re
import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.commands import ROOT
from support.datasets import TOY
from support.jobs import plan_job, run_job

from seasonfl import Experiment, InputError, run, tensors

PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
CODE = "\n\n".join(re.findall(r"```python\n(.*?)```", PAGE, re.S))
SMALL = {"model.hidden": [16], "training.lr": 0.05, "federation.max_samples": 96}
PARAMETER_SIZES = [64 * 16, 16, 16 * 4, 4]
MODEL_BYTES = 4 * sum(PARAMETER_SIZES)
UPDATE_COUNT = 6 * 3


@pytest.fixture(scope="module")
def guide(tmp_path_factory):
    path = tmp_path_factory.mktemp("guide") / "my_methods.py"
    path.write_text(CODE, encoding="utf-8")
    return path


def run_method(guide, name, **changes):
    return run_job(plan_job(SMALL | {"method.name": f"{guide}:{name}"} | changes))


def test_loss_with_no_smoothing_is_fedavg(guide):
    expected = run_job(plan_job(SMALL))
    actual = run_method(guide, "Smoothed", **{"method.amount": 0.0})
    torch.testing.assert_close(actual.weights, expected.weights)
    assert actual.record["train_loss"] == pytest.approx(expected.record["train_loss"], rel=1e-5)


def test_gradient_hook_logs_its_projections(guide):
    projected = run_method(guide, "AGem").record["logged"]["projected"]
    assert projected[0] is None and 0 < max(projected[1:]) <= 1


def test_custom_loop_trains_and_counts_steps(guide):
    record = run_method(guide, "RmsProp").record
    assert (record["steps"], record["images"]) == (3 * UPDATE_COUNT, 96 * UPDATE_COUNT)
    assert record["train_loss"][1] < record["train_loss"][0]


def test_sparse_update_is_counted_as_indices_and_values(guide):
    record = run_method(guide, "TopK").record
    value_count = sum(max(1, size // 100) for size in PARAMETER_SIZES)
    assert record["bytes_sent"] == UPDATE_COUNT * value_count * (8 + 4)
    assert record["bytes_received"] == UPDATE_COUNT * MODEL_BYTES


@pytest.mark.parametrize("rule", ["mean", "median", "trimmed-mean", "Krum"])
def test_robust_rules_survive_a_poisoned_client(guide, rule):
    changes = {
        "federation.clients": 5,
        "phases": [{"name": "All", "rounds": 5}],
        "server.aggregation": f"{guide}:Krum" if rule == "Krum" else rule,
    }
    record = run_method(guide, "Poisoned", **changes).record
    assert record["accuracy"][-1] < 40 if rule == "mean" else record["accuracy"][-1] > 90
    if rule == "Krum":
        assert 3 not in record["logged"]["selected_client"]


def test_added_parameters_train_alone_and_are_saved(guide, tmp_path, in_process):
    method = f"{guide}:Adapters"
    results = run(Experiment(**TOY | SMALL | {"method.name": method}), tmp_path, report=False)
    [record] = results["main"]["runs"]
    assert record["bytes_sent"] == 3 * (2 * MODEL_BYTES + 4 * 4 * 16)
    assert record["bytes_received"] == 3 * (3 * MODEL_BYTES + 5 * 4 * 16)
    model = results.model("main", method=method)
    assert len(model.network) == 6 and model.network[-1].weight.any()
    arrays = TOY["data.source"].by_name
    is_correct = model.scores(arrays["x_test"]).argmax(1).numpy() == arrays["y_test"]
    assert 100 * is_correct.mean() == pytest.approx(record["accuracy"][-1])


def test_algorithm_trains_on_the_server_between_exchanges(guide):
    record = run_method(guide, "Calibrated").record
    assert record["accuracy"][-1] > 90 > run_job(plan_job(SMALL)).record["accuracy"][-1]
    assert record["bytes_sent"] == UPDATE_COUNT * (MODEL_BYTES + 4 * (4 * 16 + 4))
    assert record["bytes_received"] == 2 * UPDATE_COUNT * MODEL_BYTES
    assert len(record["logged"]["calibration_loss"]) == 6


def test_editing_an_algorithm_or_a_rule_changes_the_cache_key(tmp_path):
    path = tmp_path / "edited.py"
    for changes in ({"method.name": f"{path}:Calibrated"}, {"server.aggregation": f"{path}:Krum"}):
        keys = set()
        for code in (CODE, CODE, CODE.replace("0.01", "0.02")):
            path.write_text(code, encoding="utf-8")
            keys.add(plan_job(changes).key)
        assert len(keys) == 2


def test_privacy_refuses_an_algorithm(guide):
    with pytest.raises(InputError, match="privacy does not cover"):
        plan_job({"method.name": f"{guide}:Calibrated", "privacy.epsilon": 1.0})


def test_token_ids_reach_the_model_and_the_saved_model(guide, tmp_path, in_process):
    x = np.random.default_rng(0).integers(2, 6, (200, 3))
    x[:, 0] = 29_998 + np.arange(200) % 2
    settings = {
        "data.source": tensors(x, x[:, 0] % 2),
        "model.name": f"{guide}:TextModel",
        "phases": [{"name": "All", "rounds": 3}],
        "federation.clients": 2,
        "training": {"lr": 0.3, "batch_size": 16},
    }
    results = run(Experiment(**settings), tmp_path, report=False)
    assert results["main"]["runs"][0]["accuracy"][-1] == 100
    model = results.model("main", model=f"{guide}:TextModel")
    assert model.predict(x[:4]) == ["0", "1", "0", "1"]


def test_tracker_receives_all_rounds(guide, tmp_path, monkeypatch, in_process):
    records = []
    tracker = SimpleNamespace(log=records.append)
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(init=lambda **_: nullcontext(tracker))
    )
    monkeypatch.chdir(tmp_path)
    results = runpy.run_path(str(guide))["run_with_wandb"](Experiment(**TOY | SMALL))
    assert records == results.to_records() and len(records) == 6


@pytest.mark.slow
def test_results_are_the_same_in_worker_processes(guide, tmp_path):
    arms = {name: {"method.name": f"{guide}:{name}"} for name in ("Calibrated", "Adapters", "TopK")}
    arms["krum"] = {"server.aggregation": f"{guide}:Krum", "federation.staleness": 1}
    experiment = Experiment(**TOY | SMALL, arms=arms)
    serial, parallel = (
        run(experiment, tmp_path / str(count), workers=count, report=False) for count in (1, 2)
    )
    assert serial.to_records() == parallel.to_records()
    for file in (tmp_path / "1").glob("models/*/*"):
        assert file.read_bytes() == (tmp_path / "2" / file.relative_to(tmp_path / "1")).read_bytes()
