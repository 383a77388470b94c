"""Conversion of an arm's settings into jobs: data, task, components, split and schedule."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from seasonfl.data.agreement import get_peers
from seasonfl.data.dataset import Dataset, check_memory_limit
from seasonfl.data.drift import shards
from seasonfl.data.drift.partition import Partition
from seasonfl.data.drift.phases import assign_task_classes
from seasonfl.data.drift.schedule import Schedule
from seasonfl.data.drift.split import Split, partition_rows
from seasonfl.data.holdout import has_test_rows, has_untrained_labels, merge_all_labels
from seasonfl.data.scaling import check_integers
from seasonfl.data.sources import Sources
from seasonfl.data.tabular.encodings import attach_text_encoder
from seasonfl.data.tasks import Task
from seasonfl.features.normalization import FEATURE_DTYPE
from seasonfl.features.spec import ExtractorConfig, ExtractorSpec
from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.algorithms.selection import create_algorithm
from seasonfl.federation.evaluation.forward import has_forward_scores
from seasonfl.federation.job import Job, Refit
from seasonfl.federation.simulator import check_memory
from seasonfl.methods.controls import create_control
from seasonfl.privacy import ArmComponents, Population, Privacy, create_privacy
from seasonfl.privacy.sources import PrivateSourcesCache
from seasonfl.runner.planning import quick
from seasonfl.runner.planning.cache_key import compute_job_key
from seasonfl.runner.planning.components import (
    Components,
    build_and_validate_model,
    build_run_spec,
    check_single_updates,
    create_buffer_policy,
    create_components,
)
from seasonfl.runner.planning.defaults import (
    create_task,
    resolve_buffer_settings,
    resolve_data_settings,
    resolve_image_size,
    resolve_model_settings,
)
from seasonfl.runner.planning.scalings import add_scalings, estimate_task
from seasonfl.settings.schema import Phase, Settings
from seasonfl.utils.errors import InputError
from seasonfl.utils.files import OutputDirectory, compute_digest
from seasonfl.utils.hardware import Hardware
from seasonfl.utils.tensor_utils import Tensors, count_bytes

_PHASE_KEYS = {"name", "samples", "fraction", "classes", "shares"}
_FEDERATION_KEYS = {"clients", "partition", "alpha", "labels_per_client", "max_samples"}


@dataclass
class Planner:
    """A factory of jobs, which caches the data sets and partitions that arms share."""

    hardware: Hardware
    precision: str = "auto"
    quick: bool = False
    shard_directory: Path | None = None
    sources: Sources = field(default_factory=Sources)
    _partition_cache: dict[str, tuple[Dataset, list[Partition]]] = field(default_factory=dict)
    _extractor_cache: dict[ExtractorConfig, ExtractorSpec] = field(default_factory=dict)
    _private_sources: PrivateSourcesCache = field(default_factory=PrivateSourcesCache)
    _merged_data_cache: dict[str, Dataset] = field(default_factory=dict)
    _used_shard_directories: set[Path] = field(default_factory=set)

    @property
    def _extraction_device(self) -> str:
        """The local device, which extracts features even if the jobs run on a cluster."""
        return self.hardware.device if torch.cuda.is_available() else "cpu"

    def load_dataset(self, settings: Settings, seed: int) -> Dataset:
        """Load an arm's data. A private arm's schema comes from public inputs only."""
        sources = self._private_sources.get_sources(settings.privacy) or self.sources
        return sources.get(attach_text_encoder(settings), seed)

    def plan_jobs(
        self,
        name: str,
        settings: Settings,
        seeds: list[int],
        *,
        is_arm_buffer: bool,
        overridden_keys: set[str],
        saves_model: bool = True,
    ) -> list[Job]:
        """Resolve and validate `settings`, and return one job for each of `seeds`.

        `is_arm_buffer` is whether the buffer settings apply even if the method requires no buffer.
        `overridden_keys` are the settings that `quick` must not reduce.
        """
        is_generated = callable(settings.data.source) or callable(settings.data.test)
        if is_generated and len(seeds) > 1:  # the data differs by seed
            return [
                job
                for seed in seeds
                for job in self.plan_jobs(
                    name,
                    settings,
                    [seed],
                    is_arm_buffer=is_arm_buffer,
                    overridden_keys=overridden_keys,
                    saves_model=saves_model,
                )
            ]
        algorithm = create_algorithm(settings)
        check_single_updates(settings, algorithm)  # before the algorithm resets [server]
        privacy = create_privacy(settings)
        create_buffer_policy(settings)  # validates the keys even if the buffer is unused
        settings = resolve_image_size(settings, self.load_dataset(settings, seeds[0]))
        data = self.load_dataset(settings, seeds[0])
        uses_sums = data.clients and privacy.pools_rows
        task = estimate_task(data, settings.data) if uses_sums else create_task(data, privacy)
        settings = _resolve_settings(
            privacy.adjust_settings(settings), data, task, algorithm, is_arm_buffer
        )
        if self.quick:
            if settings.privacy.protects_rows and data.clients:
                # With a row limit one row could displace another, which example-level DP forbids.
                overridden_keys = overridden_keys | {"federation.max_samples"}
            settings = quick.reduce_settings(settings, data, task, overridden_keys)
            data = self.load_dataset(settings, seeds[0])
        # Settings are sent to workers, so in-memory sources are replaced by their names.
        source_names = settings.data.model_dump(mode="json", include={"source", "test"})
        settings = settings.replace_values("data", **source_names)

        if algorithm.traits.needs_true_concepts and data.periods and data.train.concept is None:
            raise InputError("an oracle needs the true concepts; set data.concept to their column")
        algorithm = create_algorithm(settings)  # again, with the resolved settings
        extractor = self._get_extractor(settings, data, seeds[0])
        input_shape = (extractor.width,) if extractor else data.input_shape
        components = create_components(settings, algorithm.method, task, input_shape)
        model = build_and_validate_model(settings, algorithm, components, task)
        if components.model.takes_integers:
            check_integers(data.train.x)
        privacy.check_arm(
            ArmComponents(
                settings,
                data,
                model,
                input_shape,
                algorithm.traits,
                components.policy,
                components.control,
            )
        )
        jobs = [self._create_job(name, settings, data, task, components, seed) for seed in seeds]
        if not has_test_rows(data) and not has_forward_scores(jobs[0]):
            raise InputError(
                "data.test_share = 0 leaves only the prequential score, which a control that "
                "mixes the periods does not have; set data.test_share above 0"
            )
        if saves_model and _needs_refit(jobs[0]):
            jobs = [self._add_refit(job, task, components) for job in jobs]
        _check_client_memory(jobs[0], model.state_dict())
        return jobs

    def _add_refit(self, job: Job, task: Task, components: Components) -> Job:
        """Plan the training of the model to save: one more period, or else a run on all labels."""
        spec = job.spec
        settings = spec.settings
        data = job.data
        phases = spec.schedule.phases
        period_indices = list(range(len(data.periods)))
        is_chronological = len(phases) > 1 and spec.schedule.order == period_indices
        has_held_out_rows = data.held_out and has_test_rows(data)
        is_continuation = is_chronological and not (has_held_out_rows or spec.control.mixes_phases)
        # A fit from scratch on the few newest labels and a small buffer would lose the last period.
        is_continuation &= not job.algorithm.traits.refits_per_phase
        if is_continuation:
            final_phase = Phase(name="Newest labels", rounds=phases[-1].rounds)
            settings = settings.model_copy(update={"phases": [*phases, final_phase]})
        else:
            if data.digest not in self._merged_data_cache:
                self._merged_data_cache[data.digest] = merge_all_labels(data)
            data = self._merged_data_cache[data.digest]
        refit_job = self._create_job(
            job.name,
            settings,
            data,
            task,
            components,
            spec.seed,
            has_all_labels=not is_continuation,
            uses_shards=False,
        )
        refit = Refit(refit_job.spec, refit_job.split, is_continuation)
        return replace(job, key=compute_digest(job.key, "refit"), refit=refit)

    def _create_job(
        self,
        name: str,
        settings: Settings,
        data: Dataset,
        task: Task,
        components: Components,
        seed: int,
        has_all_labels: bool = False,
        uses_shards: bool = True,
    ) -> Job:
        control = components.control
        privacy = components.privacy
        settings = assign_task_classes(settings, task.strata, seed)
        data, partitions = self._get_partitions(settings, data, task, privacy, seed, uses_shards)
        schedule = Schedule.from_phases(
            settings.phases or [], settings.drift, task.strata, control.mixes_phases
        )
        split = Split.from_partitions(partitions, schedule, data, seed)
        schedule, split = control.arrange_data(schedule, split, data, seed)
        schedule = schedule.replace_round_count(settings.rounds)

        population = Population(
            split.client_count, task.strata, bool(data.clients), bool(data.periods)
        )
        spec = build_run_spec(
            settings,
            seed,
            components,
            task=task,
            schedule=schedule,
            population=population,
            hardware=self.hardware,
            precision=self.precision,
            extractor=self._get_extractor(settings, data, seed),
        )
        spec = add_scalings(spec, data, split, scope="all labels: " * has_all_labels)
        return Job(compute_job_key(spec, data), f"{name}, seed {seed}", spec, split, data)

    def _get_extractor(self, settings: Settings, data: Dataset, seed: int) -> ExtractorSpec | None:
        if settings.model.features is None or data.is_table:
            return None
        config = ExtractorConfig.from_settings(settings.model, data.input_shape, seed)
        if config not in self._extractor_cache:
            self._extractor_cache[config] = ExtractorSpec.from_config(
                config, self._extraction_device, self.precision
            )
        spec = self._extractor_cache[config]
        if not self.quick:
            byte_count = (len(data.train) + len(data.test)) * spec.width * FEATURE_DTYPE.itemsize
            check_memory_limit(
                byte_count, "use fewer rows, or fewer features, as with model.filters"
            )
        return spec

    def _get_partitions(
        self,
        settings: Settings,
        data: Dataset,
        task: Task,
        privacy: Privacy,
        seed: int,
        uses_shards: bool,
    ) -> tuple[Dataset, list[Partition]]:
        """Return the cached partition of each phase, synchronized with any shard files."""
        phases = settings.phases or []
        # A total row count or a class share can be met exactly only on pooled rows.
        needs_pooling = any(phase.samples or phase.shares for phase in phases)
        can_pool = privacy.pools_rows and get_peers().has_all_rows
        by_client = bool(data.clients) and not (needs_pooling and can_pool)
        file_count = len(phases) * settings.federation.clients
        uses_shards = (
            uses_shards and file_count <= shards.MAX_FILES and privacy.is_publishable("shards")
        )
        shard_directory = self.shard_directory if uses_shards else None
        key = compute_digest(
            [phase.model_dump(include=_PHASE_KEYS) for phase in phases],
            settings.federation.model_dump(include=_FEDERATION_KEYS),
            [data.digest, repr(task), seed, by_client, shard_directory is None],
        )
        if key not in self._partition_cache:
            partitions = partition_rows(settings, data, task, seed, by_client)
            if shard_directory:
                seed_directory = shard_directory / f"seed{seed}"
                if seed_directory in self._used_shard_directories:
                    seed_directory = shard_directory / f"seed{seed}-{key[:6]}"
                self._used_shard_directories.add(seed_directory)
                output_directory = OutputDirectory(shard_directory.parent)
                phase_names = [phase.name for phase in phases]
                data, partitions = shards.sync_shards(
                    output_directory, seed_directory, data, phase_names, partitions
                )
            self._partition_cache[key] = data, partitions
        return self._partition_cache[key]


def _check_client_memory(job: Job, weights: Tensors) -> None:
    """Raise InputError if the clients' local or reference weights would not fit in memory."""
    spec = job.spec
    settings = spec.settings
    client_count = job.split.client_count
    local_weights = [weight for name, weight in weights.items() if spec.is_local(name)]
    check_memory(client_count * count_bytes(local_weights))
    if settings.detection.enabled:
        is_synchronous = settings.federation.participation == 1 and not settings.drift.stagger
        copy_count = 2 if is_synchronous else min(client_count, spec.schedule.round_count)
        check_memory(copy_count * count_bytes(weights))


def _needs_refit(job: Job) -> bool:
    """Return whether to refit the saved model. Under DP a refit would spend privacy budget."""
    spec = job.spec
    is_final = spec.settings.data.evaluate_on != "validation"
    may_train = spec.should_train(spec.schedule.round_count) and not spec.settings.privacy.enabled
    return is_final and may_train and job.data.is_table and has_untrained_labels(job.data)


def _resolve_settings(
    settings: Settings,
    data: Dataset,
    task: Task,
    algorithm: FederatedAlgorithm,
    is_arm_buffer: bool,
) -> Settings:
    settings = algorithm.adjust_settings(resolve_data_settings(settings, data, task), data.is_table)
    settings = resolve_buffer_settings(
        resolve_model_settings(settings, data), data, algorithm.traits, is_arm_buffer
    )
    return create_control(settings.control).adjust_settings(settings, algorithm.traits)
