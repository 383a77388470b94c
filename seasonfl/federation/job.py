"""One run to simulate: a spec, with the rows of all its clients and its test set."""

from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from seasonfl.data.dataset import Dataset
from seasonfl.data.drift import keyed_random
from seasonfl.data.drift.client_data import ClientData
from seasonfl.data.drift.phases import compute_class_weights
from seasonfl.data.drift.samples import Samples
from seasonfl.data.drift.schedule import Transform
from seasonfl.data.drift.split import Split
from seasonfl.data.holdout import merge_all_labels
from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.algorithms.selection import create_algorithm
from seasonfl.training.run_spec import RunSpec
from seasonfl.utils.randomness import create_generator, draw_keyed_uniforms

CLIENT_SAMPLE_SIZE = 20
_MAX_UNSAMPLED_CLIENTS = 64
"""With more clients, the `local` baseline, whose cost grows with their count, takes a sample."""
_MAX_CACHED_CLIENTS = 4096


class Refit(NamedTuple):
    """An unscored run that trains the saved model on the labels that the scored run excludes."""

    spec: RunSpec
    split: Split
    is_continuation: bool
    """Whether the refit extends the scored run by one period, instead of retraining on all rows."""


JobHeader = tuple[str, str, RunSpec, Split, Refit | None]


