"""The `predict` and `export` commands, which apply a saved model."""

import argparse
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from seasonfl.cli.flags import parse_overrides
from seasonfl.data.arrays import read_npz
from seasonfl.data.dataset import format_count
from seasonfl.data.tabular.csv_writer import format_csv
from seasonfl.results.saved_models import SavedModel, load_model
from seasonfl.utils.errors import InputError, create_unknown_name_error, prefix_input_errors
from seasonfl.utils.files import convert_write_errors, write_atomically

_READ_OPTIONS = ("decimal", "encoding", "header", "spelling", "sheet", "date_format")
_UNSTORED_OPTIONS = ("horizon", "client")
"""The settings that older model files lack."""
_RESULT_HEADER = re.compile(rb"(^|,)(prediction|forecast),(lower,upper|\"?probability_)")


def write_predictions(flags: argparse.Namespace) -> None:
    """Write the forecasts or the predictions of the model in `flags` to a CSV file."""
    _check_output_path(flags.out, [flags.file, *flags.data, *filter(None, [flags.future])])
    if flags.out.is_file() and flags.out.stat().st_size:
        with flags.out.open("rb") as file:
            if not _RESULT_HEADER.search(file.readline(2**20)):
                raise InputError(f"{flags.out} exists and holds no predictions; give another --out")
    options = _parse_read_options(flags)
    model = _load_model(flags)
    model.metadata.client_column = options.pop("client", model.metadata.client_column)
    options |= {"level": flags.level, "client": flags.client}
    data = _load_data(flags.data)
    features = model.metadata.time_features
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        if flags.future or (features and features.is_forecast):
            columns = model.forecast(data, flags.future, **options)
        else:
            columns = model.predict_columns(data, **options)
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"warning: {message}", file=sys.stderr)
    with convert_write_errors(flags.out):
        write_atomically(flags.out, format_csv(columns))
    print(f"Wrote {format_count(len(next(iter(columns.values()))), 'row')} to {flags.out}")


def write_onnx_file(flags: argparse.Namespace) -> None:
    """Export the model in `flags`, and print the inputs that its caller supplies."""
    from seasonfl.results.onnx_export import export_model

    _check_output_path(flags.out, [flags.file])
    if flags.out.suffix.lower() != ".onnx":
        raise InputError(f"--out must end in .onnx; got {flags.out}")
    graph = export_model(_load_model(flags), flags.client)
    with convert_write_errors(flags.out):
        write_atomically(flags.out, graph.SerializeToString())
    print(f"Wrote {flags.out}\n{graph.doc_string}")


def _load_model(flags: argparse.Namespace) -> SavedModel:
    return load_model(flags.file, flags.model, flags.method, flags.features)


def _check_output_path(path: Path, input_paths: list[Path]) -> None:
    """Raise InputError if `path` is one of `input_paths`, or is in one that is a directory."""
    for input_path in input_paths:
        if not input_path.exists():
            raise InputError(f"{input_path} does not exist")
        is_same_file = path.exists() and path.samefile(input_path)
        if is_same_file or path.resolve().is_relative_to(input_path.resolve()):
            raise InputError(
                f"--out {path} would change the input {input_path}; give another --out"
            )


def _parse_read_options(flags: argparse.Namespace) -> dict[str, Any]:
    names = {f"data.{name}": name for name in (*_READ_OPTIONS, *_UNSTORED_OPTIONS)}
    overrides = parse_overrides(flags)
    for key in overrides.keys() - names.keys():
        raise create_unknown_name_error("setting for predict", key, names)
    return {names[key]: value for key, value in overrides.items()}


def _load_data(paths: list[Path]) -> Any:
    """Return the arrays of a single .npy or .npz file, or else `paths`."""
    if len(paths) > 1 or paths[0].suffix.lower() not in (".npy", ".npz"):
        return paths
    with prefix_input_errors(str(paths[0])):
        try:
            stored = np.load(paths[0], allow_pickle=False)
            if isinstance(stored, np.ndarray):
                return stored
            with stored:
                return stored[stored.files[0]] if len(stored.files) == 1 else read_npz(paths[0])
        except (OSError, EOFError, ValueError) as error:
            raise InputError(f"not a NumPy file of non-object arrays: {error}") from error
