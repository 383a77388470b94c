"""Saved models: final weights, task and preprocessing, in a format that executes no code."""

import json
import os
import shlex
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from seasonfl.data.dataset import format_list
from seasonfl.data.drift.selection import split_by_key
from seasonfl.data.input_format import InputFormat, Inputs
from seasonfl.data.onnx_inputs import build_onnx_inputs
from seasonfl.data.scaling import Scaling
from seasonfl.data.tabular.labels import find_category_indices
from seasonfl.data.tasks import Task, get_task_class
from seasonfl.features.classifier import collect_revisions
from seasonfl.features.extractor import Extractor
from seasonfl.features.normalization import normalize_features
from seasonfl.features.revisions import Revisions, pin_revisions
from seasonfl.features.spec import ExtractorConfig, verify_extractor_weights
from seasonfl.methods import Method
from seasonfl.methods.growth import get_stage, grow_model
from seasonfl.models import resolve_model_spec
from seasonfl.results.calibration import LEAST_SQUARES_METHODS, Calibration
from seasonfl.settings.plugin_loader import is_built_in
from seasonfl.settings.presets import ENSEMBLE
from seasonfl.settings.schema import BOOSTED_TREES, ModelSettings
from seasonfl.settings.validation import validate_model
from seasonfl.training.ensemble_model import ForestRunner, predict_ensemble, validate_ensemble
from seasonfl.training.run_spec import RunSpec
from seasonfl.training.trees.forest import Forest
from seasonfl.utils.errors import InputError, create_unknown_name_error, prefix_input_errors
from seasonfl.utils.tensor_utils import Tensors, add_name_prefix, select_by_prefix

FORMAT = 1
_SHARED_PREFIX = "shared/"
_CLIENT_PREFIX = "client/"
_CUSTOM_NAME = "own"
_BATCH_SIZE = 256
_TABLE_BATCH_SIZE = 8192
_MIN_PROBABILITY = 1e-6


class _ExtractorMetadata(BaseModel):
    choice: ExtractorConfig
    weights: str


class ModelMetadata(InputFormat):
    """The JSON metadata of a saved model."""

    model_config = ConfigDict(extra="forbid")

    format: int
    task: str = "classification"
    classes: list[str]
    task_fields: dict[str, Any] = {}
    scaling: Scaling
    model: dict[str, Any]
    extractor: _ExtractorMetadata | None = None
    hub_revisions: Revisions | None = None
    """The commit of each network from the hub. None in a file that predates this key."""
    method: dict[str, Any] | None = None
    seed: int = Field(0, ge=0, lt=2**32)
    """The initialization seed. It reproduces random values that are not in the state dict."""
    clients: list[str] = []
    """The names of the clients that have client-specific weights."""
    calibration: Calibration = Calibration()
    has_logits: bool = True
    """False if a classifier's outputs are a least-squares fit to one-hot labels."""


