"""Resolution of an experiment and its overrides into validated arms."""

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from seasonfl.settings.experiment import Experiment
from seasonfl.settings.fields import Count, NonNegativeInt, Section
from seasonfl.settings.layers import (
    FlatSettings,
    flatten,
    get_exclusive_keys,
    merge_layers,
    resolve_paths,
    unflatten,
)
from seasonfl.settings.presets import BALANCED_ONLY_KEYS
from seasonfl.settings.schema import Settings
from seasonfl.settings.validation import validate_model
from seasonfl.utils.errors import InputError, create_unknown_name_error, prefix_input_errors

MAX_TRIALS = 1000
HasTimePredicate = Callable[[Settings], bool]


class ExperimentOptions(Section):
    """The experiment-level keys, which are not part of an arm's `Settings`."""

    title: str
    seeds: Annotated[int, Field(ge=1, le=1000)]
    seed: NonNegativeInt
    trials: Count | None
    baselines: list[str] | None


@dataclass(frozen=True)
class Arm:
    name: str
    label: str
    seeds: list[int]
    candidates: list[tuple[FlatSettings, Settings]]
    """The swept values and settings of each combination. Without a sweep there is one entry."""
    grid: tuple[int, ...]
    """The number of values of each swept key. The last key varies fastest in `candidates`."""
    trials: int | None
    """The number of candidates to evaluate, or None for all."""
    sets_buffer: bool
    """Whether the arm sets buffer keys itself, rather than inheriting the shared ones."""
    explicit_keys: dict[str, str]
    """Each key that the user set or swept, with the prefix `arms.NAME.` if it is not shared."""


def resolve_experiment_options(
    experiment: Experiment, overrides: FlatSettings
) -> ExperimentOptions:
    """Validate the experiment-level keys of `experiment`, with `overrides` applied."""
    keys = ExperimentOptions.model_fields
    return validate_model(
        ExperimentOptions, {key: overrides.get(key, getattr(experiment, key)) for key in keys}
    )


def check_arm_names(experiments: list[Experiment], overrides: FlatSettings) -> None:
    """Raise InputError if a key in `overrides` names an arm that no experiment has."""
    names = [str(name) for experiment in experiments for name in _get_arm_layers(experiment)]
    for key in overrides:
        if key.startswith("arms.") and not any(key.startswith(f"arms.{name}.") for name in names):
            raise create_unknown_name_error("arm", key.split(".")[1], names)


def resolve_arms(
    experiment: Experiment, overrides: FlatSettings, has_time: HasTimePredicate = lambda _: False
) -> list[Arm]:
    """Resolve `experiment` and `overrides` into arms.

    `has_time` is called only for an arm whose preset differs on time-stamped data.
    """
    shared = resolve_paths(flatten(experiment.settings), experiment.directory)
    arm_layers = _get_arm_layers(experiment)
    global_overrides = {
        key: value
        for key, value in resolve_paths(overrides, Path()).items()
        if not key.startswith("arms.") and key not in ExperimentOptions.model_fields
    }
    _check_overrides_unambiguous(
        global_overrides, {name: merge_layers(shared, layer) for name, layer in arm_layers.items()}
    )
    arms = []
    for name, layer in arm_layers.items():
        arm_overrides = resolve_paths(_select_by_prefix(f"arms.{name}.", overrides), Path())
        with prefix_input_errors(f"arm {name}"):
            arm_values = layer | overrides | arm_overrides
            seeds_override = {key: value for key, value in arm_values.items() if key == "seeds"}
            options = resolve_experiment_options(experiment, overrides | seeds_override)
            seeds = list(range(options.seed, options.seed + options.seeds))
            label = str((layer | arm_overrides).get("label", name))
            layers = (shared, layer, global_overrides | arm_overrides)
            sweep = _collect_sweep(layers)
            candidates = _expand_candidates(sweep, *layers, experiment.directory, has_time)
        grid = tuple(len(values) for values in sweep.values())
        trials = options.trials if options.trials and options.trials < len(candidates) else None
        sets_buffer = any(key.startswith("buffer.") for key in (*layer, *arm_overrides, *sweep))
        user_layers = (shared, layer, global_overrides, arm_overrides)
        explicit_keys = {
            key.removeprefix("sweep."): prefix + key
            for prefix, keys in zip(("", f"arms.{name}.") * 2, user_layers, strict=True)
            for key in keys
        }
        arms.append(Arm(name, label, seeds, candidates, grid, trials, sets_buffer, explicit_keys))
    # `trials` stays valid when an override fixes every swept key.
    has_sweep = any(arm.grid for arm in arms) or any(
        _collect_sweep((shared, layer)) for layer in arm_layers.values()
    )
    if resolve_experiment_options(experiment, overrides).trials and not has_sweep:
        raise InputError("trials limits a sweep, and there is none; to repeat runs, set seeds")
    return arms


