"""A round of a network workload as an ordinary PyTorch loop, on rows batched in advance."""

import copy
import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from benchmarks.networks import WORKLOADS
from benchmarks.reference_loop import create_network
from benchmarks.shapes import CLASS_COUNT, HIDDEN_WIDTHS, LEARNING_RATE, MOMENTUM, serve_rounds
from benchmarks.user_network import UserCNN
from seasonfl.models.networks import MLP, create_cifar_resnet18

_MODEL_FACTORIES: dict[str, Callable[..., nn.Module]] = {
    "paper-cnn": lambda *_: create_network(),
    "mlp": partial(MLP, hidden=HIDDEN_WIDTHS, activation="relu"),
    "user-cnn": UserCNN,
    "resnet18-cifar": create_cifar_resnet18,
}


def main(name: str, device: str) -> None:
    workload = WORKLOADS[name]
    model = _MODEL_FACTORIES[name](workload.input_shape, CLASS_COUNT).to(device)
    inputs, targets = (torch.from_numpy(part).to(device) for part in workload.generate_batches())

    def run_round() -> int:
        global_weights = copy.deepcopy(model.state_dict())
        states = []
        for client_inputs, client_targets in zip(inputs, targets, strict=True):
            model.load_state_dict(global_weights)
            optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, MOMENTUM)
            for x, y in zip(client_inputs, client_targets, strict=True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimizer.step()
            states.append(copy.deepcopy(model.state_dict()))
        model.load_state_dict(
            {
                key: torch.stack([state[key].float() for state in states]).mean(0)
                for key in states[0]
            }
        )
        next(model.parameters()).sum().item()  # waits for a GPU
        return targets.numel()

    serve_rounds(run_round)


if __name__ == "__main__":
    main(*sys.argv[1:])
