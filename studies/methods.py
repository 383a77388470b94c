"""How much forgetting do the paper's replay and logit-adjusted replay prevent?

Cost: about 7 minutes a seed on 2 cores with bfloat16, and twice that without.
"""

from seasonfl import run_script
from studies import COMPARISON, create_seasonal_experiment

EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="Federated logit-adjusted replay",
        question=(
            "How much forgetting do the paper's replay and logit-adjusted replay (the recommended "
            "preset) prevent? The no-drift control has the preset's samples and steps."
        ),
        seeds=5,
        arms=COMPARISON | {"replay": COMPARISON["replay"] | {"label": "FedAvg + replay"}},
    )
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
