"""ONNX Runtime reproduces a saved model's predictions."""

import sys

import numpy as np
import pandas as pd
import pytest
from support.commands import ROOT
from support.sales import create_sales
from support.saved_models import save_model

from seasonfl import load_model
from seasonfl.cli.commands import main

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

STORED = ROOT / "tests" / "stored"
CLASSES = {"data.label": "is_high", "data.task": "classification", "data.ignore": ["sold"]}
REGRESSION = {"data.ignore": ["is_high"]}


@pytest.fixture
def export(monkeypatch, tmp_path):
    """Return a function that runs `seasonfl export`, and opens its file in ONNX Runtime."""

    def run_command(model_path, *flags):
        path = str(tmp_path / "model.onnx")
        monkeypatch.setattr(sys, "argv", ["", "export", str(model_path), "--out", path, *flags])
        main()
        return onnxruntime.InferenceSession(path)

    return run_command


def create_table(seed):
    """Create sales with missing numbers and categories, and a class with a rare value."""
    rng = np.random.default_rng(seed)
    frame = create_sales(seed, day_count=120).rename(columns={"rate": "prediction"})
    frame["sold"] += 30 * (frame.kind == "u") + 10 * frame.date.dt.weekday
    frame["is_high"] = np.where(frame.sold > frame.sold.quantile(0.9), "yes", "no")
    frame.loc[rng.random(len(frame)) < 0.1, "pressure"] = np.nan
    frame.loc[rng.random(len(frame)) < 0.1, "kind"] = ""
    return frame


def assert_reproduces(session, inputs, model, data, **options):
    expected = model.predict_table(data, **options)
    predictions, *probabilities = session.run(None, inputs)
    if model.classes:
        assert predictions.tolist() == expected["prediction"]
        columns = [expected[f"probability_{name}"] for name in model.classes]
        np.testing.assert_allclose(probabilities[0].T, columns, atol=1e-4)
    else:
        is_predicted = ~np.isnan(expected["prediction"])
        assert is_predicted.mean() > 0.5
        expected_values = np.array(expected["prediction"])[is_predicted]
        np.testing.assert_allclose(predictions[is_predicted], expected_values, rtol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        REGRESSION | {"preset": "recommended", "control": "local"},
        CLASSES | {"preset": "closed-form", "method.expansion": 32},
        REGRESSION | {"method.name": "boosted-trees"},
        CLASSES | {"preset": "ensemble", "metric": "balanced_accuracy"},
    ],
    ids=["network", "closed-form", "trees", "ensemble"],
)
def test_raw_columns_reproduce_predict(export, tmp_path, settings):
    settings = settings | {"data.calendar": ["weekday", "month", "season"]}
    model_path = save_model(tmp_path, create_table(0), settings)
    session = export(model_path, "--client", "b")
    frame = create_table(1)
    frame.loc[:29, "kind"] = np.resize(["unseen", "U", "N/A"], 30)
    inputs = {
        "pressure": frame.pressure.to_numpy(),
        "prediction_input": frame.prediction.to_numpy(),
        "kind": frame.kind.to_numpy(object),
        "time": (frame.date - pd.Timestamp(0)).dt.total_seconds().to_numpy(),
    }
    model = load_model(model_path)
    assert_reproduces(session, inputs, model, frame, client="b")
    assert_reproduces(session, model.build_onnx_inputs(frame), model, frame, client="b")


def test_history_and_text_are_named_inputs(export, tmp_path, capsys):
    frame = create_table(0).assign(note=lambda rows: "sales were high: " + rows.is_high)
    settings = REGRESSION | {"preset": "ensemble", "data.horizon": "1d..2d", "data.text": ["note"]}
    model_path = save_model(tmp_path, frame, settings)
    session = export(model_path)
    output = capsys.readouterr().out
    assert "note (float [rows, 2048])" in output and "history (double [rows, " in output
    model = load_model(model_path)
    assert_reproduces(session, model.build_onnx_inputs(frame), model, frame)


def test_older_image_model_takes_bytes(export):
    model_path = STORED / "results" / "models" / "images" / "analytic-seed0.safetensors"
    model = load_model(model_path)
    x = np.load(STORED / "images.npz")["x"][:7]
    inputs = {"x": x.reshape(7, *model.metadata.input_shape)}
    assert_reproduces(export(model_path), inputs, model, x)