def serialize_model(
    spec: RunSpec,
    inputs: InputFormat,
    weights: Tensors,
    shared: Tensors,
    client_weights: dict[str, Tensors],
    calibration: Calibration | None = None,
) -> bytes:
    """Serialize a trained model to the bytes of a .safetensors file that `load_model` reads."""
    method = spec.method
    final_rescaling = spec.get_rescaling(spec.schedule.round_count)
    task_fields = asdict(final_rescaling.task)
    model = spec.settings.model.model_dump(mode="json", exclude_unset=True)
    if spec.model.weights_digest:
        model["name"] = _resolve_model_name(model["name"])
    metadata = {
        "format": FORMAT,
        "task": spec.task.name,
        "classes": task_fields.pop("classes", []),
        "task_fields": task_fields,
        **inputs.model_dump(mode="json"),
        "scaling": asdict(final_rescaling.scaling),
        "model": {"name": _CUSTOM_NAME} if spec.model.code_digest else model,
        "seed": spec.weights_seed,
        "hub_revisions": _get_hub_revisions(spec),
        "clients": list(client_weights),
        "calibration": (calibration or Calibration()).model_dump(mode="json"),
        "has_logits": spec.settings.method.name not in LEAST_SQUARES_METHODS,
    }
    if extractor := spec.extractor:
        choice = replace(extractor.choice, name=_resolve_model_name(extractor.choice.name))
        metadata["extractor"] = {"choice": asdict(choice), "weights": extractor.weights}
    if method.overrides_hook("predict", "extend_model"):
        name = method.name if is_built_in(type(method)) else _CUSTOM_NAME
        metadata["method"] = {"name": name} | vars(method)
        weights = weights | add_name_prefix(_SHARED_PREFIX, shared)
    for client_index, client_tensors in enumerate(client_weights.values()):
        weights = weights | add_name_prefix(f"{_CLIENT_PREFIX}{client_index}", client_tensors)
    contiguous_weights = {
        name: tensor.clone(memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
    }
    return safetensors.torch.save(contiguous_weights, {"seasonfl": json.dumps(metadata)})


def _get_hub_revisions(spec: RunSpec) -> Revisions:
    revisions = spec.extractor.revisions if spec.extractor else {}
    may_be_pretrained = spec.model.weights_digest or spec.model.code_digest
    return revisions | (collect_revisions(spec.build_model()) if may_be_pretrained else {})


def _resolve_model_name(name: str) -> str:
    """Return the absolute path if `name` is a model directory, or else the hub `name`."""
    return str(Path(name).absolute()) if Path(name, "config.json").is_file() else name


def _run_forest(weights: Tensors, x: Tensor) -> Tensor:
    return torch.from_numpy(Forest.from_tensors(weights).predict(x.contiguous().numpy()))


@dataclass(frozen=True)
class SavedModel:
    """A trained model that predicts from raw inputs, such as a table or image files."""

    network: nn.Module | None
    """The torch module, or None for boosted trees and the ensemble."""
    classes: list[str]
    metadata: ModelMetadata
    task: Task
    extract_features: Callable[[Tensor], Tensor] | None
    _method: Method
    _tensors: Tensors

    def predict(self, data: Any, **options: Any) -> list[Any]:
        """Return a class name, or for regression a number, for each row. See `scores`.

        A row without the history that it needs gets None as its class, or NaN as its number.
        """
        return self.decode_scores(self.scores(data, **options).numpy())

    def scores(self, data: Any, client: str | None = None, **read_options: Any) -> Tensor:
        """Return the model outputs for `data`: unscaled rows, a data frame, or file paths.

        A forecast needs the time, client and label columns, and the earlier rows for its lags.
        If the weights are client-specific, `client` selects them, or else each row's client does.
        `read_options` may set a table's `decimal`, `encoding`, `header` and `spelling`.
        """
        inputs = self.metadata.read_inputs(data, **read_options)
        return torch.from_numpy(self._compute_scores(inputs, client))

    def predict_table(
        self, data: Any, level: float = 0.9, client: str | None = None, **read_options: Any
    ) -> dict[str, list[Any]]:
        """Return the columns of `data` as text, then `prediction` with its bounds or probabilities.

        `level` is the coverage of the interval from `lower` to `upper`. See `scores`.
        """
        columns = self.predict_columns(data, level, client, **read_options)
        return {name: _convert_to_list(values) for name, values in columns.items()}

    def predict_columns(
        self, data: Any, level: float = 0.9, client: str | None = None, **read_options: Any
    ) -> dict[str, Any]:
        """Return `predict_table`'s columns as Arrow arrays, NumPy arrays or lists, unconverted."""
        _check_level(level)
        inputs = self.metadata.read_inputs(data, **read_options)
        names = [column.name for table in inputs.tables for column in table.columns]
        names = [*filter(None, [self.metadata.get_client_column()]), *names]
        columns = {
            column.name: column.get_stripped_text()
            for name in dict.fromkeys(names)
            if (column := inputs.get_column(name)) is not None
        }
        return _join_columns(columns, self._describe_scores(inputs, "prediction", level, client))

    def forecast(
        self,
        history: Any,
        future: Any = None,
        level: float = 0.9,
        client: str | None = None,
        **read_options: Any,
    ) -> dict[str, list[Any]]:
        """Forecast every step of the horizon from the last label of each series in `history`.

        Return the client and series columns, the target `time`, `forecast`, and its bounds at the
        coverage `level` or its class probabilities. `future` is a table of the future covariates.
        """
        _check_level(level)
        rows = self.metadata.read_forecast_inputs(history, future, **read_options)
        *key_columns, (_, times), _ = rows.index.items()
        if None in times:
            warnings.warn(
                "this model was saved without its horizon, so `time` is empty; give it as in "
                'horizon="6h", or --set data.horizon=6h',
                stacklevel=2,
            )
        results = self._describe_scores(rows.inputs, "forecast", level, client)
        columns = _join_columns(dict(key_columns), {"time": times} | results)
        return {name: _convert_to_list(values) for name, values in columns.items()}

    def build_onnx_inputs(self, data: Any, **read_options: Any) -> dict[str, np.ndarray]:
        """Return the inputs of the exported model for the rows of `data`, by name."""
        return build_onnx_inputs(self.metadata, data, **read_options)

    def select_weights(self, client: str | None) -> Tensors:
        """Return the weights of `client`, and load them into `network`."""
        weights = _select_global_weights(self._tensors)
        if not (clients := self.metadata.clients):
            return weights
        if client is None:
            raise InputError(
                f"each client has its own model; name one, as in client={clients[0]!r} or "
                f"--client {shlex.quote(clients[0])}"
            )
        if str(client) not in clients:
            raise create_unknown_name_error("client", client, clients)
        weights |= select_by_prefix(f"{_CLIENT_PREFIX}{clients.index(str(client))}", self._tensors)
        if self.network is not None:
            self.network.load_state_dict(weights)
        return weights

    def compute_outputs(
        self, weights: Tensors, x: Tensor, run_forest: ForestRunner = _run_forest
    ) -> Tensor:
        """Return the outputs for the unscaled batch `x`. An export traces this method."""
        if self.extract_features or self.network is not None:  # trees take a table unscaled
            x = self.metadata.scaling(x)
        if self.extract_features:
            x = normalize_features(self.extract_features(x.clamp(0, 1))).float()
        if self.network is not None:
            shared = select_by_prefix(_SHARED_PREFIX, self._tensors)
            return self._method.predict(self.network, x, shared)
        if self.metadata.model["name"] == ENSEMBLE:
            return predict_ensemble(weights, x, run_forest)
        return run_forest(weights, x)

    def compute_probabilities(self, outputs: Tensor) -> Tensor:
        """Convert a classifier's `outputs` to probabilities."""
        if self.metadata.has_logits:
            return outputs.softmax(1)
        outputs = outputs.clamp(min=_MIN_PROBABILITY)
        return outputs / outputs.sum(1, keepdim=True)

    def _compute_scores(self, inputs: Inputs, client: str | None) -> np.ndarray:
        outputs = torch.empty(len(inputs.x), self.task.output_size)
        is_light = self.network is None or self.metadata.model["name"] == "mlp"
        is_light &= inputs.x.dim() == 2 and not self.extract_features
        for name, rows in self._group_by_client(inputs, client):
            weights = self.select_weights(name)
            for batch in rows.split(_TABLE_BATCH_SIZE if is_light else _BATCH_SIZE):
                with torch.no_grad():
                    outputs[batch] = self.compute_outputs(weights, inputs.x[batch]).float()
        series_scale = self.task.get_series_scale(inputs.x)
        scores = self.task.compute_predictions(outputs.numpy(), inputs.present, series_scale)
        if inputs.lacks_history is not None:
            scores[inputs.lacks_history] = np.nan
        return scores

    def _group_by_client(
        self, inputs: Inputs, client: str | None
    ) -> list[tuple[str | None, Tensor]]:
        """Return the name of each client whose weights apply, with the indices of its rows."""
        clients = self.metadata.clients
        name = self.metadata.get_client_column()
        column = inputs.get_column(name) if clients and name and client is None else None
        if column is None:
            return [(client, torch.arange(len(inputs.x)))]
        indices = find_category_indices(column, clients, self.metadata.spelling)
        if indices.min() < 0:
            raise InputError(
                f"{column.describe_cell(int(indices.argmin()))} has no model of its own; the "
                f"clients are {format_list(clients)}"
            )
        groups = split_by_key(np.arange(len(indices)), indices, len(clients))
        pairs = zip(clients, groups, strict=True)
        return [(name, torch.from_numpy(rows)) for name, rows in pairs if len(rows)]

    def decode_scores(self, scores: np.ndarray) -> list[Any]:
        return self.task.decode_predictions(self.metadata.calibration.add_offsets(scores))

    def _describe_scores(
        self, inputs: Inputs, name: str, level: float, client: str | None
    ) -> dict[str, Any]:
        """Return the predictions under `name`, and then their bounds or probabilities."""
        scores = self._compute_scores(inputs, client)
        columns = {name: self.decode_scores(scores)}
        if self.task.has_classes:
            probabilities = self.compute_probabilities(torch.from_numpy(scores).double())
            names = [f"probability_{class_name}" for class_name in self.classes]
            return columns | dict(zip(names, probabilities.numpy().T, strict=True))
        calibration = self.metadata.calibration
        lower = upper = np.full(len(scores), np.nan)
        if calibration.has_intervals:
            lower, upper = calibration.compute_bounds(
                scores[:, 0], inputs.x, inputs.present, self.task, level
            )
        else:
            warnings.warn(
                "this model has no intervals, so `lower` and `upper` are empty: it was saved by an "
                "earlier version, trained under privacy, or scored on too few rows",
                stacklevel=3,
            )
        return columns | {"lower": lower, "upper": upper}


def _check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"level must be between 0 and 1, such as 0.9; got {level!r}")


