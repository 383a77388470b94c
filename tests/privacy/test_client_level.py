"""Client-level differential privacy (DP-FedAvg)."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from support.datasets import TOY, make_blobs
from support.jobs import plan_job, run_job
from support.networks import BatchNormNet

from seasonfl import Experiment, InputError, Method, run, tensors
from seasonfl.cli.commands import main
from seasonfl.federation.run_output import build_run_output
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.runner.execution.cache import RunCache

ONE_ROUND = {"phases": [{"name": "All", "rounds": 1}]}


def compute_weight_delta(job):
    start = job.spec.build_model().state_dict()
    end = run_job(job).weights
    return torch.cat([(end[name] - start[name]).flatten() for name in start])


@pytest.mark.slow
def test_target_epsilon_is_met_after_resume(tmp_path):
    job = plan_job({"privacy.epsilon": 3, "federation.participation": 0.5, "method.name": "replay"})
    cache = RunCache(tmp_path)
    assert job.spec.settings.federation.sampling == "poisson"
    cache.save_checkpoint(
        job,
        next(
            state
            for state in simulate_rounds(job, map_in_process)
            if state.server.round.number == 3
        ),
    )
    saved = cache.load_checkpoint(job)
    assert not saved.clients and not saved.costs
    *_, state = simulate_rounds(job, map_in_process, saved)
    epsilons = build_run_output(job, state).record.epsilon
    assert len(epsilons) == 6 and epsilons == sorted(set(epsilons)) and 2.99 < epsilons[-1] <= 3


def test_update_is_clipped():
    low_noise = ONE_ROUND | {"federation.clients": 1, "privacy.noise_multiplier": 1e-9}
    unclipped = compute_weight_delta(plan_job(ONE_ROUND | {"federation.clients": 1}))
    torch.testing.assert_close(
        compute_weight_delta(plan_job(low_noise | {"privacy.clip": 0.1})),
        0.1 * unclipped / unclipped.norm(),
    )
    torch.testing.assert_close(
        compute_weight_delta(plan_job(low_noise | {"privacy.clip": 100})), unclipped
    )


@pytest.mark.parametrize("participation", [0.5, 1e-4])
def test_noise_deviation_is_independent_of_cohort(participation):
    settings = {"federation": {"clients": 20, "participation": participation}, "training.lr": 1e-12}
    weight_delta = compute_weight_delta(
        plan_job(ONE_ROUND | settings | {"privacy": {"noise_multiplier": 2, "clip": 0.5}})
    )
    assert weight_delta.std().item() == pytest.approx(2 * 0.5 / (20 * participation), rel=0.04)


def test_non_finite_update_counts_as_zero():
    assert (
        compute_weight_delta(
            plan_job(ONE_ROUND | {"training.lr": 1e30, "privacy.noise_multiplier": 1e-6})
        )
        .abs()
        .max()
        < 1e-4
    )


def test_noise_is_reproducible_only_if_seeded():
    private = ONE_ROUND | {"privacy.noise_multiplier": 1}
    assert not torch.equal(
        compute_weight_delta(plan_job(private)), compute_weight_delta(plan_job(private))
    )
    simulated = private | {"privacy.seeded": True}
    assert torch.equal(
        compute_weight_delta(plan_job(simulated)), compute_weight_delta(plan_job(simulated))
    )
    assert run_job(plan_job(simulated)).record["privacy"] == "simulation"


def test_private_run_records_only_public_keys(tmp_path):
    results = run(Experiment(**TOY, privacy={"epsilon": 8}, shards=True), tmp_path, workers=1)
    public_keys = {
        "seed",
        "precision",
        "phase",
        "phase_classes",
        "privacy",
        "epsilon",
        "noise_multiplier",
    }
    model_keys = {
        "accuracy",
        "per_class_accuracy",
        "balanced_accuracy",
        "macro_f1",
        "phase_matrix",
    }
    assert set(results["main"]["runs"][0]) == public_keys | model_keys
    assert "phase_rows" not in json.dumps(results.metrics) and not (tmp_path / "shards").exists()


def test_private_table_scaling_ignores_client_rows():
    x = np.random.default_rng(0).normal(50, 9, (90, 2))
    y = np.arange(90) % 2
    test_x = x[:30] / 3 + 1000
    table = ONE_ROUND | {"data.source": tensors(x, y, test_x, y[:30])}
    scaling = plan_job(table | {"privacy.epsilon": 1}).spec.scaling
    assert scaling.mean == pytest.approx(test_x.mean(0))
    assert scaling.std == pytest.approx(test_x.std(0), rel=1e-3)
    assert plan_job(table).spec.scaling.mean == pytest.approx(x.mean(0))


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"federation": {"participation": 0.5, "sampling": "fixed"}}, "poisson"),
        ({"server.weighting": "samples"}, "sample counts"),
        ({"detection.enabled": True}, "drift test results"),
        ({"method.name": "ewc"}, "method sends tensors"),
        ({"method.name": "analytic"}, "method sends tensors"),
        ({"method.name": "der++"}, "client.state"),
        ({"method.name": "replay", "buffer.policy": "herding"}, "buffer policy"),
        ({"model.name": BatchNormNet}, "batch-norm"),
        ({"sweep.training.lr": [0.1, 0.2]}, "sweep"),
        (ONE_ROUND | {"data.source": tensors(*make_blobs(100, 1))}, "held out"),
    ],
)
def test_unaccounted_settings_are_rejected(settings, reason):
    with pytest.raises(InputError, match=reason):
        plan_job(settings | {"privacy.epsilon": 4})


class StatefulMethod(Method):
    def prepare(self, client):
        client.state["was_sampled"] = True
        return {}


def test_custom_client_state_is_rejected():
    with pytest.raises(InputError, match="client.state"):
        run_job(plan_job({"method.name": StatefulMethod, "privacy.epsilon": 4}))


def make_neighbours(seed, removed_client, time=False):
    """Generate data with named clients, and its neighbour without `removed_client`."""
    rng = np.random.default_rng(seed)
    x = make_blobs(300, seed)[0]
    client = rng.integers(0, 12, 300)
    y = (client + rng.integers(0, 2, 300)) % 4
    y[client == removed_client] = 3
    names = np.array([f"site {index}" for index in client])
    period = np.arange(300) % 3
    return [
        tensors(x[k], y[k], *make_blobs(40, 2), client=names[k], time=period[k] if time else None)
        for k in (client >= 0, client != removed_client)
    ]


SCHEDULES = [
    {},
    {"drift": {"cycles": 2, "stagger": 2, "transition": 1, "fresh": True}},
    {"control": "matched", "federation.max_samples": 5},
    {"phases": [{"name": "A", "fraction": 0.3, "shares": {3: 2}}, {"name": "B", "noise": 0.1}]},
    {"data.rounds_per_period": 2},
]


@hypothesis_settings(max_examples=15)
@given(st.integers(0, 99), st.integers(0, 11), st.sampled_from(SCHEDULES))
def test_removing_client_preserves_other_shards_and_moves_sum_within_clip(
    seed, removed_client, schedule
):
    settings = schedule | {
        "model": {"name": "mlp", "hidden": []},
        "preset": "recommended",
        "buffer.share": 0.2,
        "server": {"optimizer": "fedavg"},
        "privacy": {"noise_multiplier": 1e-9, "clip": 0.01, "seeded": True},
    }
    sources = make_neighbours(seed, removed_client, time="data.rounds_per_period" in schedule)
    full_job, reduced_job = (plan_job(settings, base={"data.source": source}) for source in sources)
    assert full_job.spec.settings.phases == reduced_job.spec.settings.phases
    for client_index, name in enumerate(reduced_job.data.clients):
        for round_index in range(reduced_job.spec.schedule.round_count):
            inputs = full_job.train.get_inputs(
                full_job.get_client_data(full_job.data.clients.index(name)).get_current_ids(
                    round_index + 1
                )
            )
            assert torch.equal(
                inputs,
                reduced_job.train.get_inputs(
                    reduced_job.get_client_data(client_index).get_current_ids(round_index + 1)
                ),
            )

    before = copy.deepcopy(
        next(s for s in simulate_rounds(full_job, map_in_process) if s.server.round.number == 5)
    )
    before.clients.clear()
    sums = []
    for job in (full_job, reduced_job):
        after = next(simulate_rounds(job, map_in_process, copy.deepcopy(before))).server.weights
        weight_delta = torch.cat([(after[k] - before.server.weights[k]).flatten() for k in after])
        sums.append(weight_delta * len(job.data.clients))
    assert (sums[0] - sums[1]).norm() <= 0.01 * 1.001


def test_neighbours_publish_identical_metadata(tmp_path, monkeypatch, in_process):
    x, y = make_blobs(200, 1)
    client = np.arange(200) // 10
    published = []
    for row_count in (0, 4, 8):
        (tmp_path / str(row_count)).mkdir()
        monkeypatch.chdir(tmp_path / str(row_count))
        labels = np.where(np.arange(200) < 20, y, y % 3)
        labels[-10:][:row_count] = 3
        is_kept = np.arange(200) < 192 + row_count
        test = dict(zip(["x_test", "y_test"], make_blobs(40, 2), strict=True))
        np.savez("data.npz", x=x[is_kept], y=labels[is_kept], client=client[is_kept], **test)
        text = 'data.source = "data.npz"\nmodel.name = "mlp"\nprivacy.noise_multiplier = 9'
        text += f"\nprivacy.clients = {list(range(20))}"
        Path("experiment.toml").write_text(text + "\nshards = true")
        monkeypatch.setattr(sys, "argv", ["seasonfl", "inspect", "experiment.toml", "--out", "out"])
        main()
        arm = run("experiment.toml", "out", report=False)["main"]
        files = {p.parts[1] for p in Path("out").rglob("*") if p.is_file()}
        assert files == {".seasonfl", "metrics", "models"}
        published.append([arm["config"], arm["data"], arm["runs"][0]["phase_classes"]])
    assert published[0] == published[1] == published[2]
