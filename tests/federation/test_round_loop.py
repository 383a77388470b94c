"""The round loop, with an algorithm that has no network and calls its cohort twice per round."""

from dataclasses import replace

import numpy as np
import torch
from support.jobs import plan_job

from seasonfl import tensors
from seasonfl.federation.algorithms import FederatedAlgorithm
from seasonfl.federation.cohort import ClientTask
from seasonfl.federation.loop import run_rounds
from seasonfl.federation.simulator import SimulatedCohort, Simulator
from seasonfl.federation.state import RunState
from seasonfl.federation.workers import map_in_process
from seasonfl.methods import ServerState
from seasonfl.methods.messages import AggregatedUpdate, Broadcast
from seasonfl.methods.traits import Traits
from seasonfl.training.trainer import TaskResult


def count_rows(client, request):
    return torch.tensor(len(client.data.get_current_ids(request.round.number)))


def reply_row_counts(spec, request, clients):
    replies = [{"row_count": count_rows(client, request)} for client in clients]
    return TaskResult(AggregatedUpdate(), [client.state for client in clients], replies)


def sum_deficits(spec, request, clients):
    deficit = sum(request.extras - count_rows(client, request) for client in clients)
    return TaskResult(
        AggregatedUpdate(extras={"deficit": deficit}), [client.state for client in clients]
    )


class RowDeficit(FederatedAlgorithm):
    """The total number of rows by which the clients fall short of the largest client."""

    traits = Traits(needs_server=True, sends_only_deltas=False)

    @property
    def client_tasks(self):
        return {"count": ClientTask(reply_row_counts), "deficit": ClientTask(sum_deficits)}

    def initialize_state(self, spec):
        return ServerState({}, [])

    def run_round(self, spec, server, cohort):
        assert isinstance(cohort, SimulatedCohort)
        request = Broadcast.from_server(server)
        replies = cohort.gather_replies("count", request)
        row_counts = {client: int(reply["row_count"]) for client, reply in replies.items()}
        total = cohort.sum_replies("deficit", request._replace(extras=max(row_counts.values())))
        server.state[server.round.number] = (row_counts, int(total.extras["deficit"]))
        return False


def test_algorithm_gathers_then_sums_per_round():
    clients = np.repeat([0, 1, 2, 0, 1, 2], [10, 20, 40, 30, 6, 8])
    periods = np.repeat([0, 1], [70, 44])
    x = np.random.default_rng(0).normal(size=(114, 2))
    y = np.arange(114) % 2
    source = tensors(x, y, x[:4], y[:4], client=clients, time=periods)
    job = replace(
        plan_job(base={"data.source": source, "data.rounds_per_period": 1}), is_scored=False
    )
    algorithm = RowDeficit()
    vars(job)["algorithm"] = algorithm  # overrides the cached property
    state = RunState(algorithm.initialize_state(job.spec))

    states = run_rounds(job.spec, algorithm, Simulator(job, map_in_process, state), state)

    assert [state.server.round.number for state in states] == [1, 2]
    assert state.server.state == {
        1: ({0: 10, 1: 20, 2: 40}, 30 + 20 + 0),
        2: ({0: 30, 1: 6, 2: 8}, 0 + 24 + 22),
    }
