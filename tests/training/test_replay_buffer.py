"""The replay buffer and its policies."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.datasets import make_blobs
from support.jobs import get_buffer_capacity, plan_job, run_job

from seasonfl import tensors
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.methods.buffers import Candidates, Capacity
from seasonfl.methods.buffers.herding import Herding
from seasonfl.training import replay_buffer
from seasonfl.training.replay_buffer import ReplayBuffer

POLICIES = ["fill-up", "reservoir", "balanced-reservoir"]
BUFFER_SIZES = st.one_of(
    st.builds(dict, per_class=st.integers(1, 30)), st.builds(dict, total=st.integers(1, 99))
)


def offer_rows(job, client, buffer_ids, current_ids):
    return replay_buffer.select_ids(job.spec, job.get_client_data(client), buffer_ids, current_ids)


def advance_client_buffer(job, client, buffer, round_number):
    return replay_buffer.advance_buffer(job.spec, job.get_client_data(client), buffer, round_number)


def plan_replay_job(policy, size, **changes):
    return plan_job({"method.name": "replay", "buffer": {"policy": policy} | size} | changes)


@given(
    st.sampled_from(POLICIES),
    BUFFER_SIZES,
    st.lists(st.lists(st.integers(0, 199), max_size=80), max_size=6),
)
def test_buffer_holds_unique_offered_rows_up_to_capacity(policy, size, offers):
    job = plan_replay_job(policy, size)
    buffer_ids = np.zeros(0, int)
    offered_ids = set()
    for rows in offers:
        previous_ids = buffer_ids
        buffer_ids = offer_rows(job, 0, buffer_ids, np.array(rows, int))
        offered_ids |= set(rows)
        assert len(set(buffer_ids)) == len(buffer_ids) and set(buffer_ids) <= offered_ids
        assert policy != "fill-up" or set(previous_ids) <= set(buffer_ids)
        offered_counts = np.bincount(job.train.labels[np.array([*offered_ids], int)], minlength=4)
        if "per_class" in size and policy != "reservoir":
            kept_counts = np.bincount(job.train.labels[buffer_ids], minlength=4)
            assert kept_counts.tolist() == np.minimum(offered_counts, size["per_class"]).tolist()
        else:
            assert len(buffer_ids) == min(len(offered_ids), get_buffer_capacity(job).total)
        # Offering the same rows again neither duplicates nor evicts a row.
        assert set(offer_rows(job, 0, buffer_ids, np.array(rows, int))) == set(buffer_ids)


@given(st.sampled_from(POLICIES), BUFFER_SIZES, st.sets(st.integers(1, 9)))
def test_buffer_is_independent_of_client_sampling(policy, size, sampled_rounds):
    job = plan_replay_job(policy, size, drift={"cycles": 2, "transition": 1, "fresh": True})
    buffer = ReplayBuffer()
    for round_number in [*sorted(sampled_rounds), 10]:
        buffer = advance_client_buffer(job, 1, buffer, round_number)
    assert buffer.ids.tolist() == advance_client_buffer(job, 1, ReplayBuffer(), 10).ids.tolist()


def test_reservoir_samples_old_and_new_rows_uniformly():
    job = plan_replay_job(
        "reservoir", {"total": 300}, **{"federation.clients": 1, "drift.cycles": 3}
    )
    buffer_ids = advance_client_buffer(job, 0, ReplayBuffer(), 14).ids
    shares = [np.isin(buffer_ids, partition.rows).mean() for partition in job.split.partitions]
    assert shares == pytest.approx([300 / 1200, 450 / 1200, 450 / 1200], abs=0.07)


def test_buffers_match_client_rows_under_partial_participation():
    job = plan_replay_job(
        "reservoir", {"total": 20}, federation={"clients": 10, "participation": 0.3}
    )
    *_, state = simulate_rounds(job, map_in_process)
    assert len(state.clients) > 3
    for client, client_state in state.clients.items():
        assert (
            client_state.buffer.ids.tolist()
            == advance_client_buffer(
                job, client, ReplayBuffer(), client_state.buffer.round
            ).ids.tolist()
        )


def test_herding_matches_icarl():
    features = np.random.default_rng(0).normal(1, 1, (30, 5))
    normalized = features / np.linalg.norm(features, axis=1, keepdims=True)
    expected = []
    for _ in range(6):
        remaining = [i for i in range(30) if i not in expected]
        expected.append(
            min(
                remaining,
                key=lambda i: np.linalg.norm(
                    normalized.mean(0) - normalized[[*expected, i]].mean(0)
                ),
            )
        )
    candidates = Candidates(np.zeros(30, int), np.zeros(30), features)
    assert Herding().keep(candidates, Capacity(6)).tolist() == expected
    assert run_job(plan_replay_job("herding", {"per_class": 5})).record["buffer_bytes"] == 20 * 64


def test_buffer_share_is_recorded():
    assert run_job(plan_replay_job("reservoir", {"share": 0.1})).record["buffer_share"] == 10


def test_buffer_share_is_relative_to_client_row_count():
    source = tensors(*make_blobs(1100, 1), *make_blobs(40, 2), client=np.arange(1100) >= 1000)
    settings = {"method.name": "replay", "buffer.share": 0.1, "data.source": source}
    *_, state = simulate_rounds(plan_job(settings, base={"model.name": "mlp"}), map_in_process)
    assert [len(state.clients[client].buffer.ids) for client in (0, 1)] == [100, 10]
