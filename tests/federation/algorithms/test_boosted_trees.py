"""Boosted trees in whole runs."""

import json
import pickle
from collections import Counter
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors import safe_open
from support.datasets import TOY, make_stream_settings
from support.exchanges import record_exchanges
from support.jobs import plan_job, run_job
from support.sales import FORECAST, create_sales

from seasonfl import InputError, load_model, tensors
from seasonfl.cli import estimate
from seasonfl.data.input_format import InputFormat
from seasonfl.federation.evaluation.predictor import Predictor
from seasonfl.federation.rescaling import rescale_state
from seasonfl.federation.run_output import build_run_output
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.methods.messages import Broadcast
from seasonfl.results.saved_models import serialize_model
from seasonfl.training.trees.forest import FEATURE, LEFT_CHILD, MISSING_RIGHT

TREES = {"method.name": "boosted-trees"}
SMALL = TREES | {"method.exchanges": 16, "method.depth": 2}
SALES = {
    "data.label": "sold",
    "data.time": "date",
    "data.client": "store",
    "data.period": "month",
    "data.task": "regression",
    "data.rounds_per_period": 2,
}


def plan_sales(frame, changes=None):
    return plan_job(SMALL | {"data.source": frame} | (changes or {}), SALES)


def plan_stream(changes=None, **stream_options):
    return plan_job(SMALL | (changes or {}), make_stream_settings(**stream_options))


def save_model(job, output, path):
    inputs = InputFormat.from_dataset(job.data)
    path.write_bytes(serialize_model(job.saved_spec, inputs, *output[1:]))
    return path


def get_forward_scores(output, name="accuracy"):
    return output.record["forward"]["scores"][name][1:]


@pytest.mark.parametrize("changes", [{}, {"federation.participation": 0.5}, {"drift.fresh": True}])
def test_period_takes_40_exchanges_and_traffic_is_counted(monkeypatch, changes):
    exchanges = record_exchanges(monkeypatch)
    job = plan_job(TREES | {"data.test_share": 0} | changes, make_stream_settings(periods=2))
    output = run_job(job)
    assert Counter(request.round.stage for request, _ in exchanges) == {0: 40, 1: 40}
    assert len({request.round.number for request, _ in exchanges}) == (6 if changes else 2)
    assert get_forward_scores(output)[0] > 95
    assert output.record["bytes_sent"] == sum(
        total.sender_count * sums.nbytes for _, total in exchanges for sums in total.extras.values()
    )
    assert output.record["bytes_received"] == sum(
        total.sender_count * request.byte_count for request, total in exchanges
    )


def test_all_past_rows_are_used_by_default_even_without_new_rows(monkeypatch):
    exchanges = record_exchanges(monkeypatch)
    frame = create_sales(day_count=90).query("store != 'a' or date < '2023-02-01'")
    output = run_job(plan_sales(frame, {"data.test_share": 0}))
    assert exchanges[-1][1].extras["row_count"] == len(frame)
    assert output.record["buffer_share"] == 100


def test_unnamed_clients_of_unequal_size_keep_all_rows():
    x = np.random.default_rng(0).normal(size=(600, 2))
    data = tensors(x, (x[:, 0] > 1).astype(int), time=np.arange(600) // 200)
    partition = {"clients": 2, "partition": "labels", "labels_per_client": 1}
    job = plan_job(SMALL | {"data.source": data, "federation": partition}, {})
    assert run_job(job).record["buffer_share"] == 100


def test_buffer_settings_limit_the_past_rows():
    stream = {"periods": 4, "flips": (2, 3)}
    assert get_forward_scores(run_job(plan_stream(**stream)))[-1] < 30
    assert get_forward_scores(run_job(plan_stream({"buffer.total": 5}, **stream)))[-1] > 90


def test_local_control_fits_and_saves_one_forest_per_client(tmp_path):
    job = plan_stream({"control": "local"}, periods=2, contrary_client=True)
    output = run_job(job)
    assert get_forward_scores(output)[0] > 90
    assert output.record["bytes_sent"] == 0
    model = load_model(save_model(job, output, tmp_path / "model.safetensors"))
    rows = np.array([[2.0, 0, 0], [-2.0, 0, 0]])
    assert [model.predict(rows, client=name) for name in "01"] == [["1", "0"], ["0", "1"]]


def test_frozen_control_keeps_the_first_forest():
    scores = get_forward_scores(run_job(plan_stream({"control": "frozen"}, periods=3, flips=(1,))))
    assert scores[0] < 10
    assert scores[1] > 90


@pytest.mark.parametrize("changes", [{}, FORECAST])
def test_saved_model_predicts_as_training_evaluated(tmp_path, changes):
    frame = create_sales(day_count=90)
    frame.loc[::5, "pressure"] = np.nan
    job = plan_sales(frame, changes | {"data.test_share": 0})
    *_, state = simulate_rounds(job, map_in_process)
    model = load_model(save_model(job, build_run_output(job, state), tmp_path / "m.safetensors"))
    final_job = job.refit_job if job.refit else job
    broadcast = Broadcast.from_server((state.refit_state or state).server)
    ids = np.arange(len(final_job.data.train))[-30:]
    expected = Predictor(final_job, map_in_process, broadcast).predict_samples("train", ids, ids)
    with pytest.warns(UserWarning) if changes else np.errstate():
        predictions = np.array(model.predict(frame))
    assert np.isin(expected[:, 0], predictions).all()
    assert len(np.unique(expected)) > 10
    assert model.network is None


def test_saved_model_is_refitted_once_on_all_labels(monkeypatch):
    exchanges = record_exchanges(monkeypatch)
    frame = create_sales(day_count=90)
    run_job(plan_sales(frame))
    row_counts = [total.extras["row_count"] for _, total in exchanges if total.sender_count]
    assert len(row_counts) == 4 * 16
    assert row_counts[-17] < row_counts[-1] == len(frame)


@pytest.mark.parametrize(
    ("field", "value"), [(FEATURE, 3), (LEFT_CHILD, -1), (LEFT_CHILD, 6), (MISSING_RIGHT, 2)]
)
def test_saved_model_with_an_index_out_of_range_is_refused(tmp_path, field, value):
    job = plan_stream(periods=2)
    output = run_job(job)
    output.weights["nodes"][0, 0, field] = value
    path = save_model(job, output, tmp_path / "model.safetensors")
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["seasonfl"])["model"] == {"name": "boosted-trees"}
    with pytest.raises(InputError, match="node's"):
        load_model(path)


