"""Construction of the components that an arm's settings select, and of a run's spec."""

from typing import NamedTuple

import torch
from torch import nn

from seasonfl import models
from seasonfl.data.drift.schedule import Schedule
from seasonfl.data.metrics import create_metric
from seasonfl.data.scaling import Scaling
from seasonfl.data.tasks import Task
from seasonfl.features.spec import ExtractorSpec
from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.single_updates import TRAIN_SEPARATELY
from seasonfl.methods import Method
from seasonfl.methods.aggregations import Aggregation
from seasonfl.methods.buffers import BufferPolicy
from seasonfl.methods.controls import Control, create_control
from seasonfl.methods.server_optimizers import Aggregator
from seasonfl.models import ModelSpec
from seasonfl.models.cost import should_use_bfloat16
from seasonfl.privacy import Population, Privacy, create_privacy
from seasonfl.settings.schema import Settings
from seasonfl.training.run_spec import Rescaling, RunSpec
from seasonfl.utils.errors import InputError
from seasonfl.utils.file_dependencies import record_named_files
from seasonfl.utils.hardware import Hardware, resolve_precision


class Components(NamedTuple):
    """The fields of a spec that are the same for every seed."""

    model: ModelSpec
    method: Method
    policy: BufferPolicy
    aggregator: Aggregator
    aggregation: Aggregation
    control: Control
    privacy: Privacy


def create_buffer_policy(settings: Settings) -> BufferPolicy:
    return BufferPolicy.from_name(settings.buffer.policy, **settings.buffer.model_extra or {})


def _create_server_plugins(settings: Settings) -> tuple[Aggregator, Aggregation]:
    """Create the server optimizer and the aggregation rule, whose settings share a section."""
    server = settings.server
    options = dict(server.model_extra or {})
    aggregation_class = Aggregation.resolve_name(server.aggregation)
    aggregation_options = {
        key: options.pop(key) for key in aggregation_class.list_setting_names() if key in options
    }
    record_named_files(aggregation_options.values())
    aggregator = Aggregator.from_name(server.optimizer, **options)
    if shared_keys := aggregation_options.keys() & aggregator.list_setting_names():
        raise InputError(
            f"server.{min(shared_keys)} is a setting of both server.optimizer and "
            "server.aggregation; rename it in one of them"
        )
    return aggregator, aggregation_class(**aggregation_options)


def create_components(
    settings: Settings, method: Method, task: Task, input_shape: tuple[int, ...]
) -> Components:
    return Components(
        models.resolve_model_spec(settings.model, input_shape, task.output_size),
        method,
        create_buffer_policy(settings),
        *_create_server_plugins(settings),
        create_control(settings.control),
        create_privacy(settings),
    )


def check_single_updates(settings: Settings, algorithm: FederatedAlgorithm) -> None:
    """Raise InputError if `settings` act on single updates and `algorithm` has none."""
    if settings.needs_single_updates and TRAIN_SEPARATELY not in algorithm.client_tasks:
        raise InputError(
            "server.aggregation and federation.staleness apply to weight updates, and method "
            f"{settings.method.name} sends none; set them only in the other arms"
        )


def build_and_validate_model(
    settings: Settings, algorithm: FederatedAlgorithm, components: Components, task: Task
) -> nn.Module:
    """Build the model, and raise InputError if `algorithm` or the buffer cannot use it.

    An algorithm without a network gets an empty module.
    """
    name = settings.method.model_dump(mode="json")["name"]
    if algorithm.traits.needs_classes and not task.has_classes:
        raise InputError(f"method {name} needs classes, but the task is {task.name}")
    if not algorithm.traits.has_network:
        if components.policy.needs_model:
            raise InputError(
                f"buffer.policy {settings.buffer.policy} needs a network's features, and method "
                f'{settings.method.name} has no network; use buffer.policy = "reservoir"'
            )
        return nn.Module()
    model = models.build_and_validate_model(components.model, settings.model)
    example = torch.zeros(2, *components.model.input_shape)
    algorithm.check_model(settings, model, example)
    if components.policy.needs_model:
        models.features_and_scores(model, example)
    return model


def build_run_spec(
    settings: Settings,
    seed: int,
    components: Components,
    *,
    task: Task,
    schedule: Schedule,
    population: Population,
    hardware: Hardware,
    precision: str,
    extractor: ExtractorSpec | None,
    scaling: Scaling | None = None,
    rescalings: tuple[Rescaling, ...] = (),
) -> RunSpec:
    """Build the spec of one run, for the simulator or for a Flower host.

    The requested `precision` is resolved, and privacy is calibrated to `schedule` and `population`.
    """
    return RunSpec(
        settings=settings,
        seed=seed,
        task=task,
        scaling=scaling or Scaling(),
        schedule=schedule,
        model=components.model,
        method=components.method,
        policy=components.policy,
        aggregator=components.aggregator,
        aggregation=components.aggregation,
        control=components.control,
        precision=resolve_model_precision(precision, hardware, settings, components.model),
        privacy=components.privacy.calibrate_noise(schedule, population),
        hardware=hardware,
        extractor=extractor,
        metric=create_metric(settings.metric or task.main_metric_name, task.name, task.output_size),
        rescalings=rescalings,
    )


def resolve_model_precision(
    requested: str, hardware: Hardware, settings: Settings, model: ModelSpec
) -> str:
    """Resolve the `requested` precision for `model` on `hardware`."""
    # bfloat16 does not speed up small dense layers, and would round tabular inputs.
    benefits_from_bfloat16 = len(model.input_shape) > 1 and settings.model.name != "mlp"
    if benefits_from_bfloat16 and model.code_digest and requested == "auto" and not hardware.is_gpu:
        benefits_from_bfloat16 = should_use_bfloat16(model)
    return resolve_precision(requested, hardware, benefits_from_bfloat16)