def _convert_to_list(values: Any) -> list[Any]:
    return values if isinstance(values, list) else np.asarray(values).tolist()


def _join_columns(source: dict[str, Any], results: dict[str, Any]) -> dict[str, Any]:
    """Return `source` and then `results`. A source column with a result's name gets a suffix."""
    columns = {}
    for name, values in source.items():
        new_name = name
        while new_name in results or (new_name != name and new_name in source):
            new_name += "_input"
        columns[new_name] = values
    return columns | results


def load_model(
    path: str | os.PathLike[str],
    model: str | type | None = None,
    method: str | type | None = None,
    features: str | os.PathLike[str] | None = None,
) -> SavedModel:
    """Load the saved model at `path`.

    The file never names code to execute, so pass `model` or `method` if training used a custom
    class. `features` is the location of the pretrained extractor, if it has moved since training.
    """
    try:
        with safe_open(path, "pt") as file:
            stored = json.loads((file.metadata() or {})["seasonfl"])
        tensors = safetensors.torch.load_file(path)
        version = stored["format"]
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist") from error
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a model saved by seasonfl: {error}") from error
    if version != FORMAT:
        raise InputError(f"{path} has format {version}; upgrade seasonfl")
    with prefix_input_errors(str(path)):
        metadata = validate_model(ModelMetadata, stored)
        for encoding in metadata.columns.values():
            if features and isinstance(encoding, dict) and "name" in encoding:
                encoding["name"] = os.fspath(features)
        settings = validate_model(
            ModelSettings, _resolve_plugin_settings("model", model, metadata.model)
        )
        method_settings = metadata.method and _resolve_plugin_settings(
            "method", method, metadata.method
        )
        try:
            with pin_revisions(metadata.hub_revisions):
                extractor = _build_extractor(metadata, features)
                return _build_saved_model(metadata, settings, method_settings, tensors, extractor)
        except (RuntimeError, KeyError, TypeError, ValueError) as error:
            reason = " ".join(str(error).split())[:300]
            raise InputError(f"cannot rebuild its model: {reason}") from error


