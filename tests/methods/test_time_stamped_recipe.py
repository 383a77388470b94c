"""`preset = "recommended"` on time-stamped data."""

import numpy as np
import pytest
import torch
from support.datasets import TOY
from support.jobs import plan_job, plan_jobs, run_job

from seasonfl import Experiment, tensors
from seasonfl.data.tasks.classification import Classification
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.methods import Method, ReplayContext
from studies.tuning.streams import STREAMS, Stream, make_flipping_labeller
from studies.tuning.tune_forward import compute_improvements, create_starter_experiment

PRESET = {"preset": "recommended", "buffer.share": 0.1}


def make_timed_settings(period_count=3, row_count=120):
    x = np.random.default_rng(0).normal(size=(period_count * row_count, 3))
    row_index = np.arange(period_count * row_count)
    source = tensors(
        x, (x[:, 0] > 0).astype(int), time=row_index // row_count, client=row_index % 2
    )
    return {"data.source": source, "data.rounds_per_period": 3, "model.hidden": [8]}


def plan_timed_job(arm):
    return plan_job(arm, base=make_timed_settings())


def test_preset_depends_on_data_and_respects_settings_precedence():
    without_time = plan_job(PRESET, base=TOY)
    assert without_time.key == plan_job(PRESET | {"preset": "balanced"}, base=TOY).key
    assert without_time.spec.method.name == "balanced-replay"

    arms = {
        "custom": PRESET | {"method.margin": 0.5},
        "balanced_arm": PRESET | {"preset": "balanced"},
    }
    experiment = Experiment(**make_timed_settings(), training={"lr": 0.5, "epochs": 2}, arms=arms)
    jobs = plan_jobs(experiment, {"arms.custom.server.lr": 0.7})
    spec = jobs["custom"].spec
    assert (spec.method.name, spec.method.margin) == ("windowed-replay", 0.5)
    assert (spec.aggregator.name, spec.aggregator.lr) == ("falling", 0.7)
    assert (spec.settings.training.lr, spec.settings.training.epochs) == (0.03, 2)
    assert jobs["balanced_arm"].spec.method.name == "balanced-replay"


def test_server_learning_rate_decays_linearly_within_each_period(monkeypatch):
    job = plan_job({"server.optimizer": "falling"}, base=make_timed_settings(period_count=2))
    monkeypatch.setattr(
        type(job.spec.aggregator), "direction", lambda _, update, state: torch.ones_like(update)
    )
    biases = [job.spec.build_model().state_dict()["1.bias"][0].item()]
    biases += [
        state.server.weights["1.bias"][0].item() for state in simulate_rounds(job, map_in_process)
    ]
    assert np.diff(biases) == pytest.approx([1.5, 1, 0.5] * 2, abs=1e-5)


def get_replayed_ages(labeller, seed):
    """Return the ages replayed of 6 periods of 80 rows, given 200 current rows and zero logits."""
    rng = np.random.default_rng(seed)
    ages = np.r_[np.zeros(200, int), np.arange(480) % 6 + 1]
    x = rng.normal(size=(len(ages), 3))
    y = torch.from_numpy(labeller(x, ages).astype(int))
    context = ReplayContext(
        task=Classification(["a", "b"]),
        new=200,
        ages=ages,
        times=None,
        rows=lambda indices: (torch.from_numpy(x)[indices], y[indices]),
        scores=lambda inputs: torch.zeros(len(inputs), 2),
        rng=rng,
    )
    return set(ages[200:][Method.from_name("windowed-replay").replays(context)])


def alternate_classes(x, ages):
    x[:, 0] += 2 * (ages % 2)
    return ages % 2


@pytest.mark.parametrize("seed", range(3))
def test_window_ends_at_concept_change(seed):
    assert get_replayed_ages(lambda x, ages: (x[:, 0] > 0) ^ (ages > 2), seed) == {1, 2}
    assert get_replayed_ages(lambda x, ages: (x[:, 0] > 0) ^ (ages > 0), seed) == set()
    assert get_replayed_ages(lambda x, ages: x[:, 0] > 0, seed) == {1, 2, 3, 4, 5, 6}
    assert get_replayed_ages(alternate_classes, seed) == {1, 2, 3, 4, 5, 6}


@pytest.mark.parametrize(
    ("stream", "worse"),
    [
        ("labels flip", {"method.name": "replay"}),
        ("regression, gradual drift", {"method.name": "replay"}),
        ("uneven seasonal classes", {"preset": "balanced"}),
        ("classes take turns", {"buffer": {"total": 0}}),
    ],
)
@pytest.mark.slow
def test_preset_is_within_one_point_of_best_arm_under_init_settings(stream, worse, tmp_path):
    improvements = compute_improvements(
        create_starter_experiment(STREAMS[stream], tmp_path), {"recommended": {}, "worse": worse}, 1
    )
    assert improvements["recommended"] > -1 > improvements["worse"]


def test_preset_matches_fedavg_traffic_is_stateless_and_supports_privacy():
    preset, fedavg = (run_job(plan_timed_job(arm)).record for arm in (PRESET, {}))
    assert preset["state_bytes"] == 0 and preset["images"] > fedavg["images"]
    assert all(preset[key] == fedavg[key] for key in ("bytes_sent", "bytes_received"))
    private = PRESET | {"privacy": {"noise_multiplier": 0.01, "seeded": True}, "training.epochs": 5}
    assert run_job(plan_timed_job(private)).record["accuracy"][-1] > 80


@pytest.mark.parametrize("control", ["repeat", "local", "matched", "centralized", "frozen"])
def test_preset_learns_with_all_controls(control):
    arm = PRESET | {"control": control, "training.epochs": 5}
    assert run_job(plan_timed_job(arm)).record["accuracy"][-1] > 80


def test_window_selection_uses_global_model_for_every_client(monkeypatch):
    job = plan_timed_job(PRESET)
    logits = []

    def replays(self, context):
        logits.append(context.scores(torch.ones(1, 3)))
        return Method.replays(self, context)

    monkeypatch.setattr(type(job.spec.method), "replays", replays)
    run_job(job)
    first = torch.cat(logits[::2])
    second = torch.cat(logits[1::2])
    assert torch.equal(first, second) and not torch.equal(first[0], first[1])


@pytest.mark.parametrize(
    ("row_count", "expected"), [(100, {"epochs": 5}), (1000, {}), (5000, {"batch_size": 128})]
)
def test_init_adapts_step_count_to_period_size(row_count, expected, tmp_path):
    stream = Stream(
        make_flipping_labeller(2), periods=6, rows=row_count, features=2, client_sizes=(1, 1)
    )
    settings = create_starter_experiment(stream, tmp_path).settings
    assert settings["training"] == {"lr": 0.03, "clip": 2, "epochs": 1} | expected
    assert settings["data"]["test_share"] == 0
