"""The default for sites with their own data: every sum is masked, and two sites suffice."""

import io

import numpy as np
import pytest
import torch
from support import networks
from support.datasets import TOY
from support.jobs import plan_job, run_job
from support.sales import create_sales

from seasonfl import Algorithm, InputError, RunFailed

pytest.importorskip("flwr")
from flwr.app import Message
from support.flower_federation import (
    DEAD,
    FIRST_NODE_ID,
    RESTARTED,
    InProcessGrid,
    assert_matches_simulator,
    create_bundles,
    get_stage,
    read_run,
    run_in_process,
    to_approx,
)
from support.sites import SETTINGS, prepare_sites, write_site_files

from seasonfl.flower.bundles.manifest import ClientManifest, ServerManifest
from seasonfl.flower.messages import protocol, updates
from seasonfl.flower.server.program import run_federation
from seasonfl.flower.transport import fixed_point, secure_aggregation
from seasonfl.flower.transport.serialization import pack_value
from seasonfl.methods import Round
from seasonfl.methods.messages import Broadcast

NETWORK = SETTINGS | {"baselines": []}
BASE = {key: value for key, value in NETWORK.items() if key != "training.epochs"}
CLOSED_FORM = BASE | {"preset": "closed-form", "method.expansion": 0}
TREES = BASE | {"method.name": "boosted-trees", "method.exchanges": 16}
ENSEMBLE = BASE | {"preset": "ensemble", "method.exchanges": 20}
TWO_SITES = ["a", "b"]
SALES = create_sales(day_count=59)
slow = pytest.mark.slow


class Gathering(Algorithm):
    def run_round(self, server, cohort):
        cohort.apply_updates(cohort.gather_updates())


class IndirectGathering(Gathering):
    def run_round(self, server, cohort):
        super().run_round(server, cohort)


def create_grid(directory, settings, frame=SALES, sites=TWO_SITES, secure=None):
    bundle_root = prepare_sites(directory, settings, sites, secure)
    return InProcessGrid(bundle_root, write_site_files(directory, frame[frame.store.isin(sites)]))


def assert_same_forward_scores(directory, settings, frame):
    job = plan_job(settings | {"data.source": frame[frame.store.isin(TWO_SITES)]}, {})
    expected = run_job(job).record["forward"]
    forward = read_run(directory)["forward"]
    for key in ("scores", "clients"):
        assert forward[key] == to_approx(expected[key])


def create_planted_frame():
    """Return rows in which site b has the category `z` and the class `w` in one row only."""
    frame = SALES.assign(region=np.resize(["x", "y"], len(SALES)))
    is_planted = (frame.store == "b") & (frame.date == "2023-01-20")
    frame.loc[is_planted | (frame.store == "a") & (frame.date.dt.day % 3 == 0), "kind"] = "w"
    frame.loc[is_planted | (frame.store == "a") & (frame.date.dt.day % 4 == 0), "region"] = "z"
    return frame


def list_arrays(value):
    """Return every array in the nested `value`."""
    if isinstance(value, np.ndarray | torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    is_sequence = isinstance(value, list | tuple)
    return [array for item in value for array in list_arrays(item)] if is_sequence else []


def count_last_class(arrays):
    """Return the number of rows of the last class in the arrays of an update, or None."""
    extras = updates.unflatten_update(arrays).extras
    if any(name.startswith("mean.") for name in extras):
        extras = updates.to_raw_moments(extras)
    counts = extras.get("totals", extras.get("class_counts"))
    return None if counts is None else round(counts[-1].item())


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(CLOSED_FORM, id="closed form"),
        pytest.param(ENSEMBLE, id="ensemble", marks=slow),
    ],
)
def test_nothing_that_the_server_receives_singles_out_a_planted_row(
    tmp_path, monkeypatch, settings
):
    settings = settings | {"data.label": "kind", "data.task": "classification"}
    frame = create_planted_frame()
    unmasked = create_grid(tmp_path / "unmasked", settings, frame, secure=False)
    unmasked.run_federation()
    assert 1 in [count_last_class(reply) for reply in unmasked.get_replies("train") if reply]

    totals = []
    decode_sum = fixed_point.decode_sum

    def record_total(*arguments):
        totals.append(decode_sum(*arguments))
        return dict(totals[-1])

    monkeypatch.setattr(fixed_point, "decode_sum", record_total)
    grid = create_grid(tmp_path / "masked", settings, frame)
    grid.run_federation()
    assert_same_forward_scores(tmp_path / "masked", settings, frame)

    # A site's readable arrays are its scalar scores, and the rest is uniform over the modulus.
    replies = [reply for task, reply in grid.replies if task != "report"]
    assert {array.shape for array in list_arrays(replies)} == {()}
    records = grid.get_replies("collect_masked_vectors")
    digits = np.concatenate([np.load(io.BytesIO(item["masked_params"][1])) for item in records])
    assert np.histogram(digits, 4, (0, 2**32))[0] / len(digits) == pytest.approx(0.25, abs=0.03)
    counts = [count_last_class(total) for total in totals if ("senders",) in total]
    assert min(count for count in counts if count is not None) >= 3
    # Only site a reports the names.
    reports = [report.content for report in grid.get_replies("report")]
    assert sum("'w'" in repr(content) for content in reports if isinstance(content, dict)) == 1
    assert sum("'z'" in repr(content) for content in reports if isinstance(content, dict)) == 1


