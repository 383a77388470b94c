"""Rejects the settings that a Flower federation does not support."""

from collections.abc import Mapping

from seasonfl.data.agreement import MIN_ROWS
from seasonfl.federation.algorithms.selection import create_algorithm
from seasonfl.federation.job import Job
from seasonfl.federation.sampling import compute_cohort_size
from seasonfl.flower.bundles.manifest import DeploymentManifest
from seasonfl.methods.algorithm import Algorithm
from seasonfl.models import list_batch_norms
from seasonfl.runner.baselines import LOCAL
from seasonfl.runner.planning.planner import Planner
from seasonfl.settings.schema import Settings
from seasonfl.training.run_spec import RunSpec
from seasonfl.utils.errors import InputError

UNMASKED_HINT = "needs each site's own arrays, which masking hides; to send them, pass --no-secure"
_GATHERING_CALLS = {"gather_replies", "gather_updates"}


def check_settings(settings: Settings, masks_sums: bool) -> None:
    """Raise InputError for the first of `settings` that Flower does not support."""
    privacy = settings.privacy
    algorithm = create_algorithm(settings)
    traits = algorithm.traits
    name = settings.method.model_dump(mode="json")["name"]
    method = algorithm.method
    # A site refuses any gathering call that `run_round` makes through another function.
    calls = method.run_round.__code__.co_names if isinstance(method, Algorithm) else ()
    max_samples = settings.federation.max_samples
    violations = {
        f"method {name} keeps several models, or needs per-client replies": traits.gathers_replies,
        f"method {name} keeps weights on each client, so the server cannot score it": (
            traits.has_local_weights
        ),
        'client-level DP (privacy.unit = "client") needs the simulator': (
            privacy.enabled and not privacy.protects_rows
        ),
        "drift.fresh and drift.transition make a row's rounds depend on other rows, which "
        "example-level DP does not cover": (
            privacy.protects_rows and (settings.drift.fresh or settings.drift.transition)
        ),
        "drift.client_orders needs the simulator": settings.drift.client_orders,
        "detection.enabled needs the simulator": settings.detection.enabled,
        f"the {settings.control} control needs the simulator": settings.control != "none",
        f"a site trains on at least {MIN_ROWS} rows, got federation.max_samples = {max_samples}": (
            (max_samples or MIN_ROWS) < MIN_ROWS
        ),
        f"server.aggregation or federation.staleness {UNMASKED_HINT}": (
            masks_sums and settings.needs_single_updates
        ),
        f"method {name} gathers replies, and so {UNMASKED_HINT}": (
            masks_sums and _GATHERING_CALLS.intersection(calls)
        ),
    }
    _raise_first_violation(violations)


def plan_supported_job(
    planner: Planner, manifest: DeploymentManifest, settings: Settings, saves_model: bool
) -> Job:
    """Plan the arm of `manifest`, and raise InputError if Flower does not support it."""
    [job] = planner.plan_jobs(
        manifest.arm,
        settings,
        [manifest.seed],
        is_arm_buffer=manifest.is_arm_buffer,
        overridden_keys=set(manifest.overridden_keys),
        saves_model=saves_model,
    )
    if settings.control != LOCAL:
        _check_supported(job.spec, manifest)
    return job


def _check_supported(spec: RunSpec, manifest: DeploymentManifest) -> None:
    """Raise InputError for the first feature of `spec` that Flower does not support."""
    settings = spec.settings
    check_settings(settings, manifest.masks_sums)
    violations = {
        f"metric {spec.metric.name} has no compute_statistics, so sites cannot sum it": (
            not spec.metric.has_statistics and not settings.privacy.enabled
        ),
        "batch norm's step counter is a maximum, which a secure sum cannot compute": (
            manifest.secure
            and create_algorithm(settings, spec.method).traits.has_network
            and list_batch_norms(spec.build_model())
        ),
    }
    _raise_first_violation(violations)
    if manifest.masks_sums:
        federation = settings.federation
        check_site_count(manifest, compute_cohort_size(federation, federation.clients))


def check_site_count(manifest: DeploymentManifest, site_count: int) -> None:
    """Raise InputError if `site_count` sites in a round are too few for the manifest's sums."""
    if site_count < manifest.min_site_count:
        raise InputError(
            f"a secure sum needs at least {manifest.min_site_count} clients in a round, got "
            f"{site_count}; with --no-secure, the server sees each site's own sums"
        )


def _raise_first_violation(violations: Mapping[str, object]) -> None:
    for reason, is_violated in violations.items():
        if is_violated:
            raise InputError(f"Flower cannot run this arm: {reason}")
