"""An edit to a built-in network, loss, step or optimizer takes effect on every backend."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.backends import copy_job, count_fused_blocks, run_eagerly
from support.jobs import plan_job, run_job
from torch import nn

from seasonfl import Method
from seasonfl.data.tasks.classification import Classification
from seasonfl.models.networks import MLP, PaperCNN
from seasonfl.privacy.gradients import sum_clipped_gradients
from seasonfl.training import optimizer
from seasonfl.training.backends.mixed_precision import MixedPrecisionStep
from seasonfl.training.backends.numba_mlp import NumbaStep
from seasonfl.training.optimizer import Optimizer
from seasonfl.training.replica import ModelReplica
from seasonfl.training.run_spec import RunSpec
from seasonfl.training.selection import get_trainer, select_trainer
from seasonfl.training.step import EagerStep

ONE_ROUND = {"phases": [{"name": "Only", "rounds": 1, "samples": 150}]}
CNN_SETTINGS = ONE_ROUND | {"model.name": "paper-cnn"}


@pytest.fixture
def edit_constructor(monkeypatch):
    def patch(cls, edit):
        original = cls.__init__

        def initialize(self, *arguments, **options):
            original(self, *arguments, **options)
            edit(self)

        monkeypatch.setattr(cls, "__init__", initialize)

    return patch


def assert_matches_eager_step(job, tolerance=0):
    actual = run_job(job).weights
    torch.testing.assert_close(actual, run_eagerly(job).weights, rtol=0, atol=tolerance)


MLP_EDITS = {
    "dropout": lambda mlp: mlp.insert(3, nn.Dropout(0.9)),
    "rare dropout": lambda mlp: mlp.insert(3, nn.Dropout(1e-5)),
    "sigmoid": lambda mlp: setattr(mlp, "2", nn.Sigmoid()),
    "relu6": lambda mlp: setattr(mlp, "2", nn.ReLU6()),
    "mixed activations": lambda mlp: setattr(mlp, "2", nn.Tanh()),
    "final activation": lambda mlp: mlp.append(nn.ReLU()),
    "layer norm": lambda mlp: mlp.insert(2, nn.LayerNorm(mlp[1].out_features)),
    "no bias": lambda mlp: setattr(mlp[1], "bias", None),
    "frozen": lambda mlp: mlp[1].requires_grad_(False),
    "forward hook": lambda mlp: mlp[1].register_forward_hook(lambda *values: values[2] / 2),
    "input hook": lambda mlp: mlp.register_forward_pre_hook(lambda _, inputs: inputs[0] - 0.5),
}


@pytest.mark.parametrize("edit", MLP_EDITS)
def test_edited_mlp_takes_the_eager_step(edit_constructor, edit):
    edit_constructor(MLP, MLP_EDITS[edit])
    job = plan_job(ONE_ROUND)
    assert type(get_trainer(job.spec).step) is EagerStep
    assert_matches_eager_step(job)


@pytest.mark.parametrize("edit", sorted(MLP_EDITS.keys() - {"dropout", "rare dropout"}))
def test_dp_sgd_clips_the_gradients_of_an_edited_mlp(edit):
    torch.manual_seed(0)
    model = MLP((6,), 3, [5, 4], "relu")
    MLP_EDITS[edit](model)
    x = torch.randn(4, 6)
    y = torch.randint(3, (4,))
    parameters = [p for p in model.parameters() if p.requires_grad]
    expected = 0
    for row, label in zip(x.split(1), y.split(1), strict=True):
        gradients = torch.autograd.grad(F.cross_entropy(model(row), label), parameters)
        gradient = nn.utils.parameters_to_vector(gradients)
        expected += gradient * (0.1 / gradient.norm()).clamp(max=1)
    sums = sum_clipped_gradients(model, nn.CrossEntropyLoss(reduction="none"), x, y, 0.1)
    torch.testing.assert_close(nn.utils.parameters_to_vector(sums.values()), expected)


def test_mlp_with_edited_widths_stays_compiled(edit_constructor):
    edit_constructor(MLP, lambda mlp: mlp.extend([nn.ReLU(), nn.Linear(4, 4)]))
    job = plan_job(ONE_ROUND)
    assert type(get_trainer(job.spec).step) is NumbaStep
    assert_matches_eager_step(job, 1e-6)


def count_bfloat16_blocks(job):
    model = select_trainer(copy_job(job, precision="bf16").spec).replica.model
    return count_fused_blocks(model(torch.rand(1, 1, 8, 8)))


def replace_first_conv(kernel_size, **options):
    return lambda cnn: setattr(cnn, "conv1", nn.Conv2d(1, 32, kernel_size, **options))


@pytest.mark.parametrize(
    "edit",
    [
        replace_first_conv(5, padding=2, padding_mode="reflect"),
        replace_first_conv(3, padding=1),
        replace_first_conv(5, padding=2, bias=False),
        replace_first_conv(5, padding=4, dilation=2),
    ],
    ids=["reflect", "3x3", "no bias", "dilated"],
)
def test_edited_convolution_is_not_fused(edit_constructor, edit):
    edit_constructor(PaperCNN, edit)
    job = plan_job(CNN_SETTINGS)
    assert count_bfloat16_blocks(job) == 1
    assert_matches_eager_step(job, 1e-6)


def apply_head(cnn, x):
    return cnn.fc2(cnn.fc1(x.flatten(1)).relu())


def apply_blocks(cnn, x, pool=F.max_pool2d):
    return pool(cnn.conv2(pool(cnn.conv1(x).relu(), 2)).relu(), 2)


FORWARD_EDITS = {
    "relu first": (2, lambda cnn, x: apply_head(cnn, apply_blocks(cnn, x))),
    "view": (0, lambda cnn, x: apply_head(cnn, apply_blocks(cnn, x).view(x.size(0), -1))),
    "average pooling": (0, lambda cnn, x: apply_head(cnn, apply_blocks(cnn, x, F.avg_pool2d))),
    "no_grad": (0, lambda cnn, x: apply_head(cnn, torch.no_grad()(apply_blocks)(cnn, x))),
    "training flag": (
        0,
        lambda cnn, x: apply_head(cnn, apply_blocks(cnn, x) * (2 if cnn.training else 1)),
    ),
    "python draw": (
        0,
        lambda cnn, x: apply_head(cnn, apply_blocks(cnn, x) * (random.random() < 2)),
    ),
}


@pytest.mark.parametrize("edit", FORWARD_EDITS)
def test_edited_cnn_forward_runs_as_written(monkeypatch, edit):
    block_count, forward = FORWARD_EDITS[edit]
    monkeypatch.setattr(PaperCNN, "forward", forward)
    job = plan_job(CNN_SETTINGS)
    assert count_bfloat16_blocks(job) == block_count
    assert_matches_eager_step(job, 1e-6)


def clip_then_step(self, step=Optimizer.step):
    nn.utils.clip_grad_norm_(self.parameters, 2.0)
    step(self)


def shift_then_train(self, columns, *arguments, train_batch=EagerStep.train_batch):
    train_batch(self, columns | {"x": columns["x"] - 0.1}, *arguments)


def shrink_weights(self, model, prepared):
    torch._foreach_mul_(list(model.parameters()), 0.999999)


def freeze_first_parameter(self, client):
    next(client.model.parameters()).requires_grad_(False)


STEP_EDITS = {
    "task loss": (
        Classification,
        Classification.compute_loss.__name__,
        lambda _, x, y: F.cross_entropy(x, y, label_smoothing=1e-5),
    ),
    "method loss": (
        Method,
        "loss",
        lambda _, model, batch, __: batch.criterion(model(batch.x).clamp(max=99), batch.y),
    ),
    "constrain": (Method, "constrain", shrink_weights),
    "prepare": (Method, "prepare", freeze_first_parameter),
    "optimizer": (Optimizer, "step", clip_then_step),
    "step": (EagerStep, "train_batch", shift_then_train),
}


@pytest.mark.parametrize("edit", STEP_EDITS)
def test_edited_step_is_not_compiled(monkeypatch, edit):
    monkeypatch.setattr(*STEP_EDITS[edit])
    job = plan_job(ONE_ROUND)
    assert type(get_trainer(job.spec).step) is EagerStep
    assert_matches_eager_step(job)


@pytest.mark.parametrize("edit", ["method loss", "optimizer", "step"])
def test_mixed_precision_applies_only_if_it_runs_the_edit(monkeypatch, edit):
    monkeypatch.setattr(*STEP_EDITS[edit])
    step = select_trainer(copy_job(plan_job(CNN_SETTINGS), precision="bf16").spec).step
    assert type(step) is (MixedPrecisionStep if edit == "step" else EagerStep)


def halve_delta(self, weights, compute_delta=ModelReplica.compute_delta):
    return {name: delta / 2 for name, delta in compute_delta(self, weights).items()}


@pytest.mark.parametrize(
    "edit",
    [
        (ModelReplica, "compute_delta", halve_delta),
        (RunSpec, RunSpec.get_learning_rate.__name__, lambda *_: 0.003),
    ],
    ids=["delta", "learning rate"],
)
def test_edit_around_the_compiled_step_takes_effect(monkeypatch, edit):
    monkeypatch.setattr(*edit)
    job = plan_job(ONE_ROUND)
    assert type(get_trainer(job.spec).step) is NumbaStep
    assert_matches_eager_step(job, 1e-6)


def test_edited_adam_constant_reaches_the_kernel(monkeypatch):
    monkeypatch.setattr(optimizer, "ADAM_EPSILON", 1e-3)
    monkeypatch.setattr("seasonfl.training.backends.mlp_kernels.ADAM_EPSILON", 1e-3)
    job = plan_job(ONE_ROUND | {"training": {"optimizer": "adam", "lr": 0.001}})
    assert type(get_trainer(job.spec).step) is NumbaStep
    assert_matches_eager_step(job, 1e-6)
