"""Findings and the formatting of settings."""

import pytest
from support.commands import ROOT, read_report_text
from support.datasets import TOY

from seasonfl import Experiment, run
from seasonfl.report.text.configuration import describe_arm_settings, describe_configuration
from seasonfl.report.text.settings import format_settings
from seasonfl.results import store


@pytest.mark.usefixtures("in_process")
@pytest.mark.filterwarnings("error:Glyph")
def test_cumulative_ablation_reports_every_increment(tmp_path):
    arms = {
        "plain": {},
        "buffer": {"label": "+ a buffer", "method.name": "replay"},
        "faster": {
            "label": "+ a higher learning rate",
            "method.name": "replay",
            "training.lr": 0.05,
        },
    }
    results = run(Experiment(**TOY, arms=arms), tmp_path)
    baseline, buffer, faster = (results[name]["summary"]["final"]["mean"] for name in arms)
    text = read_report_text(tmp_path)
    assert f"components change the final accuracy from {baseline:.1f}% to {faster:.1f}%" in text
    assert f"({buffer - baseline:+.1f}), a higher learning rate ({faster - buffer:+.1f})" in text


def test_format_settings_uses_phrases():
    settings = {
        "training.lr": 0.03,
        "federation.participation": 0.05,
        "phases.Late.groups": [{"clients": [0, 1], "swap": [["a", "b"]], "noise": None}],
        "method.custom_weight": 1e-7,
    }
    assert format_settings(settings) == (
        "custom weight 1e-07; learning rate 0.03; 5% of the clients sampled per round; "
        "in Late, for clients 0 and 1, labels a and b swapped"
    )


def test_setup_states_tuned_values_and_omits_unused_settings():
    result = store.read_result(ROOT / "results/reference/metrics/closed_form.json")
    common = " ".join(describe_configuration(result.arms, result.classes))
    arm_specific = dict(describe_arm_settings(result.arms))
    assert "learning rate" not in common and "batch size 32" in common
    assert "no local SGD" not in common
    for arm in result.arms.values():
        text = arm_specific[f"{arm.label}:"]
        if arm.sweep:
            [selected] = (trial.values for trial in arm.sweep if trial.chosen)
            assert f"learning rate {selected['training.lr']:g};" in text
        else:
            assert "learning rate" not in text and "closed-form method" in text


def test_setup_lists_tuned_values_along_a_trend():
    arms = store.read_result(ROOT / "results/reference/metrics/class_incremental.json").arms
    rates = [arms[f"fedavg-{alpha}"].config.training.lr for alpha in (0.05, 0.1, 0.5)]
    text = dict(describe_arm_settings(arms))["FedAvg (α = 0.05 to α = 0.5):"]
    assert "learning rate {:g}, {:g} and {:g}".format(*rates) in text
