"""The agreement that gives the server and every site the same job, from the sites' own data.

First the sites report what the readers need, such as their columns and periods. Then every host
runs the simulator's planner, which takes its statistics from sums over the sites.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from seasonfl.data.agreement import MIN_ROWS, Peers, get_peers, use_peers
from seasonfl.data.chronology import list_provisional_periods, mark_last_step_periods
from seasonfl.data.dataset import Dataset
from seasonfl.data.holdout import has_test_rows, subsample_test_rows
from seasonfl.data.sources import Sources
from seasonfl.data.tabular.encodings import attach_text_encoder
from seasonfl.federation.evaluation.forward import has_forward_scores
from seasonfl.federation.job import Job
from seasonfl.flower.agreement.disclosure import remove_private_rows
from seasonfl.flower.agreement.reports import (
    MissingAnswer,
    Report,
    ServerPeers,
    SitePeers,
    Sums,
    merge_reports,
)
from seasonfl.flower.agreement.site_sources import SiteSources
from seasonfl.flower.bundles.loader import HostJob, load_shard_job
from seasonfl.flower.bundles.manifest import ClientManifest, DeploymentManifest, ServerManifest
from seasonfl.flower.bundles.validation import plan_supported_job
from seasonfl.flower.hosts import CREDENTIALS_DIRECTORY, STATE_DIRECTORY
from seasonfl.runner.baselines import LOCAL
from seasonfl.runner.execution.outputs import describe_arm
from seasonfl.runner.execution.period_digests import compute_row_digests
from seasonfl.runner.planning.defaults import resolve_image_size
from seasonfl.runner.planning.feature_extraction import attach_features
from seasonfl.runner.planning.planner import Planner
from seasonfl.settings.layers import FlatSettings
from seasonfl.settings.schema import Settings
from seasonfl.utils.errors import InputError, RunFailed
from seasonfl.utils.files import compute_digest, write_atomically
from seasonfl.utils.hardware import detect_hardware
from seasonfl.utils.source_digest import compute_run_code_digest

_REPORT_TASK = "report"
_SUM_TASK = "sum"
_SUMMARY_TOPIC = "summary"


class Nodes(Protocol):
    """The server's connection to the sites that take part in a run."""

    def gather_replies(self, task: str, request: Any) -> dict[int, Any]:
        """Return each reply by the index of its site in the manifest."""

    def sum_arrays(self, task: str, request: Any) -> dict[str, np.ndarray]: ...


class Agreement(NamedTuple):
    """The server's result. Its jobs have no rows but those of a public test set."""

    job: Job
    local_job: Job | None
    """The job in which each site trains alone, if that baseline applies."""
    description: dict[str, Any]
    """The fields of the `ArmResult`, except its runs."""
    node_indices: list[int]
    """For each client, the index of its site in the manifest."""
    first_periods: list[int]
    """For each client, the first period in which it has training rows."""
    has_held_out_rows: bool


class DataSummary(NamedTuple):
    """A site's last report."""

    data: Dataset
    """The site's data set without its rows."""
    digests: dict[str, str]
    """By period, a digest of the rows so far. Only the site has its key."""


class SiteData:
    """One site's rows, and its side of the agreement."""

    def __init__(
        self,
        bundle_directory: Path,
        manifest: ClientManifest,
        data_path: Path | None,
        overrides: FlatSettings | None = None,
    ) -> None:
        self._manifest = manifest
        self._bundle_directory = bundle_directory
        self._answers: dict[str, Any] = {}
        self._sums: Sums = {}
        self._step: Callable[[], object] | None = None
        self._job: Job | None = None
        self.tasks: dict[str, Callable[[Any], Any]] = {}
        if manifest.shards:
            if data_path or overrides:
                raise InputError("this bundle holds its rows; for --data, prepare with --sites")
            self._job = attach_features(load_shard_job(bundle_directory, manifest))
            self.client_index = manifest.shards.client_index
            return
        self.tasks = {_REPORT_TASK: self._create_report, _SUM_TASK: self._compute_sums}
        self._settings = manifest.create_site_settings(bundle_directory, data_path, overrides or {})
        self._sources = SiteSources(manifest.site, self._settings.privacy)
        self._planner = _HostPlanner(manifest, self._sources)
        self._create_report({})  # finds most errors in the files before the site connects

    @property
    def job(self) -> Job:
        if self._job is None:
            raise RunFailed("the sites have not agreed on a job")
        return self._job

    @cached_property
    def client_index(self) -> int:
        return int(self.job.data.train.client[0])  # type: ignore[index]

    def plan_local_job(self) -> Job:
        """Plan the job in which each site trains alone."""
        with use_peers(self._create_peers(self._settings)):
            return self._plan_job(self._settings.model_copy(update={"control": LOCAL}))

    def _create_peers(self, settings: Settings) -> Peers:
        if _has_secret_rows(settings):  # nothing may depend on the rows, or on the server
            return Peers()
        return SitePeers(settings.data, self._answers, self._sums)

    def _create_report(self, answers: dict[str, Any]) -> Report:
        """Read the data as far as `answers` allow, and return the next report."""
        if self._job:
            raise RunFailed("the sites have already agreed on a job; start the site again")
        self._answers = answers
        try:
            self._settings = resolve_image_size(self._settings, self._load_dataset())
            data = self._load_dataset()
        except MissingAnswer as missing:
            assert isinstance(missing.reply, Report)
            return missing.reply
        digests = {}
        if data.periods and data.is_table and not _has_secret_rows(self._settings):
            key = (self._bundle_directory / CREDENTIALS_DIRECTORY / "node.key").read_bytes()
            pairs = zip(data.periods, compute_row_digests(data).training, strict=True)
            digests = {period: compute_digest(key, digest) for period, digest in pairs}
        return Report(_SUMMARY_TOPIC, DataSummary(remove_private_rows(data), digests))

    def _load_dataset(self) -> Dataset:
        with use_peers(self._create_peers(self._settings)):
            return self._planner.load_dataset(self._settings, self._manifest.seed)

    def _compute_sums(self, sums: Sums) -> dict[str, np.ndarray]:
        """Plan as far as `sums` allow, and return the terms of the next sums, or none."""
        self._sums = sums
        try:
            with use_peers(self._create_peers(self._settings)):
                if self._step:
                    get_peers().run_step(self._step)
                self._job = self._plan_job(self._settings)
        except MissingAnswer as missing:
            self._step = missing.step
            assert isinstance(missing.reply, dict)
            return missing.reply
        return {}

    def _plan_job(self, settings: Settings) -> Job:
        job = self._planner.plan_job(settings)
        data = job.data
        if not data.held_out:  # the server scores the public test set
            data = replace(data, test=data.test.select_rows(np.zeros(0, int)))
        return attach_features(replace(job, data=data))


