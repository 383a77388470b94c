"""Splits pooled data into the bundles of a rehearsal.

A table that names its clients becomes one CSV file for each, which is read as a real site's. The
simulator assigns any other rows by pooled draws, so those are written as encoded shards.
"""

import csv
import io
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from seasonfl.data import sources
from seasonfl.data.agreement import MIN_ROWS
from seasonfl.data.dataset import Rows
from seasonfl.data.drift import shards
from seasonfl.data.settings_checks import TABLE_FORMAT_KEYS
from seasonfl.data.tabular import labels
from seasonfl.data.tabular.table import Table, from_frame, read_tables
from seasonfl.federation.evaluation.forward import has_forward_scores
from seasonfl.federation.job import Job
from seasonfl.flower.agreement import disclosure
from seasonfl.flower.bundles import validation
from seasonfl.flower.bundles.loader import TEST_FILE, UNTRAINED_FILE
from seasonfl.flower.bundles.manifest import (
    ClientManifest,
    DeploymentManifest,
    ExtractorMetadata,
    ShardMetadata,
)
from seasonfl.privacy.budget import DifferentialPrivacy
from seasonfl.runner.execution.outputs import describe_arm
from seasonfl.runner.planning.planner import Planner
from seasonfl.settings.data import DataSettings, FrameReference
from seasonfl.settings.schema import Settings

_TABLE_FILE = "data.csv"

Files = dict[str, bytes]
Bundles = tuple[tuple[DeploymentManifest, Files], list[tuple[ClientManifest, Files]]]
"""The manifest and the data files of the server, and of each client."""


def split_pooled_data(
    manifest: DeploymentManifest, settings: Settings, planner: Planner, directory: Path
) -> Bundles:
    """Plan the arm of `manifest` on the pooled data, and return each host's share of it."""
    job = validation.plan_supported_job(planner, manifest, settings, saves_model=False)
    if _can_be_agreed(job) and (table := _read_table(settings.data)):
        return _split_table(manifest, job, table)
    disclosure.check_fitted_rows(job)
    return _split_shards(manifest, job, directory)


def _can_be_agreed(job: Job) -> bool:
    """Return whether sites with their own files would arrive at `job`."""
    data = job.data
    settings = job.spec.settings
    train = data.train
    if train.client is None or not (data.is_table and data.held_out):
        return False
    for codes in (train.period, train.y if data.classes else None):
        if codes is not None:
            counts = np.zeros((codes.max() + 1, len(data.clients)), int)
            np.add.at(counts, (codes, train.client), 1)
            if counts.max(1).min() < MIN_ROWS:
                return False
    has_pooled_phases = any(phase.samples or phase.shares for phase in settings.phases or [])
    # The saved model reads the format of the sites' files, which must be that of the source.
    has_custom_format = any(
        getattr(settings.data, key) != DataSettings.model_fields[key].default
        for key in TABLE_FORMAT_KEYS
    )
    return not (has_pooled_phases or has_custom_format or settings.privacy.enabled)


def _read_table(settings: DataSettings) -> Table | None:
    """Read the source if it is a table."""
    if isinstance(settings.source, FrameReference):
        return from_frame(settings.source.frame, settings)
    paths = sources.get_paths(settings)
    if not paths or not settings.label:
        return None
    return read_tables(sources.list_source_files(paths[0]), settings, settings.label)[0]


def _split_table(manifest: DeploymentManifest, job: Job, table: Table) -> Bundles:
    data = job.data
    settings = job.spec.settings.data
    client_column = table[str(settings.client)]
    names = {column.name for column in table.columns} - table.unnamed_columns
    names -= table.column_errors.keys()
    columns = [
        column
        for column in [*table.columns, *table.origin_columns.values()]
        if column.name in names or data.roles.get(column.name, "left out") != "left out"
    ]
    cells = [np.array(column.distinct[0], object)[column.distinct[1]] for column in columns]
    clients = labels.find_category_indices(client_column, data.clients, settings.spelling)
    values = manifest.settings["data"] | {
        "task": data.task,
        "decimal": data.input_options["decimal"],
    }
    manifest = manifest.model_copy(update={"settings": manifest.settings | {"data": values}})
    bundles = []
    for client, name in enumerate(data.clients):
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(column.name for column in columns)
        writer.writerows(zip(*(column[clients == client] for column in cells), strict=True))
        client_manifest = ClientManifest(**dict(manifest), site=name, data_path=_TABLE_FILE)
        bundles.append((client_manifest, {_TABLE_FILE: text.getvalue().encode()}))
    return (manifest, {}), bundles


