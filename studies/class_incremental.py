"""The standard class-incremental benchmark: CIFAR-100 in ten tasks, on a small pretrained ViT.

It needs the `pretrained` extra. Cost on 2 cores without bfloat16: about 15 minutes for the
features, once, and 10 for the runs.
"""

from pathlib import Path
from typing import Any

from seasonfl import Experiment, run_script

LEARNING_RATE_SWEEP = {"sweep.training.lr": [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]}
# The standard budget of 2,000 stored rows, divided among the clients.
BUFFER = {"buffer.policy": "balanced-reservoir", "buffer.total": 200}
METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "fedavg": ("FedAvg", {"method.name": "fedavg"} | LEARNING_RATE_SWEEP),
    "replay": ("Replay", {"method.name": "replay"} | LEARNING_RATE_SWEEP | BUFFER),
    "recommended": (
        "Logit-adjusted replay",
        {"preset": "recommended"} | LEARNING_RATE_SWEEP | BUFFER,
    ),
    "closed-form": ("Streaming ridge", {"preset": "closed-form"}),
}


def create_benchmark(file: str, network: str, model: dict[str, Any]) -> Experiment:
    return Experiment(
        file,
        title=f"Class-incremental CIFAR-100 on {network}",
        question="How do the methods compare on ten tasks with label skew and frozen features?",
        seeds=3,
        data={"source": "cifar100"},
        data_hint=f"Or give a folder or archive of its images with --{Path(file).stem} PATH.",
        drift={"tasks": 10},
        federation={"clients": 10, "partition": "dirichlet", "alpha": 0.5},
        model=model,
        server={"weighting": "samples"},
        arms={
            f"{name}-{alpha}": method
            | {"label": f"{label}, α = {alpha}", "federation.alpha": alpha}
            for alpha in (0.5, 0.1, 0.05)
            for name, (label, method) in METHODS.items()
        },
    )


VIT_SMALL = {"features": "timm/vit_small_patch16_224.augreg_in21k", "input_size": 128}
EXPERIMENTS = [create_benchmark(__file__, "ViT-S/16", VIT_SMALL)]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