def agree_on_job(bundle_directory: Path, manifest: ServerManifest, nodes: Nodes) -> Agreement:
    """Run the agreement on the server. It keeps what absent sites and earlier runs contributed."""
    if shards := manifest.shards:
        job: Job = attach_features(load_shard_job(bundle_directory, manifest))
        clients = list(range(len(manifest.sites)))
        return Agreement(
            job,
            None,
            shards.description,
            clients,
            shards.first_periods,
            shards.has_held_out_rows,
        )
    settings = Settings.model_validate(manifest.settings)
    path = bundle_directory / STATE_DIRECTORY / "agreement.pickle"
    record = _AgreementRecord.load(path, manifest)
    answers, summaries = _gather_reports(manifest, settings, nodes, record)
    data = _merge_summaries(summaries)
    sites = data.clients
    first_periods = [0] * len(sites)
    if "periods" in answers:
        sites = answers["periods"].sites
        first_periods = answers["periods"].first_periods
        record.discard_outdated_sums(summaries, answers["periods"], data.periods)

    planner = _HostPlanner(manifest, _FixedSources(data))
    request_sums = partial(nodes.sum_arrays, _SUM_TASK)
    peers = Peers() if _has_secret_rows(settings) else ServerPeers(record.sums, request_sums)
    local_job = None
    with use_peers(peers):
        job = planner.plan_job(settings)
        has_held_out_rows = data.held_out and has_test_rows(data)
        if LOCAL in manifest.baselines and has_forward_scores(job) and len(sites) > 1:
            with suppress(InputError):
                local_job = planner.plan_job(settings.model_copy(update={"control": LOCAL}))
    request_sums(record.sums)  # completes the sites' jobs
    record.save(path)

    assert isinstance(job, HostJob)
    description = describe_arm(job, Path(manifest.experiment_directory))
    description["data"].pop("label_digest", None)
    description["data"] |= job.spec.privacy.filter_publishable(job.sizes)
    return Agreement(
        attach_features(job),
        local_job,
        {"label": manifest.label, **description},
        [manifest.sites.index(site) for site in sites],
        first_periods,
        has_held_out_rows,
    )


