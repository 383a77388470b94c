"""The network of pfl-research's CIFAR-10 benchmark, without dropout, as a user's own class."""

from torch import nn


class UserCNN(nn.Sequential):
    def __init__(self, input_shape: tuple[int, ...], num_classes: int) -> None:
        super().__init__(
            *(nn.Conv2d(input_shape[0], 32, 3), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(12544, 128), nn.ReLU(), nn.Linear(128, num_classes)),
        )
