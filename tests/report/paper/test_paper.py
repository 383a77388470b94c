"""A reduced run of `python main.py`, and the report on the paper's cases."""

import csv
import json
import re
import shutil

import numpy as np
import pytest
from pypdf import PdfReader
from safetensors.torch import load_file
from support.commands import ROOT, read_report_text, run_python

from seasonfl import InputError
from seasonfl.cli.scripts import rebuild_report as make_report
from seasonfl.report import is_report_file
from seasonfl.report.paper.section import PAPER_SECTION
from seasonfl.report.text.findings import create_findings
from seasonfl.results import store

QUICK_FLAGS = ["--quick", "--set", "federation.max_samples=100", "--set", "data.max_test=200"]
REFERENCE = ROOT / "results" / "reference"


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("paper")
    result = run_python("main.py", *QUICK_FLAGS, "--out", directory)
    assert result.returncode == 0, result.stderr
    assert "7 runs to compute" in result.stdout
    assert "Estimated time" in result.stdout
    return directory


def test_main_writes_shards_metrics_models_figures_and_report(output_directory):
    assert np.load(output_directory / "shards" / "seed0" / "phase1_Winter_client01.npz")[
        "x"
    ].shape == (
        100,
        1,
        28,
        28,
    )
    assert (
        len(list((output_directory / "figures").glob("fig*.png")))
        == len(list((output_directory / "figures").glob("fig*.pdf")))
        == 5
    )
    weights = load_file(
        output_directory / "models" / "case3_fedavg_replay" / "replay-seed0.safetensors"
    )
    assert sum(tensor.numel() for tensor in weights.values()) == 1_663_370
    text = read_report_text(output_directory)
    results = store.read_all_results(output_directory)
    assert len(results) == 5 and "Quick run" in text and "Published" not in text
    for arm in (arm for metrics in results.values() for arm in metrics.arms.values()):
        [run] = arm.runs
        assert np.shape(run.per_class_accuracy) == (len(run.phase), 10)
        assert f"{arm.label} {run.get_final_score(arm.score):.1f} " in text


@pytest.mark.slow
def test_case_script_and_paper_command_reuse_cached_runs(output_directory):
    for entry_point in (["case3_fedavg_replay.py"], ["-m", "seasonfl", "paper"]):
        assert (
            "0 runs to compute"
            in run_python(
                *entry_point, *QUICK_FLAGS, "--out", output_directory, "--no-report"
            ).stdout
        )


@pytest.mark.slow
def test_splitter_edits_apply_to_cases_and_studies(tmp_path):
    shutil.copy(ROOT / "case2_fedavg.py", tmp_path)
    source = (
        (ROOT / "Seasonal_Splitter.py")
        .read_text()
        .replace('"Coat", "Ankle boot", "Pullover"', '"Bag"')
        .replace('"clients": 10', '"clients": 3')
    )
    (tmp_path / "Seasonal_Splitter.py").write_text(source)
    assert (
        run_python(
            "case2_fedavg.py", *QUICK_FLAGS, "--out", "o", "--no-report", cwd=tmp_path
        ).returncode
        == 0
    )
    [run] = store.read_all_results(tmp_path / "o")["case2_fedavg"].arms["fedavg"].runs
    assert run.phase_classes["Winter"] == [8]
    script = """
import studies
from seasonfl.settings.arms import resolve_arms
for study in studies.all_studies():
    _, settings = resolve_arms(study, {})[0].candidates[0]
    winters = [phase.classes for phase in settings.phases or [] if phase.name == "Winter"]
    print(study.name, settings.federation.clients, *winters)
"""
    lines = run_python("-c", script, cwd=tmp_path).stdout.splitlines()
    assert {"methods 3 ['Bag']", "memory 3 ['Bag']", "privacy 3000 ['Bag']"} <= set(lines)
    assert not any("Coat" in line for line in lines)


def copy_reference_metrics(directory, *patterns):
    (directory / "metrics").mkdir()
    for file in (file for pattern in patterns for file in (REFERENCE / "metrics").glob(pattern)):
        shutil.copy(file, directory / "metrics")
    return directory


