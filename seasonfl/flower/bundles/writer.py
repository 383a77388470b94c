"""Writes a deployment bundle for each host: its manifest, its credentials and its start script.

Bundles for real sites need no data. A rehearsal's bundles hold each client's share of pooled data.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from seasonfl.data import sources
from seasonfl.data.dataset import format_list, normalize_name
from seasonfl.federation.algorithms.selection import create_algorithm
from seasonfl.flower.bundles import credentials, rehearsal, validation
from seasonfl.flower.bundles.manifest import ClientManifest, DeploymentManifest, ServerManifest
from seasonfl.flower.hosts import CREDENTIALS_DIRECTORY, MANIFEST_FILE, format_start_script
from seasonfl.flower.processes import LOOPBACK
from seasonfl.flower.server import result_writer
from seasonfl.results.provenance import Provenance
from seasonfl.runner.baselines import DEFAULT_BASELINES, check_baseline_names
from seasonfl.runner.planning.planner import Planner
from seasonfl.settings.arms import Arm, check_arm_names, resolve_arms, resolve_experiment_options
from seasonfl.settings.experiment import Experiment
from seasonfl.settings.layers import FlatSettings, flatten
from seasonfl.settings.schema import FederationSettings, Settings
from seasonfl.utils.errors import InputError, create_unknown_name_error, prefix_input_errors
from seasonfl.utils.files import OutputDirectory, compute_digest, to_safe_file_name
from seasonfl.utils.hardware import detect_hardware

_SERVER = "server"
_SITE_NAME = r"\w[\w -]{0,79}"

Bundle = tuple[DeploymentManifest, dict[str, bytes]]
"""A host's manifest, and its data files by relative path."""


def write_bundles(
    experiment: Experiment,
    arm_name: str | None,
    overrides: FlatSettings,
    output_directory: Path,
    secure: bool | None = None,
    precision: str = "auto",
    quick: bool = False,
    host: str = LOOPBACK,
    sites: Sequence[str] = (),
) -> Path:
    """Write the bundles of a federation whose server is at `host`, and return their parent.

    The federation runs the first seed of `arm_name`, which defaults to the first arm. Without
    `sites`, it is a rehearsal on the experiment's pooled data. If `secure` is None, `sites` mask
    their sums unless example-level DP adds noise to them, and a rehearsal masks nothing.
    """
    if overrides.get("seeds", 1) != 1:
        raise InputError(
            f"a federation runs one seed, got seeds = {overrides['seeds']}; "
            "choose it with --set seed=N"
        )
    check_arm_names([experiment], overrides)
    planner = Planner(detect_hardware("cpu"), precision, quick)
    root = output_directory / "flower"
    with prefix_input_errors(experiment.file.name if experiment.file else experiment.name):
        options = resolve_experiment_options(experiment, overrides)
        baselines = DEFAULT_BASELINES if options.baselines is None else options.baselines
        check_baseline_names(baselines)
        arms = _resolve_arms(experiment, overrides, None if sites else planner)
        arm = arms.get(arm_name or next(iter(arms)))
        if arm is None:
            raise create_unknown_name_error("arm", arm_name, arms)
        if arm.grid:
            raise InputError("Flower cannot run this arm: a sweep needs the simulator")
        [(_, settings)] = arm.candidates
        masks_by_default = bool(sites) and not settings.privacy.protects_rows
        masks_sums = masks_by_default if secure is None else secure
        validation.check_settings(settings, masks_sums)
        if sites:
            settings = _declare_sites(settings, sites)
    is_buffer_required = any(
        create_algorithm(other.candidates[0][1]).traits.buffer == "required"
        for other in arms.values()
    )
    manifest = DeploymentManifest(
        name=f"{experiment.name}_flower_{to_safe_file_name(arm.name)}{'_secure' if secure else ''}",
        title=f"{options.title}, on Flower{' with secure aggregation' if secure else ''}",
        arm=arm.name,
        label=arm.label,
        settings=settings.model_dump(mode="json", exclude_unset=True),
        is_arm_buffer=arm.sets_buffer or not is_buffer_required,
        overridden_keys=[key.removeprefix(f"arms.{arm.name}.") for key in overrides],
        baselines=baselines,
        seed=arm.seeds[0],
        masks_sums=masks_sums,
        secure=bool(secure),
        precision=precision,
        quick=quick,
    )
    existing = None
    budget_digest = ""
    if sites:
        validation.check_site_count(manifest, len(sites))
        test_path, test_files = _read_public_test(settings)
        budget_digest = _compute_budget_digest(settings, test_files)
        sites, existing = _read_existing_credentials(root, host, list(sites), budget_digest)
        server: Bundle = manifest, {}
        clients = {
            site: (ClientManifest(**dict(manifest), site=site, test_path=test_path), test_files)
            for site in sites
        }
    else:
        server, client_bundles = rehearsal.split_pooled_data(
            manifest, settings, planner, experiment.directory
        )
        clients = {f"client{index}": bundle for index, bundle in enumerate(client_bundles)}
    provenance = Provenance.from_experiment(experiment, overrides, quick, output_directory)
    provenance.title = manifest.title
    server_manifest = ServerManifest(
        **dict(server[0]),
        sites=[client_manifest.site for client_manifest, _ in clients.values()],
        is_rehearsal=not sites,
        budget_digest=budget_digest,
        experiment_directory=str(experiment.directory),
        provenance=provenance,
    )
    result_writer.check_output_paths(output_directory, server_manifest)

    server_keys, client_keys = credentials.create_credentials(host, len(clients), existing)
    files = _list_files(root / _SERVER, (server_manifest, server[1]), server_keys, "run_server")
    for (name, bundle), keys in zip(clients.items(), client_keys, strict=True):
        if keys:  # an earlier site's bundle may have been moved to its host
            files |= _list_files(root / name, bundle, keys, "run_client")
    is_private = settings.privacy.enabled and not settings.privacy.seeded
    _replace_files(OutputDirectory(output_directory), files, is_private)
    return root


