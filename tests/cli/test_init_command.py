"""The files and output of the `init` and `inspect` commands."""

import os
import tomllib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commands import read_metrics
from support.datasets import make_blobs, write_csv
from support.jobs import get_buffer_capacity, plan_jobs
from support.sales import create_sales

from seasonfl import Experiment, run
from seasonfl.cli.init_command import infer_experiment, write_experiment_file
from seasonfl.cli.inspection import inspect_experiment
from seasonfl.data.sources import Sources
from seasonfl.settings.data import DataSettings

EXPERIMENT_FILE = Path("experiment.toml")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_init(source, **overrides):
    write_experiment_file(
        source, {f"data.{key}": value for key, value in overrides.items()}, EXPERIMENT_FILE
    )
    return tomllib.loads(EXPERIMENT_FILE.read_text(encoding="utf-8"))


def write_stations():
    for name in ("north", "south"):
        rows = (
            f"{i + 1},{2022 + i // 24},{i // 2 % 12 + 1},{i % 2 + 1},{i % 7},{i % 2}"
            for i in range(48)
        )
        Path(f"{name}.csv").write_text("No,year,month,day,load,label\n" + "\n".join(rows))


def write_images(names=("a", "b")):
    for i, (image, label) in enumerate(zip(*make_blobs(60, 0, classes=2), strict=True)):
        Path(names[label]).mkdir(exist_ok=True)
        Image.fromarray(image).save(Path(names[label]) / f"{i}.png")


@pytest.mark.parametrize("overrides", [{}, {"time": "year,month,day"}])
def test_init_infers_roles_in_directory_of_tables(overrides, capsys):
    write_stations()
    assert run_init(".", **overrides)["data"] == {
        "task": "classification",
        "source": ".",
        "label": "label",
        "time": ["year", "month", "day"],
        "period": "month",
        "client": "file",
        "test_share": 0.0,
        "ignore": ["No"],
    }
    inspect_experiment(
        Experiment.from_file(EXPERIMENT_FILE), {}, False, Path("out"), estimate=False
    )
    output = capsys.readouterr().out
    for line in (
        "Read 96 rows",
        "0 (48), 1 (48)",
        "2022-01 to 2023-12",
        "north (48)",
        "Numeric: load",
    ):
        assert output.count(line) == 2


def test_init_reports_synthetic_roles_and_candidate_columns(capsys):
    rows = (f"{['wet', 'dry'][i % 2]},{'pq'[i // 20]},{i},{i % 2}" for i in range(40))
    Path("t.csv").write_text("season,carrier,load,label\n" + "\n".join(rows))
    run_init("t.csv")
    output = capsys.readouterr().out
    assert (
        "--time: season" in output and "carrier" in output.partition("--client:")[2].split("\n")[0]
    )
    assert "drift is simulated" in output and "2 synthetic ones" in output


def test_column_name_with_comma_is_not_split():
    rows = (f"{i % 3},{i % 7},{i % 2}" for i in range(40))
    Path("t.csv").write_text('"day, local",load,label\n' + "\n".join(rows))
    assert run_init("t.csv", time="day, local")["data"]["time"] == "day, local"


def test_init_adds_closed_form_arm_for_images():
    images = np.random.default_rng(0).integers(0, 255, (60, 8, 8), np.uint8)
    np.savez("images.npz", x=images, y=np.arange(60) % 2)
    job = plan_jobs(Experiment(**run_init("images.npz")))["closed-form"]
    assert job.spec.extractor and not get_buffer_capacity(job).total


def test_arms_plan_independently_on_inputs_too_narrow_for_cnn():
    np.savez("w.npz", x=np.random.default_rng(0).normal(size=(60, 24, 3)), y=np.arange(60) % 2)
    settings = run_init("w.npz")
    assert settings["training"]["epochs"] == 5
    for name, arm in settings["arms"].items():
        job = plan_jobs(Experiment(**settings | {"arms": {name: arm}}))[name]
        assert bool(get_buffer_capacity(job).total) == (name != "fedavg")


@pytest.mark.parametrize(
    ("write_data", "output_directory"), [(write_images, "a/out"), (write_stations, ".")]
)
def test_generated_outputs_are_not_read_as_data(
    write_data, output_directory, in_process, monkeypatch, capsys
):
    monkeypatch.setenv("SEASONFL_CACHE", "kept")
    write_data()
    settings = run_init(".", period="year") if write_data is write_stations else run_init(".")
    experiment = Experiment(EXPERIMENT_FILE, **settings | {"arms": {"fedavg": {}}})
    digest = Sources().get(DataSettings(**settings["data"])).digest
    inspect_experiment(experiment, {}, False, Path(output_directory), estimate=False)
    run(experiment, output_directory, quick=True)
    with monkeypatch.context() as patch:  # a cache miss would call the reader and fail
        patch.setattr("seasonfl.data.sources._read_paths", None)
        inspect_experiment(experiment, {}, False, Path(output_directory), estimate=False)
    monkeypatch.setenv("SEASONFL_CACHE", "another")
    assert Sources().get(DataSettings(**settings["data"])).digest == digest
    assert "Left out" not in capsys.readouterr().out


