"""The PDF report: layout for any experiment, and escaping of user-supplied text."""

import csv
import json

import numpy as np
import pytest
from pypdf import PdfReader
from support.commands import ROOT, read_report_text, run_python
from support.datasets import TOY, make_blobs

from seasonfl import Experiment, run, tensors
from seasonfl.data.metrics import Metric
from seasonfl.report import make_report
from seasonfl.report.pdf.document import split_citation
from seasonfl.results import store
from seasonfl.utils import discovery

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("error:Glyph")]


def test_special_characters_in_names_are_escaped(tmp_path):
    classes = ["$x^", "<b>&amp;", "Пальто 靴", "معطف"]
    names = ["=1+1", "../_50% $a$", "<i>é & 冬"]
    experiment = Experiment(
        title="A <b>& \\ title",
        **TOY
        | {
            "data.source": tensors(*make_blobs(200, 0), classes=classes),
            "phases": [{"name": "$<", "rounds": 2}],
        },
        arms={name: {"training.lr": 0.01 * (i + 1)} for i, name in enumerate(names)},
    )
    run(experiment, tmp_path / "out")
    text = read_report_text(tmp_path / "out")
    assert all(part in text for part in ("A <b>& \\ title", "=1+1", "../_50% $a$", "<i>é &"))
    tables = tmp_path / "out" / "tables"
    rows = list(
        csv.reader((tables / "experiment_accuracy.csv").read_text(encoding="utf-8").splitlines())
    )
    assert [row[0] for row in rows[1:]] == ["'=1+1", *names[1:]] and 0 <= float(rows[1][1]) <= 100
    assert r"../\_50\% \$a\$ &" in (tables / "experiment_accuracy.tex").read_text(encoding="utf-8")
    assert len(list((tmp_path / "out" / "models" / "experiment").iterdir())) == 3


@pytest.mark.slow
def test_inspect_supports_ascii_console(tmp_path):
    np.savez(
        tmp_path / "a.npz", **dict(zip("xy", make_blobs(99, 0), strict=True)), classes=list("靴éЖx")
    )
    (tmp_path / "a.toml").write_text('data.source = "a.npz"')
    result = run_python(
        "-m", "seasonfl", "inspect", "a.toml", cwd=tmp_path, PYTHONIOENCODING="ascii"
    )
    assert (
        result.returncode == 0 and r"\u9774" in result.stdout and "Training takes" in result.stdout
    )
    assert (tmp_path / "results" / "a" / "figures" / "holdings.png").exists()


@pytest.mark.parametrize(("classes", "arms", "rounds"), [(100, 20, 1), (2, 1, 250)])
def test_report_fits_many_classes_arms_or_rounds(tmp_path, classes, arms, rounds):
    x, y = make_blobs(2 * classes + 8, 0, classes)
    experiment = Experiment(
        data={"source": tensors(x, y, x[1:classes], y[1:classes])},
        federation={"clients": 1},
        model={"name": "mlp", "hidden": []},
        phases=[{"name": name, "rounds": rounds} for name in "AB"],
        arms={f"arm {i}": {"training.lr": 0.01 * (i + 1)} for i in range(arms)},
    )
    last_run = run(experiment, tmp_path)[f"arm {arms - 1}"]["runs"][0]
    assert last_run["per_class_accuracy"][-1][0] is None
    assert f"arm {arms - 1} {last_run['accuracy'][-1]:.1f} " in read_report_text(tmp_path)


def test_rerun_prunes_stale_tables_and_keeps_user_files(tmp_path):
    arms = {"a": {}, "b": {"training.lr": 0.02}}
    run(Experiment(**TOY, arms=arms, seeds=2), tmp_path)
    differences = tmp_path / "tables" / "experiment_differences.tex"
    user_file = tmp_path / "tables" / "experiment_custom.tex"
    partial_file = tmp_path / "models" / "experiment" / f".{'0' * 32}.partial"
    user_file.touch()
    partial_file.touch()
    assert differences.exists()
    run(Experiment(**TOY, arms=arms), tmp_path)
    assert user_file.exists() and not differences.exists() and not partial_file.exists()


def test_class_imbalance_adds_balanced_accuracy(tmp_path):
    x, y = make_blobs(200, 2)
    test_mask = (y == 0) | (np.arange(200) < 20)
    source = tensors(*make_blobs(1200, 1), x[test_mask], y[test_mask], classes=list("abcd"))
    summer = TOY["phases"][-1] | {"rounds": 20}
    arms = {"forgets": {"phases": [summer]}, "other": {"phases": [summer | {"classes": ["a"]}]}}
    results = run(Experiment(**TOY | {"data.source": source}, arms=arms), tmp_path)
    assert "Balanced accuracy" in repr(results)
    text = read_report_text(tmp_path)
    assert (
        "“other” has a final accuracy of 76.9%" in text and "within each of the 2 scenarios" in text
    )
    assert "balanced accuracy, “forgets” ranks first, with 50.0%" in text


