"""A host's job, and its loading from a rehearsal's bundle, which holds encoded rows by phase."""

from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from seasonfl.data.dataset import Dataset, Rows
from seasonfl.data.drift import shards
from seasonfl.data.drift.partition import Partition
from seasonfl.data.drift.samples import Samples
from seasonfl.data.drift.schedule import Schedule
from seasonfl.data.drift.split import Split
from seasonfl.data.tasks import get_task_class
from seasonfl.features.spec import ExtractorConfig, ExtractorSpec
from seasonfl.federation.algorithms.selection import create_algorithm
from seasonfl.federation.job import Job
from seasonfl.flower.bundles.manifest import DeploymentManifest, ShardMetadata
from seasonfl.privacy import Population, participation
from seasonfl.runner.planning.components import build_run_spec, create_components
from seasonfl.settings.schema import Settings
from seasonfl.training.run_spec import Rescaling, RunSpec
from seasonfl.utils.errors import InputError
from seasonfl.utils.hardware import detect_hardware
from seasonfl.utils.randomness import create_generator, draw_keyed_uniforms

TEST_FILE = "test.npz"
UNTRAINED_FILE = "untrained.npz"
"""The rows that are scored and in no phase, such as those whose labels arrive later."""
_ROW_FIELDS = [row_field.name for row_field in fields(Rows)]

NamedArrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class HostJob(Job):
    """A job with one host's rows, and the facts that the simulator derives from all rows."""

    phase_classes: list[list[int]]
    sizes: dict[str, Any]
    """The fields of `DataSizes` that depend on all hosts' rows."""
    sample_arrays: NamedArrays = field(default_factory=dict)
    """In a rehearsal, the simulator's draws for each sample id, which depend on the other rows."""

    @classmethod
    def from_job(cls, job: Job, phase_classes: list[list[int]], sizes: dict[str, Any]) -> Self:
        values = {job_field.name: getattr(job, job_field.name) for job_field in fields(Job)}
        return cls(**values, phase_classes=phase_classes, sizes=sizes)

    @cached_property
    def refit_job(self) -> Job:
        return HostJob.from_job(super().refit_job, [*self.phase_classes, []], self.sizes)

    @cached_property
    def train(self) -> Samples:
        samples = super().train
        return replace(samples, random_keys=self.sample_arrays.get("train", samples.random_keys))

    @cached_property
    def test(self) -> Samples:
        samples = super().test
        return replace(samples, random_keys=self.sample_arrays.get("test", samples.random_keys))

    @cached_property
    def test_clients(self) -> np.ndarray:
        return self.sample_arrays.get("test_clients", super().test_clients)

    def get_phase_classes(self, phase: int) -> list[int]:
        return self.phase_classes[phase]

    def _is_first_holder(self, client: int, ids: np.ndarray) -> np.ndarray:
        mask = self.sample_arrays.get("is_first_holder")
        return super()._is_first_holder(client, ids) if mask is None else mask[ids]


def load_shard_job(bundle_directory: Path, manifest: DeploymentManifest) -> HostJob:
    """Load a host's job from a bundle with shards. The server's has no training rows."""
    metadata = manifest.shards
    assert metadata is not None
    client = metadata.client_index
    test_arrays = dict(np.load(bundle_directory / TEST_FILE))
    untrained = dict(np.load(bundle_directory / UNTRAINED_FILE))
    data = Dataset(_create_rows(untrained), _create_rows(test_arrays), **metadata.dataset_fields)
    spec = _load_run_spec(manifest, metadata, data)
    phase_shards = [
        dict(np.load(bundle_directory / shards.format_file_name(index, phase.name, client)))
        if client >= 0
        else untrained
        for index, phase in enumerate(spec.schedule.phases)
    ]
    columns = {
        name: np.concatenate(
            [
                _get_column(shard, name, index)
                for index, shard in enumerate([*phase_shards, untrained])
            ]
        )
        for name in [*_ROW_FIELDS, "rows"]
        if name in untrained
    }
    # A row may occur in several phases.
    row_ids, first_indices = np.unique(columns["rows"], return_index=True)
    phase_rows = [np.searchsorted(row_ids, shard["rows"]) for shard in phase_shards]
    if spec.settings.privacy.protects_rows:
        _check_privacy_accounting(phase_rows, len(row_ids), spec, data)
    data = replace(
        data,
        train=_set_client(_create_rows(columns).select_rows(first_indices), client, data),
        test=_set_client(data.test, client, data),
    )
    client_count = spec.settings.federation.clients
    partitions = [
        Partition.from_assignment(rows, np.full(len(rows), client), client_count)
        for rows in phase_rows
    ]
    split = Split.from_partitions(partitions, spec.schedule, data, spec.seed)
    split = replace(split, sizes=np.full(client_count, metadata.client_size))

    # Prepared shards carry the simulator's random keys. Rows that a site supplies get new ones.
    rng = create_generator(spec.seed, "own rows", split.keys.item(client))
    row_keys = draw_keyed_uniforms(rng, row_ids.astype("u8"))
    random_keys = np.tile(row_keys, len(spec.schedule.transforms))
    arrays = {"train": random_keys, "is_first_holder": np.ones(len(random_keys), bool)}
    for partition, shard in zip(split.partitions, phase_shards, strict=True):
        if len(shard.get("random_keys", [])) == len(partition.rows) > 0:
            random_keys[partition.rows] = shard["random_keys"]
            arrays["is_first_holder"][partition.rows] = shard.get("is_first_holder", True)
    if client >= 0:
        arrays["test_clients"] = np.full(len(data.test), client)
    if "random_keys" in test_arrays:
        arrays["test"] = test_arrays["random_keys"]
    return HostJob(
        manifest.name, manifest.arm, spec, split, data, metadata.phase_classes, {}, arrays
    )


