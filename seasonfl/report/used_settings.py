"""The settings that an arm used, without defaults and without those that its method ignores."""

from typing import Any

from seasonfl.results.experiment_result import ArmResult
from seasonfl.settings.layers import FlatSettings, flatten, unflatten
from seasonfl.settings.presets import ENSEMBLE
from seasonfl.settings.schema import BOOSTED_TREES, Phase, Settings

_DEFAULTS: FlatSettings = flatten(Settings().model_dump(mode="json")) | {"server.lr": 1.0}
_DEFAULTS |= {
    f"phases.{phase['name']}.{key}": value
    for phase in unflatten({})["phases"]
    for key, value in phase.items()
}
PHASE_DEFAULTS = Phase(name="-").model_dump()
EXPLICIT_KEYS = {
    *("data.source", "federation.clients", "model.name", "model.hidden", "server.optimizer"),
    *(f"training.{key}" for key in ("optimizer", "lr", "momentum", "batch_size", "epochs", "clip")),
}
"""The settings that the report states even at their default values."""


def get_swept_keys(arm: ArmResult) -> set[str]:
    return {key for trial in arm.sweep for key in trial.values}


def select_used_settings(arm: ArmResult) -> FlatSettings:
    settings = arm.config.to_flat_settings()
    method = arm.config.method.name
    model = arm.config.model.name
    ignored = ["data.evaluate_on", "data.task"]
    if method == "replay" and arm.config.buffer.per_class == 0:
        method = settings["method.name"] = "fedavg"
    if method == "fedavg" or arm.config.buffer.per_class == 0:
        ignored.append("buffer.")
    if method == "closed-form" or model in (ENSEMBLE, BOOSTED_TREES):
        settings["model.name"] = "ridge" if method == "closed-form" else model
        ignored += ["training.", "server.", "model.hidden"]
    elif model != "mlp" or not settings.get("model.hidden"):
        settings["model.name"] = "linear" if model == "mlp" else model
        ignored.append("model.hidden")
    if arm.config.training.optimizer != "sgd":
        ignored.append("training.momentum")
    if settings.get("privacy.unit") == "row":  # DP-SGD has Poisson batches and its own clipping
        ignored += ["training.batch_size", "training.clip"]
    explicit_keys = EXPLICIT_KEYS | get_swept_keys(arm)
    return {
        key: value
        for key, value in settings.items()
        if not key.startswith(tuple(ignored))
        and (key in explicit_keys or not is_default(key, value))
    }


def is_default(key: str, value: Any) -> bool:
    if key in _DEFAULTS or not key.startswith("phases."):
        return value == _DEFAULTS.get(key)
    return value == PHASE_DEFAULTS.get(key.rpartition(".")[2])