def _get_arm_layers(experiment: Experiment) -> dict[str, FlatSettings]:
    arms = experiment.arms
    if not isinstance(arms, Mapping) or not all(isinstance(a, Mapping) for a in arms.values()):
        raise InputError("arms must be named tables of settings, as in [arms.replay]")
    return {
        str(name): resolve_paths(flatten(arm), experiment.directory) for name, arm in arms.items()
    }


def _collect_sweep(layers: tuple[FlatSettings, ...]) -> FlatSettings:
    sweep: FlatSettings = {}
    for layer in layers:  # a fixed value cancels a sweep from an earlier layer
        sweep = {
            key: values
            for key, values in sweep.items()
            if layer.keys().isdisjoint(get_exclusive_keys(key))
        }
        sweep |= _select_by_prefix("sweep.", layer)
    for key, values in sweep.items():
        if not isinstance(values, list) or not values:
            raise InputError(f"sweep.{key} must be a list of values; got {values!r}")
        if key.startswith("data."):
            raise InputError(f"sweep.{key}: trials must be scored on the same data")
    if math.prod(map(len, sweep.values())) > MAX_TRIALS:
        raise InputError(f"a sweep may have at most {MAX_TRIALS} combinations")
    return sweep


def _expand_candidates(
    sweep: FlatSettings,
    shared: FlatSettings,
    arm_layer: FlatSettings,
    overrides: FlatSettings,
    directory: Path,
    has_time: HasTimePredicate,
) -> list[tuple[FlatSettings, Settings]]:
    candidates = []
    for values in itertools.product(*sweep.values()):
        swept = dict(zip(sweep, values, strict=True))
        layers = (shared, arm_layer, resolve_paths(swept, directory), overrides)
        protects_rows = _validate_settings(merge_layers(*layers)).privacy.protects_rows
        without_time = merge_layers(*layers, has_time=False, protects_rows=protects_rows)
        with_time = merge_layers(*layers, has_time=True, protects_rows=protects_rows)
        settings = _validate_settings(without_time)
        tunes_balanced = any(not BALANCED_ONLY_KEYS.isdisjoint(layer) for layer in layers)
        if with_time != without_time and not tunes_balanced and has_time(settings):
            settings = _validate_settings(with_time)
        candidates.append((swept, settings))
    return candidates


def _validate_settings(merged: FlatSettings) -> Settings:
    values = {
        key: value
        for key, value in merged.items()
        if key not in ("label", "seeds") and not key.startswith("sweep.")
    }
    return validate_model(Settings, unflatten(values))


def _select_by_prefix(prefix: str, layer: FlatSettings) -> FlatSettings:
    """Return the entries of `layer` whose keys start with `prefix`, without that prefix."""
    return {
        key.removeprefix(prefix): value for key, value in layer.items() if key.startswith(prefix)
    }


def _check_overrides_unambiguous(overrides: FlatSettings, arms: dict[str, FlatSettings]) -> None:
    """Raise InputError if `overrides` sets a key in which the `arms` differ."""
    defaults = flatten(Settings().model_dump())
    for key in merge_layers(overrides):
        for exclusive_key in get_exclusive_keys(key):
            values = [
                layer.get(exclusive_key, defaults.get(exclusive_key)) for layer in arms.values()
            ]
            if any(value != values[0] for value in values):
                example = f"--set arms.{list(arms)[-1]}.{key}=..."
                raise InputError(f"the arms differ in {exclusive_key}; name one, as in {example}")
