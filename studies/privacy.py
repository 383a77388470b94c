"""How much accuracy does client-level differential privacy cost under drift?

Cost: about 14 minutes on 2 cores for the first seed, with its tuning, and 4 for each further one.
"""

from typing import Any

from seasonfl import run_script
from studies import METHODS, PHASES, create_seasonal_experiment

QUESTION = "How much accuracy does client-level differential privacy cost under drift?"
# Each sampled client sends one gradient of fixed norm, and the server adds momentum.
ONE_GRADIENT: dict[str, Any] = {
    "training": {"batch_size": 256, "lr": 10.0, "momentum": 0.0, "clip": 0.1},
    "server": {"optimizer": "fedavgm", "momentum": 0.8},
    "sweep": {"server.lr": [0.2, 0.4, 0.8]},
}

EXPERIMENTS = [
    # Thousands of clients and a small network, for a usable signal-to-noise ratio.
    create_seasonal_experiment(
        __file__,
        title="Client-level differential privacy",
        question=f"{QUESTION} A client has about 20 samples, and its buffer stores them all.",
        federation={"clients": 3000, "participation": 0.1, "sampling": "poisson"},
        phases=[phase | {"rounds": 20} for phase in PHASES],
        model={"name": "mlp", "hidden": [32], "activation": "tanh"},
        privacy={"delta": 1e-5, "clip": 1.0, "seeded": True},
        arms={
            f"{name}-{epsilon or 'none'}": method
            | ONE_GRADIENT
            | {
                "label": f"{label}, ε = {epsilon}" if epsilon else f"{label}, no privacy",
                "privacy.epsilon": epsilon,
            }
            for name, (label, method) in METHODS.items()
            for epsilon in (1, 2, 4, 8, None)
        },
    ),
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