@pytest.mark.parametrize("control", ["none", "local"])
def test_new_scaling_preserves_predictions(control):
    frame = create_sales(day_count=90)
    frame.loc[frame.date >= "2023-02-01", ["sold", "pressure"]] *= 50
    job = plan_sales(frame, {"control": control})
    rounds = simulate_rounds(job, map_in_process)
    next(rounds)
    state = next(rounds)

    def predict_rows(round_number):
        broadcast = Broadcast.from_server(state.server)
        broadcast = broadcast._replace(round=broadcast.round._replace(number=round_number))
        weights = state.get_client_weights(job.algorithm)
        predictor = Predictor(job, map_in_process, broadcast, weights)
        return predictor.predict_samples("train", np.arange(30), np.arange(30) % 3)

    expected = predict_rows(2)
    assert job.spec.get_rescaling(3).task != job.spec.task
    assert rescale_state(job.spec, job.algorithm, state, 3)
    assert predict_rows(3) == pytest.approx(expected, abs=0.05)
    assert expected.std() > 1


def test_input_noise_reaches_the_unscaled_inputs():
    x = 100 + 10 * np.random.default_rng(0).normal(size=(400, 2))
    x[::4, 1] = np.nan
    phases = [{"name": "Clean", "samples": 100}, {"name": "Noisy", "noise": 0.5}]
    job = plan_job(SMALL | {"data.source": tensors(x, np.arange(400) % 2), "phases": phases}, {})
    samples = job.train
    ids = np.arange(2 * samples.row_count)
    clean, noisy = samples.get_unscaled_inputs(ids).chunk(2)
    assert torch.equal(clean.isnan(), noisy.isnan())
    assert torch.equal(clean[:, 0], samples.rows.x[:, 0])
    expected = samples.get_inputs(ids[samples.row_count :])[:, 0]
    assert samples.scaling(noisy)[:, 0] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("changes", [{}, {"federation.dropout": 0.4}])
def test_result_is_bit_identical_across_processes_and_resumes(changes):
    def map_with_copies(work, job, common, items):
        results = (work(job, *pickle.loads(pickle.dumps((common, item)))) for item in items)
        return (pickle.loads(pickle.dumps(result)) for result in results)

    job = plan_stream(changes, periods=2)
    expected = run_job(job)
    state = None
    for _ in range(job.spec.schedule.round_count):
        state = next(simulate_rounds(job, map_with_copies, pickle.loads(pickle.dumps(state))))
        assert all(client.algorithm is None for client in state.clients.values())
    output = build_run_output(job, state)
    assert safetensors.torch.save(output.weights) == safetensors.torch.save(expected.weights)
    assert output.record.model_dump() | {"seconds": 0} == expected.record | {"seconds": 0}


def test_images_are_classified_from_fixed_features(tmp_path):
    job = plan_job(SMALL | {"model.features": "random-patches", "model.filters": 2})
    model = load_model(save_model(job, run_job(job), tmp_path / "model.safetensors"))
    predictions = model.scores(job.data.test.x.numpy()).argmax(1).numpy()
    assert (predictions == job.data.test.y).mean() > 0.8


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"data.source": TOY["data.source"]}, "model.features"),
        ({"privacy.epsilon": 3}, "under differential privacy"),
        ({"detection.enabled": True}, "detection.enabled"),
        ({"buffer.policy": "herding"}, "buffer.policy"),
        ({"control": "repeat"}, "repeat"),
        ({"method.name": "fedavg", "model.name": "boosted-trees"}, "method.name"),
    ],
)
def test_unsupported_settings_are_refused(changes, reason):
    x = np.random.default_rng(0).normal(size=(200, 2))
    y = np.arange(200) % 2
    settings = TREES | {"data.source": tensors(x, y, x + 1, y)} | changes
    with pytest.raises(InputError, match=reason):
        plan_job(settings, {})


def test_time_estimate_grows_with_the_period_count(monkeypatch):
    monkeypatch.setattr(estimate, "time", SimpleNamespace(perf_counter=count().__next__))
    jobs = [plan_stream(periods=period_count) for period_count in (2, 6)]
    assert [estimate._estimate_run_seconds(job, {}) for job in jobs] == [2, 6]
