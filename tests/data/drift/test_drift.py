"""Client partitions, drift schedules and shard files."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import make_blobs
from support.jobs import plan_job, run_job

import Seasonal_Splitter
from seasonfl import tensors
from seasonfl.data.drift import shards
from seasonfl.settings.paper_seasons import PAPER_PHASES
from seasonfl.utils.files import OutputDirectory
from seasonfl.utils.randomness import draw_keyed_normals


def count_classes(job, client, round_index):
    labels = job.train.labels[job.get_client_data(client).get_current_ids(round_index + 1)]
    return np.bincount(labels, minlength=len(job.data.classes)).tolist()


def test_paper_split_has_expected_class_counts():
    assert Seasonal_Splitter.SPLIT["phases"] == PAPER_PHASES
    job = plan_job(base={})
    seasons = [{4, 9, 2}, {1, 6, 8}, {0, 3, 5}, {7, 2, 6, 1}]
    for client in range(10):
        assert count_classes(job, client, 4) == [100] * 10
        for round_index, season in zip((5, 14, 15, 24), seasons, strict=True):
            assert count_classes(job, client, round_index) == [
                500 * (c in season) for c in range(10)
            ]
    init, *later = (set(phase_partition.rows) for phase_partition in job.split.partitions)
    assert len(init) == 10_000 and set().union(*later) == set(range(60_000)) - init
    assert (
        0
        <= job.train.get_inputs(np.arange(100)).min()
        < job.train.get_inputs(np.arange(100)).max()
        == 1
    )


partitions = st.one_of(
    st.just({}),
    st.floats(1e-4, 100).map(lambda alpha: {"partition": "dirichlet", "alpha": alpha}),
    st.integers(2, 4).map(
        lambda label_count: {"partition": "labels", "labels_per_client": label_count}
    ),
)


@given(st.integers(2, 2000), partitions, st.integers(0, 2**40))
def test_phase_partition_is_disjoint_and_complete(client_count, partition, seed):
    job = plan_job({"federation": partition | {"clients": client_count}, "seed": seed})
    y = job.data.train.y
    (init, winter, summer) = job.split.partitions
    assert sorted(np.concatenate([init.rows, winter.rows, summer.rows])) == list(range(1200))
    assert set(y[winter.rows]) == {0, 1} and np.bincount(y[init.rows]).tolist() == [75] * 4
    for phase_partition in job.split.partitions:
        assert len(phase_partition.sizes) == client_count and phase_partition.sizes.sum() == len(
            phase_partition.rows
        )
        assert partition or np.ptp(phase_partition.sizes) <= 1
    if "labels_per_client" in partition:
        for client in range(min(client_count, 20)):
            client_rows = np.concatenate(
                [phase_partition.get_shard(client) for phase_partition in job.split.partitions]
            )
            assert len(set(y[client_rows])) <= partition["labels_per_client"]


def test_split_and_initial_weights_depend_only_on_seed():
    first = plan_job()
    same = plan_job({"preset": "recommended"})
    other = plan_job({"seed": 1})
    for job, is_equal in ((same, True), (other, False)):
        assert (
            np.array_equal(job.split.partitions[1].rows, first.split.partitions[1].rows) == is_equal
        )
        assert (
            torch.equal(job.spec.build_model()[1].weight, first.spec.build_model()[1].weight)
            == is_equal
        )


def test_matched_control_preserves_client_rows_and_sizes():
    drifting, matched = (
        plan_job({"control": c, "federation.partition": "dirichlet"}) for c in ("none", "matched")
    )
    for client in range(3):
        drifting_shards, matched_shards = (
            [d.get_shard(client) for d in job.split.partitions] for job in (drifting, matched)
        )
        assert list(map(len, drifting_shards)) == list(map(len, matched_shards))
        assert sorted(np.concatenate(drifting_shards)) == sorted(np.concatenate(matched_shards))
    assert set(matched.train.labels[matched.split.partitions[1].rows]) == {0, 1, 2, 3}


def test_class_shares_set_class_counts():
    job = plan_job(
        {
            "federation.clients": 1,
            "phases": [{"name": "A", "samples": 300, "shares": {"A": 3, 3: 1.0}}],
        }
    )
    assert count_classes(job, 0, 0) == [150, 50, 50, 50]


def test_gradual_staggered_and_recurring_drift():
    gradual = plan_job({"drift.transition": 2})
    assert [sum(count_classes(gradual, 0, r)[2:]) for r in (4, 5)] == [50, 100]
    assert [sum(count_classes(gradual, 0, r)) for r in (4, 5)] == [150, 150]
    staggered = plan_job({"drift.stagger": 2})
    delayed_counts = [
        sum(count_classes(staggered, client, index)[3] == 0 for client in range(3))
        for index in range(1, 5)
    ]
    assert delayed_counts == [0, 1, 2, 2]
    recurring = plan_job({"drift.cycles": 2}).spec.schedule
    assert [recurring.get_phase(r) for r in range(1, 11, 2)] == [0, 1, 2, 1, 2]
    fresh = plan_job({"drift.fresh": True}).get_client_data(0)
    assert sorted([*fresh.get_current_ids(3), *fresh.get_current_ids(4)]) == sorted(
        fresh.get_shard(1)
    )


def test_input_drift_is_applied_deterministically_per_sample():
    changes = {
        "phases.Winter.rotation": 90,
        "phases.Winter.brightness": 0.5,
        "phases.Summer.noise": 0.05,
    }
    job = plan_job(changes)
    winter = job.get_client_data(0).get_current_ids(3)
    summer = job.get_client_data(0).get_current_ids(5)
    raw = job.data.train.x / 255
    torch.testing.assert_close(
        job.train.get_inputs(winter), 0.5 * raw[winter % 1200].rot90(1, (2, 3))
    )
    noisy = job.train.get_inputs(summer)
    assert (noisy - raw[summer % 1200]).std() == pytest.approx(0.05, rel=0.1)
    assert torch.equal(job.train.get_inputs(summer[5:7]), noisy[5:7])


def test_accuracy_uses_current_labels_and_phase_matrix_covers_all():
    phases = [{"name": "A", "rounds": 6}, {"name": "B", "rounds": 6, "swap": [["a", "b"]]}]
    record = run_job(plan_job({"phases": phases})).record
    assert record["accuracy"][5] == record["accuracy"][11] == 100
    assert record["phase_matrix"] == [[100, 50], [50, 100]]


def test_stale_and_corrupt_shards_are_rewritten(tmp_path):
    job = plan_job()
    other = plan_job({"seed": 1, "federation.clients": 4})
    shards.sync_shards(
        OutputDirectory(tmp_path),
        tmp_path,
        other.data,
        ["Init", "Winter", "Summer"],
        other.split.partitions,
    )
    names = ["Init", "Winter", "Summer"]
    shards.sync_shards(OutputDirectory(tmp_path), tmp_path, job.data, names, job.split.partitions)
    truncated, altered, untouched = (
        tmp_path / shards.format_file_name(1, "Winter", k) for k in range(3)
    )
    truncated.write_bytes(truncated.read_bytes()[:500])
    np.savez(altered, **dict(np.load(altered)) | {"y": 0 * np.load(altered)["y"]})
    modification_time = untouched.stat().st_mtime_ns

    data, partitions = shards.sync_shards(
        OutputDirectory(tmp_path), tmp_path, job.data, names, job.split.partitions
    )
    assert data.digest == job.data.digest and untouched.stat().st_mtime_ns == modification_time
    assert all(
        np.array_equal(a.rows, b.rows)
        for a, b in zip(partitions, job.split.partitions, strict=True)
    )
    assert len(list(tmp_path.glob("*.npz"))) == 10
    for entry in json.loads((tmp_path / "manifest.json").read_text())["shards"]:
        labels = np.load(tmp_path / entry["file"])["y"]
        assert np.bincount(labels, minlength=4).tolist() == entry["class_counts"]


@given(st.lists(st.integers(0, 2**40), min_size=2, max_size=6, unique=True))
def test_sample_noise_is_independent_of_batch(keys):
    draws = draw_keyed_normals(np.array([*keys, max(keys) + 1]), (2501,))
    assert np.array_equal(draws[1], draw_keyed_normals(np.array(keys[1:]), (2501,))[0])
    np.testing.assert_allclose(np.cov(draws), np.eye(len(keys) + 1), atol=0.15)


def test_noise_differs_between_seeds():
    jobs = [plan_job({"phases.Init.noise": 0.1, "seed": seed}) for seed in (0, 1)]
    assert not torch.equal(*(job.train.get_inputs(np.arange(3)) for job in jobs))


def test_class_sorted_data_is_partitioned_evenly():
    x, y = make_blobs(1200, 1)
    source = tensors(x[np.argsort(y)], np.sort(y), *make_blobs(40, 2))
    job = plan_job({"data.source": source, "phases": [{"name": "All"}]})
    class_counts = [
        np.bincount(job.train.labels[job.get_client_data(k).get_current_ids(1)]).tolist()
        for k in range(3)
    ]
    assert class_counts == [[100] * 4] * 3


def test_drift_tasks_replace_paper_seasons():
    job = plan_job({"drift.tasks": 5, "model.name": "mlp"}, base={})
    assert [len(phase.classes) for phase in job.spec.schedule.phases] == [2] * 5
