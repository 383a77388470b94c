"""The schema of `plan.json`, which describes the run in each host's deployment bundle."""

import json
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from seasonfl.data.scaling import Scaling
from seasonfl.features.revisions import Revisions
from seasonfl.flower.hosts import MANIFEST_FILE
from seasonfl.results.provenance import Provenance
from seasonfl.settings.layers import FlatSettings
from seasonfl.settings.schema import Settings
from seasonfl.settings.validation import validate_model
from seasonfl.utils.errors import InputError

MIN_MASKING_SITES = 2
"""The minimum of SecAgg+. It hides each site's term from the server."""
MIN_SECURE_SITES = 3
"""The minimum with `--secure`. From a sum of two terms, each site could compute the other's."""
_FORMAT_KEYS = ("date_format", "decimal", "encoding", "header", "sheet", "ignore")
"""The data settings in which a site may differ from the experiment file."""


class ExtractorMetadata(BaseModel):
    """The fields of an `ExtractorSpec` that require building the extractor."""

    width: int
    weights_digest: str
    fingerprint: str
    revisions: Revisions


class ShardMetadata(BaseModel):
    """The plan of a rehearsal whose bundles hold encoded rows. It replaces the agreement."""

    dataset_fields: dict[str, Any]
    """The fields of the `Dataset`, except its rows."""
    task_fields: dict[str, Any]
    scaling: Scaling
    rescalings: list[dict[str, Any]]
    extractor: ExtractorMetadata | None
    phase_classes: list[list[int]]
    first_periods: list[int]
    has_held_out_rows: bool
    description: dict[str, Any]
    """The fields of the `ArmResult`, except its runs."""
    client_index: int = -1
    """The index of the bundle's client, or -1 on the server."""
    client_size: float = 0
    """The client's entry in `Split.sizes`."""


class DeploymentManifest(BaseModel):
    """The fields that the server and all sites share. None holds a data row."""

    model_config = ConfigDict(extra="forbid", ser_json_inf_nan="constants")

    name: str
    """The name of the metrics file."""
    title: str
    arm: str
    label: str
    settings: dict[str, Any]
    """The explicitly set values of `Settings`."""
    is_arm_buffer: bool
    overridden_keys: list[str]
    """With `is_arm_buffer`, the arguments of `Planner.plan_jobs`."""
    baselines: list[str]
    seed: int
    masks_sums: bool
    """Whether updates and statistics use secure aggregation."""
    secure: bool
    """Whether `masks_sums` has no exception, such as a site's own scalar scores."""
    precision: str
    """The requested precision, which each host resolves for its hardware."""
    quick: bool
    shards: ShardMetadata | None = None

    @classmethod
    def from_bundle(cls, bundle_directory: Path) -> Self:
        path = bundle_directory / MANIFEST_FILE
        values = json.loads(path.read_bytes())
        if "masks_sums" not in values:
            raise InputError(f"{path} is from an earlier seasonfl; run --prepare again")
        return cls.model_validate(values)

    @property
    def min_site_count(self) -> int:
        """The minimum number of sites in a sum."""
        if self.secure:
            return MIN_SECURE_SITES
        return MIN_MASKING_SITES if self.masks_sums else 1

    def to_json(self) -> bytes:
        return json.dumps(self.model_dump(mode="json"), indent=1).encode()


class ServerManifest(DeploymentManifest):
    sites: list[str]
    """The name of each node."""
    is_rehearsal: bool
    budget_digest: str
    """A digest of all that must stay the same while the sites' privacy budgets continue."""
    experiment_directory: str
    provenance: Provenance


class ClientManifest(DeploymentManifest):
    site: str
    data_path: str | None = None
    """The site's rows in a rehearsal, relative to the bundle."""
    test_path: str | None = None
    """The public test set, relative to the bundle."""

    def create_site_settings(
        self, bundle_directory: Path, data_path: Path | None, overrides: FlatSettings
    ) -> Settings:
        """Return the settings that read `data_path`, in the format that `overrides` describe."""
        if not (data_path or self.data_path):
            raise InputError(f"site {self.site} needs --data, the path of its table or images")
        data = self.settings.get("data", {}) | {
            "source": str((data_path or bundle_directory / str(self.data_path)).absolute()),
            "test": self.test_path and str(bundle_directory / self.test_path),
        }
        for key, value in overrides.items():
            name = key.removeprefix("data.")
            if name not in _FORMAT_KEYS:
                allowed = ", ".join(f"data.{name}" for name in _FORMAT_KEYS)
                raise InputError(f"a site cannot set {key}; it may set {allowed}")
            data.pop(name, None)
            data |= {} if value == "" else {name: value}
        return validate_model(Settings, self.settings | {"data": data})
