"""Which settings suit DP-SGD on whitened patches, at an example-level ε of 3?

Cost: about 5 minutes of processor time.
"""

from seasonfl import run_script
from studies import create_seasonal_experiment

RECOMMENDED = {"preset": "recommended"}
LEARNING_RATE_SWEEP = {"sweep": {"training.lr": [0.03, 0.1, 0.3]}}

EXPERIMENT = create_seasonal_experiment(
    __file__,
    title="Tuning DP-SGD",
    question=__doc__.splitlines()[0],
    data={"evaluate_on": "validation"},
    model={"features": "random-patches"},
    privacy={"unit": "row", "epsilon": 3, "seeded": True},
    arms={
        "rate": RECOMMENDED | LEARNING_RATE_SWEEP,
        "ratio": RECOMMENDED | {"sweep": {"buffer.ratio": [0.5, 2.0]}},
        "tau": RECOMMENDED | {"method.tau": 1.5},
        "batches": RECOMMENDED | {"sweep": {"privacy.sample_rate": [0.05, 0.2]}},
        "no-buffer": RECOMMENDED | LEARNING_RATE_SWEEP | {"buffer.per_class": 0},
        "replay": LEARNING_RATE_SWEEP | {"method.name": "replay"},
        "fedavg": {"sweep": {"training.lr": [0.01, 0.03, 0.1]}},
    },
)

if __name__ == "__main__":
    run_script(EXPERIMENT)
