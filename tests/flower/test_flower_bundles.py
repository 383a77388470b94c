"""The contents of deployment bundles, and which files writing them may replace."""

import numpy as np
import pandas as pd
import pytest
from support.datasets import TOY
from support.jobs import plan_job
from support.sales import create_sales

from seasonfl import Experiment, InputError
from seasonfl.features.random_patches import RandomPatches
from seasonfl.runner.planning.feature_extraction import attach_features

pytest.importorskip("flwr")
from support.flower_federation import clear_shards
from support.sites import SETTINGS, SITES, DirectNodes, assert_same_job

from seasonfl.flower.agreement.jobs import SiteData
from seasonfl.flower.bundles.loader import load_shard_job
from seasonfl.flower.bundles.manifest import ClientManifest, ServerManifest
from seasonfl.flower.bundles.writer import write_bundles
from seasonfl.flower.loopback import run_on_loopback


def write_toy_bundles(output_directory, client_count=3):
    return write_bundles(
        Experiment(**TOY | {"federation.clients": client_count}, seed=5), None, {}, output_directory
    )


def load_server_job(bundle_root):
    directory = bundle_root / "server"
    return load_shard_job(directory, ServerManifest.from_bundle(directory))


def read_files(bundle_root):
    return {file: file.read_bytes() for file in bundle_root.rglob("*") if file.is_file()}


def write_user_file(file):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("user content")
    return file


def test_removing_clients_deletes_only_generated_files(tmp_path):
    bundle_root = write_toy_bundles(tmp_path, client_count=4)
    clear_shards(bundle_root, 0, [3])
    user_files = [
        write_user_file(bundle_root / "client2" / "notes.txt"),
        write_user_file(bundle_root / "client2024" / "rows.csv"),
    ]
    user_files += bundle_root.glob("client3/phase0_*.npz")
    write_toy_bundles(tmp_path, client_count=2)
    assert {file for file in bundle_root.glob("client[23]*/**/*") if file.is_file()} == set(
        user_files
    )


def test_edited_shard_blocks_rewriting_bundles(tmp_path):
    bundle_root = write_toy_bundles(tmp_path)
    clear_shards(bundle_root, 1, [2])
    expected_files = read_files(bundle_root)
    with pytest.raises(InputError, match="phase1_Winter_client02.npz"):
        write_toy_bundles(tmp_path)
    assert read_files(bundle_root) == expected_files


@pytest.mark.parametrize(
    "name",
    [
        "flower/server/plan.json",
        "flower/flower.log",
        "metrics/experiment_flower_main.json",
        "models/experiment_flower_main/main-seed5.safetensors",
    ],
)
def test_user_file_is_not_overwritten(tmp_path, name):
    file = write_user_file(tmp_path / name)
    with pytest.raises(InputError, match=file.name):
        run_on_loopback(write_toy_bundles(tmp_path), tmp_path)
    assert file.read_text() == "user content"


def test_bundle_contains_only_its_client_rows(tmp_path):
    files = (write_toy_bundles(tmp_path) / "client1").glob("phase*.npz")
    expected_rows = [shards.get_shard(1) for shards in plan_job({"seed": 5}).split.partitions]
    actual_rows = np.concatenate([np.load(file)["rows"] for file in files])
    assert sorted(actual_rows) == sorted(np.concatenate(expected_rows))


def test_host_features_match_the_simulator(tmp_path):
    settings = TOY | {"model.features": "random-patches", "model.filters": 2}
    settings["phases.Winter.noise"] = 0.1
    bundle_root = write_bundles(Experiment(**settings), None, {}, tmp_path)
    job = plan_job(base=settings)
    manifest = ClientManifest.from_bundle(bundle_root / "client1")
    data = SiteData(bundle_root / "client1", manifest, None).job.get_client_data(1)
    simulated = job.train.get_inputs(job.get_client_data(1).get_current_ids(3))
    assert data.samples.get_inputs(data.get_current_ids(3)).equal(simulated)
    ids = np.arange(400)
    server_job = attach_features(load_server_job(bundle_root))
    assert server_job.test.get_inputs(ids).equal(job.test.get_inputs(ids))


def test_hosts_keep_the_extractor_revisions(tmp_path, monkeypatch):
    revisions = {"owner/network": "0123abcd"}
    constant = property(lambda _: revisions, lambda *_: None)
    monkeypatch.setattr(RandomPatches, "revisions", constant, raising=False)
    settings = TOY | {"model.features": "random-patches", "model.filters": 2}
    bundle_root = write_bundles(Experiment(**settings), None, {}, tmp_path)
    assert load_server_job(bundle_root).spec.extractor.revisions == revisions


def test_server_job_has_no_training_data(tmp_path):
    job = load_server_job(write_toy_bundles(tmp_path))
    assert len(job.data.train) == 0
    assert [job.get_phase_classes(phase) for phase in range(3)] == [[0, 1, 2, 3], [0, 1], [2, 3]]


def test_rehearsal_writes_one_table_per_named_client(tmp_path):
    frame = create_sales(day_count=45)
    settings = SETTINGS | {"data.source": frame}
    bundle_root = write_bundles(Experiment(**settings), None, {}, tmp_path)
    assert set(pd.read_csv(bundle_root / "client1" / "data.csv").store) == {"b"}
    assert not list(bundle_root.rglob("*.npz"))
    for index, site in enumerate(SITES):
        (bundle_root / f"client{index}").rename(bundle_root / site)
    nodes = DirectNodes(bundle_root, dict.fromkeys(SITES))
    assert_same_job(nodes, nodes.run_agreement(), plan_job(base=settings))
