"""The fused convolution and the mixed-precision step against autograd."""

import copy
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.backends import copy_job, count_fused_blocks
from support.jobs import plan_job
from torch import nn
from torch.func import functional_call, grad, vmap

from seasonfl.training.backends import conv_function
from seasonfl.training.backends.conv_function import conv_pool_relu
from seasonfl.training.backends.mixed_precision import MixedPrecisionStep
from seasonfl.training.batches import Batches
from seasonfl.training.selection import select_trainer
from seasonfl.training.step import EagerStep


def apply_unfused(conv, x):
    return nn.functional.max_pool2d(conv(x), 2).relu()


def draw_integers(*shape, max_value):
    """Draw integer-valued floats, whose sums are exact in any order and which often tie."""
    return torch.randint(-max_value, max_value + 1, shape).float()


@given(
    batch_size=st.integers(1, 3),
    channels=st.sampled_from([1, 3, 32]),
    filter_count=st.sampled_from([5, 64]),
    height=st.integers(2, 19),
    width=st.integers(2, 19),
    seed=st.integers(0, 99),
)
def test_fused_block_matches_autograd_values_and_gradients(
    batch_size, channels, filter_count, height, width, seed
):
    torch.manual_seed(seed)
    conv = nn.Conv2d(channels, filter_count, 5, padding=2)
    conv.weight.data = draw_integers(*conv.weight.shape, max_value=1)
    conv.bias.data = draw_integers(filter_count, max_value=3)
    x = draw_integers(batch_size, channels, height, width, max_value=1).requires_grad_()
    output_gradient = draw_integers(batch_size, filter_count, height // 2, width // 2, max_value=4)
    actual, expected = (
        (
            output := block(conv, x),
            *torch.autograd.grad(output, [x, *conv.parameters()], output_gradient),
        )
        for block in (conv_pool_relu, apply_unfused)
    )
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def create_networks(precision="bf16"):
    spec = copy_job(plan_job({"model.name": "paper-cnn"}), precision=precision).spec
    return select_trainer(spec).replica.model, spec.build_model()


def test_bfloat16_logits_are_equal_and_gradients_are_close():
    networks = create_networks()
    x = torch.rand(8, 1, 8, 8).to(memory_format=torch.channels_last)
    with torch.autocast("cpu", torch.bfloat16):
        logits = [network(x) for network in networks]
    assert torch.equal(*logits)
    sum(values.float().square().sum() for values in logits).backward()
    for actual, expected in zip(*(network.parameters() for network in networks), strict=True):
        assert (actual.grad - expected.grad).norm() < 2**-7 * expected.grad.norm()


@pytest.mark.parametrize("training", [{}, {"weight_decay": 0.1, "momentum": 0}, {"clip": 0.05}])
def test_mixed_precision_step_matches_autocast(training):
    job = copy_job(plan_job({"model.name": "paper-cnn", "training": training}), precision="bf16")
    mixed = select_trainer(job.spec).step
    eager = EagerStep(select_trainer(job.spec).replica)
    assert type(mixed) is MixedPrecisionStep
    ids = np.arange(70)
    initial_weights = job.spec.build_model().state_dict()
    columns = {"x": job.train.get_inputs(ids), "y": job.train.get_targets(ids)}
    for step in (mixed, eager):
        step.train_batches(columns, Batches(ids, np.array([32, 32, 6])), {}, None)
    expected = eager.replica.compute_delta(initial_weights)
    for name, delta in mixed.replica.compute_delta(initial_weights).items():
        assert (delta - expected[name]).norm() < 0.005 * expected[name].norm()
    assert torch.equal(mixed.bf16_weight, mixed.replica.model.fc1.weight.bfloat16())
    assert mixed.replica.model(columns["x"]).dtype == torch.float32


def differentiate_gradient_penalty(network, x):
    x = x.clone().requires_grad_()
    [input_gradient] = torch.autograd.grad(network(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(input_gradient.square().sum(), list(network.parameters()))


def differentiate_hooked_activation(network, x):
    activations = []
    network.conv2.register_forward_hook(lambda _, __, output: activations.append(output))
    network(x)
    return torch.autograd.grad(activations[0].square().mean(), list(network.conv1.parameters()))


def compute_per_example_gradients(network, x):
    compute_gradient = grad(lambda weights, row: functional_call(network, weights, row[None]).sum())
    return vmap(compute_gradient, (None, 0))(dict(network.named_parameters()), x)


def run_with_replaced_layer(network, x):
    network.conv2 = nn.Sequential(network.conv2, nn.Tanh())
    return network(x)


def run_modified_copy(copy_network, network, x):
    clone = copy_network(network)
    nn.init.zeros_(clone.conv1.weight)
    return clone(x), network(x)


@pytest.mark.parametrize(
    "operation",
    [
        differentiate_gradient_penalty,
        differentiate_hooked_activation,
        compute_per_example_gradients,
        run_with_replaced_layer,
        partial(run_modified_copy, copy.deepcopy),
        partial(run_modified_copy, lambda network: cloudpickle.loads(cloudpickle.dumps(network))),
    ],
)
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_fused_network_supports_hooks_copies_and_transforms(operation, precision):
    fused, unfused = create_networks(precision)
    x = torch.rand(4, 1, 8, 8)
    torch.testing.assert_close(operation(fused, x), operation(unfused, x))


def test_only_the_training_replica_is_fused():
    fused, unfused = create_networks()
    x = torch.rand(2, 1, 8, 8)
    assert count_fused_blocks(fused(x)) == 2
    assert count_fused_blocks(unfused(x)) == 0


def test_failing_kernels_fall_back_to_autograd(monkeypatch):
    monkeypatch.delattr(conv_function.conv_kernels, "max_pool_relu")
    with pytest.warns(UserWarning, match="without its fused kernels"):
        network, _ = create_networks()
    assert count_fused_blocks(network(torch.rand(2, 1, 8, 8))) == 0


@pytest.mark.parametrize("nan", [torch.nan, -torch.nan])
def test_fused_block_propagates_nan_of_either_sign(nan):
    conv = nn.Conv2d(1, 4, 5, padding=2)
    x = torch.rand(1, 1, 12, 12)
    x[0, 0, 3, 3] = nan
    torch.testing.assert_close(conv_pool_relu(conv, x), apply_unfused(conv, x), equal_nan=True)
