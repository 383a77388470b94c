"""A run on a table that has grown continues from checkpoints, with the bits of a whole run."""

import sqlite3
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from safetensors.torch import load_file
from support.jobs import plan_job, run_job

from seasonfl import Experiment, InputError, run
from seasonfl.federation.simulator import Simulator
from seasonfl.results.forward import PeriodScores
from seasonfl.runner.baselines import Baseline
from seasonfl.runner.execution import checkpoint_store
from seasonfl.runner.execution.checkpoint_store import CheckpointStore
from seasonfl.runner.execution.outputs import describe_arm

pytestmark = pytest.mark.usefixtures("in_process")

BASE = {
    "data.label": "sold",
    "data.time": "date",
    "data.client": "store",
    "data.period": "month",
    "data.task": "regression",
    "data.rounds_per_period": 2,
    "data.test_share": 0,
    "seeds": 1,
    "baselines": [],
}
CLASSES = {"data.label": "is_high", "data.task": "classification", "data.ignore": ["sold"]}
REGRESSION = {"data.ignore": ["is_high"]}
FORECAST = REGRESSION | {"data.horizon": "2d", "data.seasonal_periods": ["1w"]}
SERIES = {"data.series": ["store"], "data.client": None}
NETWORK = {"model.hidden": [8], "training.epochs": 1}
REPLAY = NETWORK | {"preset": "recommended", "buffer.share": 0.3}
ARMS = {
    "replay": REPLAY | FORECAST | {"baselines": ["mean", "persistence", "linear", "local"]},
    "held-out": REPLAY | FORECAST | {"data.test_share": 0.2, "baselines": ["linear"]},
    "series": REPLAY | FORECAST | SERIES | {"data.horizon": "1d..3d"},
    "sampled": REPLAY | REGRESSION | {"federation.participation": 0.6, "federation.dropout": 0.2},
    "detection": REPLAY | CLASSES | {"detection.enabled": True},
    "der++": NETWORK | CLASSES | {"method.name": "der++", "buffer.total": 20},
    "scaffold": NETWORK | CLASSES | {"method.name": "scaffold", "training.optimizer": "sgd"},
    "concepts": NETWORK | CLASSES | {"preset": "concepts", "buffer.total": 20},
    "closed-form": CLASSES | {"method.name": "closed-form", "method.expansion": 16},
    "ensemble": FORECAST | {"preset": "ensemble"},
    "unnamed": REPLAY | REGRESSION | {"data.client": None, "data.ignore": ["is_high", "store"]},
}
FAST_ARMS = ("replay",)


def create_table(seed, month_count=7):
    """Create daily rows by store. Store a joins in July, c skips March, and d leaves in May."""
    rng = np.random.default_rng(seed)
    dates = pd.date_range("2023-01-01", "2023-08-31")
    frame = pd.DataFrame({"store": np.repeat(list("abcd"), len(dates)), "date": np.tile(dates, 4)})
    frame["kind"] = rng.choice(["u", "v"], len(frame))
    frame["price"] = rng.normal(size=len(frame))
    frame["sold"] = 50 + 5 * frame.price + frame.date.dt.month + rng.normal(size=len(frame))
    frame["is_high"] = np.where(frame.price + rng.normal(size=len(frame)) > 0, "yes", "no")
    month = frame.date.dt.month
    is_absent = (frame.store == "a") & (month < 7) | (frame.store == "c") & (month == 3)
    is_absent |= (frame.store == "d") & (month > 4)
    return frame[~is_absent & (month <= month_count)]


def run_table(frame, settings, directory, **options):
    """Return the metrics without their timings, and the tensors of the saved model."""
    keys = {key: value for key, value in (BASE | settings).items() if value is not None}
    experiment = Experiment(title="Sales", **keys, **{"data.source": frame})
    results = run(experiment, directory, report=False, **options)
    [arm] = results.metrics["arms"].values()
    [record] = arm["runs"]
    record.pop("seconds", None)
    [model_path] = directory.glob("models/*/*")
    tensors = {name: tensor.numpy().tobytes() for name, tensor in load_file(model_path).items()}
    return record, results.metrics["baselines"], tensors


