"""Differentiable replacements for `F.conv2d` and `F.linear` in float32.

Each has the signature of the function that it replaces, and may return None to defer to it.
"""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import forward_ad

from seasonfl.training.backends import winograd
from seasonfl.training.backends.layer_kernels import list_offsets, multiply_batches
from seasonfl.training.backends.matrix_kernels import TILE_COLUMNS

_MAX_DIRECT_CHANNELS = 4
_MIN_LINEAR_WEIGHTS = 2**20
_LINEAR_ROW_COUNTS = range(4, 33)
"""The batch sizes at which BLAS spends much of its time packing a large weight."""


def compute_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    """Compute a channels-last convolution, with torch if no kernel applies."""
    if not (_are_supported(input, weight, bias) and input.dim() == weight.dim() == 4):
        return None
    filter_count, channel_count, size, kernel_width = weight.shape
    margin = next((i for i in range(size) if _is_pair_of(padding, i)), None)
    if isinstance(padding, str) and size % 2:
        margin = {"valid": 0, "same": size // 2}.get(padding)
    if (
        margin is not None
        and _is_pair_of(stride, 1)
        and _is_pair_of(dilation, 1)
        and groups == 1
        and size == kernel_width <= min(input.shape[2:]) + 2 * margin
        and channel_count == input.shape[1]
        and (bias is None or bias.shape == (filter_count,))
    ):
        shape = (len(input), *(length + 2 * margin - size + 1 for length in input.shape[2:]))
        operands = input, weight, torch.zeros(filter_count) if bias is None else bias
        is_input_layer = channel_count <= _MAX_DIRECT_CHANNELS and not input.requires_grad
        if is_input_layer and filter_count % TILE_COLUMNS == 0:
            return _DirectConv.apply(*operands, margin, shape)
        if tiling := winograd.plan_tiling(weight.shape, margin, shape):
            return _convolve_padded_channels(*operands, tiling)
    x = input.to(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def compute_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    is_supported = (
        weight.numel() >= _MIN_LINEAR_WEIGHTS
        and _are_supported(input, weight, bias)
        and input.dim() == weight.dim() == 2
        and len(input) in _LINEAR_ROW_COUNTS
        and input.shape[1] == weight.shape[1]
        and weight.shape[1] % TILE_COLUMNS == 0
        and weight.is_contiguous()
    )
    if not is_supported:
        return None
    product = _Linear.apply(input.contiguous(), weight)
    return product if bias is None else product.add_(bias)


def _call_with_gradient_layout(function: Any, *arguments: Any, **options: Any) -> Any:
    """Call `function`, whose backward pass is slow if its gradient has another layout."""
    output = function(*arguments, **options)
    is_differentiable = isinstance(output, Tensor) and output.requires_grad
    if is_differentiable and output.is_contiguous(memory_format=torch.channels_last):
        output.register_hook(_convert_gradient)
    return output


def _convert_gradient(gradient: Tensor | None) -> Tensor | None:
    if gradient is None or not _are_supported(gradient):
        return None
    return gradient.contiguous(memory_format=torch.channels_last)


REPLACEMENTS: dict[Any, Any] = {F.conv2d: compute_conv2d, F.linear: compute_linear} | {
    function: partial(_call_with_gradient_layout, function)
    for function in (F.max_pool2d, torch.max_pool2d, F.relu, torch.relu, Tensor.relu)
}


def _is_pair_of(argument: Any, value: int) -> bool:
    return argument in (value, (value, value), [value, value])


def _are_supported(*tensors: Tensor | None) -> bool:
    """Return True for nonempty, dense float32 tensors, outside autocast and forward-mode AD."""
    return not (torch.is_autocast_enabled("cpu") or forward_ad._current_level >= 0) and all(
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype == torch.float32
        and tensor.is_cpu
        and torch._C._has_storage(tensor)
        and tensor.numel()
        for tensor in tensors
        if tensor is not None
    )


def _convolve_padded_channels(
    x: Tensor, weight: Tensor, bias: Tensor, tiling: winograd.Tiling
) -> Tensor:
    extra_filters, extra_channels = (-count % TILE_COLUMNS for count in weight.shape[:2])
    if not (extra_filters or extra_channels):
        return _WinogradConv.apply(x, weight, bias, tiling)
    x = F.pad(x, [0] * 5 + [extra_channels])
    weight = F.pad(weight, [0] * 5 + [extra_channels, 0, extra_filters])
    output = _WinogradConv.apply(x, weight, F.pad(bias, [0, extra_filters]), tiling)
    return F.pad(output, [0] * 5 + [-extra_filters])


class _KernelFunction(torch.autograd.Function):
    """An operation whose kernels compute first derivatives. `ctx.reference` serves all others."""

    compute_gradients: Any

    @classmethod
    def backward(cls, ctx: Any, d_output: Tensor) -> tuple:
        tensors = ctx.saved_tensors
        create_graph = torch.is_grad_enabled()
        if not create_graph and _are_supported(d_output):
            gradients = cls.compute_gradients(ctx, d_output, *tensors[:2])
        else:
            with torch.enable_grad():
                inputs = [tensor.view_as(tensor).requires_grad_() for tensor in tensors]
                output = ctx.reference(*inputs)
            gradients = torch.autograd.grad(output, inputs, d_output, create_graph=create_graph)
        return *gradients, None, None  # autograd ignores a surplus None


class _DirectConv(_KernelFunction):
    """A product with the patches of images that have few channels and need no gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, padding: int, shape: tuple
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.reference = partial(F.conv2d, padding=padding)
        batch_size, height, width = shape
        filter_count, channel_count, size, _ = weight.shape
        padded = F.pad(x.contiguous(), [padding] * 4 + [0, 1]).contiguous()
        padded[:, -1] = 1  # the bias is the weight of this extra channel
        _, plane_stride, row_stride, _ = padded.stride()
        taps = list_offsets((channel_count + 1, plane_stride), (size, row_stride), (size, 1))
        ctx.taps = taps[: channel_count * size * size + 1]
        ctx.pixels = list_offsets((height, row_stride), (width, 1))
        ctx.images = padded.flatten(1).numpy()
        matrix = torch.cat([weight.flatten(1).t(), bias[None]]).contiguous()
        matrices = matrix.expand(batch_size, -1, -1).numpy()
        output = _allocate_images(batch_size, filter_count, height, width)
        result = _view_pixels(output).reshape(batch_size, -1, filter_count)
        multiply_batches(ctx.images, ctx.pixels, ctx.taps, matrices, result, False)
        return output

    @staticmethod
    def compute_gradients(ctx: Any, d_output: Tensor, x: Tensor, weight: Tensor) -> tuple:
        d_pixels = _view_pixels(d_output).reshape(len(x), -1, len(weight))
        sums = torch.zeros(len(ctx.taps), len(weight))
        result = sums.expand(len(x), -1, -1).numpy()  # all images add to the same matrix
        multiply_batches(ctx.images, ctx.taps, ctx.pixels, d_pixels, result, True)
        return None, sums[:-1].t().reshape(weight.shape), sums[-1]


class _WinogradConv(_KernelFunction):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, tiling: winograd.Tiling
    ) -> Tensor:
        ctx.save_for_backward(x, weight, bias)
        ctx.reference = partial(F.conv2d, padding=tiling.padding)
        ctx.tiling = tiling
        output = _allocate_images(len(x), len(weight), *tiling.output_shape[1:])
        images, weights, outputs = map(_view_pixels, (x, weight.transpose(0, 1), output))
        winograd.convolve(tiling, images, weights, bias.numpy(force=True), outputs)
        return output

    @staticmethod
    def compute_gradients(ctx: Any, d_output: Tensor, x: Tensor, weight: Tensor) -> tuple:
        d_x = _allocate_images(*x.shape).zero_() if ctx.needs_input_grad[0] else None
        d_images = None if d_x is None else _view_pixels(d_x)
        images, weights, d_outputs = map(_view_pixels, (x, weight, d_output))
        gradients = winograd.compute_gradients(ctx.tiling, images, weights, d_outputs, d_images)
        d_weight, d_bias = map(torch.from_numpy, gradients)
        return d_x, d_weight.permute(0, 3, 1, 2), d_bias


class _Linear(_KernelFunction):
    """A product that reads the weight in place, and transposes the small operands instead."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.reference = F.linear
        columns = torch.zeros(x.shape[1], len(x) + -len(x) % TILE_COLUMNS)
        columns[:, : len(x)] = x.t()
        return _multiply(weight, columns).t()[: len(x)].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def compute_gradients(ctx: Any, d_output: Tensor, x: Tensor, weight: Tensor) -> tuple:
        needs_d_x, needs_d_weight = ctx.needs_input_grad
        d_x = _multiply(d_output, weight) if needs_d_x else None
        return d_x, _multiply(d_output.t(), x) if needs_d_weight else None


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    row_count, inner_size = a.shape
    result = torch.empty(row_count, b.shape[1])
    offsets = list_offsets((row_count, inner_size)), list_offsets((inner_size, 1))
    a_values, b_values, results = (t.detach().contiguous().numpy()[None] for t in (a, b, result))
    multiply_batches(a_values.reshape(1, -1), *offsets, b_values, results, False)
    return result


def _allocate_images(*shape: int) -> Tensor:
    return torch.empty(shape, memory_format=torch.channels_last)


def _view_pixels(images: Tensor) -> np.ndarray:
    """Return `images` as (batch, height, width, channels), with no copy if it is channels-last."""
    return images.detach().permute(0, 2, 3, 1).contiguous().numpy()
