"""Runs with many clients, of which the `local` baseline trains and scores a sample."""

import numpy as np
import pandas as pd
import pytest
from support.jobs import plan_job

from seasonfl import Experiment, run
from seasonfl.federation.job import CLIENT_SAMPLE_SIZE
from seasonfl.runner.execution import scheduling

DATA = {"label": "y", "time": "day", "client": "site", "test_share": 0, "rounds_per_period": 1}


def create_table(client_counts: list[int]) -> pd.DataFrame:
    """Create a period for each of `client_counts`, with 4 rows for each of that many clients."""
    keys = [(day, f"s{site}") for day, count in enumerate(client_counts) for site in range(count)]
    frame = pd.DataFrame(4 * keys, columns=["day", "site"])
    x = np.random.default_rng(0).normal(size=len(frame))
    return frame.assign(x=x, y=x * frame["site"].str[1:].astype(int))


def run_table(frame: pd.DataFrame, output_directory) -> dict:
    experiment = Experiment(
        data=DATA | {"source": frame},
        seeds=1,
        model={"name": "mlp", "hidden": [4]},
        baselines=["local"],
        arms={"fedavg": {}, "alone": {"control": "local"}},
    )
    return run(experiment, output_directory, workers=1, report=False).metrics


def test_sampled_baseline_is_compared_with_its_arm_on_the_same_clients(tmp_path, in_process):
    metrics = run_table(create_table([70, 70, 70]), tmp_path)
    baseline = metrics["baselines"]["local"]
    [scores] = baseline["runs"]
    sample = [name for name, values in scores["clients"].items() if values[1] is not None]
    assert len(sample) == baseline["sampled_clients"] == CLIENT_SAMPLE_SIZE
    assert baseline["label"].endswith("(on 20 of 70 clients)")
    assert scores["rows"] == [0, 80, 80]

    def average_sample(arm: str) -> float:
        by_client = metrics["arms"][arm]["runs"][0]["forward"]["clients"]
        return np.mean([by_client[name][1:] for name in sample])

    assert baseline["forward"] == pytest.approx(average_sample("alone"), rel=1e-5)
    assert baseline["arm_forward"] == pytest.approx(average_sample("fedavg"))
    difference = metrics["arms"]["fedavg"]["summary"]["forward_minus_baseline"]["local"]
    assert difference["mean"] == pytest.approx(baseline["arm_forward"] - baseline["forward"])
    assert "local" not in metrics["arms"]["alone"]["summary"]["forward_minus_baseline"]


def test_period_without_sampled_clients_has_no_score_on_either_side(tmp_path, in_process):
    frame = create_table([70, 70, 70, 70])
    job = plan_job({f"data.{key}": value for key, value in DATA.items()}, {"data.source": frame})
    sample = [job.data.clients[index] for index in job.get_client_sample(2)]
    metrics = run_table(frame[(frame["day"] != 2) | ~frame["site"].isin(sample)], tmp_path)
    alone = metrics["baselines"]["local"]["runs"][0]["scores"]["mae"]
    federated = metrics["arms"]["fedavg"]["runs"][0]["forward"]["sample_scores"]
    for scores in (alone, federated):
        assert [score is not None for score in scores] == [False, True, False, True]


def test_client_enters_sample_only_when_it_joins():
    settings = {f"data.{key}": value for key, value in DATA.items()}
    samples = []
    for client_counts in ([10, 70, 150], [10, 70, 150, 300]):
        job = plan_job(settings, {"data.source": create_table(client_counts)})
        samples.append([set(job.get_client_sample(period).tolist()) for period in range(3)])
    first, second, third = samples[0]
    assert samples[1] == samples[0]
    assert first == set(range(10))
    assert min(second - first) >= 10 and min(third - second) >= 70


def test_ensemble_with_many_clients_uses_one_task_per_round():
    settings = {f"data.{key}": value for key, value in DATA.items()} | {"preset": "ensemble"}
    job = plan_job(settings, {"data.source": create_table([120, 120])})
    assert scheduling._can_run_in_worker(job, None)
