"""Defaults and validation of the settings that depend on the data or on the method."""

import numpy as np

from seasonfl.data.dataset import Dataset
from seasonfl.data.drift.phases import resolve_phases
from seasonfl.data.tasks import Task, get_task_class
from seasonfl.methods.traits import Traits
from seasonfl.models import is_pretrained
from seasonfl.privacy import Privacy
from seasonfl.settings.schema import (
    BOOSTED_TREES,
    RANDOM_PATCHES,
    BufferSettings,
    ModelSettings,
    Settings,
)
from seasonfl.utils.errors import InputError

_DEFAULT_BUFFER_PER_CLASS = 50
"""The buffer size in the paper."""
_UNLIMITED_ROWS = 10**9
_PRETRAINED_INPUT_SIZE = 224
_MAX_WHITENED_FILTERS = 128
_DEFAULT_PRIVATE_FILTERS = 32


def create_task(data: Dataset, privacy: Privacy) -> Task:
    """Create the task from the first period's training rows, or under DP from the test rows."""
    if not privacy.pools_rows:
        rows = data.test
        if not len(rows):
            raise InputError("a private arm has no prequential score; set data.test_share above 0")
    elif (period := data.train.training_period) is not None:
        rows = data.train.select_rows(np.flatnonzero(period == period.min()))
    else:
        rows = data.train
    return get_task_class(data.task).from_data(data, rows)


def resolve_image_size(settings: Settings, data: Dataset) -> Settings:
    """Default `data.max_side` to a pretrained model's input size, so that no detail is lost."""
    may_be_downscaled = not data.is_table and max(data.input_shape[1:]) == settings.data.max_side
    if may_be_downscaled and _uses_pretrained(settings.model):
        max_side = settings.model.input_size or _PRETRAINED_INPUT_SIZE
        return settings.apply_defaults("data", max_side=max_side)
    return settings


def _uses_pretrained(model: ModelSettings) -> bool:
    return is_pretrained(model.name) or model.features not in (None, RANDOM_PATCHES)


def resolve_data_settings(settings: Settings, data: Dataset, task: Task) -> Settings:
    """Resolve the phases and the defaults that depend on `data`, and validate `detection`."""
    settings = settings.model_copy(update={"phases": resolve_phases(settings, data, task)})
    if data.is_table:
        settings = settings.apply_defaults("model", name="mlp")
        settings = settings.apply_defaults("server", weighting="samples")
    if data.clients:
        if keys := settings.federation.model_fields_set & {"clients", "partition"}:
            raise InputError(f"the data names its clients, so remove federation.{min(keys)}")
        settings = settings.replace_values("federation", clients=len(data.clients))
    detection = settings.detection
    if detection.boundaries and not detection.enabled:
        raise InputError("detection.boundaries needs detection.enabled = true")
    if detection.rule == "oracle" and data.periods:
        raise InputError(
            'detection.rule = "oracle" needs a drift schedule, which time-stamped data lacks'
        )
    if detection.rule == "accuracy-drop" and not task.has_classes:
        raise InputError(
            f'detection.rule = "accuracy-drop" needs classes, but the task is {task.name}'
        )
    return settings


def _check_periods(settings: Settings, data: Dataset, traits: Traits) -> None:
    if traits.needs_periods and not data.periods:
        raise InputError(
            f"method {settings.method.name} needs time-stamped data; set data.time, "
            f'or use method.name = "{BOOSTED_TREES}"'
        )


def resolve_model_settings(settings: Settings, data: Dataset) -> Settings:
    """Apply the defaults that depend on `model.features`, and validate the model for `data`."""
    uses_patches = settings.model.features == RANDOM_PATCHES
    if uses_patches and settings.privacy.protects_rows:
        settings = settings.apply_defaults("model", filters=_DEFAULT_PRIVATE_FILTERS, whiten=True)
    model = settings.model
    _check_model_settings(model, data)
    _check_training_settings(settings, data)
    if (model.features or _uses_pretrained(model)) and not data.is_table:
        _check_images(data, allows_any_channel_count=uses_patches)
    if model.features and not data.is_table and "name" not in model.model_fields_set:
        return settings.apply_defaults("model", name="mlp", hidden=[])
    return settings


