"""How accurate are methods that keep plain FedAvg on the server, or store fewer samples?

Cost: about 12 minutes a seed on 2 cores with bfloat16.
Logit-adjusted replay has the settings selected by studies/tuning/tune_balanced.py. Herding tied
with the paper's fill-up buffer there, which it therefore keeps.
"""

from typing import Any

from seasonfl import run_script
from studies import create_seasonal_experiment

SINGLE_SEED: dict[str, Any] = {"seeds": 1}
MATCHED: dict[str, Any] = {"control": "matched"}
ER_ACE: dict[str, Any] = {"method.name": "er-ace", "buffer.ratio": 1.0}
BALANCED: dict[str, Any] = {"method": {"name": "balanced-replay", "tau": 1.0}}
HIGHER_LEARNING_RATE = BALANCED | {"training.lr": 0.015}

EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="Client-side and low-memory methods",
        question=(
            "How accurate are methods that keep plain FedAvg on the server, or store fewer "
            "samples? A no-drift control has its method's samples, optimizer and steps."
        ),
        seeds=3,
        arms={
            "frozen": SINGLE_SEED | {"label": "Frozen after Init", "control": "frozen"},
            "er-ace": ER_ACE | {"label": "ER-ACE"},
            "er-ace-matched": ER_ACE | MATCHED | {"label": "ER-ACE, no drift"},
            "balanced-replay": BALANCED | {"label": "Logit adjustment"},
            "balanced-matched": BALANCED | MATCHED | {"label": "Logit adjustment, no drift"},
            "faster": HIGHER_LEARNING_RATE | {"label": "Logit adjustment, learning rate 0.015"},
            "faster-matched": HIGHER_LEARNING_RATE
            | MATCHED
            | {"label": "Logit adjustment, learning rate 0.015, no drift"},
            "analytic": {
                "label": "Analytic head",
                "method": {"name": "analytic", "ridge": 1.0},
                "training": {"lr": 0.03, "clip": 2.0},
            },
            "recommended-10": {
                "label": "Logit-adjusted replay, 10 per class",
                "preset": "recommended",
                "buffer": {"per_class": 10, "ratio": 3.0},
            },
            "centralized": SINGLE_SEED
            | {
                "label": "Centralized, all samples",
                "control": "centralized",
                "rounds": 10,
                "training": {"optimizer": "adam", "lr": 0.001, "batch_size": 64},
            },
        },
    )
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
