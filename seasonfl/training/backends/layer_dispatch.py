"""Dispatch of a CNN's float32 convolutions and large linear layers to faster kernels.

The model's own `forward` runs, and each intercepted call computes its whole result at once. So
side effects, hooks, random draws and in-place operations are unaffected.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from seasonfl.models import ModelSpec
from seasonfl.training.backends.channels_last import (
    has_feature_map_hooks,
    is_large_cnn,
    preserves_results,
)

_MIN_FILTER_COUNT = 32
"""A network without a convolution this wide gains less than the dispatch costs."""
_LAYOUT_DEPENDENT_FUNCTIONS = {
    *(Tensor.view, Tensor.view_as, torch.rand_like, torch.randn_like),
    *(F.dropout, F.alpha_dropout, torch.dropout),
}


def enable_layer_kernels(model: nn.Module, model_spec: ModelSpec) -> bool:
    """Make `model` use the kernels if they apply and pass a probe, and return whether they do."""
    install = partial(_install_dispatch, is_channels_last=model_spec.channels_last)
    is_enabled = (
        torch.get_num_threads() == 1
        and "forward" not in vars(model)
        and any(
            isinstance(m, nn.Conv2d) and m.out_channels >= _MIN_FILTER_COUNT
            for m in model.modules()
        )
        and is_large_cnn(model, model_spec)
        and preserves_results(model_spec, install)
    )
    if is_enabled:
        install(model)
    return is_enabled


def _install_dispatch(model: nn.Module, is_channels_last: bool) -> None:
    model.forward = partial(_run_forward, model, is_channels_last)


def _run_forward(model: nn.Module, is_channels_last: bool, *arguments: Any, **options: Any) -> Any:
    from seasonfl.training.backends.layer_functions import REPLACEMENTS  # Numba is slow to import

    forward = partial(type(model).forward, model, *arguments, **options)
    if torch._C._are_functorch_transforms_active() or (
        not is_channels_last and has_feature_map_hooks(model)
    ):
        return forward()
    with _KernelMode(REPLACEMENTS, restores_layout=not is_channels_last):
        return forward()


class _KernelMode(TorchFunctionMode):
    """Calls `replacements`, which return None for arguments that they do not support.

    Their results are channels-last. If `restores_layout`, a function that depends on memory order
    receives the default layout.
    """

    def __init__(self, replacements: dict[Callable, Callable], restores_layout: bool) -> None:
        super().__init__()
        self._replacements = replacements
        self._restores_layout = restores_layout

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if replacement := self._replacements.get(function):
            if (result := replacement(*args, **kwargs)) is not None:
                return result
        elif self._restores_layout and function in _LAYOUT_DEPENDENT_FUNCTIONS and args:
            x, *others = args
            if x.is_contiguous(memory_format=torch.channels_last):
                args = x.contiguous(), *others
        return function(*args, **kwargs)
