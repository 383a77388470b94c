"""Backward compatibility with the metrics, models and experiment files of version 0.1.0."""

import json
import shutil

import numpy as np
import pytest
from support.commands import ROOT, read_report_text

from seasonfl import InputError, load_model, run
from seasonfl.report import is_report_file, make_report
from seasonfl.results import store

STORED = ROOT / "tests" / "stored"
REDEFINED_MEASURES = ("forgetting", "backward_transfer")


@pytest.mark.parametrize("name", ["images", "table"])
def test_stored_metrics_load_without_loss(name):
    file = STORED / "results" / "metrics" / f"{name}.json"
    stored = json.loads(file.read_text())
    loaded = store.read_result(file).to_dict()
    for key, arm in stored["arms"].items():
        old = arm.pop("summary")
        new = loaded["arms"][key].pop("summary")
        assert old.keys() <= new.keys()
        assert all(new[key] == old[key] for key in old if not key.startswith(REDEFINED_MEASURES))
    new_defaults = {"score": "accuracy", "baselines": {}, "tuning_periods": 0, "study": ""}
    assert loaded == stored | new_defaults


def test_stored_metrics_produce_report(tmp_path):
    shutil.copytree(STORED / "results", tmp_path, dirs_exist_ok=True)
    make_report(tmp_path)
    text = read_report_text(tmp_path)
    parts = ["Stored images", "diverged", "Missed changes", "ε is per run", "North"]
    assert [part for part in parts if part not in text] == []
    generated_files = [*tmp_path.glob("figures/*"), *tmp_path.glob("tables/*")]
    assert [
        file for file in generated_files if not is_report_file(file, ["images", "table"], None)
    ] == []


@pytest.mark.parametrize("name", ["images/swept", "images/analytic", "table/main"])
def test_stored_model_predictions_are_unchanged(name):
    expected = json.loads((STORED / "predictions.json").read_text())[name]
    model = load_model(STORED / "results" / "models" / f"{name}-seed0.safetensors")
    rows = STORED / "new.csv" if "table" in name else np.load(STORED / "images.npz")["x"][:6]
    assert model.predict(rows) == expected["predict"]
    np.testing.assert_allclose(model.scores(rows), expected["scores"], atol=1e-4)


@pytest.mark.parametrize("name", ["images", "table"])
@pytest.mark.usefixtures("in_process")
def test_stored_experiment_reruns_into_existing_directory(tmp_path, name):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    stored = json.loads((STORED / "results" / "metrics" / f"{name}.json").read_text())
    # Version 0.1.0 wrote no manifest, so its models are protected like any foreign file.
    with pytest.raises(InputError, match="safetensors"):
        run(tmp_path / f"{name}.toml", tmp_path / "results", report=False)
    shutil.rmtree(tmp_path / "results" / "models")
    results = run(tmp_path / f"{name}.toml", tmp_path / "results", report=False)
    assert list(results.metrics["arms"]) == list(stored["arms"])
    for key, arm in stored["arms"].items():
        assert results[key]["runs"][0]["phase"] == arm["runs"][0]["phase"]
