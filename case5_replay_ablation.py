"""How much memory does replay need?

The network is in seasonfl/models/networks.py and the round loop in seasonfl/federation/loop.py.
The FedAvg average is in seasonfl/federation/algorithms/gradient.py, and the backward pass in
seasonfl/training/step.py.
"""

from Seasonal_Splitter import SPLIT
from seasonfl import Experiment, run_script

SIZES = [0, 10, 25, 50, 100]

EXPERIMENT = Experiment(
    __file__,
    title="Buffer size ablation",
    question=__doc__.splitlines()[0],
    **SPLIT,
    training={"optimizer": "sgd", "lr": 0.01, "momentum": 0.9, "batch_size": 32, "epochs": 1},
    method={"name": "replay"},
    arms={
        f"replay-{size}": {
            "label": f"Replay, {size} per class" if size else "FedAvg (no buffer)",
            "buffer.per_class": size,
        }
        for size in SIZES
    },
)

if __name__ == "__main__":
    run_script(EXPERIMENT)
