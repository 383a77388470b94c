"""Regression: task inference, and training with each method, buffer, optimizer and control."""

import json
import tomllib

import numpy as np
import pytest
from support.datasets import get_sorted_field, load_dataset, write_csv
from support.jobs import plan_job, run_job

from seasonfl import Experiment, InputError, run, tensors
from seasonfl.cli.init_command import write_experiment_file
from seasonfl.cli.inspection import inspect_experiment
from seasonfl.methods import Method
from seasonfl.methods.buffers import BufferPolicy
from seasonfl.methods.server_optimizers import Aggregator
from seasonfl.utils.discovery import find_builtin_classes

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1500, 3))
Y = 5000 + 300 * X[:, 0] - 200 * X[:, 1] + RNG.normal(0, 10, 1500)
MEAN_PREDICTOR_MAE = np.abs(Y - Y.mean()).mean()
ROW_INDICES = np.arange(1200)
BASE = {
    "data.source": tensors(
        X[:1200], Y[:1200], X[1200:], Y[1200:], time=ROW_INDICES // 400, client=ROW_INDICES % 2
    ),
    "data.task": "regression",
    "data.rounds_per_period": 4,
    "model.hidden": [32],
    "training.lr": 0.02,
    "training.batch_size": 16,
}
UNTIMED = BASE | {"data.source": tensors(X, Y), "federation.clients": 2}
del UNTIMED["data.rounds_per_period"]


def load_labels(tmp_path, labels, name="value", **options):
    file = write_csv(tmp_path / "t.csv", ["a", name], enumerate(labels))
    return load_dataset(file, label=name, **options)


def compute_final_mae(changes, base=BASE):
    return run_job(plan_job(changes, base)).record["mae"][-1]


@pytest.mark.parametrize(
    ("labels", "name", "task", "is_noted"),
    [
        (ROW_INDICES % 2, "value", "classification", False),
        (ROW_INDICES % 5 / 2, "value", "classification", False),
        ([f"{7 * i:04}" for i in ROW_INDICES % 120], "value", "classification", False),
        (ROW_INDICES % 100, "value", "classification", True),
        (ROW_INDICES % 60 + 18, "age", "regression", True),
        (ROW_INDICES % 60 + 18, "class", "classification", True),
        (ROW_INDICES % 200, "label", "classification", True),
        (ROW_INDICES % 200 / 8, "label", "regression", True),
        (ROW_INDICES[:12] / 8, "value", "regression", True),
        (ROW_INDICES, "value", "regression", True),
        ([f"{i},5" for i in ROW_INDICES % 50], "value", "regression", True),
    ],
)
def test_task_is_inferred_from_label(tmp_path, labels, name, task, is_noted):
    data = load_labels(tmp_path, [f'"{label}"' for label in labels], name)
    assert (data.task, any("data.task" in note for note in data.notes)) == (task, is_noted)
    if task == "regression":
        assert not data.classes and data.train.y.dtype == np.float64
        assert get_sorted_field(data, "y").tolist() == [
            float(str(v).replace(",", ".")) for v in labels
        ]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (ROW_INDICES % 569 + 2, {}, "569 distinct integers; set data.task"),
        ([*Y[:99], "<5"], {}, "row 100: '<5' is not a number"),
        ([*Y[:99], "inf"], {}, "row 100: 'inf' is not a number"),
        ([*Y[:40], *["<5"] * 60], {}, "row 41: '<5' is not a number"),
        ([f"{y:.1f} kg" for y in Y[:99]], {}, "kg' is not a number"),
        (["cat", "dog"] * 9, {"task": "regression"}, "'cat' is not a number"),
        ([3] * 20, {"task": "regression"}, "the same in all rows"),
    ],
)
def test_ambiguous_label_is_rejected(tmp_path, labels, options, message):
    with pytest.raises(InputError, match=message):
        load_labels(tmp_path, labels, **options)


def test_explicit_task_is_used_and_empty_labels_are_counted(tmp_path):
    data = load_labels(tmp_path, [0, 1, "", "-"] * 10 + [1], task="regression")
    assert (
        sorted(get_sorted_field(data, "y")) == [0.0] * 10 + [1.0] * 11
        and "20 rows" in data.notes[0]
    )
    assert len(load_labels(tmp_path, ROW_INDICES % 569 + 2, task="classification").classes) == 569


