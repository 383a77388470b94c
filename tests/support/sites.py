"""Sites with their own files, and their agreement without any transport."""

from dataclasses import asdict

import numpy as np
import pytest

from seasonfl import Experiment
from seasonfl.flower.agreement.jobs import SiteData, agree_on_job
from seasonfl.flower.bundles.manifest import ClientManifest, ServerManifest
from seasonfl.flower.bundles.writer import write_bundles
from support.sales import BASE

SITES = ["a", "b", "c"]
SETTINGS = BASE | {"data.test_share": 0, "data.rounds_per_period": 1, "training.epochs": 1}


def prepare_sites(directory, settings, sites=SITES, secure=False):
    return write_bundles(Experiment(**settings), None, {}, directory, secure, "fp32", sites=sites)


def write_site_files(directory, frame):
    """Write each store's rows of `frame` as a CSV file, and return the paths by store."""
    paths = {store: directory / f"{store}.csv" for store in frame.store.unique()}
    for store, path in paths.items():
        frame[frame.store == store].to_csv(path, index=False)
    return paths


class DirectNodes:
    """Calls the sites' tasks directly, and records all that the server receives."""

    def __init__(self, bundle_root, paths):
        self.bundle_root = bundle_root
        self.manifest = ServerManifest.from_bundle(bundle_root / "server")
        self.sites = {
            site: SiteData(bundle_root / site, ClientManifest.from_bundle(bundle_root / site), path)
            for site, path in paths.items()
        }
        self.replies = []

    def gather_replies(self, task, request):
        replies = {
            self.manifest.sites.index(name): site.tasks[task](dict(request))
            for name, site in self.sites.items()
        }
        self.replies += replies.values()
        return replies

    def sum_arrays(self, task, request):
        replies = list(self.gather_replies(task, request).values())
        return {key: sum(reply[key] for reply in replies) for key in replies[0]}

    def run_agreement(self):
        return agree_on_job(self.bundle_root / "server", self.manifest, self)


def list_scaling_values(spec, last_round=None):
    """Flatten the rounds, scales, input maps and task fields of `spec` up to `last_round`."""
    values = []
    for number in range(1, (last_round or spec.schedule.round_count) + 1):
        step = spec.get_rescaling(number)
        values += [step.round, *(step.scaling.mean or []), *(step.scaling.std or [])]
        values += [*step.slope, *step.intercept]
        for value in asdict(step.task).values():
            values += (
                value
                if isinstance(value, list)
                else [str(value) if isinstance(value, dict) else value]
            )
    return values


def assert_same_job(nodes, agreement, expected):
    """Check that the hosts' jobs are the simulator's `expected` job, split by client."""
    for job in [agreement.job, *(site.job for site in nodes.sites.values())]:
        assert (job.data.clients, job.data.periods) == (
            expected.data.clients,
            expected.data.periods,
        )
        for spec, expected_spec in [
            (job.spec, expected.spec),
            (job.saved_spec, expected.saved_spec),
        ]:
            assert list_scaling_values(spec) == pytest.approx(
                list_scaling_values(expected_spec), abs=1e-6
            )
    for site in nodes.sites.values():
        data = site.job.get_client_data(site.client_index)
        expected_data = expected.get_client_data(site.client_index)
        assert data.key == expected_data.key
        for phase in range(len(expected.spec.schedule.phases)):
            ids = data.get_shard(phase)
            expected_ids = expected_data.get_shard(phase)
            for name in ("random_keys", "labels"):
                values = getattr(data.samples, name)[ids]
                np.testing.assert_allclose(values, getattr(expected.train, name)[expected_ids])
            inputs = data.samples.get_inputs(ids)
            np.testing.assert_allclose(inputs, expected.train.get_inputs(expected_ids), atol=1e-6)
        if expected.data.held_out:
            is_site_row = expected.test_clients == site.client_index
            np.testing.assert_allclose(site.job.data.test.y, expected.data.test.y[is_site_row])
