"""Small runs of the examples and the tutorial, and checks of the studies' reference results."""

import re
import runpy
import shlex
import shutil
import sys
import tomllib

import pandas as pd
import pytest
from support.commands import ROOT, read_metrics, read_report_text, run_python
from support.jobs import plan_jobs

from seasonfl import InputError, load_model, run
from seasonfl.cli.commands import main
from seasonfl.cli.init_command import write_experiment_file
from seasonfl.methods.windowed_replay import WindowedReplay
from seasonfl.results import store
from seasonfl.results.arm_config import ArmConfig
from seasonfl.runner.execution.outputs import describe_arm
from seasonfl.settings.layers import flatten
from seasonfl.settings.presets import TIME_STAMPED_PRESETS
from seasonfl.utils.errors import MissingData
from studies import all_studies, real_sites, recipe, rivals
from studies.tuning import tune_balanced, tune_recipe

EXAMPLES = {file.name for file in (ROOT / "examples").glob("*.toml")}
# The pretrained model tests cover these.
PRETRAINED = {"class_incremental.toml", "lora.toml", "prompt_tuning.toml"}
TINY = {"federation.max_samples": 32, "data.max_test": 100}
pytestmark = pytest.mark.usefixtures("in_process")


@pytest.fixture(scope="module")
def examples_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("copy") / "examples"
    shutil.copytree(ROOT / "examples", directory, ignore=shutil.ignore_patterns("data", "results"))
    runpy.run_path(str(directory / "make_data.py"))
    return directory


@pytest.mark.parametrize("name", sorted(EXAMPLES - PRETRAINED))
@pytest.mark.slow
def test_example_runs(examples_directory, tmp_path, name):
    results = run(
        examples_directory / name, tmp_path, overrides=TINY | {"seeds": 1}, quick=True, report=False
    )
    arms = tomllib.loads((examples_directory / name).read_text()).get("arms", ["main"])
    assert list(results.metrics["arms"]) == list(arms)
    if name == "own_code.toml":
        bytes_sent = [arm["runs"][0]["bytes_sent"] for arm in results.metrics["arms"].values()]
        assert bytes_sent[1] - bytes_sent[0] == 11 * 2 * 4 * (10 * 64 + 10)


@pytest.mark.slow
def test_notebook_example_needs_no_main_guard(examples_directory):
    result = run_python("notebook.py", cwd=examples_directory)
    assert result.returncode == 0, result.stderr
    assert "['north', 'east', 'south', 'west']" in result.stdout


def get_forward_means(metrics):
    return {name: arm["summary"]["forward"]["mean"] for name, arm in metrics["arms"].items()}


