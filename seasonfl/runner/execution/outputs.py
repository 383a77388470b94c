"""The metrics metadata and the model files of a finished experiment."""

import os
import platform
import subprocess
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import loky
import numpy as np

from seasonfl import __version__
from seasonfl.data.chronology import list_provisional_periods, mark_last_step_periods
from seasonfl.data.input_format import InputFormat
from seasonfl.federation.detection.two_sample import CITATIONS
from seasonfl.federation.job import Job
from seasonfl.federation.run_output import RunOutput
from seasonfl.results.saved_models import serialize_model
from seasonfl.runner.planning.cache_key import get_library_versions
from seasonfl.utils.files import compute_digest
from seasonfl.utils.source_digest import compute_run_code_digest


def describe_arm(job: Job, directory: Path) -> dict[str, Any]:
    """Return the resolved settings, citations and data sizes of `job`, for the metrics file."""
    spec = job.spec
    data = job.data
    config = spec.settings.model_dump(mode="json")
    config["method"] |= vars(job.algorithm.plugin)
    config["buffer"] |= vars(spec.policy)
    config["server"] |= vars(spec.aggregator) | vars(spec.aggregation)
    plugins = (job.algorithm.plugin, spec.aggregator, spec.aggregation, spec.policy, spec.privacy)
    citations = [plugin.citation for plugin in plugins]
    if spec.settings.detection.enabled:
        citations.append(CITATIONS.get(spec.settings.detection.rule, ""))
    sizes = {
        "rows": data.rows_read,
        "test_rows": len(data.test),
        "held_out": data.held_out,
        "phase_rows": [len(shards.rows) for shards in job.split.partitions],
        "input_shape": data.input_shape,
    }
    if data.periods:  # distinguishes in-memory sources, which share one name
        sizes["label_digest"] = compute_digest(np.sort(np.r_[data.train.y, data.test.y]).tobytes())
        sizes["provisional_periods"] = list_provisional_periods(data, mark_last_step_periods(data))
    return {
        "config": _relativize_paths(config, directory),
        "citations": list(dict.fromkeys(filter(None, citations))),
        "data": spec.privacy.filter_publishable(sizes),
    }


def serialize_final_model(job: Job, output: RunOutput) -> bytes:
    """Serialize the final model in `output` as a safetensors file."""
    inputs = InputFormat.from_dataset(job.data, with_training_span=job.spec.privacy.pools_rows)
    spec = job.saved_spec
    return serialize_model(
        spec, inputs, output.weights, output.shared, output.client_weights, output.calibration
    )


def _relativize_paths(value: Any, directory: Path) -> Any:
    """Make the paths in `value` relative to `directory`, as in the experiment file."""
    if isinstance(value, dict):
        return {key: _relativize_paths(item, directory) for key, item in value.items()}
    return value.removeprefix(f"{directory}{os.sep}") if isinstance(value, str) else value


def describe_environment(job: Job, worker_count: int) -> dict[str, Any]:
    """Describe the software versions and hardware that ran `job`."""
    return {
        "seasonfl": __version__,
        "commit": _get_git_commit(),
        "code": compute_run_code_digest(),
        "python": platform.python_version(),
        **get_library_versions(),
        "system": f"{platform.system()} {platform.machine()}",
        "device": job.spec.hardware.device,
        "hardware": job.spec.hardware.name,
        "cores": loky.cpu_count(),
        "workers": worker_count,
        "precision": job.spec.precision,
        "date": datetime.now(UTC).date().isoformat(),
    }


def _get_git_commit() -> str | None:
    checkout = Path(__file__).parents[3]
    if not (checkout / "Seasonal_Splitter.py").exists():  # installed, perhaps inside another repo
        return None
    command = ["git", "describe", "--always", "--dirty", "--abbrev=12"]
    try:
        return subprocess.check_output(
            command, cwd=checkout, text=True, stderr=subprocess.DEVNULL
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return None
