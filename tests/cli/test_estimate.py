"""The estimate of the training time, with fixed timings in place of measured ones."""

import pytest
import torch
from support.jobs import plan_job

from seasonfl.cli import estimate
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.runner.execution.cache import RunCache
from seasonfl.training.selection import trainer_cache


@pytest.fixture
def minute_steps(monkeypatch):
    monkeypatch.setattr(estimate, "_measure_step_and_test_seconds", lambda *_: (60.0, 0.0))
    monkeypatch.setattr(estimate.loky, "cpu_count", lambda: 8)


def test_estimate_counts_steps_after_checkpoint(minute_steps, tmp_path, capsys):
    job = plan_job({"method.name": "fedavg"})
    cache = RunCache(tmp_path)
    estimate.print_estimate([job], cache, 1)
    for state in simulate_rounds(job, map_in_process):
        if state.server.round.number == 3:
            cache.save_checkpoint(job, state)
            completed_steps = state.costs["steps"]
    estimate.print_estimate([job], cache, 1)
    assert capsys.readouterr().out.splitlines() == [
        f"Estimated time: about {steps} minutes."
        for steps in (state.costs["steps"], state.costs["steps"] - completed_steps)
    ]


def test_centralized_run_gains_nothing_from_workers(minute_steps, tmp_path, capsys):
    job = plan_job({"control": "centralized"})
    for worker_count in (1, 8):
        estimate.print_estimate([job], RunCache(tmp_path), worker_count)
    serial, parallel = capsys.readouterr().out.splitlines()
    assert serial == parallel


def test_measurement_leaves_no_state_and_names_its_scope(tmp_path, capsys):
    jobs = [plan_job(), plan_job({"preset": "closed-form", "model.filters": 2}, features=False)]
    rng_state = torch.get_rng_state()
    estimate.print_estimate(jobs, RunCache(tmp_path), 2)
    assert capsys.readouterr().out.startswith("Estimated time for 1 of these runs: about ")
    assert torch.equal(rng_state, torch.get_rng_state())
    assert trainer_cache.get_or_create(jobs[0].spec, lambda: None) is None
    trainer_cache.clear()
