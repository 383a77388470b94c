"""The layout and precision of a user's image model change only rounding."""

import pytest
import torch
from support.backends import copy_job, run_eagerly
from support.jobs import plan_job, run_job
from torch import nn

from seasonfl import Method
from seasonfl.models import ModelSpec, resolve_model_spec
from seasonfl.runner.planning.components import resolve_model_precision
from seasonfl.training.backends.channels_last import enable_channels_last
from seasonfl.training.selection import select_trainer
from seasonfl.utils.hardware import Hardware


class WideNet(nn.Module):
    filters = 40

    def __init__(self, shape, classes):
        super().__init__()
        self.first = nn.Conv2d(1, self.filters, 3, padding=1)
        self.second = nn.Conv2d(self.filters, self.filters, 3, padding=1)
        self.head = nn.LazyLinear(classes)

    def forward(self, x):
        return self.head(
            self.flatten_activations(nn.functional.max_pool2d(self.second(self.first(x).relu()), 2))
        )

    def flatten_activations(self, x):
        return x.flatten(1)


class NarrowNet(WideNet):
    filters = 6


class ViewNet(WideNet):
    def flatten_activations(self, x):
        return x.view(len(x), -1)


class ActivationHookMethod(Method):
    def loss(self, model, batch, prepared):
        activations = []
        with model.second.register_forward_hook(lambda _, __, output: activations.append(output)):
            loss = super().loss(model, batch, prepared)
        return loss + activations[0].view(len(batch.x), -1).square().mean()


@pytest.mark.parametrize(("model", "precision"), [(WideNet, "bf16"), (NarrowNet, "fp32")])
def test_bfloat16_is_the_default_only_for_wide_layers(model, precision):
    settings = plan_job({"model.name": model}).spec.settings
    model_spec = resolve_model_spec(settings.model, (1, 28, 28), 10)
    assert (
        resolve_model_precision("auto", Hardware("cpu", "", True), settings, model_spec)
        == precision
    )


class DropoutNet(WideNet):
    def flatten_activations(self, x):
        return nn.functional.dropout(x, 0.5, self.training).flatten(1)


class StoredActivationNet(WideNet):
    def flatten_activations(self, x):
        self.activations = x
        return x.flatten(1)


class InPlaceInputNet(WideNet):
    def __init__(self, shape, classes):
        super().__init__(shape, classes)
        self.first = nn.Conv2d(shape[0], self.filters, 3, padding=1)

    def forward(self, x):
        return super().forward(x.sub_(0.5))


@pytest.mark.parametrize("model", [WideNet, NarrowNet, ViewNet, DropoutNet, StoredActivationNet])
def test_only_large_layout_invariant_models_get_channels_last(model):
    trainer = select_trainer(copy_job(plan_job({"model.name": model}), precision="bf16").spec)
    assert bool(trainer.replica.model._forward_pre_hooks) == (model is WideNet)


def test_model_that_modifies_its_input_keeps_the_default_layout():
    model_spec = ModelSpec(InPlaceInputNet, (3, 8, 8), 4, code_digest="user")
    model = model_spec.build_model()
    enable_channels_last(model, model_spec)
    x = torch.zeros(2, 3, 8, 8)
    model(x)
    assert (x == -0.5).all()


@pytest.mark.parametrize("method", ["fedavg", ActivationHookMethod])
def test_channels_last_matches_default_layout_up_to_rounding(method):
    settings = {"method.name": method, "phases": [{"name": "Only", "rounds": 1, "samples": 200}]}
    job = plan_job(settings | {"model.name": WideNet})
    torch.testing.assert_close(run_job(job).weights, run_eagerly(job).weights, rtol=0, atol=1e-4)
