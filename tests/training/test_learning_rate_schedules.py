"""Learning rate schedules across rounds."""

from math import cos, pi

import pytest
import torch
from support.jobs import plan_job, run_job


@pytest.mark.parametrize(
    ("schedule", "angles"),
    [("cosine", [index / 6 for index in range(6)]), ("cosine-per-phase", [0, 1 / 2] * 3)],
)
def test_rounds_use_scheduled_learning_rate(schedule, angles, monkeypatch):
    learning_rates = []
    step = torch._fused_sgd_
    monkeypatch.setattr(
        torch,
        "_fused_sgd_",
        lambda *args, **kwargs: learning_rates.append(kwargs["lr"]) or step(*args, **kwargs),
    )
    one_step = {"federation": {"clients": 1, "max_samples": 8}}
    run_job(plan_job(one_step | {"training.schedule": schedule}))
    assert learning_rates == pytest.approx([0.005 * (1 + cos(pi * angle)) for angle in angles])
