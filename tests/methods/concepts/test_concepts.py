"""Concept shift across clients: evaluation, FedDrift, and the `concepts` method."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.datasets import TOY
from support.jobs import plan_job, plan_jobs, run_job
from torch import nn

from seasonfl import Experiment, InputError, run, tensors
from seasonfl.federation.algorithms.multi_model.row_concepts import RowConcepts
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.methods import Concept, MultiModelServerState
from seasonfl.methods.feddrift import FedDrift

DIRECTIONS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [-1, 0, 0], [1, -1, 0], [0, -1, 1]])
"""The normals of the decision boundaries of concepts A to F. D is A with its labels swapped."""


def make_stream(pattern, row_count=150, is_regression=False, seed=0):
    """Generate data from `pattern`: one word per client, one concept letter (or ".") per period."""
    cells = [
        (client, period, ord(letter) - ord("A"))
        for client, word in enumerate(pattern.split())
        for period, letter in enumerate(word)
        if letter != "."
    ]
    client, period, concept = np.repeat(cells, row_count, axis=0).T
    x = np.random.default_rng(seed).normal(size=(len(client), 3))
    y = (x * DIRECTIONS[concept]).sum(1)
    y = y if is_regression else (y > 0).astype(int)
    return tensors(x, y, client=client, time=period, concept=concept)


def make_settings(source, **changes):
    small = {"model.hidden": [16], "data.rounds_per_period": 3, "training.batch_size": 16}
    return small | {"data.source": source, "training.lr": 0.03} | changes


def plan_stream_job(source, **changes):
    return plan_job(make_settings(source, **changes), base={})


def run_stream(source, **changes):
    return run_job(plan_stream_job(source, **changes)).record


def format_pattern(by_client):
    """Format the indices in `by_client` as a pattern, with letters in order of first use."""
    by_client = dict(sorted(by_client.items()))  # a record lists late clients last
    first_uses = dict.fromkeys(
        index for period in zip(*by_client.values(), strict=True) for index in period
    )
    names = dict(
        zip((index for index in first_uses if index is not None), "ABCDEFGH", strict=False)
    )
    return " ".join(
        "".join(names.get(index, ".") for index in indices) for indices in by_client.values()
    )


def get_final_scores(record):
    return [scores[-1] for scores in record["forward"]["clients"].values()]


# Clients differ from the start, one joins late, one pauses, and concepts return.
PATTERN = "AABBAA AAACCC BBBBBB ..CCAA BB.BCC"


@pytest.mark.parametrize("is_regression", [False, True])
def test_concepts_tracks_client_assignments(is_regression):
    record = run_stream(make_stream(PATTERN, is_regression=is_regression), preset="concepts")
    assert format_pattern(record["concepts"]) == PATTERN
    assert format_pattern(record["models_in_use"]) == PATTERN.replace("B.B", "BBB")
    assert (
        max(get_final_scores(record)) < 0.15
        if is_regression
        else min(get_final_scores(record)) > 93
    )


@settings(max_examples=5)
@given(st.lists(st.text("ABCD", min_size=3, max_size=3), min_size=2, max_size=4))
def test_clients_share_model_iff_they_share_concept(words):
    pattern = " ".join(["AAA", *words])
    record = run_stream(make_stream(pattern), preset="concepts", **{"data.rounds_per_period": 2})
    assert format_pattern(record["models_in_use"]) == format_pattern(record["concepts"])


@pytest.mark.slow
def test_concepts_are_tracked_under_partial_participation():
    pattern = "AAAAAA AABBBB AAAAAA AAABBB BBBAAA AACCCC"
    changes = {"preset": "concepts", "federation.participation": 0.5, "data.rounds_per_period": 6}
    assert format_pattern(run_stream(make_stream(pattern), **changes)["models_in_use"]) == pattern
    # The only client of C is sampled late in its periods, when the decayed learning rate is small.
    changes["server.optimizer"] = "fedavg"
    assert min(get_final_scores(run_stream(make_stream(pattern), **changes))) > 90


@pytest.mark.parametrize("shift", ["class shares", "inputs"])
def test_label_or_covariate_shift_creates_no_concept(shift):
    rng = np.random.default_rng(0)
    cell = np.arange(16).repeat(400)
    if shift == "inputs":
        x = rng.normal(size=(len(cell), 3)) + 0.8 * rng.normal(size=(16, 3))[cell]
        y = (x[:, 0] + np.sin(x[:, 1]) + 0.3 * rng.normal(size=len(x)) > 0).astype(int)
    else:
        y = np.concatenate([rng.choice(3, 400, p=rng.dirichlet(np.ones(3))) for _ in range(16)])
        x = rng.normal(size=(len(cell), 3)) + np.eye(3)[y]
    source = tensors(x, y, client=cell % 4, time=cell // 4)
    record = run_stream(source, preset="concepts", **{"data.rounds_per_period": 2})
    assert format_pattern(record["models_in_use"]) == "AAAA AAAA AAAA AAAA"


def test_single_concept_matches_recommended_preset():
    concepts_output, preset_output = (
        run_job(plan_job({"preset": name})) for name in ("concepts", "recommended")
    )
    torch.testing.assert_close(concepts_output.weights, preset_output.weights, rtol=0, atol=1e-4)
    assert not concepts_output.client_weights


def test_state_is_bounded_by_max_concepts_and_buffer_size():
    source = make_stream("AAAAAAA ABCEFBC")
    job = plan_stream_job(
        source, preset="concepts", **{"method.max_concepts": 3, "buffer.total": 100}
    )
    assert job.spec.method.name == "windowed-concepts"
    for state in simulate_rounds(job, map_in_process):
        assert len(state.server.models) == len(state.server.state["sketches"]) <= 3
        client_state = state.clients[1]
        assert sum(map(len, client_state.algorithm.earlier.values())) <= 100  # its buffer
    assert state.server.next_model_index > 3


def make_group_phases(*groups):
    """Apply `groups` to the phases Winter (classes a and b) and Summer (classes c and d)."""
    init, *seasons = TOY["phases"]
    return {"phases": [init, *(season | {"groups": list(groups)} for season in seasons)]}


def test_partial_swap_determines_permutation_and_relabels_buffer():
    groups = make_group_phases(
        {"clients": [0], "swap": [["a", "c"]]}, {"clients": [2], "swap": [["a", "b"]]}
    )
    job = plan_job(groups | {"preset": "concepts"})
    *_, state = simulate_rounds(job, map_in_process)
    assert state.server.concepts == {
        0: Concept(0, (2, 1, 0, 3)),
        1: Concept(0),
        2: Concept(0, (1, 0, 2, 3)),
    }
    assert min(state.history["accuracy"][2:]) > 98
    assert run_job(plan_job(groups | {"preset": "recommended"})).record["accuracy"][-1] < 85


def test_clients_are_evaluated_on_current_labels():
    """Check that a frozen model is accurate only for clients whose labels are not swapped yet."""
    every_class = [["a", "b"], ["c", "d"]]
    init = {"name": "Init", "rounds": 4, "samples": 600}
    later = {"name": "Later", "rounds": 3}
    frozen = {"control": "frozen", "federation.clients": 2}
    staggered = frozen | {"phases": [init, later | {"swap": every_class}], "drift.stagger": 2}
    assert run_job(plan_job(staggered)).record["accuracy"][3:] == [100, 50, 50, 0]
    one_group = frozen | {
        "phases": [init, later | {"groups": [{"clients": [1], "swap": every_class}]}]
    }
    record = run_job(plan_job(one_group)).record
    assert record["accuracy"][3:] == [100, 50, 50, 50]
    assert record["concepts"] == {"0": [0, 0], "1": [0, 1]}


def test_input_transform_applies_only_to_its_group():
    unchanged_job = plan_job()
    darkened_job = plan_job(make_group_phases({"clients": [1], "brightness": 0.5}))
    for client, factor in enumerate([1, 0.5, 1]):
        before, after = (
            job.train.get_inputs(job.get_client_data(client).get_current_ids(3))
            for job in (unchanged_job, darkened_job)
        )
        torch.testing.assert_close(after, factor * before)


def test_feddrift_isolates_then_merges_drifting_client():
    pattern = "AAAAAA AABBBB AABBBB AAAABB"
    record = run_stream(make_stream(pattern), **{"method.name": "feddrift", "method.delta": 0.15})
    assert format_pattern(record["models_in_use"]) == "AAAAAA AABBBB AACBBB AAAABB"
    oracle = run_stream(make_stream(pattern), **{"method.name": "concept-oracle"})
    assert format_pattern(oracle["models_in_use"]) == pattern
    assert min(get_final_scores(record) + get_final_scores(oracle)) > 93
    one_model = 4 * (3 * 16 + 16 + 16 * 2 + 2)
    trained = oracle["bytes_received"] // one_model  # the oracle scores no model
    assert trained == 3 * (4 * 6 + 4 + 4 + 2) and record["bytes_received"] > trained * one_model


def test_feddrift_merges_by_complete_linkage_and_averages_by_rows():
    server = MultiModelServerState({}, [])
    for value in (0.0, 4.0, 9.0):
        server.add_model({"w": torch.tensor(value)})
    # 0 is near 1, and 1 near 2, but 0 is far from 2.
    correct_counts = torch.tensor([[90.0, 89, 80, 100], [267, 270, 264, 300], [80, 88, 90, 100]])
    reports = {
        model: {str(model): values, "new": values} for model, values in enumerate(correct_counts)
    }
    FedDrift().assign(server, reports)
    assert {model: float(values["w"]) for model, values in server.models.items()} == {0: 3, 2: 9}
    assert [concept.model for concept in server.concepts.values()] == [0, 0, 2]


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans()), max_size=8))
def test_rows_train_model_assigned_at_arrival(steps):
    concepts = RowConcepts(Concept(0), 0)
    expected_models = {0: 0}
    for round_number, (model, was_away) in enumerate(steps, 1):
        missed = [10 * round_number + 1] if was_away else []
        has_changed = model != concepts.current.model
        concepts = concepts.switch_concept(
            Concept(model), round_number, np.array([*expected_models]), np.array(missed, int)
        )
        expected_models |= dict.fromkeys(missed, None if has_changed else model) | {
            10 * round_number: model
        }
    for model in range(3):
        expected = [row for row in expected_models if expected_models[row] == model]
        assert concepts.filter_ids(model, np.array([*expected_models])).tolist() == expected


def test_seeds_draw_separate_data_and_saved_model_predicts_per_client(tmp_path, in_process):
    def draw_source(seed):
        return make_stream("AAA AAA ADD ABB", row_count=150 + 10 * seed, seed=seed)

    experiment = Experiment(seeds=2, **make_settings(draw_source, preset="concepts"))
    results = run(experiment, tmp_path, report=False)
    digests = {
        job.data.digest for job in (plan_jobs(experiment, {"seed": s})["main"] for s in (0, 1))
    }
    assert len(digests) == 2 and results["main"]["config"]["data"]["source"] == "draw_source"
    summary = results["main"]["summary"]
    assert summary["forward"]["mean"] < 85 and summary["forward_steady"]["mean"] > 90
    model = results.model("main")
    x = np.array([[2.0, -2, 0], [-2, 2, 0]])
    predictions = ["".join(model.predict(x, client=client)) for client in "0123"]
    assert predictions == ["10", "10", "01", "01"]


@pytest.mark.parametrize(
    "source, part",
    [
        (lambda seed: make_stream("AA" + "A" * seed), "periods"),
        (lambda seed: tensors(np.eye(40), np.arange(40) % (2 + seed)), "classes"),
    ],
)
def test_seeds_must_draw_same_classes_and_periods(source, part):
    with pytest.raises(InputError, match=f"{part}.*seed 1.*seed 0"):
        plan_jobs(Experiment(seeds=2, data={"source": source}))


class OutputsFirst(nn.Module):
    def __init__(self, shape, classes):
        super().__init__()
        self.last = nn.Linear(8, classes)
        self.first = nn.Linear(64, 8)

    def forward(self, x):
        return self.last(self.first(x.flatten(1)))


@pytest.mark.parametrize(
    "changes, message",
    [
        (make_group_phases({"clients": [3]}), "client 3.*0 to 2"),
        (make_group_phases({"clients": [1]}, {"clients": [1]}), "client '1' twice"),
        (make_group_phases({"clients": [1], "swap": [["a", "z"]]}), "unknown class 'z'"),
        ({"preset": "concepts", "privacy.epsilon": 3}, "model"),
        ({"preset": "concepts", "privacy": {"epsilon": 3, "unit": "row"}}, "method"),
        ({"method.name": "feddrift", "control": "local"}, "local.*feddrift"),
        ({"preset": "concepts", "model.name": OutputsFirst}, "last layer"),
    ],
)
def test_invalid_concept_settings_are_rejected_before_training(changes, message):
    with pytest.raises(InputError, match=message):
        plan_job(changes)


def test_oracle_requires_concept_column():
    source = make_stream("AA AB")
    del source.by_name["concept"]
    with pytest.raises(InputError, match="data.concept"):
        plan_stream_job(source, **{"method.name": "concept-oracle"})
