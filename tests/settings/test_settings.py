"""Precedence and validation of settings."""

import json

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from support.datasets import TOY, make_stream_settings
from support.jobs import get_buffer_capacity, plan_job, plan_jobs, run_job

from seasonfl import Experiment, InputError
from seasonfl.cli.flags import _parse_value
from seasonfl.federation.algorithms.selection import list_method_names

ARMS = {
    "fedavg": {"method.name": "fedavg"},
    "replay": {"method.name": "replay", "training.lr": 0.2},
}


def test_precedence_is_defaults_file_preset_arm_overrides():
    arms = ARMS | {"recipe": {"preset": "recommended", "buffer.ratio": 5}}
    experiment = Experiment(
        **TOY, training={"lr": 0.1, "epochs": 2}, buffer={"per_class": 7}, arms=arms
    )
    overrides = {
        "training.epochs": 3,
        "arms.replay.buffer.total": 9,
        "phases.Winter.classes": ["D", 0],
    }
    jobs = plan_jobs(experiment, overrides)
    assert [job.spec.settings.training.lr for job in jobs.values()] == [0.1, 0.2, 0.03]
    assert [get_buffer_capacity(job).total for job in jobs.values()] == [0, 9, 28]
    recommended = jobs["recipe"].spec.settings
    assert (
        recommended.training.epochs,
        recommended.training.batch_size,
        recommended.buffer.ratio,
    ) == (3, 32, 5)
    assert recommended.phases[1].classes == ["d", "a"]


def test_override_of_compared_key_must_name_arm():
    with pytest.raises(InputError, match=r"arms\.replay\.training\.lr"):
        plan_jobs(Experiment(**TOY, arms=ARMS), {"training.lr": 0.5})


def test_changing_method_resets_method_settings():
    assert vars(plan_job({"preset": "recommended", "method.name": "replay"}).spec.method) == {}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trainig.lr": 1}, "'trainig'; did you mean 'training'"),
        ({"training.batchsize": 1}, "'training.batchsize'; did you mean 'batch_size'"),
        ({"training.lr": -1}, "training.lr = -1"),
        ({"training.lr": float("nan")}, "training.lr = nan"),
        ({"training.epochs": True}, "training.epochs = True"),
        ({"training": 3}, "is a section"),
        ({"federation.clients": 10**9}, "1000000"),
        ({"federation.alpha": 0.1}, 'partition = "dirichlet"'),
        ({"method.name": "repaly"}, "did you mean 'replay'"),
        ({"method": {"name": "fedprox", "muu": 1}}, "'method.muu'; did you mean 'mu'"),
        ({"server.momentum": 0.5}, "'server.momentum'"),
        ({"buffer.per_class": 5}, "fedavg keeps no buffer"),
        ({"buffer": {"per_class": 5, "total": 5}}, "only one of"),
        ({"buffer.perclass": 5}, "did you mean 'per_class'"),
        ({"phases.Wintr.rounds": 1}, "did you mean 'Winter'"),
        ({"phases.Winter.rounds": 0}, r"phases\[2\].rounds = 0"),
        ({"phases.Winter.classes": ["e"]}, "phase Winter: unknown class 'e'"),
        ({"phases.Winter.samples": 9999}, "only 450 rows"),
        ({"model.name": "resnet"}, "did you mean 'resnet"),
        ({"model.name": "alexnet"}, "fails on inputs"),
        ({"model.name": "absent.py:Net"}, "no such file"),
        ({"data.source": "fashon-mnist"}, "did you mean 'fashion-mnist'"),
        ({"rounds": 3}, "belongs to each phase"),
        ({"privacy.clip": 3}, "privacy is off"),
        ({"preset": "recomended"}, "did you mean 'recommended'"),
        ({"seeds": 0}, "seeds = 0"),
    ],
)
def test_invalid_setting_raises_one_line_error(settings, message):
    with pytest.raises(InputError, match=message) as raised:
        plan_job(settings)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-3", 0.001),
        (".5", 0.5),
        ("True", True),
        ("mlp", "mlp"),
        ("[Coat, Ankle boot, 2]", ["Coat", "Ankle boot", 2]),
    ],
)
def test_set_flag_parses_unquoted_values(text, value):
    assert _parse_value(text) == value


@pytest.mark.parametrize(
    ("shared", "arm", "expected"),
    [
        ({"training.lr": 0.1}, {}, ""),
        ({}, {"training.lr": 0.1}, "arms.b.training.lr: no effect with method closed-form"),
        ({}, {"sweep.training.lr": [0.01, 0.1]}, "arms.b.sweep.training.lr: no effect"),
        ({}, {"preset": "recommended", "training.optimizer": "adam"}, ""),
        ({"training.optimizer": "adam", "training.momentum": 0.5}, {}, 'optimizer = "adam"'),
        ({"training.momentum": 0.5, "sweep.training.optimizer": ["adam", "sgd"]}, {}, ""),
        ({"detection.window": 5}, {}, "detection.window: no effect without detection.enabled"),
        ({}, {"method.name": "fedavg", "control": "centralized", "server.lr": 2}, ""),
    ],
)
def test_unused_setting_is_reported_before_training(shared, arm, expected, capsys):
    arms = {"a": {}, "b": {"method.name": "closed-form"} | arm}
    if "preset" in arm:
        arms["b"] = arm
    plan_jobs(Experiment(**TOY | shared, arms=arms), features=False)
    output = capsys.readouterr().err
    assert expected in output and bool(output) == bool(expected)


SETTING_VALUES = {
    "control": ["matched", "centralized", "frozen", "local", "repeat"],
    "metric": ["auc", "macro_f1", "rmse"],
    "federation.participation": [0.5],
    "federation.staleness": [1, 9],
    "federation.min_rows": [500],
    "drift.stagger": [1],
    "drift.cycles": [2],
    "buffer.policy": ["herding", "balanced-reservoir"],
    "buffer.total": [0, 1],
    "server.optimizer": ["fedadam", "falling"],
    "server.aggregation": ["median", "trimmed-mean"],
    "detection.enabled": [True],
    "privacy.noise_multiplier": [1.0],
    "data.test_share": [0.0],
}
SETTING_ITEMS = [(key, value) for key, values in SETTING_VALUES.items() for value in values]


SMALL_METHODS = {
    "target": {"batches": 1, "steps": 1},
    "closed-form": {"expansion": 8},
    "boosted-trees": {"exchanges": 16, "trees_per_exchange": 1, "depth": 2},
    "ensemble": {"exchanges": 20},
}


@pytest.mark.slow
@hypothesis_settings(max_examples=25)
@given(st.sampled_from(list_method_names()), st.lists(st.sampled_from(SETTING_ITEMS), max_size=4))
def test_random_settings_train_or_are_rejected_in_planning(method_name, items):
    settings = {"method.name": method_name, "data.rounds_per_period": 1} | dict(items)
    settings["method"] = SMALL_METHODS.get(method_name, {})
    settings |= {"privacy.seeded": True} if "privacy.noise_multiplier" in settings else {}
    base = {"data.source": make_stream_settings(periods=3, rows=40)["data.source"]}
    try:
        job = plan_job(settings, base)
    except InputError as error:
        assert "\n" not in str(error)
        return
    output = run_job(job)
    assert "NaN" not in json.dumps(output.record)
    assert not any(weight.isnan().any() for weight in output.weights.values())
