"""The `seasonfl init` command, which writes a runnable experiment file for a data source."""

import math
import re
import tomllib
from pathlib import Path
from typing import Any

import numpy as np

from seasonfl.cli.dataset_summary import describe_dataset
from seasonfl.cli.schema_inference import guess_roles, to_toml
from seasonfl.data.dataset import Dataset, normalize_name
from seasonfl.data.drift.phases import create_default_phases
from seasonfl.data.sources import Sources, infer_data_settings
from seasonfl.data.tabular.table import Table
from seasonfl.data.tasks import get_task_class
from seasonfl.data.time_series.timeline import group_into_periods, read_timeline
from seasonfl.settings.data import DataSettings
from seasonfl.settings.layers import FlatSettings, find_builtin_source, unflatten
from seasonfl.settings.schema import Settings
from seasonfl.settings.validation import validate_model
from seasonfl.utils.errors import InputError
from seasonfl.utils.files import write_atomically

_MIN_CNN_INPUT_SIZE = 4
_TARGET_ROWS_PER_ROUND = 250
_MAX_EPOCHS = 5
_MAX_CLIENT_ROUNDS = 3000
"""The budget of clients times rounds, which dominates the time of a run on a small table."""
_RARE_CLASS_RATIO = 0.4
_COVARIATE_NAME = re.compile(r"holiday|promo|discount|markdown|event|planned|schedul|^price")
_LARGE_BATCH_SIZE = 128
_LONG_STREAM_ROWS = 10_000
_LONG_STREAM_ROWS_PER_PERIOD = 400


def infer_experiment(source: str, overrides: FlatSettings) -> dict[str, Any]:
    """Return the experiment that `init` would write, as keyword arguments of `Experiment`."""
    return tomllib.loads(_format_experiment_file(*_read_source(source, overrides)))


def write_experiment_file(source: str, overrides: FlatSettings, file: Path) -> None:
    """Infer the settings of `source`, write them to `file`, and print a summary of the data."""
    if file.exists():
        raise InputError(f"{file} exists already; move it, or run this in another directory")
    settings, data = _read_source(source, overrides)
    write_atomically(file, _format_experiment_file(settings, data))
    print(describe_dataset(data))
    if not data.periods:
        source_kind = "classes" if data.classes else "labels' deciles"
        print(f"The data has no time column, so its drift is simulated from its {source_kind}.")
    if not data.clients:
        client_count = _choose_client_count(data)
        print(
            f"The data names no clients, so it is partitioned among {client_count} synthetic ones."
        )
    print(f"Wrote {file}. Next: seasonfl inspect {file}, then seasonfl run {file}")


def _read_source(source: str, overrides: FlatSettings) -> tuple[DataSettings, Dataset]:
    """Return the complete data settings of `source`, and its data set."""
    if other_keys := [key for key in overrides if not key.startswith("data.")]:
        raise InputError(
            f"init takes only data.* settings; put {other_keys[0]} in the file afterwards"
        )
    if source.encode(errors="replace").decode() != source:
        raise InputError(f"{source!r} is not UTF-8, as TOML must be; run `seasonfl init .` in it")
    layer = {"data.source": find_builtin_source(source) or source} | overrides
    given = validate_model(Settings, unflatten(layer)).data
    settings = infer_data_settings(given, _guess_table_settings)
    sources = Sources()
    data = sources.get(settings)
    if "test_share" not in given.model_fields_set:
        values = settings.model_dump(exclude_unset=True, exclude={"test_share"})
        if data.held_out and (share := _choose_test_share(data)) is not None:
            values["test_share"] = share
        settings = DataSettings(**values)
        data = sources.get(settings) if data.held_out else data
    update: dict[str, Any] = {"task": data.task}
    if _has_forward_score(data) and "rounds_per_period" not in given.model_fields_set:
        round_count = _MAX_CLIENT_ROUNDS // (_choose_client_count(data) * len(data.periods))
        if round_count < settings.rounds_per_period:
            update["rounds_per_period"] = max(2, round_count)
    return settings.model_copy(update=update), data


def _guess_table_settings(table: Table, settings: DataSettings) -> DataSettings:
    """Guess the roles, and the likely result of `_choose_test_share`, to read the table once."""
    settings = guess_roles(table, settings)
    if not settings.time or settings.test or "test_share" in settings.model_fields_set:
        return settings
    timeline = read_timeline([table[name] for name in settings.time_columns], settings)
    row_counts = np.bincount(group_into_periods(timeline, settings.period).period)
    has_periods = np.count_nonzero(row_counts >= row_counts.max() / 5) > 2
    return settings.model_copy(update={"test_share": 0.0}) if has_periods else settings


def _choose_test_share(data: Dataset) -> float | None:
    """Return 0 for a table whose forward score tests every row, or None for the default share."""
    if _has_forward_score(data):
        return 0.0
    return 0.1 if _is_long_stream(data) else None


def _has_forward_score(data: Dataset) -> bool:
    """Return True if `data` is a table with labels to train on before its last period."""
    period = data.train.training_period
    return data.is_table and period is not None and period.min() < len(data.periods) - 1


def _format_metric_lines(data: Dataset) -> list[str]:
    """Return a `metric` line if a class is so rare that accuracy would reward ignoring it."""
    if not data.classes:
        return []
    shares = np.bincount(data.train.y, minlength=len(data.classes)) / len(data.train)
    if shares.min() * len(shares) >= _RARE_CLASS_RATIO:
        return []
    metric = "auc" if len(shares) == 2 else "balanced_accuracy"
    return [f'metric = "{metric}"  # the rarest class has {shares.min():.1%} of the rows']


