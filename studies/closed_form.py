"""How much does a ridge regression on frozen features forget under seasonal drift?

Cost: about three minutes a seed on 2 cores.
"""

from typing import Any

from seasonfl import run_script
from studies import create_seasonal_experiment

SMALL_EXTRACTOR: dict[str, Any] = {"model.features": "random-patches", "model.filters": 48}
SMALL_CLOSED_FORM = SMALL_EXTRACTOR | {"preset": "closed-form"}
LEARNING_RATES = [0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
LINEAR_PROBE = SMALL_EXTRACTOR | {"sweep.training.lr": LEARNING_RATES}

EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="Streaming federated ridge on frozen random features",
        question=(
            "How much does a ridge regression forget, if it is solved in closed form from "
            "sufficient statistics and stores no samples? The other methods train a linear layer "
            "on the same random convolutional features."
        ),
        seeds=5,
        arms={
            "fedavg": LINEAR_PROBE | {"method.name": "fedavg", "label": "FedAvg, 48 filters"},
            "recommended": LINEAR_PROBE
            | {"preset": "recommended", "label": "Logit-adjusted replay, 48 filters"},
            "small": SMALL_CLOSED_FORM | {"label": "Streaming ridge, 48 filters"},
            "small-matched": SMALL_CLOSED_FORM
            | {"label": "No-drift control, 48 filters", "control": "matched"},
            "closed-form": {"label": "Streaming ridge, 192 filters", "preset": "closed-form"},
        },
    )
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