@dataclass(frozen=True, eq=False)
class Job:
    """The simulator's inputs for one run. A client sees only the spec and its `ClientData`."""

    key: str
    """The cache key, which is equal for jobs that give the same result."""
    name: str
    spec: RunSpec
    split: Split
    data: Dataset
    refit: Refit | None = field(default=None, kw_only=True)
    is_scored: bool = field(default=True, kw_only=True)

    @property
    def header(self) -> JobHeader:
        """The fields except `data`, which jobs share and which is sent to a worker only once."""
        return self.key, self.name, self.spec, self.split, self.refit

    @classmethod
    def from_header(cls, header: JobHeader, data: Dataset) -> "Job":
        key, name, spec, split, refit = header
        return cls(key, name, spec, split, data, refit=refit)

    @cached_property
    def algorithm(self) -> FederatedAlgorithm:
        return create_algorithm(self.spec.settings, self.spec.method)

    @cached_property
    def refit_job(self) -> "Job":
        refit = self.refit
        assert refit is not None
        data = self.data if refit.is_continuation else merge_all_labels(self.data)
        return Job(self.key, self.name, refit.spec, refit.split, data, is_scored=False)

    @property
    def saved_spec(self) -> RunSpec:
        """The spec of the run whose model is saved."""
        return self.refit.spec if self.refit else self.spec

    def get_view(self, round_number: int) -> "Job":
        """Return the job with its samples under the scaling of `round_number`."""
        first_round = self.spec.get_rescaling(round_number).round
        if not first_round:
            return self
        view = self._view_cache.get(first_round)
        if view is None:
            view = copy(self)
            vars(view).update(
                train=self.spec.rescale_samples(self.train, round_number),
                test=self.spec.rescale_samples(self.test, round_number),
                _view_cache={},
                _client_cache={},
            )
            self._view_cache.clear()
            self._view_cache[first_round] = view
        return view

    @cached_property
    def _view_cache(self) -> dict[int, "Job"]:
        """The most recent view, by the first round of its scaling."""
        return {}

    @cached_property
    def train(self) -> Samples:
        transform_count = len(self.spec.schedule.transforms)
        rng = create_generator(self.spec.seed, "lots")
        keys = keyed_random.compute_sample_keys(self.data, transform_count)
        random_keys = keyed_random.draw_uniform(rng, transform_count * len(self.data.train), keys)
        features = self.data.features.train if self.data.features else None
        return self.spec.create_samples(self.data.train, random_keys, features)

    @cached_property
    def test(self) -> Samples:
        sample_count = len(self.spec.schedule.transforms) * len(self.data.test)
        random_keys = create_generator(self.spec.seed, "test noise").random(sample_count)
        features = self.data.features.test if self.data.features else None
        return self.spec.create_samples(self.data.test, random_keys, features)

    @cached_property
    def test_clients(self) -> np.ndarray:
        """The client index of each test row: from the data, or else round-robin by class."""
        test = self.data.test
        client_count = self.split.client_count
        if test.client is not None:
            return np.minimum(test.client, client_count)
        return np.argsort(np.argsort(test.y, kind="stable")) % client_count

    @cached_property
    def _client_cache(self) -> dict[int, ClientData]:
        """The first clients' data, which a round with many exchanges needs many times."""
        return {}

    def get_client_data(self, client_index: int) -> ClientData:
        data = self._client_cache.get(client_index) or self._create_client_data(client_index)
        if client_index < _MAX_CACHED_CLIENTS:
            self._client_cache[client_index] = data
        return data

    def _create_client_data(self, client_index: int) -> ClientData:
        split = self.split
        return ClientData(
            self.train,
            self.spec.schedule,
            partial(split.get_shard, client_index),
            split.keys.item(client_index),
            split.delays.item(client_index),
            split.sizes.item(client_index),
            partial(self._is_first_holder, client_index),
            None if self._cumulative_sizes is None else self._cumulative_sizes[:, client_index],
        )

    @property
    def has_chronological_table(self) -> bool:
        """Whether the stages are a table's periods, each once and in order."""
        order = self.spec.schedule.order
        is_in_order = len(order) > 1 and order == list(range(len(order)))
        has_periods = self.data.is_table and bool(self.data.periods)
        return has_periods and is_in_order and not self.spec.control.mixes_phases

    @cached_property
    def _cumulative_sizes(self) -> np.ndarray | None:
        """By period and client, the rows so far, if a table's periods are the phases."""
        periods = self.data.train.training_period
        if periods is None or not self.has_chronological_table:
            return None
        sizes = np.zeros((len(self.data.periods) + 1, self.split.client_count), int)
        for period, partition in enumerate(self.split.partitions):
            is_new = periods[partition.rows % len(periods)] == period
            sizes[period] = np.bincount(partition.client_indices[is_new], minlength=sizes.shape[1])
        return sizes.cumsum(0)

    def count_joined_clients(self, round_number: int) -> int:
        """Count the clients up to the last one that has had rows by `round_number`."""
        sizes = self._cumulative_sizes
        # A privacy guarantee is for a fixed population.
        if sizes is None or not self.data.clients or self.spec.settings.privacy.enabled:
            return self.split.client_count
        period = min(self.spec.schedule.get_stage(round_number), len(sizes) - 1)
        return int(np.flatnonzero(sizes[period]).max(initial=0)) + 1

    @property
    def has_client_sample(self) -> bool:
        return self.split.client_count > _MAX_UNSAMPLED_CLIENTS

    def get_client_sample(self, period: int) -> np.ndarray:
        """Return a uniform sample of the clients so far, which is the same for every seed.

        It has the lowest random keys, so a client enters it when it joins or never.
        """
        client_count = self.count_joined_clients(self.spec.schedule.get_first_round(period))
        keys = self.split.keys[:client_count].astype(np.uint64)
        draws = draw_keyed_uniforms(create_generator(0, "client sample"), keys)
        return draws.argsort(kind="stable")[:CLIENT_SAMPLE_SIZE]

    def _is_first_holder(self, client: int, ids: np.ndarray) -> np.ndarray:
        return self._first_holders[ids] == client

    @cached_property
    def _first_holders(self) -> np.ndarray:
        """The client that holds each sample in the earliest phase that has it, or -1."""
        holders = np.full(len(self.train.random_keys), -1)
        for phase_partition in reversed(self.split.partitions):
            holders[phase_partition.rows] = phase_partition.client_indices
        return holders

    def get_client_name(self, client_index: int) -> str:
        has_names = len(self.data.clients) == self.split.client_count
        return self.data.clients[client_index] if has_names else str(client_index)

    def get_phase_classes(self, phase: int) -> list[int]:
        """Return the classes in the rows of `phase`, or in its settings if the rows are private."""
        spec = self.spec
        ids = self.split.partitions[phase].rows
        if not spec.task.has_classes:
            return []
        if spec.privacy.pools_rows and len(ids):
            return np.flatnonzero(self.train.count_strata(ids)).tolist()
        is_allowed = compute_class_weights(spec.schedule.phases[phase], spec.task.strata) > 0
        return sorted(np.array(spec.schedule.get_transform(phase).labels)[is_allowed].tolist())

    def get_client_transform(self, client: int, phase: int) -> Transform:
        schedule = self.spec.schedule
        [index] = schedule.get_transform_indices(phase, np.array([client]), self.data.clients)
        return schedule.transforms[index]
