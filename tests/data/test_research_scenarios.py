"""Torch data sets, integer inputs, permuted inputs and per-client phase orders."""

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import ROOT, run_python
from support.datasets import TOY, load_dataset, make_blobs, make_stream_settings
from support.jobs import plan_job, run_job
from torch import nn
from torch.utils.data import IterableDataset, Subset, TensorDataset

from seasonfl import InputError, tensors

X, Y = make_blobs(40, 0)
NO_PHASES = {key: value for key, value in TOY.items() if key != "phases"}


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(torch.tensor(X), torch.tensor(Y)),
        Subset([(Image.fromarray(x), int(y)) for x, y in zip(X, Y, strict=True)], range(40)),
        Stream([{"image": x, "label": y, "other": 0} for x, y in zip(X, Y, strict=True)]),
    ],
)
def test_torch_dataset_equals_its_arrays(dataset):
    assert load_dataset(dataset).digest == load_dataset(tensors(X, Y)).digest
    assert load_dataset(dataset, test=dataset).digest == load_dataset(tensors(X, Y, X, Y)).digest
    job = plan_job({"data.source": dataset, "model.name": "mlp"}, base={})
    assert job.spec.settings.data.source == type(dataset).__name__


@pytest.mark.parametrize(
    ("items", "message"),
    [([], "no items"), ([X[0]], "must be a pair"), ([([1], 0), ([1, 2], 1)], "item 1 has shape")],
)
def test_malformed_torch_dataset_is_refused(items, message):
    with pytest.raises(InputError, match=message):
        load_dataset(Stream(items))


class Tokens(nn.Sequential):
    def __init__(self, input_shape, class_count):
        super().__init__(nn.Embedding(300, 2), nn.Flatten(), nn.LazyLinear(class_count))


class CastTokens(Tokens):
    def forward(self, x):
        return super().forward(x.long())


class Positions(Tokens):
    def forward(self, x):
        return super().forward(torch.arange(2).expand(len(x), 2)) + x.flatten(1)[:, :1]


@pytest.mark.parametrize("model", [Tokens, CastTokens, Positions])
@pytest.mark.parametrize("shape", [(40, 64), (40, 8, 8)])
def test_inputs_stay_integers_only_if_the_model_embeds_them(model, shape):
    source = tensors(X.reshape(shape).astype(np.int64), Y, X.reshape(shape), Y)
    job = plan_job({"data.source": source, "model.name": model}, base={"federation.clients": 2})
    inputs = job.test.get_inputs(np.arange(40))
    assert np.array_equal(inputs.reshape(X.shape), X) == (model is not Positions)
    assert inputs.is_floating_point() == (model is Positions)


@pytest.mark.slow
def test_token_ids_stay_integers_across_periods():
    x = np.random.default_rng(0).integers(0, 3, (240, 4)) * np.repeat([1, 10, 100], 80)[:, None]
    source = tensors(x, x[:, 0] + 0.5, time=np.arange(240) // 80, client=np.arange(240) % 2)
    settings = {"data.source": source, "data.task": "regression", "model.name": Tokens}
    job = plan_job(settings, base={"data.rounds_per_period": 1})
    assert torch.equal(job.get_view(3).train.get_inputs(np.arange(9)), job.data.train.x[:9].long())
    assert job.spec.rescalings and len(run_job(job).record["mae"]) == 3


def test_fractional_inputs_to_an_embedding_are_refused():
    with pytest.raises(InputError, match="must be whole numbers"):
        plan_job({"model.name": Tokens}, base=make_stream_settings() | {"model": {}})


def test_target_refuses_integer_inputs():
    with pytest.raises(InputError, match="not integer ones"):
        plan_job({"model.name": Tokens, "method.name": "target"})


def test_permuted_tasks_reorder_the_pixels_of_training_and_test_rows_alike():
    images = (
        np.random.default_rng(0).permutation(192).reshape(1, 3, 8, 8)
        + np.arange(40)[:, None, None, None]
    )
    job = plan_job(
        {"drift.permutations": 3, "data.source": tensors(images, Y, images, Y)}, base=NO_PHASES
    )
    orders = set()
    for task in range(3):
        assert len(job.split.partitions[task].rows) == 40
        ids = np.arange(40) + 40 * task
        x = (255 * job.train.get_inputs(ids)).round().flatten(2).numpy()
        order = [images[0, 0].flatten().tolist().index(value) for value in x[0, 0]]
        assert np.array_equal(x, images.reshape(40, 3, 64)[..., order])
        assert torch.equal(job.train.get_inputs(ids), job.test.get_inputs(ids))
        assert sorted(order) == list(range(64)) and (order == sorted(order)) == (task == 0)
        orders.add(tuple(order))
    assert len(orders) == 3


def test_client_orders_permute_shards_within_clients():
    changes = {"federation.clients": 8, "phases.Summer.rotation": 90.0}
    listed = plan_job(changes).split
    shuffled = plan_job(changes | {"drift.client_orders": True}).split
    orders = set()
    for client in range(8):
        shards = [listed.get_shard(client, phase).tolist() for phase in range(3)]
        orders.add(tuple(shards.index(shuffled.get_shard(client, p).tolist()) for p in range(3)))
    assert orders == {(0, 1, 2), (0, 2, 1)}
    with pytest.raises(InputError, match="cannot reorder the periods"):
        plan_job({"drift.client_orders": True}, base=make_stream_settings())


@pytest.mark.slow
def test_splitter_accepts_the_flags_of_the_cases(tmp_path):
    flags = "--quick --seeds 1 --workers 1 --device cpu --precision fp32 --fresh --no-report"
    result = run_python(
        str(ROOT / "Seasonal_Splitter.py"), *flags.split(), "--out", "o", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "o" / "shards").is_dir() and not (tmp_path / "o" / "figures").exists()