def test_findings_are_computed_from_metrics(tmp_path):
    copy_reference_metrics(tmp_path, "case2*", "case3*")
    file = tmp_path / "metrics" / "case3_fedavg_replay.json"
    replay = json.loads(file.read_text())
    for run in replay["arms"]["replay"]["runs"]:
        run["accuracy"][-1] = 1.0
    file.write_text(json.dumps(replay))
    make_report(tmp_path)
    assert "points worse than FedAvg" in read_report_text(
        tmp_path
    ) and "Not run yet: case1" in read_report_text(tmp_path)

    replay["arms"]["replay"]["config"]["federation"]["clients"] = 3
    file.write_text(json.dumps(replay))
    make_report(tmp_path)
    assert "cannot be compared" in read_report_text(
        tmp_path
    ) and "points worse" not in read_report_text(tmp_path)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda text: text[:999],
        lambda text: "null",
        lambda text: text.replace('"format": 1', '"format": 2'),
        lambda text: text.replace('"balanced_accuracy": [', '"balanced_accuracy": [], "was": ['),
        lambda text: text.replace('"phase_classes": {', '"phase_classes": null, "was": {'),
        lambda text: text.replace('"Winter": [2,', '"Winter": [22,'),
    ],
)
def test_error_names_corrupt_metrics_file(tmp_path, corrupt):
    [file] = (copy_reference_metrics(tmp_path, "case2*") / "metrics").iterdir()
    file.write_text(corrupt(file.read_text()))
    with pytest.raises(InputError, match="case2_fedavg.json"):
        make_report(tmp_path)


def test_arm_is_compared_only_with_its_matched_control():
    arms = store.read_result(REFERENCE / "metrics" / "methods.json").arms
    matched = arms["matched"].summary.final.mean
    assert f"reaches {matched:.1f}%, which is" in str(create_findings(arms))
    del arms["recommended"]
    assert "without drift" not in str(create_findings(arms))


@pytest.mark.slow
def test_reference_report_is_short_and_starts_with_overview(tmp_path):
    make_report(copy_reference_metrics(tmp_path, "*"))
    pages = PdfReader(tmp_path / "report.pdf").pages
    results = store.read_all_results(tmp_path)
    first, second, *rest = texts = [" ".join(page.extract_text().split()) for page in pages]
    assert len(pages) <= 20 and "The paper's experiments" in second[:40]
    # FedAvg has the runs of the study with the most seeds throughout.
    for name, arm, template in [
        ("methods", "fedavg", "FedAvg has a final test accuracy of {:.1f}%."),
        ("methods", "fedavg", "the final accuracy is {:.1f}% for FedAvg"),
        ("closed_form", "closed-form", "frozen features, reaches {:.1f}%."),
    ]:
        assert template.format(results[name].arms[arm].summary.final.mean) in first
    summary_pages = [text for text in rest[2:-1] if "Figure " in text]
    assert len(summary_pages) >= len(rest) - 4  # only the rivals' setup needs a second page
    assert all(text.count("Figure ") == text.count("Table ") == 1 for text in summary_pages)
    assert not re.search(r"\b(training|buffer|federation|method|data)\.[a-z]", " ".join(texts))
    with (tmp_path / "tables" / "paper_costs.csv").open(encoding="utf-8") as file:
        buffer_shares = {row["Method"]: row["Data stored (%)"] for row in csv.DictReader(file)}
    assert (buffer_shares["Centralized"], buffer_shares["FedAvg"]) == ("", "0.0")
    generated_files = [*tmp_path.glob("figures/*"), *tmp_path.glob("tables/*")]
    assert [
        file for file in generated_files if not is_report_file(file, results, PAPER_SECTION)
    ] == []
    finals = [run.scores["accuracy"][-1] for run in results["methods"].arms["fedavg"].runs]
    assert f"FedAvg {np.mean(finals):.1f} ± {np.std(finals, ddof=1):.1f} 28 35.9" in "".join(texts)