@pytest.mark.parametrize("name", find_builtin_classes(Method))
def test_method_learns_regression_or_is_rejected(name):
    if find_builtin_classes(Method)[name].needs_classes:
        with pytest.raises(InputError, match=f"method {name} needs classes"):
            plan_job({"method.name": name}, BASE)
    elif find_builtin_classes(Method)[name].needs_true_concepts:
        with pytest.raises(InputError, match="data.concept"):
            plan_job({"method.name": name}, BASE)
    else:
        assert compute_final_mae({"method.name": name}) < MEAN_PREDICTOR_MAE / 3


@pytest.mark.parametrize(
    "changes",
    [
        *(
            {"method.name": "replay", "buffer.policy": name}
            for name in find_builtin_classes(BufferPolicy)
        ),
        *({"server.optimizer": name} for name in find_builtin_classes(Aggregator)),
        *({"control": name} for name in ("centralized", "frozen", "local")),
        {"preset": "recommended", "buffer.share": 0.1},
        {"data.evaluate_on": "validation"},
        {
            "privacy": {
                "noise_multiplier": 0.01,
                "clip": 1.0,
                "clients": [0, 1],
                "periods": [0, 1, 2],
            }
        },
    ],
    ids=str,
)
def test_component_learns_regression(changes):
    assert compute_final_mae(changes) < MEAN_PREDICTOR_MAE / 2


def test_replay_retains_deciles_of_earlier_phases():
    phases = [{"name": "Low", "classes": [f"decile {i}" for i in range(1, 9)]}]
    base = UNTIMED | {"phases": [*phases, {"name": "High", "classes": ["decile 10"]}]}
    assert compute_final_mae({"method.name": "replay"}, base) < compute_final_mae({}, base) / 2


@pytest.mark.parametrize("shift", [0, 400])
def test_detection_finds_target_shift(shift):
    y = Y[:1200] + shift * (ROW_INDICES >= 800)
    source = tensors(X[:1200], y, time=ROW_INDICES // 400, client=ROW_INDICES % 2)
    record = run_job(plan_job({"data.source": source, "detection.enabled": True}, BASE)).record
    assert [alarm["round"] for alarm in record["alarms"]] == ([9] if shift else [])


@pytest.mark.usefixtures("in_process")
def test_sweep_minimizes_error_and_model_predicts_in_target_unit(tmp_path):
    arms = {"tuned": {"sweep": {"training.lr": [1e-6, 0.02]}}}
    arms["matched"] = {"control": "matched", "method.name": "replay"}
    shared = {key: value for key, value in UNTIMED.items() if key != "training.lr"}
    results = run(Experiment(**shared, arms=arms, shards=True), tmp_path, report=False)
    assert results["tuned"]["config"]["training"]["lr"] == 0.02
    assert np.abs(results.model("tuned").predict(X) - Y).mean() < MEAN_PREDICTOR_MAE / 3
    manifest = json.loads(next(tmp_path.rglob("manifest.json")).read_text())
    assert (
        manifest["classes"] == []
        and np.isin(np.load(next(tmp_path.rglob("test.npz")))["y"], Y).all()
    )


def test_init_and_inspect_support_image_regression(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = RNG.integers(0, 256, (300, 8, 8), np.uint8)
    np.savez("a.npz", x=x, y=x.mean((1, 2)))
    write_experiment_file("a.npz", {}, file := tmp_path / "experiment.toml")
    assert tomllib.loads(file.read_text())["data"]["task"] == "regression"
    inspect_experiment(Experiment.from_file(file), {}, False, tmp_path / "out", False)
    output = capsys.readouterr().out
    assert output.count("Regression target: from") == 2 and "decile 1" in output


def test_private_regression_without_test_rows_is_rejected():
    source = tensors(X[:1200], Y[:1200], time=ROW_INDICES // 400)
    privacy = {"privacy.noise_multiplier": 1.0, "privacy.seeded": True}
    with pytest.raises(InputError, match="set data.test_share above 0"):
        plan_job(privacy | {"data.source": source, "data.test_share": 0.0}, BASE)


def test_regression_trains_under_covariate_shift():
    phases = [{"name": "A", "fraction": 0.5}, {"name": "B", "rounds": 2, "noise": 0.1}]
    assert compute_final_mae({"phases": phases}, UNTIMED) < MEAN_PREDICTOR_MAE / 2