def _check_model_settings(model: ModelSettings, data: Dataset) -> None:
    uses_patches = model.features == RANDOM_PATCHES
    if model.features and data.is_table and (uses_patches or "text" not in data.roles.values()):
        raise InputError(
            "model.features applies to images, or as a sentence encoder to the columns in data.text"
        )
    if "filters" in model.model_fields_set and not uses_patches:
        raise InputError(f'model.filters needs model.features = "{RANDOM_PATCHES}"')
    if model.whiten and not uses_patches:
        raise InputError(f'model.whiten needs model.features = "{RANDOM_PATCHES}"')
    if model.whiten and model.filters > _MAX_WHITENED_FILTERS:
        raise InputError(
            f"model.whiten takes {_MAX_WHITENED_FILTERS} filters at most; "
            f"lower model.filters from {model.filters}"
        )
    if model.input_size and not _uses_pretrained(model):
        raise InputError(
            "model.input_size needs a pretrained network; to resize images, set data.image_size"
        )


def _check_training_settings(settings: Settings, data: Dataset) -> None:
    training = settings.training
    if training.augmentations and data.is_table:
        raise InputError("training.augment applies to images, but the data is a table")
    if training.augmentations and settings.model.features:
        raise InputError(
            "training.augment cannot change model.features, which are computed once; remove one"
        )
    if training.schedule == "cosine-per-phase" and settings.detection.boundaries:
        raise InputError(
            'training.schedule = "cosine-per-phase" uses the true phase boundaries, '
            "so it cannot be combined with detection.boundaries = true"
        )


def _check_images(data: Dataset, allows_any_channel_count: bool) -> None:
    channel_count = data.input_shape[0]
    if not allows_any_channel_count and channel_count not in (1, 3):
        raise InputError(
            f"a pretrained network needs images of 1 or 3 channels, not {channel_count}"
        )
    for x in (data.train.x, data.test.x):
        if x.is_floating_point() and not 0 <= x.min() <= x.max() <= 1:
            raise InputError(
                f"this model needs pixels from 0 to 1, but they range from {x.min():g} "
                f"to {x.max():g}; set data.pixel_range"
            )


def resolve_buffer_settings(
    settings: Settings, data: Dataset, traits: Traits, is_arm_buffer: bool
) -> Settings:
    """Enable or disable the buffer according to `traits`, and apply its default size.

    Unless `is_arm_buffer`, the buffer settings apply only to methods that require a buffer.
    """
    _check_periods(settings, data, traits)
    buffer = settings.buffer
    sizes = [size for size in (buffer.per_class, buffer.total, buffer.share) if size is not None]
    if traits.keeps_all_rows and not sizes:
        if data.clients:
            return settings.replace_values("buffer", share=1.0)
        # For unnamed clients a share refers to their mean size, which would limit the larger ones.
        return settings.replace_values("buffer", total=_UNLIMITED_ROWS)
    if traits.buffer == "required":
        return _apply_buffer_defaults(settings, has_size=bool(sizes))
    is_requested = any(sizes) if sizes else bool(buffer.model_fields_set)
    if not (is_arm_buffer and is_requested):
        return settings.model_copy(update={"buffer": BufferSettings(per_class=0)})
    if traits.buffer == "never":
        name = settings.method.name
        raise InputError(f'method {name} keeps no buffer; for one, use method.name = "replay"')
    return _apply_buffer_defaults(settings, has_size=bool(sizes))


def _apply_buffer_defaults(settings: Settings, has_size: bool) -> Settings:
    if settings.privacy.protects_rows:
        # With a fixed capacity one row could evict another, which breaks the sensitivity bound.
        settings = settings.apply_defaults("buffer", policy="reservoir")
        return settings if has_size else settings.replace_values("buffer", share=1.0)
    return (
        settings
        if has_size
        else settings.replace_values("buffer", per_class=_DEFAULT_BUFFER_PER_CLASS)
    )
