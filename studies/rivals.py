"""Which method forgets least under the paper's drift, if each gets the same tuning?

The tuning uses an MLP. The methods with a buffer then take their settings to the paper's CNN.
Cost on 2 cores without bfloat16: about an hour for the MLP, and 30 minutes per seed for the CNN.
"""

from typing import Any

from seasonfl import run_script
from studies import COMPARISON, create_seasonal_experiment

# A search starts in the middle of each list. For the first two, that is the preset's value.
LEARNING_RATES = [0.002, 0.006, 0.015, 0.03, 0.06, 0.12, 0.3]
MOMENTA = [0.0, 0.3, 0.6, 0.8, 0.9]
REPLAY_RATIOS = [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0]
PRUNE_FRACTIONS = [1e-5, 0.001, 0.01, 0.05, 0.25, 0.5, 0.75, 0.9, 0.97, 0.99, 0.999]
BUFFER = {"buffer.policy": "balanced-reservoir"}


def make_sweep_arm(label: str, name: str, sweep: dict[str, list[float]]) -> dict[str, Any]:
    """Return an arm for the method `name` that sweeps the shared grid and `sweep`."""
    return {
        "label": label,
        "method.name": name,
        "training.clip": 2.0,
        "server.optimizer": "fedavgm",
        "sweep": {"training.lr": LEARNING_RATES, "server.momentum": MOMENTA} | sweep,
    }


ARMS = {
    "fedavg": make_sweep_arm(
        "FedAvg", "fedavg", {"training.lr": [0.0001, 0.0005, *LEARNING_RATES, 0.6, 1.0]}
    ),
    "fedprox": make_sweep_arm("FedProx", "fedprox", {"method.mu": [0.01, 0.1, 0.3, 1, 3, 10, 30]}),
    "packnet": make_sweep_arm("PackNet", "packnet", {"method.prune": PRUNE_FRACTIONS}),
    "ewc": make_sweep_arm(
        "Online EWC", "ewc", {"method.strength": [30, 120, 500, 2e3, 8e3, 32e3, 128e3]}
    ),
    "lwf": make_sweep_arm("LwF", "lwf", {"method.alpha": [2, 4, 8, 16, 32, 64, 256]}),
    "analytic": make_sweep_arm(
        "Analytic head", "analytic", {"method.ridge": [1e-3, 0.01, 0.1, 1, 10, 100, 1e3]}
    ),
    "replay": BUFFER | make_sweep_arm("Replay", "replay", {"buffer.ratio": REPLAY_RATIOS}),
    "der++": BUFFER
    | make_sweep_arm(
        "DER++",
        "der++",
        {
            "training.lr": LEARNING_RATES[1:-1],
            "method.alpha": [0.0008, 0.004, 0.02, 0.1, 0.5],
            "method.beta": [0.125, 0.5, 1, 2, 4, 8, 32],
        },
    ),
    "er-ace": BUFFER
    | make_sweep_arm("ER-ACE", "er-ace", {"buffer.ratio": [0.125, *REPLAY_RATIOS[:-1]]}),
    "balanced-replay": BUFFER
    | make_sweep_arm(
        "Logit-adjusted replay",
        "balanced-replay",
        {"buffer.ratio": REPLAY_RATIOS[1:-1], "method.tau": [0.5, 1.0, 1.5, 2.0, 2.5]},
    ),
    "recommended": {"label": "Logit-adjusted replay, preset", "preset": "recommended"},
    "frozen": make_sweep_arm("Frozen after Init", "fedavg", {}) | {"control": "frozen"},
}

FURTHER_ARMS = {
    "scaffold": make_sweep_arm("SCAFFOLD", "scaffold", {}),
    "icarl": make_sweep_arm("iCaRL", "icarl", {"buffer.ratio": REPLAY_RATIOS}),
    "target": make_sweep_arm(
        "TARGET", "target", {"method.alpha": [3, 30, 100, 300, 1e3, 3e3, 3e4]}
    ),
    "recommended": ARMS["recommended"],
}
TUNING: dict[str, Any] = {"model": {"name": "mlp"}, "seeds": 3, "trials": 16}

# The settings that the search selected in the reference results.
WINNERS: dict[str, dict[str, float]] = {
    "replay": {"training.lr": 0.015, "server.momentum": 0.6, "buffer.ratio": 4.0},
    "der++": {"training.lr": 0.03, "server.momentum": 0.6, "method.alpha": 0.02, "method.beta": 8},
    "er-ace": {"training.lr": 0.03, "server.momentum": 0.6, "buffer.ratio": 4.0},
    "balanced-replay": {
        "training.lr": 0.03,
        "server.momentum": 0.6,
        "buffer.ratio": 4.0,
        "method.tau": 1.0,
    },
}


def make_tuned_arm(name: str) -> dict[str, Any]:
    """Return the arm `name` with its sweep replaced by the selected settings."""
    arm = {key: value for key, value in ARMS[name].items() if key != "sweep"}
    return arm | WINNERS[name] | {"label": f"{arm['label']}, tuned"}


EXPERIMENTS = [
    create_seasonal_experiment(
        __file__,
        title="Ten methods on an MLP with equal tuning budgets",
        question="Which method forgets least in the paper's seasons, if all get the same tuning?",
        arms=ARMS,
        **TUNING,
    ),
    create_seasonal_experiment(
        __file__,
        suffix="_cnn",
        title="Replay methods on the paper's CNN",
        question=(
            "Do the replay methods come close to the recommended preset on the paper's CNN, with "
            "the settings that were selected on an MLP?"
        ),
        seeds=3,
        arms={
            "fedavg": COMPARISON["fedavg"],
            "paper": COMPARISON["replay"] | {"label": "FedAvg + replay"},
            **{name: make_tuned_arm(name) for name in WINNERS},
            "recommended": ARMS["recommended"],
        },
    ),
    create_seasonal_experiment(
        __file__,
        suffix="_further",
        title="SCAFFOLD, iCaRL and TARGET on an MLP with equal tuning budgets",
        question="Do three further published methods come close to the recommended preset?",
        arms=FURTHER_ARMS,
        **TUNING,
    ),
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
