"""How much accuracy does example-level differential privacy cost, with and without replay?

Cost: about 3 minutes of processor time a seed.
"""

from typing import Any

from seasonfl import run_script
from studies import create_seasonal_experiment

RECOMMENDED: dict[str, Any] = {"preset": "recommended"}
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "dp-sgd": ("Logit-adjusted replay", RECOMMENDED),
    "closed-form": ("Streaming ridge", {"preset": "closed-form"}),
}
# The learning rates are the best in studies/tuning/tune_rows.py.
METHODS_AT_EPSILON_3 = {
    "sparing": ("Logit-adjusted replay, ratio 0.25", RECOMMENDED | {"buffer.ratio": 0.25}),
    "no-buffer": (
        "Logit adjustment, no buffer",
        RECOMMENDED | {"buffer.per_class": 0, "training.lr": 0.03},
    ),
    "replay": ("Replay", {"method.name": "replay", "training.lr": 0.3}),
    "fedavg": ("FedAvg", {"method.name": "fedavg", "training.lr": 0.03}),
}

EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="Example-level differential privacy",
        question=(
            "How much accuracy does example-level differential privacy cost ten clients, and does "
            "replay help at equal ε? All methods but streaming ridge train with DP-SGD."
        ),
        model={"features": "random-patches", "filters": 32, "whiten": True},
        privacy={"unit": "row", "delta": 1e-5, "seeded": True},
        arms={
            f"{name}-{epsilon}": method
            | {"label": f"{label}, ε = {epsilon}", "privacy.epsilon": epsilon}
            for methods, epsilons in ((METHODS, (1, 3, 8)), (METHODS_AT_EPSILON_3, (3,)))
            for name, (label, method) in methods.items()
            for epsilon in epsilons
        }
        | {
            # The noise for ε = 3 without a buffer, so this arm's ε shows the cost of replay.
            "same-noise": RECOMMENDED
            | {"label": "Logit-adjusted replay, FedAvg's noise", "privacy.noise_multiplier": 1.7},
            "closed-form-none": {"label": "Streaming ridge, no privacy", "preset": "closed-form"},
        },
    )
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