def run_cli(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    main()


@pytest.mark.slow
def test_tutorial_commands_reproduce_documented_scores(examples_directory, tmp_path, monkeypatch):
    """Run the tutorial's first half. tests/flower/test_flower_sites.py has the second's flow."""
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    setup, commands, *_ = re.findall(r"```sh\n(.*?)```", page, re.S)
    assert setup.splitlines() == ["python examples/make_data.py", "cd examples/data"]
    shutil.copy(examples_directory / "data" / "power.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    for command in commands.splitlines():
        run_cli(monkeypatch, *shlex.split(command))

    scores = get_forward_means(read_metrics(tmp_path / "results" / "experiment")["experiment"])
    documented = {name: float(score) for name, score in re.findall(r"\| (\w+) \| ([\d.]+)", page)}
    assert scores == pytest.approx(documented, rel=0.05)
    report = read_report_text(tmp_path / "results" / "experiment")
    assert "Deploy “ensemble”" in report and "Library" in report and "Klinkenberg" in report

    namespace = {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], namespace)
    table = pd.read_csv("forecasts.csv")
    assert len(table) == 18 and table.forecast.between(table.lower, table.upper).all()
    assert list(table.forecast) == pytest.approx(list(namespace["forecasts"]["forecast"]))


@pytest.mark.slow
def test_init_run_and_predict_on_table(examples_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = examples_directory / "data" / "visits.csv"
    run_cli(monkeypatch, "seasonfl", "init", table)
    run("experiment.toml", "o", quick=True, report=False)
    expected_data = {
        "label": "diagnosis",
        "task": "classification",
        "time": "date",
        "client": "site",
        "period": "month",
        "ignore": ["patient_id"],
        "test_share": 0.0,
    }
    assert tomllib.loads((tmp_path / "experiment.toml").read_text())["data"] == expected_data | {
        "source": str(table)
    }
    assert list(store.read_all_results(tmp_path / "o")["experiment"].arms) == [
        "ensemble",
        "fedavg",
        "replay",
        "recommended",
    ]
    (tmp_path / "new.csv").write_text("pulse;cough;temperature\n71;no;36,8\n115;no;39,6\n")
    model = load_model("o/models/experiment/replay-seed0.safetensors")
    assert model.predict("new.csv") == ["allergy", "heat stroke"]
    with pytest.raises(InputError, match="exists already"):
        write_experiment_file(str(table), {}, tmp_path / "experiment.toml")


STUDIES = [*all_studies(), *(module.EXPERIMENT for module in (tune_balanced, tune_recipe))]


REFERENCE = store.read_all_results(ROOT / "results" / "reference")


def test_every_study_has_reference_result():
    assert {study.name for study in STUDIES} <= REFERENCE.keys()


@pytest.mark.parametrize(
    "study", [study for study in STUDIES if not study.data_hint], ids=lambda study: study.name
)
@pytest.mark.slow
def test_study_settings_match_reference_result(study):
    reference = REFERENCE[study.name].arms
    for name, job in plan_jobs(study, {"seeds": 1}, features=False).items():
        stored = reference[name].config.to_flat_settings()
        current = ArmConfig.model_validate(
            describe_arm(job, study.directory)["config"]
        ).to_flat_settings()
        swept = {key for trial in reference[name].sweep for key in trial.values}
        differing = {key for key in stored if stored[key] != current[key]}
        assert differing <= swept


def test_sweeps_have_equal_budgets_and_interior_optima():
    study, _, further = rivals.EXPERIMENTS
    for name in rivals.FURTHER_ARMS.keys() - study.arms.keys():
        arm = REFERENCE[further.name].arms[name]
        assert (len(arm.runs), len(arm.sweep)) == (3, study.trials)
    for name, settings in study.arms.items():
        arm = REFERENCE["rivals"].arms[name]
        assert len(arm.runs) == 3
        if grid := settings.get("sweep"):
            [winner] = (trial.values for trial in arm.sweep if trial.chosen)
            assert len(arm.sweep) == study.trials
            for key, values in grid.items():  # zero is the lower bound
                assert winner[key] == 0 or values[0] < winner[key] < values[-1], (name, key)


def test_cnn_study_uses_selected_settings():
    for name, settings in rivals.WINNERS.items():
        sweep = REFERENCE["rivals"].arms[name].sweep
        assert [trial.values for trial in sweep if trial.chosen] == [settings]


def test_last_ablation_step_equals_preset():
    ablation, *_ = recipe.EXPERIMENTS
    preset_experiment = type(ablation)(preset="recommended")
    assert plan_jobs(ablation)["recommended"].key == plan_jobs(preset_experiment)["main"].key


TIME_STAMPED_STUDIES = real_sites.EXPERIMENTS


@pytest.mark.parametrize("study", TIME_STAMPED_STUDIES, ids=lambda study: study.name)
def test_missing_study_data_error_names_flag(study, tmp_path):
    with pytest.raises(MissingData, match=f"--{study.name} PATH"):
        run(study, tmp_path, overrides={"data.source": str(tmp_path / "absent.csv")})


@pytest.mark.parametrize("study", TIME_STAMPED_STUDIES, ids=lambda study: study.name)
def test_time_stamped_reference_uses_current_preset(study):
    reference = REFERENCE[study.name]
    assert list(reference.arms) == list(study.arms) and "boosting" in reference.baselines
    preset = TIME_STAMPED_PRESETS["recommended"] | flatten({"method": vars(WindowedReplay())})
    assert preset.items() <= reference.arms["recommended"].config.to_flat_settings().items()


@pytest.mark.parametrize("script", sorted(ROOT.glob("case*.py")), ids=lambda script: script.stem)
def test_case_script_question_matches_reference_result(script):
    experiment = runpy.run_path(str(script))["EXPERIMENT"]
    assert experiment.question == REFERENCE[experiment.name].question
