"""Formatting of settings as English phrases."""

from collections.abc import Hashable
from typing import Any

from seasonfl.report.text.formatting import format_list

# Phrases for specific values. They take precedence over the templates below.
_VALUE_PHRASES: dict[str, dict[Any, str]] = {
    "control": {
        "centralized": "centralized training",
        "matched": "the same samples without drift",
        "frozen": "no training after the first phase",
        "local": "local training (no federation)",
        "repeat": "repeated current samples instead of a buffer",
    },
    "data.source": {
        "fashion-mnist": "Fashion-MNIST",
        "tensors": "a set of arrays",
        "mnist": "MNIST",
        "cifar10": "CIFAR-10",
        "cifar100": "CIFAR-100",
    },
    "data.header": {False: "no header row"},
    "data.test_share": {0: "no held-out samples"},
    "data.period": {"value": "one period per time value"},
    "federation.sampling": {"poisson": "Poisson client sampling"},
    "federation.partition": {"dirichlet": "Dirichlet partition", "labels": "partition by label"},
    "drift.fresh": {True: "new samples in every round"},
    "drift.first_phase_only": {True: "the first phase's samples only"},
    "model.name": {
        "paper-cnn": "the paper's CNN",
        "mlp": "MLP",
        "linear": "linear model",
        "boosted-trees": "gradient-boosted trees (no local SGD)",
        "ensemble": "its own models (no local SGD)",
        "ridge": "ridge regression (no local SGD)",
    },
    "model.whiten": {True: "whitened features"},
    "training.optimizer": {"sgd": "SGD", "adam": "Adam"},
    "training.epochs": {1: "1 local epoch"},
    "training.clip": {None: "no gradient clipping"},
    "training.augment": {True: "random crops and flips"},
    "server.optimizer": {
        "fedavg": "FedAvg aggregation",
        "fedavgm": "FedAvgM",
        "fedadam": "FedAdam",
        "falling": "linearly decaying server learning rate",
    },
    "server.weighting": {"samples": "clients weighted by sample count"},
    "detection.enabled": {True: "drift detection"},
    "detection.boundaries": {True: "phase boundaries from the alarms"},
    "privacy.unit": {"row": "example-level DP", "client": "client-level DP"},
    "privacy.seeded": {True: "seeded noise"},
}
_TEMPLATES = {
    "rounds": "{} rounds",
    "samples": "{} samples",
    "fraction": "{:%} of the samples",
    "swap": "labels {} swapped",
    "rotation": "rotation by {}°",
    "data.source": "{}",
    "data.test": "test set {}",
    "data.test_share": "{:%} held out",
    "data.max_test": "at most {} test samples",
    "data.max_side": "images of at most {} pixels per side",
    "data.label": "target column “{}”",
    "data.time": "timestamps from “{}”",
    "data.period": "period length: {}",
    "data.rounds_per_period": "{} rounds per period",
    "data.horizon": "forecast horizon {}",
    "data.calendar": "calendar features: {}",
    "data.client": "one client per “{}”",
    "data.series": "one series per “{}”",
    "data.text": "text from “{}”",
    "data.concept": "true concepts from “{}”",
    "data.ignore": "excluded columns: “{}”",
    "federation.clients": "{} clients",
    "federation.participation": "{:%} of the clients sampled per round",
    "federation.dropout": "{:%} client dropout",
    "federation.staleness": "updates up to {} rounds stale",
    "federation.alpha": "α = {}",
    "federation.labels_per_client": "{} classes per client",
    "federation.max_samples": "at most {} samples per client and phase",
    "drift.transition": "gradual drift over {} rounds",
    "drift.stagger": "drift staggered by up to {} rounds",
    "drift.cycles": "{} cycles of the phases",
    "drift.tasks": "{} tasks",
    "drift.rounds_per_task": "{} rounds per task",
    "model.name": "model {}",
    "model.hidden": "hidden sizes {}",
    "model.activation": "{} activations",
    "model.features": "frozen {} features",
    "model.filters": "{} filters",
    "training.epochs": "{} local epochs",
    "training.lr": "learning rate {}",
    "training.momentum": "SGD momentum {}",
    "training.clip": "gradient clipping at {}",
    "training.schedule": "{} learning-rate schedule",
    "method.name": "{} method",
    "method.tau": "τ = {}",
    "method.mu": "μ = {}",
    "buffer.policy": "{} buffer",
    "buffer.per_class": "{} stored per class",
    "buffer.total": "{} stored per client",
    "buffer.share": "{:%} of the samples stored",
    "buffer.ratio": "replay ratio {}",
    "server.aggregation": "{} aggregation",
    "server.lr": "server learning rate {}",
    "detection.rule": "{} detection rule",
    "detection.drop": "accuracy-drop threshold {}",
    "privacy.epsilon": "ε = {}",
    "privacy.delta": "δ = {}",
    "privacy.clip": "DP clipping norm {}",
    "privacy.sample_rate": "Poisson sampling rate {}",
}
_SECTION_ORDER = {"control": -3, "method": -2, "buffer": -1, "server": 1, "privacy": 2}
_PREFIXED_SECTIONS = ("buffer", "server", "detection")


def format_settings(settings: dict[str, Any]) -> str:
    """Format `settings`, which has dotted keys, as phrases separated by semicolons."""
    keys = sorted(settings, key=lambda key: _SECTION_ORDER.get(key.partition(".")[0], 0))
    return "; ".join(format_setting(key, settings[key]) for key in keys)


def format_setting(key: str, value: Any) -> str:
    section, _, name = key.rpartition(".")
    if section.startswith("phases."):
        return f"in {section.removeprefix('phases.')}, {format_setting(name, value)}"
    if key == "groups":
        return "; ".join(map(_format_group, value))
    if isinstance(value, Hashable) and value in _VALUE_PHRASES.get(key, {}):
        return _VALUE_PHRASES[key][value]
    name = name.replace("_", " ")
    name = f"{section} {name}" if section in _PREFIXED_SECTIONS else name
    if key == "model.hidden" and not value:
        return "no hidden layer"
    if isinstance(value, list) and "“{}”" in _TEMPLATES.get(key, ""):
        return _TEMPLATES[key].replace("“{}”", format_list([f"“{name}”" for name in value]))
    if value is None or value is False or value == []:
        return f"no {name}"
    if value is True:
        return name
    if key not in _TEMPLATES:
        return f"{name} {_format_value(value)}"
    if "{:%}" in _TEMPLATES[key] and isinstance(value, int | float):
        value = f"{100 * value:.3g}%"
    return _TEMPLATES[key].replace("{:%}", "{}").format(_format_value(value))


def _format_group(group: dict[str, Any]) -> str:
    settings = {
        key: value for key, value in group.items() if key != "clients" and value is not None
    }
    return f"for clients {_format_value(group.get('clients'))}, {format_settings(settings)}"


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return format_list([f"{_format_value(item)} for {key}" for key, item in value.items()])
    if isinstance(value, list):
        is_nested = value and isinstance(value[0], list)
        return (
            ", and ".join(map(_format_value, value))
            if is_nested
            else format_list([*map(_format_value, value)])
        )
    if isinstance(value, int | float):
        return f"{value:,.10g}"
    return str(value)
