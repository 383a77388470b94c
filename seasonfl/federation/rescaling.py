"""Adaptation of a run's models to a new scaling, which preserves their predictions.

The change is folded into the Linear layers that take the inputs and give the outputs. That is
exact for the target, and for a column that gets its first scale. Otherwise it is a least-squares
fit, since asinh is not linear. A network without such layers adapts by training.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import torch
from torch import Tensor, nn

from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.state import RunState
from seasonfl.training.run_spec import Rescaling, RunSpec
from seasonfl.utils.randomness import fork_global_generators
from seasonfl.utils.tensor_utils import Tensors

_MAX_OUTPUT_GAIN = 4.0
"""A larger factor would make the last layer too steep to train, so the outputs shrink instead."""


def rescale_state(
    spec: RunSpec, algorithm: FederatedAlgorithm, state: RunState, round_number: int
) -> bool:
    """Adapt `state` if the scaling changes in `round_number`, and return whether it does."""
    rescaling = spec.get_rescaling(round_number)
    if rescaling.round != round_number:
        return False
    if not algorithm.traits.has_network:
        _rescale_outputs(spec, algorithm, state, rescaling)
        return True
    mapping = _Reparameterization.from_rescaling(spec, rescaling)
    server = state.server
    weights = server.weights
    server.transform_weights(partial(mapping.convert_weights, global_weights=weights))
    server.updated_names.update(name for name in mapping.tensor_names if not spec.is_local(name))
    for key in [key for key in server.optimizer_state if key[1] in mapping.tensor_names]:
        del server.optimizer_state[key]
    for client, client_state in state.clients.items():
        if client_state.local:
            local_weights = mapping.convert_weights(client_state.local, weights)
            state.clients[client] = replace(client_state, local=local_weights)
    _rescale_windows(state, mapping)
    slope = torch.cat([1 / mapping.slope, mapping.slope.new_tensor([mapping.gain])])
    intercept = torch.cat([-mapping.intercept * slope[:-1], slope.new_tensor([mapping.offset])])
    algorithm.rescale_state(server, slope, intercept)
    return True


def _rescale_outputs(
    spec: RunSpec, algorithm: FederatedAlgorithm, state: RunState, rescaling: Rescaling
) -> None:
    """Adapt models that take unscaled inputs, so that only their targets change."""
    gain, offset = rescaling.task.get_output_map(spec.get_rescaling(rescaling.round - 1).task)
    convert_weights = partial(algorithm.rescale_outputs, gain=gain, offset=offset)
    state.server.transform_weights(convert_weights)
    for client, client_state in state.clients.items():
        if client_state.local:
            state.clients[client] = replace(client_state, local=convert_weights(client_state.local))


@dataclass(frozen=True)
class _Reparameterization:
    """Affine maps: `old_x = slope * new_x + intercept` and `new_y = gain * old_y + offset`."""

    slope: Tensor
    intercept: Tensor
    gain: float
    offset: float
    input_layers: list[str]
    output_layers: list[str]

    @classmethod
    def from_rescaling(cls, spec: RunSpec, rescaling: Rescaling) -> Self:
        slope = torch.tensor(rescaling.slope, dtype=torch.float64)
        intercept = torch.tensor(rescaling.intercept, dtype=torch.float64)
        gain, offset = rescaling.task.get_output_map(spec.get_rescaling(rescaling.round - 1).task)
        changes_inputs = bool((slope != 1).any() or intercept.any())
        changes_outputs = (gain, offset) != (1, 0)
        input_layers: list[str] = []
        output_layers: list[str] = []
        if changes_inputs or changes_outputs:
            input_layers, output_layers = _find_outer_layers(spec)
        return cls(
            slope,
            intercept,
            gain,
            offset,
            input_layers if changes_inputs else [],
            output_layers if changes_outputs else [],
        )

    @property
    def tensor_names(self) -> list[str]:
        layers = self.input_layers + self.output_layers
        return [f"{layer}{name}" for layer in layers for name in ("weight", "bias")]

    @property
    def output_damping(self) -> float:
        return _MAX_OUTPUT_GAIN / max(self.gain, _MAX_OUTPUT_GAIN)

    def convert_weights(self, weights: Tensors, global_weights: Tensors) -> Tensors:
        """Convert `weights`, which are some or all of a model's tensors, to the new scaling."""
        merged = global_weights | weights
        converted = {name: merged[name].double().cpu() for name in self.tensor_names}
        for layer in self.input_layers:
            converted[f"{layer}bias"] = (
                converted[f"{layer}bias"] + converted[f"{layer}weight"] @ self.intercept
            )
            converted[f"{layer}weight"] = converted[f"{layer}weight"] * self.slope
        for layer in self.output_layers:
            bias = self.gain * converted[f"{layer}bias"] + self.offset
            converted[f"{layer}bias"] = self.output_damping * bias
            converted[f"{layer}weight"] = (
                self.output_damping * self.gain * converted[f"{layer}weight"]
            )
        return {
            name: converted[name].to(old) if name in converted else old
            for name, old in weights.items()
        }


def _find_outer_layers(spec: RunSpec) -> tuple[list[str], list[str]]:
    """Find the name prefixes of the Linear layers that take the inputs, and give the outputs."""
    model = spec.build_model()
    names = model.state_dict().keys()
    calls: dict[str, tuple[Tensor, Tensor]] = {}

    def record_call(prefix: str, _: nn.Module, arguments: tuple, output: Tensor) -> None:
        if arguments:
            calls[prefix] = arguments[0].clone(), output.clone()

    for name, layer in model.named_modules():
        prefix = f"{name}." if name else ""
        if isinstance(layer, nn.Linear) and {f"{prefix}weight", f"{prefix}bias"} <= names:
            layer.register_forward_hook(partial(record_call, prefix))
    with fork_global_generators(0), torch.no_grad():
        x = torch.randn(8, *spec.model.input_shape)
        outputs = model(x.clone())
    return (
        [prefix for prefix, (layer_input, _) in calls.items() if torch.equal(layer_input, x)],
        [
            prefix
            for prefix, (_, layer_output) in calls.items()
            if torch.equal(layer_output, outputs)
        ],
    )


def _rescale_windows(state: RunState, mapping: _Reparameterization) -> None:
    """Adapt the weights and the scores in the drift detector's reference windows."""
    converted: dict[int, Tensors] = {}
    windows = dict(state.detector.windows)
    for client, window in windows.items():
        weights = window.weights
        if weights and id(weights) not in converted:  # clients share one copy
            converted[id(weights)] = mapping.convert_weights(weights, weights)
        outputs = mapping.gain * window.scores.outputs + mapping.offset
        scores = window.scores._replace(
            outputs=mapping.output_damping * outputs, losses=mapping.gain * window.scores.losses
        )
        state.detector.windows[client] = replace(
            window, scores=scores, weights=converted.get(id(weights))
        )
