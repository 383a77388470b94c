"""Which method tracks concept drift that reaches clients at different times?

The first six experiments are those of Jothimurugesan et al. (2023), and each seed draws its own
data. Cost on one core: about 4 minutes for each synthetic data set, 10 for each of MNIST, and 25
for the seasons.
"""

from functools import partial
from pathlib import Path
from typing import Any

from seasonfl import Experiment, run_script
from studies import PHASES, create_seasonal_experiment
from studies.concept_data import (
    FOUR_CONCEPTS,
    TEST_SHARE,
    TWO_CONCEPTS,
    Sampler,
    generate_stream,
    make_swap_sampler,
    sample_circle,
    sample_sea,
    sample_sine,
)

QUESTION = "How well is each client's next period predicted under staggered concept drift?"
SHARED_SETTINGS: dict[str, Any] = {
    "data.test_share": TEST_SHARE,
    "model.name": "mlp",
    "baselines": [],
}
# One configuration of the compared methods for all data sets, chosen on other seeds and patterns.
COMMON_TRAINING: dict[str, Any] = {
    "server.optimizer": "falling",
    "data.rounds_per_period": 7,
    "training": {"epochs": 2, "lr": 0.03, "clip": 2.0, "weight_decay": 0.0001},
}
ARMS: dict[str, dict[str, Any]] = {
    "fedavg": COMMON_TRAINING | {"label": "FedAvg", "method.name": "fedavg"},
    "feddrift": COMMON_TRAINING | {"label": "FedDrift", "method.name": "feddrift"},
    "oracle": COMMON_TRAINING | {"label": "Oracle clustering", "method.name": "concept-oracle"},
    "concepts": {"label": "Concept clustering", "preset": "concepts"},
}


def make_published_feddrift_arm(feature_count: int) -> dict[str, Any]:
    """Return the FedDrift arm with its paper's network and optimizer, and about half its steps."""
    adam = {"optimizer": "adam", "lr": 0.01, "batch_size": 50, "weight_decay": 0.001, "clip": None}
    return {
        "label": "FedDrift, published setup",
        "method.name": "feddrift",
        "data.rounds_per_period": 20,
        "model.hidden": [2 * feature_count],
        "training": adam | {"epochs": 2},
    }


def create_synthetic_experiment(
    name: str, sampler: Sampler, feature_count: int, pattern: str
) -> Experiment:
    def generate_source(seed: int) -> object:
        return generate_stream(sampler, pattern, seed)

    generate_source.__name__ = name
    return Experiment(
        __file__,
        suffix="_" + name.lower().replace("-", ""),
        title=f"Concept drift on {name}",
        question=QUESTION,
        seeds=5,
        arms=ARMS | {"small": make_published_feddrift_arm(feature_count)},
        data={"source": generate_source},
        **SHARED_SETTINGS,
    )


def create_mnist_experiment(name: str, pattern: str) -> Experiment:
    suffix = "_" + name.lower().replace("-", "")
    return Experiment(
        __file__,
        suffix=suffix,
        title=f"Concept drift on {name}",
        question=QUESTION,
        data_hint=f"Or give a folder, archive or .npz of MNIST with --concepts{suffix} PATH.",
        seeds=3,
        arms=ARMS,
        data={"source": partial(mnist, pattern)},
        **SHARED_SETTINGS,
    )


# The name of this function is stored as `data.source` in the metrics.
def mnist(pattern: str, seed: int, path: Path | str = "mnist") -> object:
    from seasonfl.data.sources import Sources
    from seasonfl.settings.data import DataSettings

    rows = Sources().get(DataSettings(source=str(path))).train
    return generate_stream(make_swap_sampler(rows.x.numpy(), rows.y), pattern, seed)


# Each group of clients swaps two labels, starting at the phase index that is its key.
GROUPS = {
    1: {"clients": [0, 1, 2], "swap": [["Coat", "Sneaker"]]},
    2: {"clients": [3, 4, 5], "swap": [["Shirt", "T-shirt"]]},
    3: {"clients": [6, 7, 8], "swap": [["Dress", "Sandal"]]},
}
WITH_SWAPS = {
    "phases": [
        phase | {"groups": [group for start, group in GROUPS.items() if start <= phase_index]}
        for phase_index, phase in enumerate(PHASES)
    ]
}

EXPERIMENTS = [
    create_synthetic_experiment("SINE-2", sample_sine, 2, TWO_CONCEPTS),
    create_synthetic_experiment("CIRCLE-2", sample_circle, 2, TWO_CONCEPTS),
    create_synthetic_experiment("SEA-2", sample_sea, 3, TWO_CONCEPTS),
    create_mnist_experiment("MNIST-2", TWO_CONCEPTS),
    create_synthetic_experiment("SEA-4", sample_sea, 3, FOUR_CONCEPTS),
    create_mnist_experiment("MNIST-4", FOUR_CONCEPTS),
    create_seasonal_experiment(
        __file__,
        suffix="_seasons",
        title="Seasonal drift with label swaps",
        question="Under seasonal drift, what if three groups of clients each swap two labels?",
        arms={
            "recommended": {"label": "Logit-adjusted replay, no swaps", "preset": "recommended"},
            "concepts": {"label": "Concept clustering, no swaps", "preset": "concepts"},
            "recommended-swaps": WITH_SWAPS
            | {"label": "Logit-adjusted replay", "preset": "recommended"},
            "concepts-swaps": WITH_SWAPS | {"label": "Concept clustering", "preset": "concepts"},
        },
    ),
]

if __name__ == "__main__":
    run_script(*EXPERIMENTS)
