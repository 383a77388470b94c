"""The PDF report on experiments with forward scores."""

import csv
import json

import numpy as np
import pytest
from pypdf import PdfReader
from support.commands import read_report_text
from support.datasets import make_stream_settings
from support.forward_metrics import ERRORS, make_forward_metrics

from seasonfl import Experiment, InputError, run
from seasonfl.report import is_report_file, make_report
from seasonfl.results import store


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("periods", "clients", "unit"), [(2, 500, 1e-6), (1000, 1, 1e9)])
def test_page_count_is_bounded_for_many_periods_or_clients(tmp_path, periods, clients, unit):
    errors = unit * np.random.default_rng(0).uniform(2, 4, (2, periods - 1))
    arms = {f"{'long name ' * 9}{number}": errors * number for number in (1, 2)}
    (tmp_path / "metrics").mkdir()
    metrics = make_forward_metrics(arms, {"mean": errors[:1] * 3}, clients)
    (tmp_path / "metrics" / "e.json").write_text(json.dumps(metrics))
    pages = PdfReader(make_report(tmp_path)).pages
    assert len(pages) <= 4 and "accuracy" not in read_report_text(tmp_path).lower()
    assert f"about {errors.mean():,.{8 if unit < 1 else 0}f}," in read_report_text(tmp_path)


@pytest.mark.usefixtures("in_process")
def test_time_stamped_run_reports_forward_score_first(tmp_path):
    arms = {
        "swept": {"sweep.training.lr": [0.2, 0.3]},
        "future": {"control": "matched"},
    }
    results = run(
        Experiment(**make_stream_settings(rows=100, contrary_client=True), arms=arms), tmp_path
    )
    forward = results["swept"]["summary"]["forward"]["mean"]
    assert repr(results).splitlines()[2].split()[:2] == ["swept", f"{forward:.1f}"]
    assert f"{results['future']['summary']['final']['mean']:.1f}" in repr(results).splitlines()[3]
    first_page = " ".join(PdfReader(tmp_path / "report.pdf").pages[0].extract_text().split())
    assert "Local training beats" in first_page and "Difference from best" in first_page
    assert (
        "no prequential score: future" in first_page
        and "earliest 2 periods" in read_report_text(tmp_path)
    )
    with (tmp_path / "tables" / "experiment_accuracy.csv").open(encoding="utf-8") as file:
        assert float(next(csv.DictReader(file))["Prequential"]) == pytest.approx(forward)
    files = [*tmp_path.glob("figures/*"), *tmp_path.glob("tables/*")]
    assert all(is_report_file(file, ["experiment"], None) for file in files)


def test_multi_dataset_study_is_summarized_on_one_page(tmp_path):
    (tmp_path / "metrics").mkdir()
    for number, name in enumerate(["sea2", "sea4", "sine2", "mnist"]):
        arms = {"One": ERRORS + number, "Many": ERRORS + 1.5, "Oracle": ERRORS - 9}
        metrics = make_forward_metrics(arms, title=f"Concepts on {name}", study="concepts")
        metrics["arms"]["Oracle"]["config"]["method"]["name"] = "concept-oracle"
        for arm in metrics["arms"].values():
            arm["runs"][0]["concepts"] = {"site 0": [0] * 3 + [1] * 7, "site 1": [0] * 10}
        assignments = {"site 0": [None] + [5] * 9, "site 1": [2] * 10}
        metrics["arms"]["Many"]["runs"][0]["models_in_use"] = assignments
        (tmp_path / "metrics" / f"concepts_{name}.json").write_text(json.dumps(metrics))
    (tmp_path / "metrics" / "other.json").write_text(
        json.dumps(make_forward_metrics({"A": ERRORS}))
    )

    _, page, *_ = (
        " ".join(page.extract_text().split()) for page in PdfReader(make_report(tmp_path)).pages
    )
    assert "Many ranks first on 2 and One on 2 of the 4 data sets" in page
    assert "Method Mnist Sea2 Sea4 Sine2 One 33.0 30.0 31.0 32.0" in page
    assert "Excluding change points One" in page and "assignment of clients to models" in page
    assert "--study concepts" in page and (tmp_path / "tables/concepts_sea2_periods.csv").exists()

    assert make_report(tmp_path, study="concepts_sea2") == tmp_path / "report-concepts_sea2.pdf"
    files = [*tmp_path.glob("figures/*"), *tmp_path.glob("tables/*")]
    names = list(store.read_all_results(tmp_path))
    assert {"concepts_sea2_models.png", "other_summary.png"} <= {file.name for file in files}
    assert all(is_report_file(file, names, None) for file in files)
    with pytest.raises(InputError, match="unknown study 'concept'"):
        make_report(tmp_path, study="concept")


def test_report_shows_weights_intervals_and_logged_values(tmp_path):
    metrics = make_forward_metrics({"ensemble": ERRORS}, {"mean": ERRORS + 9})
    [run_record] = metrics["arms"]["ensemble"]["runs"]
    run_record["forward"] |= {
        "coverage": [None, 70.0, *[92.5] * 8],
        "interval_score": [None, *[120.0] * 9],
        "member_weights": {"trees": [None, *[0.25] * 9], "linear": [None, *[0.75] * 9]},
        "member_scores": {"trees": [None, *[40.0] * 9], "linear": [None, *[31.0] * 9]},
    }
    series = {key: [1.0, 2.0] for key in ("time", "label", "forecast", "lower", "upper")}
    run_record["examples"] = [series | {"client": "$x_1$", "series": None, "is_date": False}]
    metrics["arms"]["ensemble"]["data"]["provisional_periods"] = ["p9"]
    run_record["logged"] = {"$norm": [1.0] * 10}
    (tmp_path / "metrics").mkdir()
    (tmp_path / "metrics" / "e.json").write_text(json.dumps(metrics))
    make_report(tmp_path)

    text = read_report_text(tmp_path)
    assert "covered 90.0% of the observed values. In the worst month they covered 70.0%" in text
    assert "From p9, scores are provisional" in text
    assert (tmp_path / "tables" / "e_periods.csv").read_text().count(",yes") == 1
    assert "linear 31.0 75.0 75.0 trees 40.0 25.0 25.0" in text
    files = [*tmp_path.glob("figures/*"), *tmp_path.glob("tables/*")]
    assert {"e_forecasts", "e_weights", "e_training", "e_intervals"} <= {f.stem for f in files}
    assert all(is_report_file(file, ["e"], None) for file in files)
    assert not any(b"/Type3" in file.read_bytes() for file in tmp_path.glob("figures/*.pdf"))