def _format_covariate_lines(settings: DataSettings, data: Dataset) -> list[str]:
    """Return a comment on `future_covariates`. Only the user knows what is known in advance."""
    if not settings.horizon or settings.future_covariates or not data.columns:
        return []
    names = [name for name in data.columns if _COVARIATE_NAME.search(normalize_name(name))]
    return [f"# future_covariates = {to_toml(names)}  # only columns that are known in advance"]


def _choose_client_count(data: Dataset) -> int:
    return len(data.clients) or int(np.clip(len(data.train) // 2000, 2, 10))


def _count_largest_client_rows(data: Dataset) -> float:
    if data.train.client is None:
        return len(data.train) / _choose_client_count(data)
    return np.bincount(data.train.client).max()


def _get_strata(data: Dataset) -> list[str]:
    return get_task_class(data.task).from_data(data, data.train).strata


def _choose_epochs(data: Dataset) -> int:
    """Return an epoch count that gives each client a few batches in each round."""
    rows_per_round = (
        len(data.train)
        / _choose_client_count(data)
        / len(data.periods or create_default_phases(_get_strata(data)))
    )
    return int(np.clip(round(_TARGET_ROWS_PER_ROUND / rows_per_round), 1, _MAX_EPOCHS))


def _is_long_stream(data: Dataset) -> bool:
    """Return True if the mean client has many rows, both in total and per period."""
    min_rows = max(_LONG_STREAM_ROWS, _LONG_STREAM_ROWS_PER_PERIOD * len(data.periods))
    return bool(data.periods) and len(data.train) / _choose_client_count(data) >= min_rows


def _format_training_lines(data: Dataset) -> list[str]:
    lines = ["lr = 0.03", "clip = 2.0"]
    if (epochs := _choose_epochs(data)) > 1:
        lines.append(f"epochs = {epochs}  # the clients are small, so one epoch has few steps")
    else:
        lines.append("epochs = 1")
    if _is_long_stream(data):
        lines.append(f"batch_size = {_LARGE_BATCH_SIZE}  # less gradient noise on large clients")
    return lines


def _format_experiment_file(settings: DataSettings, data: Dataset) -> str:
    """Return the TOML text of the experiment file."""
    explicit_keys = [key for key in DataSettings.model_fields if key in settings.model_fields_set]
    client_count = _choose_client_count(data)
    tenth_of_class = len(data.train) / client_count / len(_get_strata(data)) / 10
    per_class = int(np.clip(math.floor(tenth_of_class), 1, 50))
    lines = [
        "# docs/settings.md describes every setting and its default.",
        f"title = {to_toml(f'Drift on {Path(settings.source).name}')}",
        "seeds = 1  # use 3 or more for results that you will publish",
        *_format_metric_lines(data),
        "\n[data]",
        *(f"{key} = {to_toml(getattr(settings, key))}" for key in explicit_keys),
        *_format_covariate_lines(settings, data),
    ]
    if data.periods:
        lines.append(f"# {len(data.periods)} periods, each a phase of `rounds_per_period` rounds")
    if not data.clients:
        lines += [
            "\n[federation]",
            f"clients = {client_count}",
            'partition = "iid"  # or "dirichlet"',
        ]
    if not data.periods:
        lines.append("\n# The data is not time-stamped, so these phases simulate drift. Edit them.")
        for phase in create_default_phases(_get_strata(data)):
            values = phase.model_dump(exclude_defaults=True) | {"rounds": phase.rounds}
            if phase.fraction:
                values["fraction"] = round(phase.fraction, 3)
            lines += ["[[phases]]", *(f"{k} = {to_toml(v)}" for k, v in values.items()), ""]
        lines.pop()
    is_image = not data.is_table and min(data.input_shape[1:]) >= _MIN_CNN_INPUT_SIZE
    share = per_class / tenth_of_class / 10
    buffer_line = f"buffer.per_class = {per_class}  # up to {share:.0%} of a typical client's rows"
    step_notes = []
    if data.periods:
        # With buffer.share, rows added later would change the scores of earlier periods.
        total = math.ceil(_count_largest_client_rows(data) / 10)
        buffer_line = f"buffer.total = {total}  # 10% of the largest client's samples"
        step_notes = [
            "\n# An arm is one method to compare. Replay adds gradient steps, which are reported."
        ]
    arms = {
        "fedavg": ['method.name = "fedavg"'],
        "replay": ['method.name = "replay"', buffer_line],
        "recommended": ['preset = "recommended"', buffer_line],
    }
    if _has_forward_score(data):
        ensemble = [
            'preset = "ensemble"  # ignores [model] and [training]; trains on all past rows'
        ]
        arms = {"ensemble": ensemble} | arms
        if settings.text:  # networks are slow on its wide inputs, and `recommended` replays too
            del arms["replay"]
    if is_image and not data.train.x.is_floating_point():
        arms["closed-form"] = [
            'preset = "closed-form"  # streaming ridge on frozen features; no buffer',
            "model.filters = 48  # more are slower, and usually better",
        ]
    lines += [
        "\n[model]",
        f'name = "{"paper-cnn" if is_image else "mlp"}"  # or "my_file.py:MyNet"',
        "\n[training]  # as in the recommended preset, so that the arms share one learning rate",
        *_format_training_lines(data),
        *step_notes,
    ]
    for name, arm_lines in arms.items():
        lines += [f"\n[arms.{name}]", *arm_lines]
    return "\n".join([*lines, ""])
