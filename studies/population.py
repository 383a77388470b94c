"""How does forgetting change from 10 to 1,000 clients, and when few are sampled?

Cost: about 3 minutes a seed on 2 cores.
"""

from typing import Any

from seasonfl import run_script
from studies import METHODS, PHASES, create_seasonal_experiment

# The 60,000 images are divided among many clients, so a small network trains for more rounds.
SHARED_SETTINGS: dict[str, Any] = {
    "phases": [phase | {"rounds": 20} for phase in PHASES],
    "model": {"name": "mlp"},
    "buffer": {"share": 0.1},
}

EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="From 10 to 1,000 clients",
        question="Does replay still help when each client has only a few samples to store?",
        **SHARED_SETTINGS,
        federation={"participation": 0.2},
        arms={
            f"{name}-{client_count}": method
            | {"label": f"{label}, {client_count} clients", "federation.clients": client_count}
            for name, (label, method) in METHODS.items()
            for client_count in (10, 30, 100, 300, 1000)
        },
    ),
    create_seasonal_experiment(
        __file__,
        suffix="_participation",
        title="Partial participation",
        question="How does accuracy depend on the fraction of 100 clients sampled per round?",
        **SHARED_SETTINGS,
        federation={"clients": 100},
        arms={
            f"{name}-{percent}": method
            | {"label": f"{label}, {percent}% sampled", "federation.participation": percent / 100}
            for name, (label, method) in METHODS.items()
            for percent in (2, 5, 20, 100)
        },
    ),
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
