"""Hooks under each backend, the exchanges of an `Algorithm`, aggregation rules and staleness."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.backends import run_eagerly
from support.datasets import make_stream_settings
from support.jobs import plan_job, run_job
from torch import nn

from seasonfl import Aggregation, Algorithm, InputError, Method, client_task, tensors
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.methods import ClientUpdate
from seasonfl.settings.layers import merge_layers
from seasonfl.training.backends.vmap import VmapTrainer
from seasonfl.training.selection import get_trainer

SMALL = {
    "federation": {"clients": 4, "max_samples": 40},
    "training.batch_size": 8,
    "phases": [{"name": name, "rounds": 2, "classes": list(name)} for name in ("ab", "cd")],
}
CNN = {"model.name": "paper-cnn", "phases": [{"name": "All", "rounds": 1, "samples": 64}]}


class Net(nn.Sequential):
    supports_vmap = True

    def __init__(self, input_shape, class_count):
        super().__init__(nn.Flatten(), nn.Linear(64, 8), nn.Tanh(), nn.Linear(8, class_count))


class NormalizedNet(nn.Sequential):
    def __init__(self, input_shape, class_count):
        layers = nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8, momentum=0.9)
        super().__init__(*layers, nn.Linear(8, class_count))


class Halved(Method):
    def encode_update(self, client, delta):
        client.log("id", client.id)
        return {name: value.half() for name, value in delta.items()}


class Warmed(Method):
    supports_vmap = True

    def loss(self, model, batch, prepared):
        return super().loss(model, batch, prepared) * (batch.step + 1) / 5


class Logging(Warmed):
    def loss(self, model, batch, prepared):
        batch.log("step", batch.step)
        return super().loss(model, batch, prepared)


class Signed(Method):
    def adjust_gradients(self, model, batch, prepared):
        for parameter in model.parameters():
            parameter.grad.sign_()


@pytest.mark.parametrize(
    ("model", "method"),
    [
        *(("mlp", method) for method in ("fedavg", Halved, Signed)),
        *((Net, method) for method in (Halved, Warmed, Logging)),
    ],
)
def test_backends_agree_with_the_eager_step_on_hooks_and_loss(model, method):
    job = plan_job(SMALL | {"model.name": model, "method.name": method})
    actual = run_job(job)
    expected = run_eagerly(job)
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=2e-5)
    assert actual.record["train_loss"] == pytest.approx(expected.record["train_loss"], rel=1e-4)
    assert actual.record["bytes_sent"] == expected.record["bytes_sent"]
    logged = {Halved: {"id": [1.5] * 4}, Logging: {"step": [2.0] * 4}}.get(method)
    assert actual.record.get("logged") == logged
    if method is Warmed:
        assert isinstance(get_trainer(job.spec), VmapTrainer) and get_trainer(job.spec).max_clients


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_train_loss_is_the_mean_over_all_rows(task):
    x = np.random.default_rng(0).normal(size=(900, 3))
    source = tensors(x, x[:, 0] if task == "regression" else np.arange(900) % 4)
    changes = {"data.task": task, "training": {"lr": 1e-9, "batch_size": 400}}
    federation = {"federation.clients": 2, "phases": [{"name": "All", "rounds": 1}]}
    job = plan_job(changes | federation, base={"data.source": source})
    ids = job.split.partitions[0].rows
    outputs = job.spec.build_model()(job.train.get_inputs(ids))
    expected = job.spec.task.compute_loss(outputs, job.train.get_targets(ids)).item()
    assert run_job(job).record["train_loss"] == pytest.approx([expected], rel=1e-5)


def test_private_run_has_no_loss_or_logged_values():
    privacy = {"noise_multiplier": 0.1, "seeded": True}
    record = run_job(plan_job(SMALL | {"method.name": Halved, "privacy": privacy})).record
    assert not {"train_loss", "logged"} & record.keys()


def test_replaced_gradients_may_have_any_memory_layout():
    class Transposed(Method):
        def adjust_gradients(self, model, batch, prepared):
            torch.nn.utils.parameters_to_vector(model.parameters())
            for parameter in model.parameters():
                if parameter.dim() > 1:
                    parameter.grad = parameter.grad.mT.contiguous().mT

    actual = run_job(plan_job(CNN | {"method.name": Transposed})).weights
    torch.testing.assert_close(actual, run_job(plan_job(CNN)).weights, check_stride=False)


def test_custom_loop_reads_schedule_and_leaks_no_state_between_clients():
    class Freezing(Method):
        def train_model(self, client, prepared):
            assert all(p.requires_grad and p.grad is None for p in client.model.parameters())
            assert client.step_count == 5 and client.model.training
            client.log("lr", client.lr)
            client.run_steps()
            client.model(client.x).sum().backward()
            client.model[1].requires_grad_(False)

    settings = SMALL | {"training.schedule": "cosine"}
    actual = run_job(plan_job(settings | {"method.name": Freezing}))
    torch.testing.assert_close(actual.weights, run_job(plan_job(settings)).weights, rtol=0, atol=0)
    rates = 0.005 * (1 + np.cos(np.pi * np.arange(4) / 4))
    assert actual.record["logged"]["lr"] == pytest.approx(rates)


def test_default_algorithm_is_fedavg():
    class Unchanged(Algorithm):
        pass

    actual = run_job(plan_job(SMALL | {"method.name": Unchanged}))
    expected = run_job(plan_job(SMALL))
    torch.testing.assert_close(actual.weights, expected.weights, rtol=0, atol=0)
    assert actual.record["bytes_received"] == expected.record["bytes_received"]


class Chatty(Algorithm):
    buffer = "required"

    @client_task
    def report(self, client, request):
        assert client.model is None
        client.state["calls"] = client.state.get("calls", 0) + 1
        values = client.id, client.state["calls"], client.class_rows.sum(), torch.rand(())
        return {"values": torch.tensor(values) + request["offset"]}

    def run_round(self, server, cohort):
        for _ in range(2):
            cohort.train_and_average()
            replies = cohort.gather_replies("report", {"offset": torch.ones(1)}, send_weights=False)
            server.state[len(server.state)] = replies[3]["values"], torch.rand(())


def test_exchanges_share_client_state_and_resume_with_the_same_draws():
    job = plan_job(SMALL | {"method.name": Chatty})
    states = [pickle.dumps(state) for state in simulate_rounds(job, map_in_process)]
    history = pickle.loads(states[-1]).server.state
    replies = torch.stack([reply for reply, _ in history.values()]) - 1
    assert replies[:, :3].tolist() == [[3, i + 1, 40 if i < 4 else 80] for i in range(8)]
    assert len(replies[:, 3].unique()) == len({float(draw) for _, draw in history.values()}) == 8
    *_, resumed = simulate_rounds(job, map_in_process, pickle.loads(states[1]))
    torch.testing.assert_close(resumed.server.state, history, rtol=0, atol=0)


@given(st.integers(1, 12), st.sampled_from([0.0, 0.1, 0.25, 0.49]))
def test_order_statistics_match_numpy(client_count, trim):
    values = np.random.default_rng(client_count).normal(size=(client_count, 5))
    updates = [ClientUpdate(i, {"w": torch.tensor(v)}, i + 1, {}) for i, v in enumerate(values)]
    median = Aggregation.from_name("median").combine_updates(updates, None)
    np.testing.assert_allclose(median["w"], np.median(values, 0))
    count = min(-(-round(100 * trim) * client_count // 100), (client_count - 1) // 2)
    trimmed = Aggregation.from_name("trimmed-mean", trim=trim).combine_updates(updates, None)
    np.testing.assert_allclose(trimmed["w"], np.sort(values, 0)[count:][: -count or None].mean(0))


class Mean(Aggregation):
    pass


@pytest.mark.parametrize(
    "changes", [{"model.name": NormalizedNet, "method.name": "ewc"}, {"preset": "concepts"}]
)
@pytest.mark.slow
def test_single_updates_give_the_same_mean_as_their_sum(changes):
    settings = (
        SMALL | changes | {"server.weighting": "samples", "federation.partition": "dirichlet"}
    )
    actual = run_job(plan_job(settings | {"server.aggregation": Mean}))
    expected = run_job(plan_job(settings))
    torch.testing.assert_close(actual.weights, expected.weights, rtol=1e-3, atol=1e-4)
    assert actual.record["bytes_sent"] == expected.record["bytes_sent"]


def test_stale_updates_arrive_once_within_the_limit():
    arrivals = []

    class Stamped(Method):
        def finish(self, client):
            return {"round": torch.tensor(client.round.number)}

    class Recording(Aggregation):
        def combine_updates(self, updates, server):
            for update in updates:
                assert update.extras["round"] + update.staleness == server.round.number
                arrivals.append((int(update.extras["round"]), update.client, update.staleness))
            return super().combine_updates(updates, server)

    changes = {"method.name": Stamped, "server.aggregation": Recording, "federation.staleness": 2}
    job = plan_job(SMALL | changes | {"model.name": NormalizedNet})
    for state in map(copy.deepcopy, simulate_rounds(job, map_in_process)):
        assert state.server.weights["2.running_var"].min() > 0
    assert {staleness for *_, staleness in arrivals} == {0, 1, 2}
    early = sorted((number, client) for number, client, _ in arrivals if number <= 2)
    assert early == [(number, client) for number in (1, 2) for client in range(4)]


@pytest.mark.parametrize("setting", [{"server.aggregation": "median"}, {"federation.staleness": 1}])
def test_single_updates_are_refused_where_the_server_has_none(setting):
    with pytest.raises(InputError, match="only their sum is noised"):
        plan_job(setting | {"privacy.epsilon": 1.0})
    for name in ("closed-form", "boosted-trees", "ensemble"):
        with pytest.raises(InputError, match=f"{name} sends none"):
            plan_job(setting | {"method.name": name}, base=make_stream_settings())


def test_aggregation_and_optimizer_settings_are_independent():
    layer = {"server.aggregation": "trimmed-mean", "server.trim": 0.2}
    optimizer = {"server.optimizer": "fedavgm", "server.momentum": 0.3}
    spec = plan_job(layer | optimizer).spec
    assert (spec.aggregation.trim, spec.aggregator.momentum) == (0.2, 0.3)
    adam = {"server.optimizer": "fedadam"}
    assert merge_layers(layer | optimizer, adam) == layer | adam
    median = {"server.aggregation": "median"}
    assert merge_layers(layer | optimizer, median) == optimizer | median
