"""Secure aggregation on an in-process grid."""

import io
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import TOY

from seasonfl import Experiment, InputError, RunFailed

pytest.importorskip("flwr")
from flwr.app import ConfigRecord, Message, RecordDict
from support.flower_federation import (
    DEAD,
    FIRST_NODE_ID,
    InProcessGrid,
    assert_matches_simulator,
    clear_shards,
    create_bundles,
    run_in_process,
)

from seasonfl.federation.algorithms.gradient import GradientAlgorithm
from seasonfl.federation.cohort import ClientTask
from seasonfl.flower.bundles.writer import write_bundles
from seasonfl.flower.transport import fixed_point
from seasonfl.flower.transport.secure_aggregation import sum_arrays

ONE_ROUND = TOY | {"federation.clients": 4, "phases": [{"name": "Init", "rounds": 1}]}
TWO_PHASES = [
    {"name": "Init", "rounds": 1, "samples": 300},
    {"name": "Winter", "rounds": 1, "classes": ["a"]},
]


def create_secure_bundles(output_directory, changes=None):
    return create_bundles(output_directory, ONE_ROUND | (changes or {}), secure=True)


@pytest.mark.parametrize("empty_clients", [[0, 1], [0, 1, 2, 3]])
def test_fewer_than_three_clients_with_rows_send_nothing(tmp_path, empty_clients):
    bundle_root = create_secure_bundles(tmp_path)
    clear_shards(bundle_root, 0, empty_clients)
    grid = InProcessGrid(bundle_root)
    with pytest.raises(RunFailed, match="nothing was trained"):
        grid.run_federation()
    assert not grid.get_replies("setup")


def test_client_without_rows_is_excluded_from_the_sum(tmp_path):
    bundle_root = create_secure_bundles(tmp_path, {"phases": TWO_PHASES})
    clear_shards(bundle_root, 0, [2])
    clear_shards(bundle_root, 1, [0, 1])
    grid = InProcessGrid(bundle_root)
    assert grid.run_federation() == [3, 0] and len(grid.get_replies("collect_masked_vectors")) == 3


@pytest.mark.parametrize(
    ("stage", "masked_count"), [("share_keys", 0), ("collect_masked_vectors", 2)]
)
def test_two_remaining_updates_stay_masked(tmp_path, stage, masked_count):
    grid = InProcessGrid(
        create_secure_bundles(tmp_path), faults={(0, 1, stage): DEAD, (1, 1, stage): DEAD}
    )
    with pytest.raises(RunFailed, match="2 nodes are available"):
        grid.run_federation()
    assert (
        len(grid.get_replies("collect_masked_vectors")) == masked_count
        and len(grid.get_replies("unmask")) == 0
    )


def test_update_is_used_in_one_sum_only(tmp_path):
    grid = InProcessGrid(create_secure_bundles(tmp_path))
    grid.run_federation()
    with pytest.raises(RunFailed, match="no reply to add"):
        sum_arrays(grid.create_transport(), list(grid.nodes)[:3], 3, {"a": ("int64", ())}, 1)
    assert len(grid.get_replies("collect_masked_vectors")) == 4


def test_client_exception_sends_no_update_and_no_message(tmp_path, monkeypatch):
    def raise_error(*_):
        raise ValueError("a private value")

    grid = InProcessGrid(create_secure_bundles(tmp_path))
    monkeypatch.setattr(GradientAlgorithm, "client_tasks", {"train": ClientTask(raise_error)})
    with pytest.raises(RunFailed, match="failed: ValueError, described in the node's log$"):
        grid.run_federation()
    assert not grid.get_replies("train")


def test_node_rejects_a_threshold_of_two(tmp_path):
    request = RecordDict({"secaggplus_configs": ConfigRecord({"stage": "setup", "threshold": 2})})
    grid = run_in_process(create_secure_bundles(tmp_path))
    [reply] = grid.send_and_receive([Message(request, FIRST_NODE_ID, "train", group_id="1")])
    assert "at least 3 clients" in reply.error.reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"server.aggregation": "median"}, "server.aggregation"),
        ({"federation.participation": 0.6}, "at least 3 clients"),
    ],
)
def test_settings_unsupported_by_secure_aggregation_are_rejected(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        create_secure_bundles(tmp_path, changes)


def test_half_of_five_clients_meets_the_minimum(tmp_path):
    bundle_root = create_secure_bundles(
        tmp_path, {"federation.clients": 5, "federation.participation": 0.5}
    )
    assert InProcessGrid(bundle_root).run_federation() == [3]


def test_server_does_not_overwrite_results_of_other_settings(tmp_path):
    InProcessGrid(create_secure_bundles(tmp_path / "first")).run_federation()
    other = write_bundles(
        Experiment(**ONE_ROUND), None, {"training.lr": 0.5}, tmp_path / "other", True
    )
    with pytest.raises(InputError, match="holds results without --set"):
        InProcessGrid(other).run_federation(tmp_path / "first")


@pytest.mark.parametrize(
    "changes",
    [
        {"method.name": "ewc", "method.fisher_samples": 3, "server.weighting": "samples"},
        {"training.optimizer": "adam", "training.lr": 5.0},  # deltas far above 1
    ],
    ids=str,
)
def test_secure_run_matches_the_simulator_and_masks_every_array(tmp_path, changes):
    changes = changes | {"federation.clients": 3}
    grid = run_in_process(create_secure_bundles(tmp_path, changes))
    assert_matches_simulator(tmp_path, ONE_ROUND | changes)
    for layout, clear_arrays in grid.get_replies("train"):
        assert not clear_arrays and all(isinstance(dtype, str) for dtype, _ in layout.values())
    for record in grid.get_replies("collect_masked_vectors"):
        masked = np.load(io.BytesIO(record["masked_params"][1]))
        assert masked.std() == pytest.approx(2**32 / 12**0.5, rel=0.05)  # uniform over the modulus


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors"])
def test_sum_goes_on_without_a_dead_node(tmp_path, stage):
    grid = InProcessGrid(create_secure_bundles(tmp_path), faults={(1, 1, stage): DEAD})
    assert grid.run_federation() == [3] and len(grid.get_replies("unmask")) == 3
    assert_matches_simulator(tmp_path, ONE_ROUND, clients=[0, 2, 3])


@given(
    st.lists(st.floats(-1e30, 1e30), min_size=3, max_size=6),
    st.integers(-(2**44), 2**44),
    st.integers(16, 30),
)
def test_fixed_point_digits_add_exactly(values, count, digit_bits):
    terms = [{"sum": np.array([value]), "count": np.array([[count]])} for value in values]
    layout = fixed_point.get_layout(terms[0])
    vectors = [fixed_point.encode_arrays(arrays, layout, digit_bits) for arrays in terms]
    assert np.abs(vectors).max() <= 2 ** (digit_bits - 1)
    sums = fixed_point.decode_sum(sum(vectors), layout, digit_bits)
    assert sums["sum"][0] == pytest.approx(math.fsum(values), rel=1e-15, abs=1e-33)
    assert sums["count"].tolist() == [[count * len(values)]]


@pytest.mark.parametrize("value", [np.float32(1e12), np.float64("nan"), np.int64(2**45)])
def test_value_outside_the_fixed_point_range_is_an_error(value):
    arrays = {"total": np.array([value])}
    with pytest.raises(RunFailed, match="total exceeds"):
        fixed_point.encode_arrays(arrays, fixed_point.get_layout(arrays), 30)
