"""The float32 layer kernels and their dispatch, against torch's own operations."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support.backends import count_kernel_calls
from torch import nn
from torch.autograd import forward_ad

from seasonfl.models import ModelSpec
from seasonfl.training.backends import layer_functions
from seasonfl.training.backends.layer_dispatch import enable_layer_kernels
from seasonfl.training.backends.layer_functions import compute_conv2d, compute_linear
from seasonfl.training.backends.layer_kernels import list_offsets, multiply_batches
from seasonfl.training.backends.matrix_kernels import TILE_COLUMNS

LAYOUTS = st.sampled_from([torch.contiguous_format, torch.channels_last])
SEEDS = st.integers(0, 99)


def assert_matches_float64(function, reference, tensors, tolerance):
    """Compare the output and all gradients, relative to their norms."""
    output = function(*tensors)
    assume(count_kernel_calls(output))
    d_output = torch.randn(output.shape)
    expected_output = reference(*(tensor.double() for tensor in tensors))
    inputs = [tensor for tensor in tensors if tensor.requires_grad]
    actual = output, *torch.autograd.grad(output, inputs, d_output)
    expected = expected_output, *torch.autograd.grad(expected_output, inputs, d_output.double())
    for value, expected_value in zip(actual, expected, strict=True):
        assert value.shape == expected_value.shape
        assert (value - expected_value).norm() <= tolerance * expected_value.norm()


def test_product_accumulates_rows_exactly_once():
    generator = torch.Generator().manual_seed(0)
    for row_count in range(1, 110):
        shapes = (1, row_count, 3), (1, 3, TILE_COLUMNS), (1, row_count, TILE_COLUMNS)
        a, b, result = (torch.randint(9, shape, generator=generator).float() for shape in shapes)
        expected = result + a @ b
        offsets = list_offsets((row_count, 3)), list_offsets((3, 1))
        multiply_batches(a.flatten(1).numpy(), *offsets, b.numpy(), result.numpy(), True)
        assert torch.equal(result, expected)


@pytest.mark.parametrize("kernel_size", [3, pytest.param(5, marks=pytest.mark.slow)])
@settings(max_examples=25)
@given(
    batch_size=st.integers(4, 6),
    channel_count=st.sampled_from([1, 3, 2 * TILE_COLUMNS, 5 * TILE_COLUMNS - 3]),
    filter_count=st.sampled_from([TILE_COLUMNS, 3 * TILE_COLUMNS]),
    padding=st.sampled_from([0, 1, (2, 2), "same", "valid"]),
    image_shape=st.tuples(st.integers(12, 17), st.integers(12, 17)),
    has_bias=st.booleans(),
    layout=LAYOUTS,
    seed=SEEDS,
)
def test_convolution_matches_float64(
    batch_size,
    channel_count,
    filter_count,
    kernel_size,
    padding,
    image_shape,
    has_bias,
    layout,
    seed,
):
    torch.manual_seed(seed)
    conv = nn.Conv2d(channel_count, filter_count, kernel_size, bias=has_bias)
    x = torch.randn(batch_size, channel_count, *image_shape).to(memory_format=layout)
    x.requires_grad_(channel_count > 3 and seed % 4 > 0)
    functions = (partial(function, padding=padding) for function in (compute_conv2d, F.conv2d))
    assert_matches_float64(*functions, [x, *conv.to(memory_format=layout).parameters()], 2e-5)


@settings(max_examples=6)
@given(
    row_count=st.integers(4, 32),
    input_size=st.sampled_from([2080, 4096]),
    output_size=st.integers(505, 512),
    is_frozen=st.booleans(),
    seed=SEEDS,
)
def test_linear_layer_matches_float64(row_count, input_size, output_size, is_frozen, seed):
    torch.manual_seed(seed)
    linear = nn.Linear(input_size, output_size, bias=seed % 2).requires_grad_(not is_frozen)
    x = torch.randn(row_count, input_size, requires_grad=True)
    assert_matches_float64(compute_linear, F.linear, [x, *linear.parameters()], 2e-6)


@pytest.mark.parametrize("channel_count", [1, 32])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_convolution_propagates_non_finite_values(channel_count, value):
    x = torch.rand(4, channel_count, 14, 14)
    x[0, 0, 3, 3] = value
    weight = torch.randn(32, channel_count, 3, 3)
    is_finite = compute_conv2d(x, weight).isfinite()
    assert not is_finite[~F.conv2d(x, weight).isfinite()].any()
    assert is_finite[1:].all()


@pytest.mark.parametrize(
    "options", [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": (1, 0)}, {"padding": 3}]
)
def test_unsupported_convolution_is_left_to_torch(options):
    x = torch.rand(4, 32, 12, 12)
    weight = torch.randn(32, 32 // options.get("groups", 1), 3, 3, requires_grad=True)
    output = compute_conv2d(x, weight, **options)
    assert count_kernel_calls(output) == 0
    torch.testing.assert_close(output, F.conv2d(x, weight, **options), rtol=0, atol=1e-4)


def test_mismatched_shapes_raise_the_error_of_torch():
    with pytest.raises(RuntimeError, match="channels"):
        compute_conv2d(torch.rand(4, 64, 12, 12), torch.rand(32, 32, 3, 3))
    assert compute_linear(torch.rand(4, 512), torch.empty(1024, 1024)) is None


class UserNet(nn.Module):
    """A network with side effects, dropout, in-place operations and `view`."""

    def __init__(self, shape, class_count):
        super().__init__()
        self.first = nn.Conv2d(1, 32, 3)
        self.second = nn.Conv2d(32, 32, 3, padding=1)
        self.hidden = nn.Linear(512, 64)
        self.head = nn.Linear(64, class_count)
        self.call_count = 0

    def forward(self, x):
        self.call_count += 1
        x = self.first(x.sub_(0.5)).relu_()
        x = F.max_pool2d(self.second(x).mul_(1 + random.random()).tanh(), 2)
        x = F.dropout(x, 0.25, self.training)
        return self.head(self.hidden(x.view(len(x), -1)).tanh_())


def create_networks(factory=UserNet):
    model_spec = ModelSpec(factory, (1, 10, 10), 4, code_digest="user")
    networks = model_spec.build_model().train(), model_spec.build_model().train()
    assert enable_layer_kernels(networks[0], model_spec) == (factory is UserNet)
    return networks


def run_step(network, x):
    outputs = network(x)
    outputs.square().sum().backward()
    return outputs, x, network.call_count, torch.rand(1), [p.grad for p in network.parameters()]


def run_step_with_frozen_layers(network, x):
    network.first.requires_grad_(False)
    network.hidden.requires_grad_(False)
    return run_step(network, x)


def differentiate_gradient_penalty(network, x):
    parameters = list(network.parameters())
    gradients = torch.autograd.grad(network(x).square().sum(), parameters, create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in gradients), parameters)


def differentiate_hooked_activation(network, x):
    activations = []
    network.first.register_forward_hook(lambda _, __, output: activations.append(output))
    return torch.autograd.grad(network(x).sum(), activations), activations[0].view(-1)


def compute_batched_gradients(network, x):
    d_outputs = torch.rand(2, 4, 4)
    return torch.autograd.grad(network(x), network.first.weight, d_outputs, is_grads_batched=True)


def compute_tangent(network, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(network(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "operation",
    [
        run_step,
        run_step_with_frozen_layers,
        differentiate_gradient_penalty,
        differentiate_hooked_activation,
        compute_batched_gradients,
        compute_tangent,
        lambda network, x: network.double()(x.double()),
    ],
)
def test_user_network_behaves_as_without_the_kernels(operation):
    results = []
    for network in create_networks():
        torch.manual_seed(0)
        random.seed(0)
        results.append(operation(network, torch.rand(4, 1, 10, 10)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_user_network_calls_the_kernels():
    assert count_kernel_calls(create_networks()[0](torch.rand(4, 1, 10, 10))) == 2


def test_pooling_receives_a_channels_last_gradient():
    x = torch.rand(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    output = layer_functions.REPLACEMENTS[F.max_pool2d](x, 2)
    [gradient] = torch.autograd.grad(output, x, torch.ones(2, 3, 2, 2))
    assert gradient.stride() == x.stride()


class AliasingNet(UserNet):
    def forward(self, x):
        x = F.max_pool2d(self.second(self.first(x)), 2)
        x.view(-1).abs_()
        return self.head(self.hidden(x.flatten(1)))


def test_network_that_writes_through_a_view_is_unchanged():
    assert "forward" not in vars(create_networks(AliasingNet)[0])


def test_probe_rejects_a_faulty_kernel(monkeypatch):
    compute_gradients = layer_functions._WinogradConv.compute_gradients
    monkeypatch.setattr(
        layer_functions._WinogradConv,
        "compute_gradients",
        lambda ctx, d_output, *tensors: compute_gradients(ctx, 1.1 * d_output, *tensors),
    )
    model_spec = ModelSpec(UserNet, (1, 10, 10), 4, code_digest="user")
    assert not enable_layer_kernels(model_spec.build_model(), model_spec)
