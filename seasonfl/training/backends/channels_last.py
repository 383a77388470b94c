"""Channels-last inputs for user-defined convolutional models on a CPU."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from seasonfl.models import ModelSpec
from seasonfl.models.cost import MIN_MULTIPLY_COUNT, ModelCost
from seasonfl.training.backends.verification import are_tensors_close
from seasonfl.utils.randomness import fork_global_generators
from seasonfl.utils.tensor_utils import Tensors

_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 0.05
"""Rounding can change the sign of a ReLU input or the maximum of a window, and so a gradient."""


def enable_channels_last(model: nn.Module, model_spec: ModelSpec) -> None:
    """Convert the inputs of `model`, which makes convolution and pooling up to twice as fast."""
    if is_large_cnn(model, model_spec) and preserves_results(model_spec, _register_conversion):
        _register_conversion(model)


def is_large_cnn(model: nn.Module, model_spec: ModelSpec) -> bool:
    has_convolutions = any(isinstance(layer, nn.Conv2d) for layer in model.modules())
    return has_convolutions and ModelCost.from_spec(model_spec).multiply_count >= MIN_MULTIPLY_COUNT


def has_feature_map_hooks(model: nn.Module) -> bool:
    """Return True if a hook may receive a feature map, on which `view` needs the default layout."""
    return any(
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
        for layer in model.modules()
        if layer is not model and not isinstance(layer, nn.Linear)
    )


def _register_conversion(model: nn.Module) -> None:
    model.register_forward_pre_hook(_convert_input)


def _convert_input(model: nn.Module, arguments: tuple) -> tuple | None:
    if has_feature_map_hooks(model):
        return None
    if torch._C._are_functorch_transforms_active() or len(arguments) != 1:
        return None
    [x] = arguments
    is_image_batch = isinstance(x, Tensor) and x.dim() == 4
    return (x.to(memory_format=torch.channels_last),) if is_image_batch else None


def preserves_results(model_spec: ModelSpec, modify: Callable[[nn.Module], None]) -> bool:
    """Return True if calling `modify` on the model changes its results only by rounding.

    A change of layout fails if the model depends on memory order, as `view` and dropout masks do.
    """
    try:
        expected, expected_gradients = _run_probe(model_spec.build_model(), model_spec)
        model = model_spec.build_model()
        modify(model)
        actual, gradients = _run_probe(model, model_spec)
    except Exception:
        return False
    return are_tensors_close(actual, expected, _TOLERANCE) and are_tensors_close(
        gradients, expected_gradients, _GRADIENT_TOLERANCE
    )


def _run_probe(model: nn.Module, model_spec: ModelSpec) -> tuple[Tensors, Tensors]:
    """Collect what a step can observe: outputs, the input, stored activations and gradients."""
    with fork_global_generators(0), torch.enable_grad():
        x = torch.rand(4, *model_spec.input_shape)
        eval_outputs = model(x.clone())
        outputs = model.train()(x)
        outputs.square().mean().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    # The gradient of a bias before batch norm is only rounding error, so vectors are concatenated.
    vectors = [gradients.pop(name) for name in list(gradients) if gradients[name].dim() == 1]
    attributes = (value for module in model.modules() for value in vars(module).values())
    layouts = [value.is_contiguous() for value in attributes if isinstance(value, Tensor)]
    values = {
        "eval outputs": eval_outputs.detach(),
        "outputs": outputs.detach(),
        "input": x.detach(),
        "attribute layouts": torch.tensor(layouts).float(),
    }
    return values, gradients | {"": torch.cat([torch.zeros(1), *vectors])}