def test_one_remaining_site_stops_the_run_and_loses_nothing(tmp_path):
    grid = create_grid(tmp_path, CLOSED_FORM)
    with pytest.raises(RunFailed, match="--without leaves 1 of 2 clients; a secure sum needs 2"):
        run_federation(grid.bundle_root / "server", tmp_path, grid.create_transport(), ["b"])
    grid.faults[1, 2, "train"] = DEAD
    with pytest.raises(RunFailed, match="a secure sum needs 2 nodes, so start again"):
        grid.run_federation()

    grid = run_in_process(grid.bundle_root, data_paths=grid.data_paths)
    assert {number for _, number, task in grid.requests if task == "train"} == {2}
    assert read_run(tmp_path)["clients_answering"] == [2, 2]
    assert_same_forward_scores(tmp_path, CLOSED_FORM, SALES)


@slow
@pytest.mark.parametrize(
    "settings", [NETWORK, CLOSED_FORM, TREES], ids=["network", "ridge", "trees"]
)
def test_round_in_which_one_site_has_rows_is_omitted(tmp_path, capsys, settings):
    frame = SALES[(SALES.store == "a") | (SALES.date >= "2023-02")]
    assert create_grid(tmp_path, settings, frame).run_federation() == [0, 2]
    assert "which fewer than 2 clients have" in capsys.readouterr().out


@slow
def test_site_refuses_a_request_for_its_single_update(tmp_path):
    grid = create_grid(tmp_path, NETWORK)
    grid.run_federation()
    broadcast = Broadcast(Round(1, 0, 0, False), {}, {}, 0)
    request = protocol.TrainRequest("train_separately", broadcast, is_sum=False)
    content = pack_value((protocol.TRAIN_TASK, request))
    [reply] = grid.send_and_receive([Message(content, FIRST_NODE_ID, "query", group_id="1")])
    assert "which masking hides" in reply.error.reason


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"server.aggregation": "median"}, "server.aggregation"),
        ({"federation.staleness": 1}, "federation.staleness"),
        ({"method.name": f"{__file__}:Gathering"}, "Gathering gathers replies"),
    ],
)
def test_prepare_refuses_single_updates_unless_masking_is_disabled(tmp_path, changes, cause):
    with pytest.raises(InputError, match=f"{cause}.* pass --no-secure"):
        prepare_sites(tmp_path, NETWORK | changes, TWO_SITES, secure=None)
    assert not list(tmp_path.rglob("plan.json"))
    assert (prepare_sites(tmp_path, NETWORK | changes, TWO_SITES, secure=False) / "a").is_dir()


@slow
def test_site_refuses_a_gathering_call_that_prepare_cannot_find(tmp_path):
    grid = create_grid(tmp_path, NETWORK | {"method.name": f"{__file__}:IndirectGathering"})
    with pytest.raises(RunFailed, match="'train_separately' needs each site's own arrays"):
        grid.run_federation()
    assert not grid.get_replies("train")


@slow
@pytest.mark.parametrize("fault_index", [None, 0, 2])
def test_chunks_are_unmasked_only_after_all_are_collected(tmp_path, monkeypatch, fault_index):
    monkeypatch.setattr(secure_aggregation, "_CHUNK_DIGITS", 1000)
    settings = CLOSED_FORM | {"method.expansion": 24}
    grid = create_grid(tmp_path, settings)
    handle_message = grid.handle_message

    def restart_at_chunk(message):
        nonlocal fault_index
        request = (1, int(message.metadata.group_id), get_stage(message))
        is_collection = request[1:] == (2, "collect_masked_vectors")
        if is_collection and message.content["chunk"]["index"] == fault_index:
            grid.faults[request] = RESTARTED
            fault_index = None
        return handle_message(message)

    monkeypatch.setattr(grid, "handle_message", restart_at_chunk)
    assert grid.run_federation() == [2, 2] and not grid.faults and fault_index is None
    assert_same_forward_scores(tmp_path, settings, SALES)
    stages = [stage for node, number, stage in grid.requests if (node, number) == (0, 2)]
    stages = stages[stages.index("train") :]
    first_unmask = stages.index("unmask")
    assert stages[first_unmask:][:3] == ["unmask"] * 3
    assert "collect_masked_vectors" not in stages[first_unmask:]


@slow
def test_batch_norm_counter_takes_the_maximum_beside_a_masked_sum(tmp_path):
    model_name = f"{networks.__file__}:BatchNormNet"
    settings = TOY | {"model.name": model_name, "phases": [{"name": "Init", "rounds": 1}]}
    bundle_root = create_bundles(tmp_path, settings)
    for path in bundle_root.glob("*/plan.json"):
        path.write_text(path.read_text().replace('"masks_sums": false', '"masks_sums": true'))
    grid = run_in_process(bundle_root)
    assert [len(reply.clear) for reply in grid.get_replies("train")] == [1] * 3
    assert_matches_simulator(tmp_path, settings)


def test_masking_is_the_default_only_for_sites(tmp_path):
    for secure in (None, False):
        bundle_root = prepare_sites(tmp_path / str(secure), NETWORK, TWO_SITES, secure)
        assert ClientManifest.from_bundle(bundle_root / "a").masks_sums == (secure is None)
    with pytest.raises(InputError, match="at least 2 clients in a round, got 1; with --no-secure"):
        prepare_sites(tmp_path / "single", NETWORK, ["a"], secure=None)
    bundle_root = create_bundles(tmp_path / "rehearsal", TOY, secure=None)
    assert not ServerManifest.from_bundle(bundle_root / "server").masks_sums