def test_table_of_contents_has_correct_page_numbers(tmp_path):
    titles = ["One", "<b>Two & more", "Три 冬", "Four"]
    for number, title in enumerate(titles):
        experiment = Experiment(f"e{number}.toml", title=title, **TOY)
        run(experiment, tmp_path, report=title == "Four")
    contents, *pages = (page.extract_text() for page in PdfReader(tmp_path / "report.pdf").pages)
    start = 2 + next(i for i, page in enumerate(pages) if titles[1] in page)
    assert f". {start}{titles[1]}" in contents  # the page number is drawn before its title


@pytest.mark.filterwarnings("error:.*constrained_layout")
def test_report_handles_very_long_names(tmp_path):
    def make_long_names(prefix, count):
        return [f"{prefix} {'W' * 300} {'very long name ' * 40}{i}" for i in range(count)]

    x, y = make_blobs(400, 1)
    source = tensors(
        x,
        y,
        classes=make_long_names("Class", 4),
        client=np.repeat(make_long_names("Client", 2), 200),
    )
    experiment = Experiment(
        title=make_long_names("Title", 1)[0],
        data={"source": source},
        model={"name": "mlp"},
        phases=[{"name": name, "rounds": 1} for name in make_long_names("Phase", 9)],
        arms={
            name: {"training.lr": 0.01 * (i + 1)}
            for i, name in enumerate(make_long_names("Arm", 4))
        },
    )
    run(experiment, tmp_path)
    assert (
        make_long_names("Phase", 9)[-1]
        in (tmp_path / "tables" / "experiment_changes.csv").read_text()
    )
    assert "Final accuracy by client" in read_report_text(tmp_path)


class MeanError(Metric):
    name = "error"
    title = "mean error"
    task = "regression"
    unit = ""
    higher_is_better = False


class FitScore(Metric):
    name = "fit"
    title = "fit"
    task = "regression"
    unit = ""


def test_report_supports_custom_lower_is_better_score(tmp_path, monkeypatch):
    score_classes = discovery._list_package_classes("seasonfl.data.metrics")
    monkeypatch.setattr(
        discovery, "_list_package_classes", lambda package: [*score_classes, MeanError, FitScore]
    )
    metrics = json.loads((ROOT / "tests/stored/results/metrics/table.json").read_text())
    arm = metrics["arms"].pop("main")
    for name, offset in {"poor": 0.01, "good": 0}.items():
        synthetic_run = {
            "seed": 0,
            "precision": "fp32",
            "phase": arm["runs"][0]["phase"],
            "error": [offset + value for value in (0.09, 0.03, 0.05, 0.02, 0.06, 0.04)],
            "fit": [0.512] * 6,
            "phase_classes": {phase: [] for phase in arm["runs"][0]["phase"]},
            "phase_matrix": [[0.01, 0.05, 0.07], [0.02, 0.02, 0.03], [0.05, 0.04, 0.03]],
            "client_accuracy": {"North": 0.02, "South": 0.07},
        }
        metrics["arms"][name] = arm | {"label": name, "runs": [synthetic_run]}
    file = tmp_path / "metrics" / "numbers.json"
    file.parent.mkdir()
    file.write_text(json.dumps(metrics | {"score": "error", "classes": []}))

    summary = store.read_result(file).to_dict()["arms"]["good"]["summary"]
    expected = {"peak": 0.02, "lowest_after_init": 0.06, "worst_client": 0.07, "fit": 0.512}
    expected |= {"forgetting": 0.03, "backward_transfer": -0.03}
    assert {key: summary[key]["mean"] for key in expected} == pytest.approx(expected)
    assert [drop["mean"] for drop in summary["drops"]] == pytest.approx([0.02, 0.04])
    make_report(tmp_path)
    text = read_report_text(tmp_path)
    assert "“good” ranks first, with a final mean error of 0.0400" in text
    assert "against 0.0500 for “poor”" in text
    assert "0.512" in text and text.index("South") < text.index("North")
    assert "accuracy" not in text.lower() and "%" not in text.replace("(%)", "")


def test_split_citation_splits_only_standard_format():
    assert split_citation(
        "First et al. 2016. One Long Title. On clients: Second, Third and Fourth 2021. A Short "
        "Title; Fifth 2022. The Last (TL)."
    ) == [
        "First et al. 2016. One Long Title.",
        "Second, Third and Fourth 2021. A Short Title.",
        "Fifth 2022. The Last (TL).",
    ]
    custom_citation = "Our lab (internal); see Proc. Something 2020. Pages 1 to 9"
    assert split_citation(custom_citation) == [custom_citation]