def test_inspect_plots_latin_1_directory_except_under_privacy():
    write_images([os.fsdecode(b"caf\xe9"), "tea"])
    assert ["café"] in [phase.get("classes") for phase in run_init(".")["phases"]]
    inspect_experiment(
        Experiment.from_file(EXPERIMENT_FILE), {}, False, Path("open"), estimate=False
    )
    assert Image.open("open/figures/samples.png").width > 1000
    private = {"privacy.noise_multiplier": 1.0, "privacy.seeded": True}
    experiment = Experiment(**{"data.source": "."} | private)
    inspect_experiment(experiment, {}, False, Path("private"), estimate=False)
    assert not Path("private/figures").exists()


def test_init_infers_year_week_and_date_hour_columns(tmp_path):
    weeks = [f"{2020 + i // 52},{i % 52 + 1},{i % 7},{i % 2}\n" for i in range(156)]
    (tmp_path / "weeks.csv").write_text("year,week,load,label\n" + "".join(weeks))
    assert run_init("weeks.csv")["data"]["time"] == ["year", "week"]
    (tmp_path / "experiment.toml").unlink()
    hours = [f"2024-03-{i // 24 + 10},{i % 24},{i / 8}\n" for i in range(120)]
    (tmp_path / "hours.csv").write_text("date,hour,label\n" + "".join(hours))
    settings = run_init("hours.csv", horizon="2h")
    data = settings["data"]
    assert (data["time"], data["task"]) == (["date", "hour"], "regression")
    assert settings["arms"]["recommended"]["buffer"] == {"total": 6}  # 118 rows on 2 clients


@pytest.mark.parametrize(
    ("hours", "overrides", "calendar"),
    [(6, {}, ["hour"]), (24, {}, None), (6, {"horizon": "6h"}, None)],
)
def test_init_leaves_forecast_features_to_defaults(hours, overrides, calendar):
    times = np.datetime64("2024-01-01T00:00") + np.arange(700) * np.timedelta64(hours, "h")
    rows = (f"{time},{i % 5},{i % 2},{i / 8}\n" for i, time in enumerate(times))
    Path("series.csv").write_text("time,wind,is_holiday,label\n" + "".join(rows))
    data = run_init("series.csv", **overrides)["data"]
    assert data.get("calendar") == calendar
    assert not {"lags", "future_covariates"} & data.keys()
    has_hint = '# future_covariates = ["is_holiday"]' in EXPERIMENT_FILE.read_text()
    assert has_hint == ("horizon" in overrides)


def test_init_bounds_periods_and_rounds_of_table_with_time():
    rows = [[step, site, (step + site) % 7, step % 2] for step in range(99) for site in range(50)]
    write_csv(Path("t.csv"), ["step", "site", "load", "label"], rows)
    settings = run_init("t.csv", time="step")
    assert (settings["data"]["period"], settings["data"]["rounds_per_period"]) == (5, 3)
    assert list(settings["arms"]) == ["ensemble", "fedavg", "replay", "recommended"]
    assert settings["arms"]["ensemble"] == {"preset": "ensemble"}


def test_init_distinguishes_text_from_categories_and_identifiers():
    rows = [
        [
            f"the parcel came after {i} days",
            f"包裹在第{i}天才送到门口",
            f"พัสดุมาถึงหลังจาก{i}วัน",
            f"order-{i:x}-a",
            f"shop {i % 300}x",
            ["very good in every way", "bad in every single way"][i % 2],
            i % 2,
        ]
        for i in range(900)
    ]
    write_csv(Path("t.csv"), ["en", "zh", "th", "order", "shop", "answer", "label"], rows)
    data = run_init("t.csv")["data"]
    assert (data["text"], data["ignore"]) == (["en", "zh", "th"], ["order"])


def test_init_guesses_label_beside_text_and_constant_column():
    rows = [[i // 10, "Alder", f"a review with the number {i}", "ab"[i % 2]] for i in range(40)]
    write_csv(Path("t.csv"), ["day", "building", "review", "mood"], rows)
    settings = run_init("t.csv")
    assert list(settings["arms"]) == ["ensemble", "fedavg", "recommended"]
    assert (settings["data"]["label"], settings["data"]["text"]) == ("mood", ["review"])
    assert infer_experiment("t.csv", {}) == settings


@pytest.mark.parametrize(
    ("counts", "metric"), [([90, 10], "auc"), ([60, 40], None), ([50, 45, 5], "balanced_accuracy")]
)
def test_init_chooses_metric_for_rare_class(counts, metric):
    labels = np.repeat(np.arange(len(counts)), counts)
    write_csv(Path("t.csv"), ["x", "label"], [[i % 7, label] for i, label in enumerate(labels)])
    assert run_init("t.csv").get("metric") == metric


@pytest.mark.slow
def test_appended_rows_do_not_change_earlier_scores_of_init_arms():
    frame = create_sales(day_count=120)
    frame[frame.date < "2023-03-01"].to_csv("sales.csv", index=False)
    run_init("sales.csv", label="sold", time="date", client="store", horizon="1d", period="week")
    EXPERIMENT_FILE.write_text("baselines = []\n" + EXPERIMENT_FILE.read_text())

    def compute_first_errors(output_directory):
        run(EXPERIMENT_FILE, output_directory, workers=1, report=False)
        arms = read_metrics(Path(output_directory))["experiment"]["arms"]
        return [arm["runs"][0]["forward"]["scores"]["mae"][2:8] for arm in arms.values()]

    expected = compute_first_errors("before")
    frame.to_csv("sales.csv", index=False)
    np.testing.assert_allclose(compute_first_errors("after"), expected, rtol=1e-4)
