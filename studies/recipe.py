"""What does each component of the recommended preset add, and does it hold on other schedules?

Cost: about 22 minutes a seed on 2 cores.
"""

from itertools import accumulate, cycle
from operator import or_
from typing import Any

from seasonfl import run_script
from studies import COMPARISON, PHASES, create_seasonal_experiment

# A cumulative ablation: each step includes the earlier ones, and the last equals the preset.
ABLATION_STEPS: dict[str, dict[str, Any]] = {
    "replay": {"label": "FedAvg + replay", "method.name": "replay"},
    "logits": {"label": "+ logit adjustment", "method.name": "balanced-replay", "method.tau": 1.5},
    "reservoir": {"label": "+ balanced reservoir", "buffer.policy": "balanced-reservoir"},
    "rate": {
        "label": "+ learning rate 0.03 and clipping",
        "training.lr": 0.03,
        "training.clip": 2.0,
    },
    "momentum": {"label": "+ server momentum", "server.optimizer": "fedavgm"},
    "recommended": {"label": "+ replay ratio 2", "buffer.ratio": 2.0},
}
WITHOUT_LOGIT_ADJUSTMENT = {
    "label": "All but logit adjustment",
    "preset": "recommended",
    "method.name": "replay",
}
OTHER_SEASONS = [
    ["T-shirt", "Sneaker", "Bag"],
    ["Coat", "Dress", "Sandal"],
    ["Shirt", "Ankle boot", "Trouser"],
    ["Pullover", "Bag", "Dress", "Sandal"],
]
INIT, *SEASONS = PHASES

EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="Ablation of logit-adjusted replay",
        question="What does each component of the recommended preset add to the paper's replay?",
        arms=dict(zip(ABLATION_STEPS, accumulate(ABLATION_STEPS.values(), or_), strict=True))
        | {"plain": WITHOUT_LOGIT_ADJUSTMENT},
    ),
    create_seasonal_experiment(
        __file__,
        suffix="_other_seasons",
        title="Seasonal drift with other classes",
        question="Does the gain hold on seasons with other classes than it was tuned on?",
        phases=[
            INIT,
            *(
                season | {"classes": classes}
                for season, classes in zip(SEASONS, cycle(OTHER_SEASONS), strict=False)
            ),
        ],
        arms=COMPARISON,
    ),
    create_seasonal_experiment(
        __file__,
        suffix="_no_init",
        title="Seasonal drift without Init",
        question="Does the gain hold without the Init phase, when classes arrive incrementally?",
        phases=SEASONS,
        arms=COMPARISON,
    ),
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