@pytest.fixture
def trained_periods(monkeypatch):
    """Collect the periods that a scored run trains on, or that a baseline scores."""
    periods = set()
    create_cohort = Simulator.create_cohort
    score_period = Baseline.score_period

    def record_cohort(simulator, round_number, clients):
        if simulator._job.is_scored:
            periods.add(simulator._job.spec.schedule.get_stage(round_number))
        return create_cohort(simulator, round_number, clients)

    def record_period(baseline, period):
        periods.add(period)
        score_period(baseline, period)

    monkeypatch.setattr(Simulator, "create_cohort", record_cohort)
    monkeypatch.setattr(Baseline, "score_period", record_period)
    return periods


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n in FAST_ARMS else pytest.mark.slow) for n in ARMS]
)
def test_grown_table_continues_with_identical_results(tmp_path, trained_periods, name):
    settings = ARMS[name]
    seed = list(ARMS).index(name)
    earlier, _, _ = run_table(create_table(seed, 6), settings, tmp_path / "monthly")
    trained_periods.clear()
    continued = run_table(create_table(seed), settings, tmp_path / "monthly")
    # The new rows hold labels of a forecast's last period, which a baseline scores anew.
    is_forecast = "data.horizon" in settings
    assert trained_periods == ({5, 6} if settings.get("baselines") else {6})
    assert continued == run_table(create_table(seed), settings, tmp_path / "whole")
    for metric, scores in earlier["forward"]["scores"].items():
        complete_count = 6 - is_forecast
        assert continued[0]["forward"]["scores"][metric][:complete_count] == scores[:complete_count]


@pytest.mark.parametrize(
    ("horizon", "end", "expected"),
    [
        pytest.param(None, "04-15", [4], marks=pytest.mark.slow),
        pytest.param("2d", "04-30", [4], marks=pytest.mark.slow),
        pytest.param("2d", "05-03", [4], marks=pytest.mark.slow),  # May is merged into April
        pytest.param("40d", "05-31", [4], marks=pytest.mark.slow),
        ("1d..40d", "05-31", [4, 5]),
        pytest.param("1d..40d", "05-08", [3, 4], marks=pytest.mark.slow),
    ],
)
def test_only_provisional_scores_change_when_the_table_grows(horizon, end, expected):
    table = create_table(0, 6).query("store == 'b'")
    settings = BASE | REPLAY | REGRESSION | ({"data.horizon": horizon} if horizon else {})
    job = plan_job(settings | {"data.source": table[table.date <= f"2023-{end}"]}, {})
    names = describe_arm(job, Path())["data"]["provisional_periods"]
    assert names == [f"2023-{month:02}" for month in expected]
    earlier = PeriodScores(**run_job(job).record["forward"])
    later_job = plan_job(settings | {"data.source": table}, {})
    later = PeriodScores(**run_job(later_job).record["forward"])
    final_count = len(job.data.periods) - len(names)
    assert earlier.truncate_periods(final_count) == later.truncate_periods(final_count)
    assert earlier.scores["mae"][final_count] != later.scores["mae"][final_count]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_random_edits_never_reuse_stale_checkpoints(tmp_path, seed):
    rng = np.random.default_rng(seed)
    settings = REPLAY | FORECAST | {"baselines": ["linear"], "data.test_share": 0.2 * (seed % 2)}
    table = create_table(seed, 8)
    end = pd.Timestamp("2023-04-30")
    for step in range(4):
        row = rng.choice(table.index[table.date <= end])
        column, value = [("sold", 0), ("price", 9), ("kind", "new"), ("store", "b2")][step - seed]
        table.loc[row, column] = value
        end += pd.Timedelta(days=rng.integers(1, 40))
        frame = table[table.date <= end]
        continued = run_table(frame, settings, tmp_path / "monthly")
        assert continued == run_table(frame, settings, tmp_path / f"whole{step}")


def test_corrected_row_is_recomputed_from_its_period(tmp_path, trained_periods):
    settings = REPLAY | REGRESSION
    table = create_table(0)
    run_table(table, settings, tmp_path / "monthly")
    table.loc[table.date == "2023-06-10", "sold"] += 20
    trained_periods.clear()
    corrected = run_table(table, settings, tmp_path / "monthly")
    assert trained_periods == {5, 6}
    assert corrected == run_table(table, settings, tmp_path / "whole")


def test_checkpoints_hold_no_rows(tmp_path):
    run_table(create_table(0, 2), ARMS["replay"], tmp_path)
    assert not any(b"Dataset" in path.read_bytes() for path in tmp_path.glob("cache/*.*"))


@pytest.mark.slow
def test_file_that_user_code_reads_invalidates_checkpoints(tmp_path, trained_periods):
    weight_path = tmp_path / "weight.txt"
    (tmp_path / "scaled.py").write_text(
        "from pathlib import Path\n"
        "from seasonfl import Method\n"
        "class Scaled(Method):\n"
        "    def loss(self, model, batch, prepared):\n"
        f"        weight = float(Path({str(weight_path)!r}).read_text())\n"
        "        return weight * batch.criterion(model(batch.x), batch.y)\n"
    )
    settings = NETWORK | REGRESSION | {"method.name": f"{tmp_path / 'scaled.py'}:Scaled"}
    for month_count, weight, expected in [(2, 1, {0, 1}), (3, 1, {2}), (4, 2, {0, 1, 2, 3})]:
        weight_path.write_text(str(weight))
        trained_periods.clear()
        run_table(create_table(0, month_count), settings, tmp_path / "results")
        assert trained_periods == expected


