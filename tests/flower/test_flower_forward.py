"""Sites with their own files, compared with the simulator on the pooled file."""

import pytest
from support.commands import read_metrics, read_report_text
from support.jobs import plan_job, run_job
from support.sales import FORECAST, create_sales

from seasonfl import load_model
from seasonfl.report import make_report
from seasonfl.runner.baselines import create_baselines
from seasonfl.runner.execution.outputs import serialize_final_model

pytest.importorskip("flwr")
from support.flower_federation import read_run, run_in_process, to_approx
from support.sites import SETTINGS, SITES, prepare_sites, write_site_files

BASE = {key: value for key, value in SETTINGS.items() if key != "training.epochs"}
NETWORK = SETTINGS | {"preset": "recommended"}
CLOSED_FORM = BASE | {"preset": "closed-form", "method.expansion": 8}
TREES = BASE | {"method.name": "boosted-trees", "method.exchanges": 16}
ENSEMBLE = BASE | {"preset": "ensemble", "method.exchanges": 20}
CLASSES = {"data.label": "kind", "data.task": "classification"}
slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:.*history")


def run_sites(directory, frame, settings, secure=None):
    bundle_root = prepare_sites(directory, settings, secure=secure)
    return run_in_process(bundle_root, data_paths=write_site_files(directory, frame))


def plan_pooled_job(frame, settings):
    return plan_job(settings | {"data.source": frame}, {})


@pytest.mark.parametrize(
    ("settings", "secure"),
    [
        pytest.param(NETWORK | FORECAST, None, id="network"),
        pytest.param(NETWORK | {"data.test_share": 0.2}, None, id="held-out", marks=slow),
        pytest.param(CLOSED_FORM | FORECAST, True, id="secure closed form", marks=slow),
        pytest.param(TREES | CLASSES, True, id="secure trees", marks=slow),
        pytest.param(ENSEMBLE | FORECAST, None, id="ensemble", marks=slow),
        pytest.param(ENSEMBLE | CLASSES, True, id="secure ensemble", marks=slow),
    ],
)
def test_scores_and_model_match_the_simulator(tmp_path, settings, secure):
    frame = create_sales(day_count=75)
    run_sites(tmp_path, frame, settings, secure)
    job = plan_pooled_job(frame, settings)
    output = run_job(job)

    def select_fields(forward):
        """Drop the scores of single clients, which a secure sum hides."""
        return {
            key: value
            for key, value in forward.items()
            if value is not None and not (secure and key.startswith("client"))
        }

    run = read_run(tmp_path)
    assert select_fields(run["forward"]) == to_approx(select_fields(output.record["forward"]))
    for key in (
        "steps",
        "bytes_received",
        job.spec.metric.name,
        "per_class_accuracy",
        "train_loss",
        *([] if secure else ["client_accuracy"]),
    ):
        assert run.get(key) == to_approx(output.record.get(key)), key
    [metrics] = read_metrics(tmp_path).values()
    names = ["majority", "mean", "persistence", "seasonal-naive"]
    expected = {item.name: item.score_periods() for item in create_baselines(job, names)}
    if not job.algorithm.traits.needs_server:
        local_job = plan_pooled_job(frame, settings | {"control": "local"})
        expected["local"] = run_job(local_job).record["forward"]
    assert metrics["baselines"].keys() == expected.keys()
    for name, forward in expected.items():
        [scores] = metrics["baselines"][name]["runs"]
        assert select_fields(scores) == to_approx(select_fields(forward)), name

    [model_path] = tmp_path.glob("models/*/*")
    for site in SITES:
        assert (
            tmp_path / f"flower/{site}/model.safetensors"
        ).read_bytes() == model_path.read_bytes()
    (tmp_path / "simulated").write_bytes(serialize_final_model(job, output))
    actual, simulated = (
        load_model(path).predict(frame) for path in (model_path, tmp_path / "simulated")
    )
    assert list(actual[-90:]) == to_approx(list(simulated[-90:]))


@slow
def test_report_shows_forward_scores_and_baselines(tmp_path):
    run_sites(
        tmp_path, create_sales(day_count=100), NETWORK | FORECAST | {"data.rounds_per_period": 2}
    )
    make_report(tmp_path)
    text = read_report_text(tmp_path)
    assert "Persistence" in text and "local training" in text
