"""The server's program: the sites' agreement, the scored run, the refit, and each site alone."""

from collections.abc import Collection
from copy import deepcopy
from functools import partial
from pathlib import Path

from seasonfl.federation.evaluation.forward import has_forward_scores
from seasonfl.federation.job import Job
from seasonfl.flower.agreement.jobs import agree_on_job
from seasonfl.flower.bundles.manifest import ServerManifest
from seasonfl.flower.messages import protocol
from seasonfl.flower.messages.forward_sums import create_site_baselines
from seasonfl.flower.server import result_writer
from seasonfl.flower.server.evaluation import FederationState
from seasonfl.flower.server.nodes import NodeGroup
from seasonfl.flower.server.runtime import FlowerRuntime
from seasonfl.flower.transport.grid import Transport
from seasonfl.utils.errors import RunFailed


def run_federation(
    bundle_directory: Path,
    output_directory: Path,
    transport: Transport,
    absent_names: Collection[str] = (),
) -> None:
    """Run or continue the bundle's experiment, and write its results and the sites' models."""
    manifest = ServerManifest.from_bundle(bundle_directory)
    result_writer.check_output_paths(output_directory, manifest)
    nodes = NodeGroup(transport, manifest.min_site_count)
    nodes.wait_until_online(absent_names)
    agreement = agree_on_job(bundle_directory, manifest, nodes)
    nodes.end_setup()
    job = agreement.job
    create_runtime = partial(FlowerRuntime, bundle_directory, nodes=nodes, agreement=agreement)

    baselines = create_site_baselines(job, manifest.baselines) if has_forward_scores(job) else {}
    state = _run_rounds(job, create_runtime(protocol.MAIN_RUN, job, baselines=baselines))
    if not any(state.history["clients_answering"]):
        raise RunFailed(
            f"no round received the minimum of {nodes.min_replies} client updates, so nothing was "
            f"trained{transport.describe_failures()}"
        )
    if job.refit:
        initial_state = deepcopy(state) if job.refit.is_continuation else None
        runtime = create_runtime(protocol.REFIT_RUN, job.refit_job, initial_state=initial_state)
        state.refit_state = _run_rounds(job.refit_job, runtime, "refit, ")
    local_state = None
    # The server cannot score its public test rows with weights that stay on the sites.
    if (local_job := agreement.local_job) and not len(job.data.test):
        runtime = create_runtime(protocol.LOCAL_RUN, local_job)
        local_state = _run_rounds(local_job, runtime, "each site alone, ")

    model = result_writer.write_results(
        output_directory, manifest, agreement, state, baselines, local_state
    )
    nodes.gather_replies(protocol.FINISH_TASK, model)


def _run_rounds(job: Job, runtime: FlowerRuntime, prefix: str = "") -> FederationState:
    """Run the remaining rounds, and print a line for each."""
    state = runtime.state
    spec = job.spec
    if not prefix and state.server.round.number:
        print(f"continuing after round {state.server.round.number}", flush=True)
    for round_number in runtime.run_rounds():
        line = f"{prefix}round {round_number}/{spec.schedule.round_count}: "
        line += f"updates from {state.history['clients_answering'][-1]} clients"
        curve = [] if prefix else state.history[spec.metric.name]
        scores = [score for score in curve if score is not None]
        print(
            line + (f", score {spec.metric.format_value(scores[-1])}" if scores else ""), flush=True
        )
    return state
