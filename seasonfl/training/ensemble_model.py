"""The model of the ensemble, which training and saved models share.

Inference uses only torch operations on the rows, so that it can be traced for export.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from seasonfl.training.trees.forest import Forest
from seasonfl.utils.tensor_utils import Tensors, add_name_prefix, select_by_prefix

LINEAR_MEMBERS = (
    "simple",
    "linear",
    "linear-shrunk",
    "linear-recent",
    "linear-latest",
    "random-features",
    "random-features-recent",
)
"""`simple` is a short autoregression in a regression forecast, and otherwise a constant."""
TRAINED_MEMBERS = (*LINEAR_MEMBERS, "trees", "network")
"""The first members. In a forecast, persistence and the other naive forecasts follow."""
STEP_EDGES = (1, 4, 13)
"""The last step of the horizon in each bucket but the last. Each bucket has its own weights."""
ABSENT_LOGIT = -30.0
"""The logit of a class that has had no training row."""

ForestRunner = Callable[[Tensors, Tensor], Tensor]


class InputMap(NamedTuple):
    """The map from unscaled columns to `bound * asinh((x - mean) * gain / bound)`, or 0 for NaN."""

    mean: Tensor
    gain: Tensor
    """The inverse of each column's spread, or 0 if the column is ignored."""
    bound: Tensor
    """The magnitude up to which the map is about linear."""

    def transform(self, x: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        """Map the values `x`, whose last dimension runs over `columns`."""
        bound = self.bound[columns].to(dtype)
        scaled = ((x.double() - self.mean[columns]) * self.gain[columns]).clamp(-1e15, 1e15)
        scaled = torch.where(scaled.isnan(), 0.0, scaled).to(dtype) / bound
        # This is several times as fast as torch.asinh.
        return bound * scaled.sign() * (scaled.abs() + (scaled * scaled + 1).sqrt()).log()


class EnsembleModel(NamedTuple):
    """The members and their weights. A layer is a matrix whose first row is the bias."""

    input_map: InputMap
    dense_columns: Tensor
    """The columns that all members take."""
    sparse_columns: Tensor
    """The other columns of a wide table, which only the linear members take."""
    naive_columns: Tensor
    """The columns that hold naive forecasts, which are the members after persistence."""
    step_columns: Tensor
    """The column with the step of the horizon, if there is one."""
    projection: Tensor
    """The layer from the dense inputs to the random ReLU features."""
    coefficients: Tensor
    """By linear member and output, for a bias, dense inputs, random features and sparse inputs."""
    tree_columns: Tensor
    forest: Tensors
    layers: Tensors
    """The layers of the network, by index. They are empty until it has been trained."""
    member_weights: Tensor
    """The weights on the simplex, by regime and member."""

    @classmethod
    def from_tensors(cls, tensors: Tensors) -> Self:
        nested = {name: select_by_prefix(name, tensors) for name in ("forest", "layers")}
        input_map = InputMap(**select_by_prefix("input_map", tensors))
        fields: dict = tensors | nested | {"input_map": input_map}
        return cls(*(fields[name] for name in cls._fields))

    def to_tensors(self) -> Tensors:
        tensors: Tensors = {}
        for name, value in (self._asdict() | {"input_map": self.input_map._asdict()}).items():
            tensors |= add_name_prefix(name, value) if isinstance(value, dict) else {name: value}
        return tensors

    @property
    def has_trees(self) -> bool:
        return self.tree_columns.shape[0] > 0

    @property
    def has_network(self) -> bool:
        return self.layers["0"].shape[0] > 0

    def predict_members(self, x: Tensor, run_forest: ForestRunner | None = None) -> Tensor:
        """Return the outputs by row, member and output. For classes they are log-probabilities.

        An untrained member gives the outputs of `linear`, and a missing naive forecast 0.
        """
        dense, sparse = (
            self.input_map.transform(x[:, columns], columns, torch.float32)
            for columns in (self.dense_columns, self.sparse_columns)
        )
        inputs = torch.cat([dense, apply_layer(self.projection, dense).relu(), sparse], 1)
        linear = apply_layer(self.coefficients.flatten(1), inputs)
        linear = linear.unflatten(1, self.coefficients.shape[1:])
        trees = linear[:, LINEAR_MEMBERS.index("linear")]
        network = trees
        if self.has_trees:
            trees = (run_forest or _run_forest)(self.forest, x[:, self.tree_columns])
        if self.has_network:
            network = dense
            for index in range(len(self.layers)):
                network = apply_layer(self.layers[str(index)], network.relu() if index else network)
        outputs = torch.cat([linear, trees[:, None], network[:, None]], 1)
        if self.coefficients.shape[2] > 1:
            return outputs.log_softmax(2)
        if self.member_weights.shape[1] == outputs.shape[1]:
            return outputs
        naive = x[:, self.naive_columns].float()[:, :, None]
        persistence = torch.zeros_like(outputs[:, :1])
        return torch.cat([outputs, persistence, torch.where(naive.isnan(), 0.0, naive)], 1)

    def find_regimes(self, x: Tensor) -> Tensor:
        """Return each row's regime, from its step and its count of available naive forecasts."""
        available_count = (~x[:, self.naive_columns].isnan()).long().sum(1)
        is_beyond_edge = x[:, self.step_columns, None] > x.new_tensor(STEP_EDGES)
        bucket = is_beyond_edge.long().sum((1, 2))
        return bucket * (self.naive_columns.shape[0] + 1) + available_count

    def rescale_outputs(self, gain: float, offset: float) -> Self:
        """Return the model whose trained members' outputs are `gain * outputs + offset`."""

        def rescale_layer(layer: Tensor) -> Tensor:
            return torch.cat([gain * layer[:1] + offset, gain * layer[1:]])

        last_name = str(len(self.layers) - 1)
        return self._replace(
            coefficients=rescale_layer(self.coefficients),
            forest=Forest.from_tensors(self.forest).rescale_outputs(gain, offset).to_tensors(),
            layers=self.layers | {last_name: rescale_layer(self.layers[last_name])},
        )


def apply_layer(layer: Tensor, x: Tensor) -> Tensor:
    return x @ layer[1:] + layer[0]


def predict_ensemble(weights: Tensors, x: Tensor, run_forest: ForestRunner | None = None) -> Tensor:
    """Return the weighted mean of the members' forecasts, or the log of that of probabilities."""
    model = EnsembleModel.from_tensors(weights)
    outputs = model.predict_members(x, run_forest)
    member_weights = model.member_weights[model.find_regimes(x)][:, :, None]
    if outputs.shape[2] == 1:
        return (member_weights * outputs).sum(1)
    return (member_weights * outputs.exp()).sum(1).clamp(min=1e-30).log()


def validate_ensemble(weights: Tensors, feature_count: int, output_count: int) -> None:
    """Raise ValueError if a tensor in `weights` is missing or malformed."""
    try:
        model = EnsembleModel.from_tensors(weights)
        if model.has_trees:  # the kernels do not check bounds, unlike torch
            Forest.from_tensors(model.forest).validate(len(model.tree_columns), output_count)
        outputs = predict_ensemble(weights, torch.zeros(2, feature_count))
    except (KeyError, IndexError, RuntimeError, TypeError) as error:
        raise ValueError(f"the ensemble's tensors are malformed: {error!r}") from error
    bucket_count = 1 + len(STEP_EDGES) * len(model.step_columns)
    regime_count = bucket_count * (len(model.naive_columns) + 1)
    if outputs.shape[1] != output_count or len(model.member_weights) != regime_count:
        raise ValueError(f"the ensemble must have {output_count} outputs, {regime_count} regimes")


def _run_forest(forest: Tensors, x: Tensor) -> Tensor:
    return torch.from_numpy(Forest.from_tensors(forest).predict(x.contiguous().numpy()))