def _resolve_arms(
    experiment: Experiment, overrides: FlatSettings, planner: Planner | None
) -> dict[str, Arm]:
    """Resolve the arms by name. Without a `planner`, no data is read."""

    def has_time(settings: Settings) -> bool:
        seed = resolve_experiment_options(experiment, overrides).seed
        return bool(planner.load_dataset(settings, seed).periods if planner else settings.data.time)

    if not planner and "data.source" not in flatten(experiment.settings):
        overrides = {"data.source": "sites"} | overrides  # the default source has default phases
    return {arm.name: arm for arm in resolve_arms(experiment, overrides, has_time)}


def _declare_sites(settings: Settings, sites: Sequence[str]) -> Settings:
    """Check that `settings` can run at `sites`, and under privacy declare them as the clients."""
    names = {_SERVER, *(normalize_name(site) for site in sites if re.fullmatch(_SITE_NAME, site))}
    if len(names) <= len(sites):
        raise InputError(
            f"--sites takes different names of letters, digits, spaces, - and _, other than "
            f"{_SERVER!r}; got {list(sites)}"
        )
    if settings.federation.partition != "iid":
        raise InputError("--sites names the clients, so remove federation.partition")
    # The sites replace the synthetic clients that `init` writes for one site's file.
    federation = settings.federation.model_dump(
        exclude_unset=True, exclude={"clients", "partition"}
    )
    settings = settings.model_copy(update={"federation": FederationSettings(**federation)})
    if not settings.privacy.enabled:
        return settings
    if not settings.data.test:
        raise InputError(
            "privacy does not cover what the sites would report; give a public data.test, which "
            "declares the columns, categories and classes"
        )
    return (
        settings
        if settings.privacy.seeded
        else settings.replace_values("privacy", clients=list(sites))
    )


def _read_public_test(settings: Settings) -> tuple[str | None, dict[str, bytes]]:
    """Return the path of `data.test` in a site's bundle, and its files."""
    if not settings.data.test:
        return None, {}
    if not isinstance(settings.data.test, str):
        raise InputError("with --sites, data.test must be a path")
    [path] = sources.get_paths(
        settings.data.model_copy(update={"source": settings.data.test, "test": None})
    )
    paths = sorted(path.rglob("*")) if path.is_dir() else [path]
    files = {
        f"public/{file.relative_to(path.parent)}": file.read_bytes()
        for file in paths
        if file.is_file()
    }
    return f"public/{path.name}", files


def _compute_budget_digest(settings: Settings, test_files: dict[str, bytes]) -> str:
    """Digest what the ε of earlier rounds depends on. Only a fixed noise allows more periods."""
    privacy = settings.privacy
    if not privacy.enabled:
        return ""
    values = settings.model_dump(mode="json", exclude={"privacy": {"clients", "periods"}})
    schedule = [privacy.periods, *test_files.values()] if privacy.epsilon else []
    return compute_digest(values, *schedule)


def _read_existing_credentials(
    root: Path, host: str, sites: list[str], budget_digest: str
) -> tuple[list[str], tuple[credentials.Files, list[credentials.Files]] | None]:
    """Return `sites` in node order, and the keys of any earlier `--prepare` for `host`."""

    def read_files(bundle: str, *names: str) -> credentials.Files:
        paths = [
            root / bundle / CREDENTIALS_DIRECTORY / name
            for name in ("host.txt", "server.crt", *names)
        ]
        return (
            {path.name: path.read_bytes() for path in paths} if all(map(Path.exists, paths)) else {}
        )

    server_files = read_files(_SERVER, "server.key", "nodes.json")
    path = root / _SERVER / MANIFEST_FILE
    old = json.loads(path.read_bytes()) if path.exists() else {}
    if old.get("is_rehearsal", True) or server_files.get("host.txt") != host.encode():
        return sites, None
    if omitted := [site for site in old["sites"] if site not in sites]:
        raise InputError(
            f"--sites omits {format_list(omitted)}, whose past rounds are in {root}; list it and "
            f"start the server with --without {omitted[0]}, or give another --out to start anew"
        )
    if old["budget_digest"] != budget_digest:
        raise InputError(
            f"the sites in {root} account for privacy under other settings or periods; only with "
            "privacy.noise_multiplier may periods be added; another --out spends ε again"
        )
    client_files = [read_files(site, "node.key") for site in old["sites"]]
    return list(dict.fromkeys([*old["sites"], *sites])), (server_files, client_files)


def _list_files(
    directory: Path, bundle: Bundle, keys: credentials.Files, entry_point: str
) -> dict[Path, bytes]:
    manifest, files = bundle
    files = files | {
        MANIFEST_FILE: manifest.to_json(),
        "start.py": format_start_script(entry_point).encode(),
        **{f"{CREDENTIALS_DIRECTORY}/{name}": content for name, content in keys.items()},
    }
    return {directory / name: content for name, content in files.items()}


def _replace_files(output: OutputDirectory, files: dict[Path, bytes], is_private: bool) -> None:
    """Write `files`, or none if one would overwrite a user's file, such as an edited shard."""
    for path in files:
        output.check_file_path(path)
    for path, content in files.items():
        if path.parent.name == CREDENTIALS_DIRECTORY:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        has_client_rows = path.suffix == ".npz" and path.parent.name != _SERVER
        output.write_file(path, content, "flower", is_secret=is_private and has_client_rows)
    output.prune_group("flower", keep=files)
