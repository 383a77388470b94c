"""Writes a Flower run's metrics file and model to the output directory."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from seasonfl.federation.run_output import build_run_output
from seasonfl.flower.agreement.jobs import Agreement
from seasonfl.flower.bundles.manifest import ServerManifest
from seasonfl.flower.server.evaluation import FederationState, complete_history
from seasonfl.results import provenance, store
from seasonfl.results.experiment_result import ArmResult, Environment, ExperimentResult
from seasonfl.results.forward import BaselineResult, PeriodScores
from seasonfl.runner.baselines import LOCAL, Baseline
from seasonfl.runner.execution.outputs import describe_environment, serialize_final_model
from seasonfl.utils.files import OutputDirectory

_SUMMED_COSTS = ("steps", "images", "bytes_sent", "bytes_received")


def check_output_paths(output_directory: Path, manifest: ServerManifest) -> None:
    """Raise InputError if the run would overwrite another experiment's or a user's files."""
    output = OutputDirectory(output_directory)
    provenance.check_overwrite(output, manifest.name, manifest.provenance)
    output.check_file_path(_get_model_path(output_directory, manifest))


def write_results(
    output_directory: Path,
    manifest: ServerManifest,
    agreement: Agreement,
    state: FederationState,
    baselines: dict[str, Baseline],
    local_state: FederationState | None,
) -> bytes:
    """Write the model and the metrics, and return the content of the model file."""
    job = agreement.job
    has_test_rows = agreement.has_held_out_rows or len(job.data.test) > 0
    history = complete_history(job, state.history, has_test_rows)
    # The other costs are properties of single sites, which do not report them.
    history |= {key: state.costs[key] for key in _SUMMED_COSTS if state.costs}
    output = build_run_output(job, replace(state, history=history, costs=Counter()))
    run = output.record.model_copy(update={"clients_answering": history["clients_answering"]})
    model = serialize_final_model(job, output)
    path = _get_model_path(output_directory, manifest)
    directory = OutputDirectory(output_directory)
    directory.write_file(path, model, f"models/{manifest.name}")

    arm = ArmResult(**agreement.description, runs=[run])
    baseline_results = {
        name: BaselineResult(
            label=baseline.label, runs=[PeriodScores(**state.baselines[name].build_record(job))]
        )
        for name, baseline in baselines.items()
    }
    if local_state:
        baseline_results[LOCAL] = BaselineResult(
            label=f"{arm.label}, local training",
            runs=[PeriodScores(**local_state.prequential.build_record(job))],
            arm=manifest.arm,
            steps=local_state.costs["steps"],
        )
    result = ExperimentResult(
        title=manifest.title,
        quick=manifest.quick,
        score=job.spec.metric.name,
        classes=job.data.classes,
        environment=Environment(**describe_environment(job, job.split.client_count)),
        arms={manifest.arm: arm},
        baselines=baseline_results,
    )
    provenance.write_provenance(output_directory, manifest.name, manifest.provenance)
    store.write_result(output_directory, manifest.name, result)
    directory.prune_group(f"models/{manifest.name}", keep=[path])
    return model


def _get_model_path(output_directory: Path, manifest: ServerManifest) -> Path:
    return store.get_model_path(output_directory, manifest.name, manifest.arm, manifest.seed)
