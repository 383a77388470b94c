"""A configuration that several experiments contain has one value in a report."""

import json

import pytest
from support.commands import ROOT

from seasonfl.report.arms import group_by_scenario
from seasonfl.report.duplicates import share_duplicate_runs
from seasonfl.report.studies import merge_extensions
from seasonfl.report.text.configuration import describe_environment
from seasonfl.results import store
from seasonfl.results.experiment_result import ExperimentResult

METRICS = ROOT / "results" / "reference" / "metrics"


def make_result(seed_count, offset=0.0, hardware="A", settings=(), names=("fedavg",)):
    """Create FedAvg's result with `seed_count` seeds, and `offset` added to its curves."""
    metrics = json.loads((METRICS / "case2_fedavg.json").read_text())
    arm = metrics["arms"]["fedavg"]
    arm["runs"] = arm["runs"][:seed_count]
    for run in arm["runs"]:
        run["accuracy"] = [value + offset for value in run["accuracy"]]
    for section, key, value in settings:
        arm["config"][section][key] = value
    metrics["environment"]["hardware"] = hardware
    metrics["arms"] = {name: arm | {"label": name} for name in names}
    return ExperimentResult.model_validate(metrics | {"title": f"{seed_count} seeds"})


USER_DATA = [("data", "source", "tensors")]
NO_BUFFER = [("method", "name", "replay"), ("buffer", "per_class", 0)]


@pytest.mark.parametrize(
    ("changes", "shared_settings", "is_shared"),
    [
        ({}, [], True),
        ({"settings": NO_BUFFER}, [], True),
        ({"offset": 0.3, "hardware": "B"}, [], True),
        ({"offset": 0.3}, [], False),
        ({"offset": 3, "hardware": "B"}, [], False),
        ({"settings": [("training", "lr", 0.02)]}, [], False),
        ({"settings": [("training", "weight_decay", 1e-6)]}, [], False),
        ({"settings": USER_DATA}, USER_DATA, True),
        ({"settings": USER_DATA, "offset": 0.3, "hardware": "B"}, USER_DATA, False),
    ],
)
def test_only_true_duplicates_share_runs(changes, shared_settings, is_shared):
    results = {"few": make_result(1, **changes), "many": make_result(3, settings=shared_settings)}
    few, many = share_duplicate_runs(results).values()
    assert many.arms["fedavg"] is results["many"].arms["fedavg"]
    assert (few.arms["fedavg"].summary.final == many.arms["fedavg"].summary.final) == is_shared
    assert ("are from “3 seeds”" in " ".join(describe_environment(few))) == is_shared


@pytest.mark.parametrize(
    "duplicates",
    [
        {"case2_fedavg": "fedavg", "case5_replay_ablation": "replay-0", "methods": "fedavg"},
        {"case5_replay_ablation": "replay-100", "memory": "replay-100"},
        {"methods": "recommended", "recipe": "recommended", "rivals_cnn": "recommended"},
    ],
)
def test_reference_configurations_have_one_value(duplicates):
    results = {name: store.read_result(METRICS / f"{name}.json") for name in duplicates}
    shared = share_duplicate_runs(results)
    assert len({shared[name].arms[arm].summary.final.mean for name, arm in duplicates.items()}) == 1


@pytest.mark.parametrize(("settings", "is_merged"), [([], True), (USER_DATA, False)])
def test_experiment_that_adds_arms_is_merged(settings, is_merged):
    further = make_result(3, settings=settings, names=["fedavg", "SCAFFOLD"])
    merged = merge_extensions({"rivals": make_result(3), "rivals_further": further})
    assert ("SCAFFOLD" in merged["rivals"].arms) == ("rivals_further" not in merged) == is_merged


def test_arms_from_different_versions_share_a_scenario():
    names = ["rivals", "rivals_further"]
    merged = merge_extensions({name: store.read_result(METRICS / f"{name}.json") for name in names})
    [group] = group_by_scenario(merged["rivals"].arms)
    assert {"fedavg", "icarl"} <= set(group)
