"""Deployment advice from forward scores."""

import json

import numpy as np
import pytest
from support.forward_metrics import ERRORS, NOISE, make_forward_metrics

from seasonfl import InputError
from seasonfl.report.ranking import Ranking
from seasonfl.report.tables.metrics import create_main_table
from seasonfl.report.text.advice import create_advice, summarize_advice
from seasonfl.results import store
from seasonfl.results.experiment_result import ExperimentResult


def format_advice(metrics):
    findings = create_advice(Ranking(ExperimentResult.model_validate(metrics)), "e")
    return " ".join(map(" ".join, findings))


def test_arms_are_ranked_by_forward_score_not_held_out_score():
    arms = {"remembers": ERRORS + 2, "adapts": ERRORS}
    metrics = make_forward_metrics(arms, {"mean": ERRORS + 9, "local": ERRORS + 0.1 + NOISE})
    text = format_advice(metrics)
    assert "Deploy “adapts”. Its prequential MAE is 30.0." in text
    assert "It is better than “remembers” by 2.0 (95% CI 2.0 to 2.0)" in text
    assert "models/e/adapts-seed0.safetensors" in text and "MAE to be about 30.0" in text
    assert "20.0 in p2, the worst 40.0 in p3" in text and "beats every naive" in text
    assert "local training do not differ significantly" in text and "not significant" in text
    assert "100 for “remembers” to 200 for “adapts”" in text and "9 months and one seed" in text
    result = ExperimentResult.model_validate(metrics)
    assert create_main_table(result).cells[1][:3] == ["adapts", "30.0", "40.0"]
    summary = result.to_dict()["arms"]["adapts"]["summary"]
    assert summary["forward_minus"]["remembers"]["mean"] == -2
    assert summary["forward_minus_baseline"]["mean"]["mean"] == -9
    assert summary["worst_period"]["mean"] == 40 and summary["forward_scores"]["r2"]["mean"] == 0.5


@pytest.mark.parametrize(
    ("baselines", "expected"),
    [
        (
            {"linear": ERRORS - 3},
            "Use the baseline “linear”: it beats every method. It needs pooled",
        ),
        ({"mean": ERRORS - 0.1 + NOISE}, "Use the baseline “mean”: no method has a better mean"),
        ({"linear": ERRORS - 3}, "worse than a baseline. It is worse than “linear” by 3.0 ("),
        ({"linear": ERRORS - 0.1 + NOISE}, "better than the best method, but not significantly"),
        ({"linear": ERRORS + 0.1 + NOISE}, "does not significantly beat"),
        ({"local": ERRORS - 3}, "Local training beats federated training"),
        ({"local": ERRORS + 3}, "Federated training beats local training"),
    ],
)
def test_advice_reports_outcome_against_baselines(baselines, expected):
    assert expected in format_advice(make_forward_metrics({"only": ERRORS}, baselines))


def test_numeric_period_uses_generic_unit():
    metrics = make_forward_metrics({"only": ERRORS})
    metrics["arms"]["only"]["config"]["data"]["period"] = 10
    assert "Next period, expect" in format_advice(metrics) and "9 periods" in format_advice(metrics)


@pytest.mark.parametrize("share, is_reported", [(100, True), (12, False)])
def test_advice_reports_unequal_buffer_sizes(share, is_reported):
    metrics = make_forward_metrics({"best": ERRORS, "small": ERRORS + 1, "none": ERRORS + 2})
    for arm, buffer_share in zip(metrics["arms"].values(), (share, 10, 0), strict=True):
        arm["runs"][0]["buffer_share"] = buffer_share
    assert ("of the samples and “small” 10%" in format_advice(metrics)) == is_reported


def test_tuning_periods_are_excluded():
    text = format_advice(make_forward_metrics({"only": ERRORS}, tuning_periods=4))
    assert "worst 35.0 in p5" in text and "6 months" in text and "first 4 months" in text


def test_only_arms_scored_on_same_rows_are_paired():
    arms = {"a": np.r_[ERRORS, ERRORS + 8], "b": ERRORS + 5, "other": ERRORS - 9}
    metrics = make_forward_metrics(arms | {"shorter": ERRORS[:, :4] - 9})
    metrics["arms"]["other"]["data"]["label_digest"] = "0"
    summary = ExperimentResult.model_validate(metrics).to_dict()["arms"]["a"]["summary"]
    paired, *unpaired = summary["forward_minus"].values()
    assert paired["values"] == [-5] and unpaired == [None, None]
    assert "Deploy “a”." in format_advice(
        metrics
    ) and "other samples: other and shorter" in format_advice(metrics)


def test_baseline_with_wrong_period_count_is_rejected(tmp_path):
    (tmp_path / "e.json").write_text(
        json.dumps(make_forward_metrics({"a": ERRORS}, {"mean": ERRORS[:, :3]}))
    )
    with pytest.raises(InputError, match="baseline mean does not fit"):
        store.read_result(tmp_path / "e.json")


def test_advice_summary_reports_better_baseline():
    metrics = make_forward_metrics(
        {"A": ERRORS, "B": ERRORS + 1}, {"linear": ERRORS - 3, "mean": ERRORS + 9}
    )
    answer, detail = summarize_advice(Ranking(ExperimentResult.model_validate(metrics)))
    assert (
        answer
        == "The best method, A, has a prequential MAE of 30.0, against 27.0 for the best baseline."
    )
    assert "better than B by 1.0" in detail and "The best baseline is “linear”" in detail


def test_local_training_on_sampled_clients_is_compared_on_those_clients():
    metrics = make_forward_metrics({"only": ERRORS}, {"local": ERRORS + 3})
    metrics["baselines"]["local"]["sampled_clients"] = 1
    metrics["baselines"]["local"]["runs"][0]["rows"] = [0] + [5] * 9
    metrics["arms"]["only"]["runs"][0]["forward"]["sample_scores"] = [
        None,
        *(ERRORS[0] + 7).tolist(),
    ]
    text = format_advice(metrics)
    assert "Local training beats" in text and "is worse than local training by 4.0" in text
    caption = create_main_table(ExperimentResult.model_validate(metrics)).caption
    assert "“local” has 33.0, against 37.0 for only on those clients" in caption
