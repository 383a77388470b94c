"""Follow-up experiments. Run one with `python -m studies.NAME`, or all with `main.py --all`."""

import pkgutil
from importlib import import_module
from typing import Any

from Seasonal_Splitter import SPLIT
from seasonfl import Experiment
from seasonfl.settings.layers import flatten

PHASES: list[dict[str, Any]] = SPLIT["phases"]
_SPLIT = flatten({key: value for key, value in SPLIT.items() if key != "shards"})


def create_seasonal_experiment(file: str, **keys: Any) -> Experiment:
    """Create an experiment with the data, clients and seasons of SPLIT, overridden by `keys`."""
    arms = keys.pop("arms")
    return Experiment(file, arms=arms, **_SPLIT | flatten(keys))


METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "fedavg": ("FedAvg", {"method.name": "fedavg"}),
    "replay": ("Replay", {"method.name": "replay"}),
    "recommended": ("Logit-adjusted replay", {"preset": "recommended"}),
}
"""The three methods that most studies compare, as (label, settings) by name."""

COMPARISON = {name: method | {"label": label} for name, (label, method) in METHODS.items()} | {
    "matched": {
        "label": "No-drift control",
        "preset": "recommended",
        "control": "matched",
    }
}
"""The arms for `METHODS`, plus the no-drift control as an upper bound."""


def all_studies() -> list[Experiment]:
    """Return the experiments of all study modules."""
    names = [file.name for file in pkgutil.iter_modules(__path__) if not file.ispkg]
    modules = [import_module(f"{__name__}.{name}") for name in names]
    return [experiment for module in modules for experiment in getattr(module, "EXPERIMENTS", [])]