def _build_extractor(
    metadata: ModelMetadata, name: str | os.PathLike[str] | None
) -> Extractor | None:
    if metadata.extractor is None:
        return None
    choice = replace(
        metadata.extractor.choice, name=os.fspath(name or metadata.extractor.choice.name)
    )
    return verify_extractor_weights(choice.build_extractor("cpu"), metadata.extractor.weights)


def _build_saved_model(
    metadata: ModelMetadata,
    settings: ModelSettings,
    method: dict[str, Any] | None,
    tensors: Tensors,
    extractor: Extractor | None,
) -> SavedModel:
    task_class: Any = get_task_class(metadata.task)
    task = (
        task_class(metadata.classes)
        if task_class.has_classes
        else task_class(**metadata.task_fields)
    )
    shape = (extractor.width,) if extractor else metadata.input_shape
    weights = _select_global_weights(tensors)
    method_instance = Method.from_name(**method) if method else Method()
    network = None
    if settings.name not in (BOOSTED_TREES, ENSEMBLE):
        network = resolve_model_spec(settings, shape, task.output_size).build_model(metadata.seed)
        grow_model(network, method_instance, get_stage(weights), metadata.seed)
        network.load_state_dict(weights)
    saved = SavedModel(
        network, metadata.classes, metadata, task, extractor, method_instance, tensors
    )
    # Detect corruption at load time.
    if network is None:
        validate = validate_ensemble if settings.name == ENSEMBLE else _validate_forest
        for tensors in [weights, *map(saved.select_weights, metadata.clients)]:
            validate(tensors, shape[0], task.output_size)
    x = torch.zeros(2, *metadata.input_shape)
    with torch.no_grad():
        outputs = saved.compute_outputs(weights, x).numpy()
    saved.decode_scores(task.compute_predictions(outputs, None, task.get_series_scale(x)))
    return saved


def _validate_forest(weights: Tensors, feature_count: int, output_count: int) -> None:
    Forest.from_tensors(weights).validate(feature_count, output_count)


def _select_global_weights(tensors: Tensors) -> Tensors:
    return {
        name: tensor
        for name, tensor in tensors.items()
        if not name.startswith((_SHARED_PREFIX, _CLIENT_PREFIX))
    }


def _resolve_plugin_settings(
    kind: str, override: str | type | None, stored: dict[str, Any]
) -> dict[str, Any]:
    """Return the `stored` settings of the model or method, with `override` as its name if set."""
    name = str(stored.get("name", ""))
    if override is None and (name == _CUSTOM_NAME or ".py" in name):
        raise InputError(f'it used your own {kind}; pass {kind}="my_file.py:MyClass"')
    return stored | ({"name": override} if override else {})