@dataclass
class _AgreementRecord:
    """The server's record of an agreement, from which the next run's agreement starts."""

    key: str
    reports: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The content of the latest reports, by topic and site."""
    digests: dict[str, dict[str, str]] = field(default_factory=dict)
    """Each site's `DataSummary.digests` when `sums` were taken."""
    periods: list[str] = field(default_factory=list)
    sums: Sums = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path, manifest: ServerManifest) -> "_AgreementRecord":
        """Load the record in `path`, or return an empty one if it is of another experiment."""
        certificate = (path.parents[1] / CREDENTIALS_DIRECTORY / "server.crt").read_bytes()
        key = compute_digest(certificate, manifest.settings, manifest.seed, manifest.quick)
        code_digest = compute_run_code_digest()
        if path.exists():
            stored_code_digest, record = pickle.loads(path.read_bytes())
            if record.key == key:
                return record if stored_code_digest == code_digest else replace(record, sums={})
        return cls(key)

    def save(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        write_atomically(path, pickle.dumps((compute_run_code_digest(), self)))

    def discard_outdated_sums(
        self, summaries: dict[str, DataSummary], answer: Any, periods: list[str]
    ) -> None:
        """Keep the sums of the leading periods in which no site has new or corrected rows."""
        kept = set()
        for key, period, old_period in zip(answer.keys, periods, self.periods, strict=False):
            for site, summary in summaries.items():
                old_digest = self.digests.get(site, {}).get(period)
                has_rows = key in self.reports["periods"][site].periods
                is_changed = old_digest != summary.digests.get(period) if old_digest else has_rows
                if is_changed or period != old_period:
                    break
            else:
                kept.add(period)
                continue
            break
        self.sums = {key: total for key, total in self.sums.items() if key[1] in kept}
        self.periods = periods
        # The new sums lack the rows of an absent site, so its return must renew them.
        self.digests = {
            site: {period: digest for period, digest in digests.items() if period in kept}
            for site, digests in self.digests.items()
        } | {site: summary.digests for site, summary in summaries.items()}


def _gather_reports(
    manifest: ServerManifest, settings: Settings, nodes: Nodes, record: _AgreementRecord
) -> tuple[dict[str, Any], dict[str, DataSummary]]:
    """Answer the sites' reports until they have read their data, and return the summaries too."""
    answers: dict[str, Any] = {}
    while True:
        replies = nodes.gather_replies(_REPORT_TASK, answers)
        reports = {manifest.sites[node]: report for node, report in replies.items()}
        topics = {site: report.topic for site, report in reports.items()}
        topic = next(iter(topics.values()))
        if len(set(topics.values())) > 1 or topic in answers:
            raise RunFailed(f"the sites' data are of different kinds; they report on {topics}")
        contents = {site: report.content for site, report in reports.items()}
        if topic == _SUMMARY_TOPIC:
            return answers, contents
        stored = record.reports[topic] = record.reports.get(topic, {}) | contents
        ordered = {site: stored[site] for site in manifest.sites if site in stored}
        answers[topic] = merge_reports(topic, ordered, settings.data)


def _merge_summaries(summaries: dict[str, DataSummary]) -> Dataset:
    """Return the first site's data set, after checking that the others have the same inputs."""
    (first_site, (data, _)), *others = summaries.items()
    for site, (other, _) in others:
        if (other.input_shape, other.numeric_count) != (data.input_shape, data.numeric_count):
            raise RunFailed(
                f"site {site} has inputs of shape {other.input_shape}, and site {first_site} of "
                f"shape {data.input_shape}; give both the same kind of data and times"
            )
    return data


def _has_secret_rows(settings: Settings) -> bool:
    return settings.privacy.enabled and not settings.privacy.seeded


class _FixedSources(Sources):
    """The server's data set, which has no training rows."""

    def __init__(self, data: Dataset) -> None:
        super().__init__()
        self._data = data

    def get(self, settings: Any, seed: int = 0) -> Dataset:
        return subsample_test_rows(self._data, settings.max_test or len(self._data.test))


class _HostPlanner(Planner):
    """Plans the manifest's arm on one host's `sources`."""

    def __init__(self, manifest: DeploymentManifest, sources: Sources) -> None:
        super().__init__(detect_hardware("cpu"), manifest.precision, manifest.quick, None, sources)
        self._manifest = manifest

    def load_dataset(self, settings: Settings, seed: int) -> Dataset:
        return self.sources.get(attach_text_encoder(settings), seed)

    def plan_job(self, settings: Settings) -> HostJob:
        job = plan_supported_job(self, self._manifest, settings, settings.control != LOCAL)
        return HostJob.from_job(job, *_count_rows(job))


def _count_rows(job: Job) -> tuple[list[list[int]], dict[str, Any]]:
    """Return each phase's classes and the sizes of the data, over all sites."""
    phases = job.spec.schedule.phases
    if not job.spec.privacy.pools_rows:
        return [job.get_phase_classes(phase) for phase in range(len(phases))], {}
    partitions = job.split.partitions[: len(phases)]
    counts = np.array([job.train.count_strata(partition.rows) for partition in partitions])
    row_counts = counts.sum(1, keepdims=True)
    counts = counts[:, : len(job.data.classes)]
    totals = counts.cumsum(0)
    has_class = (totals >= MIN_ROWS) & ((counts >= MIN_ROWS) | (totals - counts < MIN_ROWS))
    terms = np.c_[row_counts * (row_counts >= MIN_ROWS), has_class]
    peers = get_peers()
    name = f"rows and classes {compute_digest(job.data.classes)[:8]}"
    sums = peers.sum_by_phase(name, [phase.name for phase in phases], terms.__getitem__)
    test_row_count = len(job.data.test) * job.data.held_out
    sizes = np.array([job.data.rows_read, test_row_count])
    site_terms = np.r_[sizes * (sizes >= MIN_ROWS), mark_last_step_periods(job.data)]
    [sizes] = peers.sum_by_phase("sizes", [""], lambda _: site_terms)
    return [np.flatnonzero(total[1:]).tolist() for total in sums], {
        "rows": int(sizes[0]),
        "test_rows": int(sizes[1]) or len(job.data.test),
        "phase_rows": [int(total[0]) for total in sums],
        "provisional_periods": list_provisional_periods(job.data, sizes[2:]),
    }
