"""Can the federation detect drift without knowing the schedule, and adapt to it?

Cost: about 4 minutes a seed on 2 cores.
"""

from typing import Any

from seasonfl import run_script
from studies import create_seasonal_experiment

# New rows in every round, so that every round is a test and can raise a false alarm.
MLP_REPLAY: dict[str, Any] = {"model.name": "mlp", "method.name": "replay", "drift.fresh": True}
RULES: dict[str, tuple[str, dict[str, Any]]] = {
    "tests": ("two-sample tests", {"enabled": True}),
    "drop4": ("accuracy drop 0.04", {"enabled": True, "rule": "accuracy-drop", "drop": 0.04}),
    "drop10": ("accuracy drop 0.1", {"enabled": True, "rule": "accuracy-drop", "drop": 0.1}),
}


def make_two_phases(**change: Any) -> dict[str, Any]:
    """Return settings for two equal phases, with `change` applied to the second."""
    before = {"name": "Before", "rounds": 10, "samples": 30_000}
    return {"phases": [before, {"name": "After", "rounds": 10, **change}]}


SWAP = make_two_phases(swap=[["Coat", "Sneaker"], ["Dress", "Bag"]])
DRIFTS: dict[str, tuple[str, dict[str, Any]]] = {
    "abrupt": ("Abrupt", {}),
    "gradual": ("Gradual", {"drift.transition": 3}),
    "staggered": ("Staggered", {"drift.stagger": 2}),
    "swap": ("Label swap", SWAP),
    "input": ("Covariate shift", make_two_phases(rotation=20)),
    "none": ("No drift", make_two_phases()),
}

EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="Drift detection",
        question="What are the detection delay and the false alarm count for each type of drift?",
        **MLP_REPLAY,
        arms={
            f"{kind}-{name}": drift | {"label": f"{title}: {label}", "detection": rule}
            for kind, (title, drift) in DRIFTS.items()
            for name, (label, rule) in RULES.items()
        },
    ),
    create_seasonal_experiment(
        __file__,
        suffix="_quiet",
        title="False alarms",
        question="How many false alarms are raised without drift, while the model converges?",
        seeds=5,
        **MLP_REPLAY,
        phases=[{"name": "No drift", "rounds": 100}],
        arms={name: {"label": label, "detection": rule} for name, (label, rule) in RULES.items()},
    ),
    create_seasonal_experiment(
        __file__,
        suffix="_swap",
        title="Adapting to a label swap",
        question="After concept drift, does evicting stale samples restore the accuracy of replay?",
        **MLP_REPLAY | SWAP,
        arms={
            "replay": {"label": "Replay without detection"},
            "detected": {"label": "Replay with detection", "detection.enabled": True},
            "oracle": {
                "label": "Oracle detection",
                "detection": {"enabled": True, "rule": "oracle"},
            },
        },
    ),
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
