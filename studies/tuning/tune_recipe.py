"""Which components help logit-adjusted replay, and which settings suit the analytic head?

Cost: about 40 minutes on 2 cores.
"""

from seasonfl import run_script
from studies import create_seasonal_experiment

BASE_SETTINGS = {
    "method.name": "balanced-replay",
    "buffer": {"policy": "balanced-reservoir", "ratio": 3.0},
    "server": {"optimizer": "fedavgm", "momentum": 0.6},
    "training": {"lr": 0.03, "clip": 2.0},
}
ANALYTIC_HEAD = {"method.name": "analytic", "training": {"lr": 0.03, "clip": 2.0}}

EXPERIMENT = create_seasonal_experiment(
    __file__,
    title="Tuning the recommended preset",
    question=__doc__.splitlines()[0],
    data={"evaluate_on": "validation"},
    arms={
        "rates": BASE_SETTINGS
        | {"sweep": {"training.lr": [0.01, 0.03, 0.08], "server.momentum": [0.6, 0.8]}},
        "tau": BASE_SETTINGS
        | {"sweep": {"method.tau": [1.0, 1.5, 2.0], "training.lr": [0.015, 0.03]}},
        "ratio": BASE_SETTINGS
        | {"sweep": {"buffer.ratio": [1.0, 2.0, 3.0], "method.tau": [1.0, 1.5]}},
        "decay": BASE_SETTINGS | {"sweep": {"training.weight_decay": [0.0, 0.001, 0.003]}},
        "policy": BASE_SETTINGS | {"sweep": {"buffer.policy": ["balanced-reservoir", "fill-up"]}},
        "fedadam": BASE_SETTINGS
        | {"server": {"optimizer": "fedadam"}, "sweep": {"server.lr": [0.01]}},
        "10-a-class": BASE_SETTINGS
        | {"buffer.per_class": 10, "sweep": {"buffer.ratio": [1.0, 3.0], "method.tau": [1.0, 1.5]}},
        "analytic": ANALYTIC_HEAD
        | {"sweep": {"method.ridge": [10.0, 100.0], "method.power": [0.5, 1.0]}},
    },
)

if __name__ == "__main__":
    run_script(EXPERIMENT)
