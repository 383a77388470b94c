"""The Numba backend against the eager step."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.backends import run_eagerly
from support.jobs import plan_job, run_job

from seasonfl import Method, RunFailed, tensors
from seasonfl.data.tasks.classification import Classification
from seasonfl.data.tasks.regression import Regression
from seasonfl.models import resolve_model_spec
from seasonfl.training.backends.numba_mlp import NumbaStep, NumbaTrainer
from seasonfl.training.batches import Batches
from seasonfl.training.replica import ModelReplica
from seasonfl.training.selection import get_trainer, select_trainer
from seasonfl.training.step import EagerStep

UNEQUAL_CLIENTS = {"federation.partition": "dirichlet", "server.weighting": "samples"}


def assert_same_steps(spec, x, y, batches, offset):
    steps = select_trainer(spec).step, EagerStep(ModelReplica(spec))
    assert type(steps[0]) is NumbaStep
    for step in steps:
        step.reset_optimizer(None, spec.settings.training.lr)
        step.train_batches({"x": x, "y": y}, batches, {}, offset)
    actual, expected = (step.replica.get_weights() for step in steps)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-5)


@given(
    widths=st.lists(st.integers(2, 70) | st.sampled_from([256, 600]), min_size=2, max_size=4),
    activation=st.sampled_from(["relu", "tanh"]),
    training=st.fixed_dictionaries(
        {
            "momentum": st.sampled_from([0.0, 0.9]),
            "weight_decay": st.sampled_from([0.0, 0.1]),
            "clip": st.sampled_from([None, 0.05, 100.0]),
        }
    ),
    batch_size=st.integers(1, 70),
    seed=st.integers(0, 99),
)
def test_step_matches_autograd_for_any_shape(widths, activation, training, batch_size, seed):
    input_count, *hidden, class_count = widths
    job = plan_job({"model": {"hidden": hidden, "activation": activation}, "training": training})
    spec = replace(
        job.spec,
        task=Classification([str(label) for label in range(class_count)]),
        model=resolve_model_spec(job.spec.settings.model, (input_count,), class_count),
    )
    torch.manual_seed(seed)
    sizes = np.array([batch_size, batch_size, 1 + seed % batch_size])
    x = torch.randn(100, input_count)
    y = torch.randint(class_count - 1, (100,))
    offset = torch.randn(class_count).index_fill(0, torch.tensor(class_count - 1), -torch.inf)
    batches = Batches(torch.randint(100, (sizes.sum(),)).numpy(), sizes)
    assert_same_steps(spec, x, y, batches, offset if seed % 2 else None)


@pytest.mark.parametrize("hidden", [[], [9, 40]])
def test_regression_step_matches_autograd(hidden):
    spec = plan_job({"model.hidden": hidden}).spec
    model = resolve_model_spec(spec.settings.model, (5,), 1)
    spec = replace(spec, task=Regression(0.0, 1.0, [0.0]), model=model)
    torch.manual_seed(0)
    batches = Batches(np.arange(100), np.array([40, 40, 20]))
    assert_same_steps(spec, torch.randn(100, 5), torch.randn(100), batches, None)


@pytest.mark.parametrize("training", [{}, {"optimizer": "adam", "clip": 0.5}], ids=str)
def test_step_does_not_read_previous_client_memory(training):
    spec = plan_job({"model.hidden": [9, 21], "training": training}).spec
    spec = replace(spec, model=resolve_model_spec(spec.settings.model, (5,), spec.task.output_size))
    step = select_trainer(spec).step
    step.read_initial_weights()
    torch.manual_seed(0)
    batches = Batches(np.arange(83), np.array([40, 40, 3]))
    kernel_input = step.create_kernel_input(
        torch.randn(83, 5), np.arange(83), torch.randint(2, (83,)), batches, None
    )
    delta_sums = []
    for _ in range(2):
        step.clear_delta_sum()
        step.reset_optimizer(None, 0.01)
        step.run_kernel(kernel_input, 3)
        delta_sums.append(step.copy_delta_sum())
        step._scratch[:] = np.nan
        step._vectors[step._kernels.WEIGHTS : step._kernels.GRADIENT] = np.nan
    torch.testing.assert_close(*delta_sums, rtol=0, atol=0)


def test_table_run_matches_eager_step_with_label_swap_and_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(3, 2, (600, 5))
    table = {"data.source": tensors(x, x.argmax(1)), "model.name": "mlp", **UNEQUAL_CLIENTS}
    for last_phase in ({"swap": [[0, 1]]}, {"noise": 1.0}):
        settings = table | {
            "phases": [{"name": "A", "rounds": 1}, {"name": "B", "rounds": 1} | last_phase]
        }
        actual = run_job(plan_job(settings, {}))
        expected = run_eagerly(plan_job(settings, {}))
        torch.testing.assert_close(actual.weights, expected.weights, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch_size", [8, 2000])
def test_non_finite_delta_error_names_client(batch_size):
    job = plan_job({"training": {"lr": 1e38, "weight_decay": 1e3, "batch_size": batch_size}})
    with pytest.raises(RunFailed, match="round 1 on client 0"):
        run_job(job)


class ReportingMethod(Method):
    def finish(self, client):
        return {"scores": client.scores(client.x).mean(0)}

    def close_round(self, server, sums, senders):
        server.shared = sums


class LocalBiasMethod(Method):
    def is_local(self, name):
        return name.endswith("bias")


class ReplayBatchMethod(Method):
    buffer = "required"
    replay_batches = 2


@pytest.mark.parametrize(
    ("settings", "needs_only_sum"),
    [
        ({"method.name": "fedavg", "training.epochs": 2}, True),
        ({"method.name": "replay", "model.activation": "tanh"}, True),
        ({"preset": "recommended", "training.clip": 0.5}, True),
        ({"method.name": ReplayBatchMethod}, True),
        ({"training": {"optimizer": "adam", "lr": 0.001, "weight_decay": 0.01}}, True),
        ({"control": "centralized"}, True),
        ({"control": "centralized", "training": {"optimizer": "adam", "lr": 0.001}}, True),
        ({"federation.clients": 20, "training.momentum": 0.0}, True),
        ({"training": {"batch_size": 100, "weight_decay": 0.1, "lr": 0.1}}, True),
        ({"training": {"batch_size": 2000, "clip": 0.1}}, True),
        ({"training.batch_size": 2000, "control": "centralized"}, True),
        ({"method.name": "replay", "buffer.policy": "herding"}, False),
        ({"method.name": "analytic"}, False),
        ({"method.name": ReportingMethod}, False),
        ({"method.name": LocalBiasMethod}, False),
        (
            {"privacy": {"noise_multiplier": 0.01, "seeded": True}, "server.weighting": "equal"},
            False,
        ),
    ],
    ids=str,
)
def test_run_matches_eager_step(settings, needs_only_sum):
    job = plan_job(UNEQUAL_CLIENTS | settings)
    trainer = get_trainer(job.spec)
    assert type(trainer.step) is NumbaStep
    assert trainer.needs_only_sum == needs_only_sum
    actual = run_job(job)
    expected = run_eagerly(plan_job(UNEQUAL_CLIENTS | settings))
    assert trainer._is_accumulation_verified is (needs_only_sum or None)
    torch.testing.assert_close(actual[1:], expected[1:], rtol=1e-3, atol=1e-4)
    for key in ("steps", "images", "bytes_sent", "bytes_received", "state_bytes", "accuracy"):
        assert actual.record.get(key) == expected.record.get(key)


class FreezingMethod(Method):
    def prepare(self, client):
        client.model[1].requires_grad_(False)


@pytest.mark.parametrize(
    "method", [FreezingMethod, "er-ace", "der++", "lwf", "fedprox", "ewc", "packnet"]
)
def test_method_that_modifies_step_is_not_compiled(method):
    assert type(select_trainer(plan_job({"method.name": method}).spec)) is not NumbaTrainer