def _load_run_spec(manifest: DeploymentManifest, metadata: ShardMetadata, data: Dataset) -> RunSpec:
    """Build the planner's spec again, for this host's CPU."""
    settings = Settings.model_validate(manifest.settings)
    task = get_task_class(data.task)(**metadata.task_fields)
    hardware = detect_hardware("cpu")
    input_shape = data.input_shape
    extractor = None
    if stored := metadata.extractor:
        extractor = ExtractorSpec(
            ExtractorConfig.from_settings(settings.model, input_shape, manifest.seed),
            hardware.device,
            manifest.precision,
            stored.width,
            stored.weights_digest,
            stored.fingerprint,
            stored.revisions,
        )
        input_shape = (extractor.width,)
    schedule = Schedule.from_phases(
        settings.phases or [], settings.drift, task.strata, uses_final_labels=False
    )
    return build_run_spec(
        settings,
        manifest.seed,
        create_components(settings, create_algorithm(settings).method, task, input_shape),
        task=task,
        schedule=schedule.replace_round_count(settings.rounds),
        population=_create_population(settings, task.strata, data),
        hardware=hardware,
        precision=manifest.precision,
        extractor=extractor,
        scaling=metadata.scaling,
        rescalings=tuple(Rescaling.from_dict(step, type(task)) for step in metadata.rescalings),
    )


def _create_rows(arrays: NamedArrays) -> Rows:
    values: dict[str, Any] = {name: arrays.get(name) for name in _ROW_FIELDS}
    values["x"] = torch.from_numpy(arrays["x"])
    return Rows(**values)


def _set_client(rows: Rows, client: int, data: Dataset) -> Rows:
    return (
        replace(rows, client=np.full(len(rows), client)) if data.clients and client >= 0 else rows
    )


def _get_column(shard: NamedArrays, name: str, phase: int) -> np.ndarray:
    """Return the array `name`. A site's own file may omit those that its phase determines."""
    if name in shard:
        return shard[name]
    if name in ("x", "y", "rows", "present"):
        raise InputError(f"the .npz file of phase {phase} needs the array `{name}`")
    return np.full(len(shard["rows"]), phase if name.endswith("period") else 0)


def _check_privacy_accounting(
    phase_rows: list[np.ndarray], row_count: int, spec: RunSpec, data: Dataset
) -> None:
    """Raise InputError if a site's shards have a row in more phases than the accountant assumes."""
    is_in_phase = np.zeros((row_count, len(phase_rows)), bool)
    for phase, rows in enumerate(phase_rows):
        is_in_phase[rows, phase] = True
    population = _create_population(spec.settings, spec.task.strata, data)
    is_covered = [
        is_in_phase[:, phases].sum(1) == is_in_phase.sum(1)
        for phases in participation.get_phase_sets(spec.schedule, population)
    ]
    if not np.any(is_covered, 0).all():
        raise InputError(
            "an id in `rows` occurs in the .npz files of phases that the privacy accounting "
            "assumes to be disjoint"
        )


def _create_population(settings: Settings, strata: list[str], data: Dataset) -> Population:
    return Population(settings.federation.clients, strata, bool(data.clients), bool(data.periods))
