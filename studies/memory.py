"""How does accuracy depend on the buffer's size and policy, and on the extra steps alone?

Cost: about 22 minutes a seed on 2 cores.
"""

from seasonfl import run_script
from studies import METHODS, create_seasonal_experiment

EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="Replay buffer size",
        question="How does accuracy depend on the size of each client's buffer?",
        arms={
            f"{name}-{size}": method
            | {"label": f"{label}, {size} per class", "buffer.per_class": size}
            for name, (label, method) in METHODS.items()
            for size in (2, 10, 25, 50, 100)
            if name != "fedavg"
        },
    ),
    create_seasonal_experiment(
        __file__,
        suffix="_policies",
        title="Buffer policies",
        question=(
            "Does it matter which 500 samples replay stores? The equal-steps control has no "
            "buffer, and takes as many steps by repeating the current season's samples."
        ),
        method={"name": "replay"},
        arms={
            "replay": {"label": "Fill-up (the paper's)"},
            "reservoir": {"label": "Reservoir", "buffer.policy": "reservoir"},
            "balanced": {"label": "Balanced reservoir", "buffer.policy": "balanced-reservoir"},
            "herding": {"label": "Herding", "buffer.policy": "herding"},
            "fedavg": {"label": "FedAvg", "method.name": "fedavg"},
            "repeat": {"label": "Equal-steps control", "control": "repeat"},
        },
    ),
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