def _split_shards(manifest: DeploymentManifest, job: Job, directory: Path) -> Bundles:
    spec = job.spec
    public = disclosure.remove_private_rows(disclosure.redact_categories(job))
    description = describe_arm(job, directory)
    description["data"].pop("label_digest", None)  # it would confirm a guessed label
    first_periods = [0] * job.split.client_count
    if job.data.periods and spec.privacy.pools_rows:
        has_rows = [partition.sizes > 0 for partition in job.split.partitions]
        first_periods = np.argmax(has_rows, axis=0).tolist()
    extractor = None
    if spec.extractor:
        extractor = ExtractorMetadata(
            width=spec.extractor.width,
            weights_digest=spec.extractor.weights,
            fingerprint=spec.extractor.fingerprint,
            revisions=spec.extractor.revisions,
        )
    metadata = ShardMetadata(
        dataset_fields={field.name: getattr(public, field.name) for field in fields(public)[2:]},
        task_fields=asdict(spec.task),
        scaling=spec.scaling,
        rescalings=[asdict(rescaling) for rescaling in spec.rescalings],
        extractor=extractor,
        phase_classes=[job.get_phase_classes(phase) for phase in range(len(spec.schedule.phases))],
        first_periods=first_periods,
        has_held_out_rows=job.data.held_out and len(job.data.test) > 0,
        description={"label": manifest.label, **description},
    )
    settings = spec.settings
    if isinstance(spec.privacy, DifferentialPrivacy):  # calibration to ε takes seconds
        noise_multiplier = spec.privacy.noise_multiplier
        settings = settings.replace_values(
            "privacy", epsilon=None, noise_multiplier=noise_multiplier
        )
    values = settings.model_dump(mode="json", exclude_unset=True)
    manifest = manifest.model_copy(update={"settings": values, "shards": metadata})
    bundles = []
    for client in range(job.split.client_count):
        # The size of a synthetic client counts other clients' rows.
        size = job.split.sizes.item(client) if spec.privacy.pools_rows else 0
        client_manifest = ClientManifest(**dict(manifest), site=job.get_client_name(client))
        client_manifest.shards = metadata.model_copy(
            update={"client_index": client, "client_size": size}
        )
        bundles.append((client_manifest, _serialize_client_rows(job, client)))
    server_files = {
        TEST_FILE: _serialize_rows(public.test),
        UNTRAINED_FILE: _serialize_rows(public.train, rows=np.zeros(0, int)),
    }
    return (manifest, server_files), bundles


def _serialize_client_rows(job: Job, client: int) -> Files:
    train = job.data.train
    test = job.data.test
    data = job.get_client_data(client)
    # An index into the pooled table would depend on the other clients' rows.
    client_rows = np.arange(len(train))
    if train.client is not None:
        client_rows = np.flatnonzero(train.client == client)

    def serialize_train_rows(indices: np.ndarray, **arrays: np.ndarray) -> bytes:
        row_ids = np.searchsorted(client_rows, indices)
        return _serialize_rows(train.select_rows(indices), rows=row_ids, **arrays)

    files = {}
    for index, phase in enumerate(job.spec.schedule.phases):
        ids = data.get_shard(index)
        files[shards.format_file_name(index, phase.name, client)] = serialize_train_rows(
            ids % len(train),
            random_keys=job.train.random_keys[ids],
            is_first_holder=data.is_first_holder(ids),
        )
    untrained = client_rows[: len(client_rows) * has_forward_scores(job)]
    if train.client is None:
        untrained = untrained[client :: job.split.client_count]
    trained = np.concatenate([partition.rows for partition in job.split.partitions]) % len(train)
    files[UNTRAINED_FILE] = serialize_train_rows(np.setdiff1d(untrained, trained))
    held_out = np.flatnonzero((job.test_clients == client) & job.data.held_out)
    test_keys = job.test.random_keys.reshape(len(job.spec.schedule.transforms), len(test))
    files[TEST_FILE] = _serialize_rows(
        test.select_rows(held_out), random_keys=test_keys[:, held_out].ravel()
    )
    return files


def _serialize_rows(rows: Rows, /, **extra_arrays: np.ndarray) -> bytes:
    """Serialize `rows` and `extra_arrays` as an .npz file, omitting fields that are None."""
    arrays: dict[str, Any] = vars(rows) | {"x": rows.x.numpy()} | extra_arrays
    buffer = io.BytesIO()
    np.savez(buffer, **{name: array for name, array in arrays.items() if array is not None})
    return buffer.getvalue()
