"""Which settings suit logit-adjusted replay with the paper's steps and plain FedAvg?

Cost: about 7 minutes on 2 cores.
"""

from seasonfl import run_script
from studies import create_seasonal_experiment

EXPERIMENT = create_seasonal_experiment(
    __file__,
    title="Tuning logit adjustment",
    question=__doc__.splitlines()[0],
    data={"evaluate_on": "validation"},
    method={"name": "balanced-replay"},
    arms={
        "tau": {"sweep": {"method.tau": [0.8, 1.0, 1.2]}},
        "policy": {"sweep": {"buffer.policy": ["fill-up", "balanced-reservoir", "herding"]}},
        "rate": {"sweep": {"training.lr": [0.01, 0.015]}},
    },
)

if __name__ == "__main__":
    run_script(EXPERIMENT)
