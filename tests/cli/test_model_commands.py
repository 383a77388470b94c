"""The `predict` command and `SavedModel.forecast`."""

import csv
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from support.commands import ROOT
from support.sales import create_sales
from support.saved_models import save_model

from seasonfl import InputError, load_model
from seasonfl.cli.commands import main

STORED = ROOT / "tests" / "stored"
TABLE_MODEL = STORED / "results" / "models" / "table" / "main-seed0.safetensors"
IMAGE_MODEL = STORED / "results" / "models" / "images" / "swept-seed0.safetensors"
SALES = STORED / "1ef852a" / "sales.csv"
STORES = {"a": "007", "b": '=SUM(1,"2")', "c": "Москва; 北"}


@pytest.fixture
def predict(monkeypatch, tmp_path):
    """Return a function that runs `seasonfl predict`, and returns the rows of its file."""

    def run_command(*arguments, out=tmp_path / "out.csv"):
        command = ["seasonfl", "predict", *map(str, arguments), "--out", str(out)]
        monkeypatch.setattr(sys, "argv", command)
        main()
        with out.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return run_command


@pytest.fixture(scope="module")
def forecaster(tmp_path_factory):
    """Return the paths of a client-specific model of a horizon range, and of its table."""
    directory = tmp_path_factory.mktemp("forecaster")
    frame = create_sales(day_count=90)
    frame = frame.assign(store=frame.store.map(STORES), sold=frame.sold - 2000)
    frame.to_csv(directory / "sales.csv", index=False)
    settings = {"data.horizon": "1d..3d", "data.future_covariates": ["rate"], "control": "local"}
    return save_model(directory, frame, settings), directory / "sales.csv"


def create_future():
    return pd.DataFrame({"date": pd.date_range("2023-04-01", periods=3), "rate": 0.01})


def test_forecast_covers_all_series_and_steps(forecaster):
    model_path, table_path = forecaster
    model = load_model(model_path)
    columns = model.forecast(table_path, create_future())
    assert list(columns) == ["store", "time", "forecast", "lower", "upper"]
    assert sorted(zip(columns["store"], columns["time"], strict=True)) == [
        (store, f"2023-04-0{day}") for store in sorted(STORES.values()) for day in (1, 2, 3)
    ]
    forecasts = np.array(columns["forecast"])
    narrow = model.forecast(table_path, create_future(), level=0.5)
    bounds = [columns["lower"], narrow["lower"], forecasts, narrow["upper"], columns["upper"]]
    assert (np.diff(bounds, axis=0) > 0).all()
    for store in STORES.values():
        is_store = np.array(columns["store"]) == store
        client_forecasts = model.forecast(table_path, create_future(), client=store)["forecast"]
        assert np.array_equal(np.isclose(client_forecasts, forecasts, rtol=1e-7, atol=0), is_store)


def test_csv_keeps_text_and_negative_numbers(forecaster, predict, tmp_path):
    create_future().to_csv(tmp_path / "future.csv", index=False)
    rows = predict(*forecaster, "--future", tmp_path / "future.csv")
    assert {row["store"] for row in rows} == {"007", "'" + STORES["b"], STORES["c"]}
    expected = load_model(forecaster[0]).forecast(forecaster[1], create_future())["forecast"]
    assert [float(row["forecast"]) for row in rows] == expected
    assert max(expected) < 0


@pytest.mark.parametrize("level", [0, 1, 90, float("nan")])
def test_level_must_be_a_share(forecaster, level):
    with pytest.raises(InputError, match="level must be between 0 and 1"):
        load_model(forecaster[0]).forecast(forecaster[1], level=level)


def test_unknown_client_is_named(forecaster):
    frame = create_sales(day_count=90)
    with pytest.raises(InputError, match="'a' has no model of its own"):
        load_model(forecaster[0]).forecast(frame, create_future())


def test_classes_have_probabilities_beside_the_input_columns(predict, tmp_path):
    frame = pd.read_csv(STORED / "new.csv", dtype=str, keep_default_na=False)
    frame["prediction"] = np.resize(["0012", "-1.5e3", "@home", "-a,\nb"], len(frame))
    frame.to_csv(tmp_path / "new.csv", index=False)
    rows = predict(TABLE_MODEL, tmp_path / "new.csv")
    model = load_model(TABLE_MODEL)
    assert [row["prediction"] for row in rows] == model.predict(STORED / "new.csv")
    assert [row["prediction_input"] for row in rows[:4]] == ["0012", "-1.5e3", "'@home", "'-a,\nb"]
    probabilities = [[float(row[f"probability_{name}"]) for name in model.classes] for row in rows]
    np.testing.assert_allclose(probabilities, model.scores(STORED / "new.csv").softmax(1), 1e-5)
    assert predict(TABLE_MODEL, tmp_path / "new.csv") == rows  # its own file is replaced


def test_images_are_listed_by_file(predict, tmp_path):
    x = np.load(STORED / "images.npz")["x"][:3]
    paths = [tmp_path / "images" / f"{index}.png" for index in range(3)]
    paths[0].parent.mkdir()
    for path, pixels in zip(paths, x, strict=True):
        Image.fromarray(pixels.squeeze()).save(path)
    np.savez(tmp_path / "images.npz", x=x)
    expected = load_model(IMAGE_MODEL).predict(x)
    rows = predict(IMAGE_MODEL, tmp_path / "images")
    assert [row["file"] for row in rows] == list(map(str, paths))
    assert [row["prediction"] for row in rows] == expected
    assert [row["prediction"] for row in predict(IMAGE_MODEL, tmp_path / "images.npz")] == expected


def test_older_forecast_states_what_it_lacks(predict, capsys):
    model_path = STORED / "1ef852a" / "forecast.safetensors"
    rows = predict(model_path, SALES)
    messages = capsys.readouterr().err
    assert "has no intervals" in messages and "without its horizon" in messages
    assert {(row["time"], row["lower"], row["upper"]) for row in rows} == {("", "", "")}
    with pytest.warns(UserWarning):
        last_forecasts = load_model(model_path).predict(SALES)[-len(rows) :]
    assert sorted(float(row["forecast"]) for row in rows) == pytest.approx(sorted(last_forecasts))
    rows = predict(model_path, SALES, "--set", "data.horizon=1d")
    next_day = pd.Timestamp(pd.read_csv(SALES).date.max()) + pd.Timedelta(days=1)
    assert {pd.Timestamp(row["time"]) for row in rows} == {next_day}


def test_older_client_specific_model_takes_its_client_column(predict):
    model_path = STORED / "1ef852a" / "concepts.safetensors"
    rows = predict(model_path, SALES, "--set", "data.client=store")
    model = load_model(model_path)
    expected = {store: model.predict(SALES, client=store) for store in ("North", "South")}
    assert all(row["prediction"] == expected[row["store"]][i] for i, row in enumerate(rows))
    assert expected["North"] != expected["South"]


@pytest.mark.parametrize("name", ["data/new.csv", "link.csv", "data/other.csv", "notes.csv"])
def test_user_files_are_never_overwritten(predict, tmp_path, name):
    content = (STORED / "new.csv").read_bytes()
    (tmp_path / "data").mkdir()
    for path in (tmp_path / "data" / "new.csv", tmp_path / "notes.csv"):
        path.write_bytes(content)
    (tmp_path / "link.csv").symlink_to(tmp_path / "data" / "new.csv")
    with pytest.raises(SystemExit, match="2"):
        predict(TABLE_MODEL, tmp_path / "data", out=tmp_path / name)
    assert [path.read_bytes() for path in tmp_path.rglob("*.csv")] == [content] * 3