@pytest.mark.slow
def test_schedule_over_all_rounds_restarts(tmp_path, trained_periods, capsys):
    settings = REPLAY | REGRESSION | {"training.schedule": "cosine"}
    run_table(create_table(0, 4), settings, tmp_path)
    trained_periods.clear()
    run_table(create_table(0, 5), settings, tmp_path)
    assert trained_periods == set(range(5))
    assert "starts from the first period" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("statement_count", [14, 25, 41])
def test_interrupt_at_any_statement_loses_nothing(
    tmp_path, monkeypatch, trained_periods, statement_count
):
    settings = REPLAY | FORECAST
    run_table(create_table(0, 5), settings, tmp_path / "monthly")
    execute = CheckpointStore._execute
    remaining = iter(range(statement_count))

    def execute_or_interrupt(*arguments):
        if next(remaining, None) is None:
            raise KeyboardInterrupt
        return execute(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CheckpointStore, "_execute", execute_or_interrupt)
        run_table(create_table(0), settings, tmp_path / "monthly")
    trained_periods.clear()
    resumed = run_table(create_table(0), settings, tmp_path / "monthly")
    assert trained_periods <= {5, 6}
    assert resumed == run_table(create_table(0), settings, tmp_path / "whole")


@pytest.mark.slow
def test_workers_continue_with_identical_results(tmp_path):
    settings = ARMS["held-out"]
    run_table(create_table(0, 6), settings, tmp_path / "monthly", workers=2)
    continued = run_table(create_table(0), settings, tmp_path / "monthly", workers=2)
    assert continued == run_table(create_table(0), settings, tmp_path / "whole")
    assert len(list(tmp_path.glob("monthly/cache/*.run"))) == 1


@pytest.mark.slow
def test_private_run_carries_over_its_epsilon_or_is_refused(tmp_path, trained_periods):
    def run_private(month_count, budget, table=None, **options):
        # The public test set gives the periods.
        settings = NETWORK | CLASSES | {"data.test": create_table(1, month_count)} | budget
        table = create_table(0, month_count) if table is None else table
        return run_table(table, settings | {"data.test_share": None}, tmp_path, **options)[0]

    fixed_noise = {"privacy.noise_multiplier": 2.0}
    earlier = run_private(2, fixed_noise)
    trained_periods.clear()
    continued = run_private(3, fixed_noise)
    assert trained_periods == {2}
    assert continued["epsilon"][-1] > earlier["epsilon"][-1]
    with pytest.raises(InputError, match="periods or clients have changed"):
        run_private(4, fixed_noise, create_table(2, 4))

    fixed_epsilon = {"privacy.epsilon": 8.0}
    run_private(2, fixed_epsilon)
    with pytest.raises(InputError, match=r"privacy\.epsilon is spent"):
        run_private(3, fixed_epsilon)
    assert run_private(3, fixed_epsilon, fresh=True)["epsilon"][-1] <= 8


def test_store_keeps_logarithmically_many_periods(tmp_path):
    store = CheckpointStore(tmp_path / "run.periods", "training")
    digests = [str(period) for period in range(48)]
    for period in range(48):
        store.save_period(period, digests[: period + 1], period)
    assert store.find_periods(digests) == [47, 46, 45, 44, 43, 39, 31]
    assert store.load_entry(47, "47") == 47
    assert store.load_entry(47, "other") is None


def test_store_deletes_oldest_entries_beyond_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_store, "MAX_BYTES", 2500)
    store = CheckpointStore(tmp_path / "run.periods", "models")
    for number in range(5):
        store.save_entry(number, "", bytes(1000))
    assert list(store.list_digests()) == [3, 4]


def test_corrupt_store_has_no_entries(tmp_path):
    store = CheckpointStore(tmp_path / "run.periods", "training")
    store.save_entry(0, "digest", "value")
    with sqlite3.connect(store.path) as connection:
        connection.execute("UPDATE entries SET content = x'00'")
    connection.close()
    assert store.load_entry(0, "digest") is None
    store.path.write_bytes(b"not a database" * 100)
    assert store.list_digests() == {}
    store.save_entry(0, "digest", "value")
    assert store.load_entry(0, "digest") == "value"
