"""Example-level differential privacy: sensitivity on neighbouring data, and an empirical audit."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import binom
from support.datasets import TOY, make_blobs
from support.jobs import plan_job
from support.networks import BatchNormNet
from torch import nn

from seasonfl import Experiment, InputError, Method, run, tensors
from seasonfl.data.drift.samples import Samples
from seasonfl.federation.algorithms.ridge.gaussian_mechanism import compute_noisy_statistics
from seasonfl.federation.algorithms.selection import list_method_names
from seasonfl.federation.simulator import simulate_rounds
from seasonfl.federation.workers import map_in_process
from seasonfl.methods import Round
from seasonfl.methods.messages import Broadcast
from seasonfl.privacy.accounting import compute_epsilon
from seasonfl.privacy.row_level import RowLevel
from seasonfl.runner.execution.cache import RunCache
from seasonfl.settings.paper_seasons import SEASONS
from seasonfl.training.client_state import ClientState
from seasonfl.training.trainer import ClientInput
from seasonfl.utils.errors import RunFailed

ROW_PRIVACY = {"privacy.unit": "row", "privacy.noise_multiplier": 1.0}
ONE_ROUND = {"phases": [{"name": "All", "rounds": 1}]}
CLOSED_FORM = {"preset": "closed-form"}
LINEAR = {"model.name": "mlp", "model.hidden": []}


def make_table(row_count, seed, classes=4):
    x, y = make_blobs(row_count, seed, classes)
    return x.reshape(row_count, -1)[:, :12] / 100 - 1.25, y


TABLE = {key: TOY[key] for key in ("federation.clients", "phases")} | {
    "data.source": tensors(*make_table(1200, 1), *make_table(200, 2), classes=list("abcd"))
}


def run_to_final_state(job, state=None):
    *_, state = simulate_rounds(job, map_in_process, state)
    return state


def run_first_client_task(job, state=None):
    """Run the algorithm's first client task for client 0 in round 1."""
    server = job.algorithm.initialize_state(job.spec)
    server.round = Round(number=1)
    client = ClientInput(0, job.get_client_name(0), job.get_client_data(0), state or ClientState())
    task = next(iter(job.algorithm.client_tasks.values()))
    return task.run(job.spec, Broadcast.from_server(server), [client])


def make_neighbours(seed, regression, time):
    """Generate data of three named clients, and its neighbour without one outlier row.

    For an odd `seed`, that row is its client's only row of its period or class.
    """
    rng = np.random.default_rng(seed)
    x, y = make_table(30, seed)
    x_test, y_test = make_table(20, 99)
    client = np.arange(30) % 3
    period = np.arange(30) // 10
    removed_row = rng.integers(30)
    x[removed_row] *= 10.0 ** rng.integers(-2, 30)
    is_same_cell = (client == client[removed_row]) & (
        period == period[removed_row] if time else y == y[removed_row]
    )
    if seed % 2:
        client[is_same_cell & (np.arange(30) != removed_row)] = (client[removed_row] + 1) % 3
    if regression:
        y = y + rng.random(30)
        y_test = y_test + rng.random(20)
        y[removed_row] *= 1000
    return [
        tensors(x[k], y[k], x_test, y_test, client=client[k], time=period[k] if time else None)
        for k in (np.arange(30) >= 0, np.arange(30) != removed_row)
    ]


VARIANTS = [
    CLOSED_FORM,
    CLOSED_FORM | {"method.expansion": 5, "method.decay": 0.5},
    {"model.hidden": [4], "privacy.clip": 0.01},
    {"preset": "recommended", "model.hidden": [4], "privacy.clip": 0.01},
]
RETURNING = [
    {"name": "A", "rounds": 2, "classes": [0, 1, 2]},
    {"name": "B", "rounds": 1, "classes": [2, 3]},
]


@pytest.mark.parametrize("variant", VARIANTS)
@hypothesis_settings(max_examples=6)
@given(seed=st.integers(0, 999), regression=st.booleans(), time=st.booleans())
def test_one_row_affects_only_noised_sums_within_accounted_sensitivity(
    variant, seed, regression, time
):
    """Replay the first run's noised sums in the second, so that any difference is a leak."""
    settings = (
        ROW_PRIVACY | variant | {"privacy.sample_rate": 1.0, "drift.cycles": 2, "drift.stagger": 1}
    )
    settings |= {"data.rounds_per_period": 1} if time else {"phases": RETURNING}
    settings |= {"privacy.clients": [0, 1, 2]} | ({"privacy.periods": [0, 1, 2]} if time else {})
    settings["data.task"] = "regression" if regression else "classification"
    jobs = [
        plan_job(settings, {"data.source": source})
        for source in make_neighbours(seed, regression, time)
    ]
    noised = RowLevel.add_noise
    released = []
    distances = []

    def record_release(self, total, sensitivity, rng):
        released.append((total.clone(), sensitivity, noised(self, total, sensitivity, rng)))
        return released[-1][2].clone()

    def replay_release(self, total, sensitivity, rng):
        before, recorded_sensitivity, noised_total = released.pop(0)
        assert sensitivity == recorded_sensitivity
        distances.append(float((total - before).norm()) / sensitivity)
        return noised_total

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RowLevel, "add_noise", record_release)
        full_state = run_to_final_state(jobs[0])
        patch.setattr(RowLevel, "add_noise", replay_release)
        reduced_state = run_to_final_state(jobs[1])
    assert not released and full_state.history == reduced_state.history
    torch.testing.assert_close(
        full_state.server.weights, reduced_state.server.weights, rtol=0, atol=0
    )
    # Without sampling, Gaussian releases compose by the squares of their distances.
    composition = jobs[0].spec.privacy.round_compositions[-1]
    accounted = sum(release.release_count / release.scale**2 for release in composition)
    assert np.square(distances).sum() <= 1.001 * accounted


@given(st.integers(0, 999), st.sampled_from([0, 0.5, 1, 3, 1e30, np.nan]), st.booleans())
def test_ridge_statistics_have_tight_unit_sensitivity(seed, size, regression):
    rng = np.random.default_rng(seed)
    distances = []
    x = torch.from_numpy(rng.normal(size=(1, rng.integers(1, 9)))).float()
    y = torch.tensor([[-1e3]]) if regression else torch.eye(3)[[seed % 3]]

    def measure_distance(total, sensitivity):
        distances.append(float(total.norm()) / sensitivity)
        return total

    compute_noisy_statistics(
        size * 5 * x / x.norm(), y, 5.0, measure_distance, noise_multiplier=1.0
    )
    assert np.linalg.norm(distances) <= 1 + 1e-6
    assert size != 1 or np.linalg.norm(distances) == pytest.approx(1)


def count_row_uses(settings):
    """Return, by round, the maximum number of uses of any row and the accounted number."""
    job = plan_job(ROW_PRIVACY | settings | {"privacy.sample_rate": 1.0}, TABLE)
    targets = Samples.get_targets
    uses = Counter()

    def count_uses(self, ids):
        uses.update((ids % self.row_count).tolist())
        return targets(self, ids)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Samples, "get_targets", count_uses)
        max_uses = [max(uses.values()) for _ in simulate_rounds(job, map_in_process)]
    round_compositions = job.spec.privacy.round_compositions
    return np.array(max_uses), [
        sum(release.release_count for release in composition if release.scale == 1)
        for composition in round_compositions
    ]


PHASE = st.fixed_dictionaries(
    {
        "rounds": st.integers(1, 3),
        "classes": st.lists(st.integers(0, 3), min_size=1, unique=True),
        "noise": st.sampled_from([0, 0, 0.1]),
        "groups": st.sampled_from([[], [{"clients": [1], "swap": [[0, 1]]}]]),
    }
)
DRIFT = st.fixed_dictionaries(
    {
        "stagger": st.integers(0, 4),
        "transition": st.integers(0, 2),
        "cycles": st.integers(1, 2),
        "fresh": st.booleans(),
    }
)


@pytest.mark.parametrize("method", ["closed-form", "fedavg", "replay"])
@hypothesis_settings(max_examples=6)
@given(phases=st.lists(PHASE, min_size=3, max_size=3), drift=DRIFT, has_init=st.booleans())
def test_row_uses_never_exceed_accounted_releases(method, phases, drift, has_init):
    phases = [phase | {"name": str(index)} for index, phase in enumerate(phases)]
    phases[0] |= {"samples": 60} if has_init else {}
    settings = LINEAR | {"method.name": method, "phases": phases, "drift": drift}
    uses, accounted_uses = count_row_uses(settings)
    assert (uses <= accounted_uses).all()


@pytest.mark.parametrize(
    ("method", "max_uses"), [("closed-form", 1), ("fedavg", 10), ("replay", 25)]
)
def test_release_bound_is_tight_for_paper_seasons(method, max_uses):
    seasons = [{"name": name, "classes": classes} for name, classes in SEASONS.items()]
    settings = {
        "data.source": tensors(*make_table(300, 1, classes=10), *make_table(20, 2, classes=10)),
        "phases": [{"name": "Init", "samples": 50}, *seasons],
    }
    uses, accounted_uses = count_row_uses(LINEAR | settings | {"method.name": method})
    assert uses.tolist() == accounted_uses and accounted_uses[-1] == max_uses


def test_batches_and_buffer_are_poisson_sampled_at_accounted_rates(monkeypatch):
    phases = [{"name": "A", "rounds": 1, "classes": [0, 1]}, {"name": "B", "classes": [2, 3]}]
    settings = {"method.name": "replay", "buffer": {"share": 0.5, "ratio": 0.4}, "phases": phases}
    settings |= LINEAR | {"federation.clients": 1, "privacy.seeded": True}
    job = plan_job(ROW_PRIVACY | settings, TABLE)
    targets = Samples.get_targets
    batches = []
    monkeypatch.setattr(
        Samples, "get_targets", lambda s, ids: batches.append(ids) or targets(s, ids)
    )
    buffered_labels = job.train.labels[run_to_final_state(job).clients[0].buffer.ids]
    assert (buffered_labels < 2).sum() == pytest.approx(300, rel=0.15)
    new, old = np.array([np.bincount(job.train.labels[ids] < 2, minlength=2) for ids in batches]).T
    assert new[10:].mean() == pytest.approx(600 * 0.1, rel=0.05)
    assert new[10:].var() == pytest.approx(600 * 0.1 * 0.9, rel=0.5)
    assert old[10:].mean() == pytest.approx((buffered_labels < 2).sum() * 0.04, rel=0.15)
    composition = job.spec.privacy.round_compositions[-1]
    steps = [(release.rate, release.release_count) for release in composition if release.rate < 1]
    assert steps == [(0.1, 50), (pytest.approx(0.04), 10)]


CANARY_COUNT = 800
GUESS_COUNT = 200


def audit_epsilon(settings):
    """Return the claimed ε and a 95% lower bound from one run (Steinke, Nasr and Jagielski 2023).

    Each canary lies on a separate axis and is included with probability 1/2. Membership is inferred
    from that axis's weight in the global model, which equals the single client's reply.
    """
    is_in = np.random.default_rng(0).random(CANARY_COUNT) < 0.5
    axes = 1e12 * np.eye(CANARY_COUNT + 1)
    rows = np.append(is_in, True)
    labels = np.append(np.zeros(CANARY_COUNT, int), 1)
    source = tensors(axes[rows], labels[rows], axes[-2:], labels[-2:])
    phases = [{"name": name, "rounds": 1, "classes": [i]} for i, name in enumerate("AB")]
    base = {"data.source": source, "phases": phases, "federation.clients": 1}
    job = plan_job(ROW_PRIVACY | settings | {"privacy.seeded": True}, base)
    server = run_to_final_state(job).server
    if job.spec.privacy.is_closed_form:
        sums = server.state["statistics"].totals
        diagonal = np.cumsum([0, *range(CANARY_COUNT + 2, 3, -1)])
        unit = (CANARY_COUNT + 2) ** 0.5
        evidence = sums["products"][diagonal] / unit + sums["cross"][:CANARY_COUNT, 0]
    else:
        weight_delta = server.weights["1.weight"] - job.spec.build_model().state_dict()["1.weight"]
        evidence = (weight_delta[0] - weight_delta[1])[:CANARY_COUNT]
    correct = is_in[np.argsort(evidence.numpy())[-GUESS_COUNT:]].sum()
    grid = np.linspace(0, 10, 1001)
    # The second term bounds what δ can add to the chance of so many right guesses.
    p_values = binom.sf(correct - 1, GUESS_COUNT, expit(grid)) + 2 * CANARY_COUNT * 1e-5
    privacy = job.spec.privacy
    claimed_epsilon = compute_epsilon(
        privacy.noise_multiplier, privacy.round_compositions[-1], 1e-5
    )
    return claimed_epsilon, grid[p_values < 0.05].max(initial=0)


AUDITED = {
    "closed form": CLOSED_FORM | ONE_ROUND | {"privacy.noise_multiplier": 1.4},
    "DP-SGD": LINEAR
    | {"method.name": "replay", "training.momentum": 0.0, "training.lr": 1e-3}
    | {"privacy.sample_rate": 0.5, "privacy.clip": 0.1, "privacy.noise_multiplier": 1.8},
}


@pytest.mark.parametrize("variant", AUDITED)
def test_audit_exceeds_claimed_epsilon_only_without_noise(variant, monkeypatch):
    claimed_epsilon, lower_bound = audit_epsilon(AUDITED[variant])
    monkeypatch.setattr(RowLevel, "add_noise", lambda self, total, sensitivity, rng: total)
    without_noise = audit_epsilon(AUDITED[variant])[1]
    assert 0 < lower_bound < claimed_epsilon < without_noise


def test_noise_has_stated_deviation_and_repeats_only_if_seeded():
    settings = ROW_PRIVACY | ONE_ROUND | {"privacy.noise_multiplier": 2, "privacy.clip": 0.5}
    settings |= {"privacy.sample_rate": 1.0, "training.lr": 1.0}
    job = plan_job(settings)
    weighted_deltas = [run_first_client_task(job).total.sums[None].delta for _ in range(2)]
    sums = [torch.cat([part.flatten() for part in delta.values()]) for delta in weighted_deltas]
    assert (sums[0] - sums[1]).std() == pytest.approx(2 * 0.5 * 2**0.5, rel=0.04)
    seeded = plan_job(settings | {"privacy.seeded": True})
    torch.testing.assert_close(
        *(run_first_client_task(seeded).total.sums[None].delta for _ in range(2))
    )


@pytest.mark.parametrize("variant", [CLOSED_FORM, {}])
def test_client_rejects_repeated_round_and_uncalibrated_noise(variant):
    job = plan_job(variant | {"privacy.unit": "row", "privacy.noise_multiplier": 1}, TABLE)
    with pytest.raises(RunFailed, match="round 1"):
        run_first_client_task(job, run_first_client_task(job).states[0])
    settings = job.spec.settings.replace_values("privacy", epsilon=3, noise_multiplier=None)
    with pytest.raises(ValueError, match="calibrated"):
        run_first_client_task(
            replace(job, spec=replace(job.spec, privacy=RowLevel.from_settings(settings)))
        )


def test_resume_reports_no_row_twice(tmp_path):
    job = plan_job(ROW_PRIVACY | CLOSED_FORM, TABLE)
    cache = RunCache(tmp_path)
    cache.save_checkpoint(job, next(simulate_rounds(job, map_in_process)))
    counts = (
        run_to_final_state(job, cache.load_checkpoint(job))
        .server.state["statistics"]
        .totals["counts"]
    )
    assert counts.sum() == pytest.approx(1200, abs=200)


@pytest.mark.parametrize("variant", [CLOSED_FORM, LINEAR | {"preset": "recommended"}])
def test_ridge_and_dp_sgd_learn_classification_and_regression(variant):
    settings = ROW_PRIVACY | variant | {"privacy.seeded": True}
    assert run_to_final_state(plan_job(settings, TABLE)).history["accuracy"][-1] > 85
    x = np.random.default_rng(0).uniform(-1, 1, (6200, 3))
    y = 50 + np.arcsinh(x) @ [10, -5, 0]
    source = tensors(x[200:], y[200:], x[:200], y[:200], time=np.arange(6000) % 3)
    state = run_to_final_state(plan_job(settings, {"data.source": source, "federation.clients": 2}))
    assert state.history["mae"][-1] < 0.2 * np.abs(y - 50).mean()


def test_image_run_publishes_no_counts_and_saves_usable_model(tmp_path, in_process):
    settings = TOY | CLOSED_FORM | {"model.filters": 2, "privacy": {"unit": "row", "epsilon": 8}}
    results = run(Experiment(**settings, shards=True), tmp_path, report=False)
    [record] = results["main"]["runs"]
    assert 7.95 < record["epsilon"][-1] <= 8 and record["privacy"] == "private"
    assert not record.keys() & {"steps", "images", "bytes_sent", "seconds", "state_bytes"}
    assert results["main"]["data"].keys() == {"test_rows", "held_out", "input_shape"}
    assert results["main"]["config"]["model"]["whiten"] and not (tmp_path / "shards").exists()
    x, y = make_blobs(200, 2)
    correct = np.array(results.model("main").predict(x)) == np.array(list("abcd"))[y]
    assert 100 * correct.mean() == pytest.approx(record["accuracy"][-1]) and correct.mean() > 0.6


class Branching(nn.Linear):
    def __init__(self, input_shape, num_classes):
        super().__init__(64, num_classes)

    def forward(self, x):
        return super().forward(x.flatten(1) / (2 if x.max() > 1 else 1))


class CustomMethod(Method):
    pass


ALLOWED = {"closed-form", "fedavg", "replay", "balanced-replay"}


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        *(
            ({"method.name": name}, "method .* not supported")
            for name in sorted(set(list_method_names()) - ALLOWED)
        ),
        ({"method.name": CustomMethod}, "method .* not supported"),
        ({"method.name": "replay", "buffer.per_class": 5}, "buffer.share"),
        ({"method.name": "replay", "buffer.policy": "fill-up"}, "buffer.policy"),
        ({"training.batch_size": 8}, "sample_rate"),
        (CLOSED_FORM | TABLE | {"method.ridge": 1}, "method.ridge"),
        ({"control": "matched"}, "matched control"),
        ({"detection.enabled": True}, "detection.enabled"),
        ({"model.name": BatchNormNet}, "batch-norm"),
        ({"model.name": Branching}, "each row's gradient"),
        ({"sweep.training.lr": [0.1, 0.2]}, "sweep"),
        ({"privacy.unit": "client", "privacy.sample_rate": 0.5}, 'needs unit = "row"'),
    ],
)
def test_unaccounted_settings_are_rejected(settings, reason):
    with pytest.raises(InputError, match=reason):
        plan_job(ROW_PRIVACY | settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"phases": [{"name": "A", "fraction": 0.5}]},
        {"phases": [{"name": "A", "shares": {0: 2}}]},
        {"phases": [{"name": "A", "groups": [{"clients": [0], "noise": 1}]}]},
        {"federation.max_samples": 5},
        {"drift.transition": 1},
        {"drift.fresh": True},
    ],
)
def test_row_dependent_settings_are_rejected_for_named_clients(settings):
    base = ROW_PRIVACY | ONE_ROUND | {"data.source": make_neighbours(0, False, False)[0]}
    base["privacy.clients"] = [0, 1, 2]
    assert plan_job({}, base, quick=True) and plan_job(settings | {"privacy.seeded": True}, base)
    with pytest.raises(InputError, match="how others are used"):
        plan_job(settings, base)


def test_lags_are_rejected_even_if_seeded():
    x, y = make_table(40, 1)
    source = tensors(x, y, time=np.arange(40))
    settings = {"data": {"source": source, "lags": [1], "period": 10}, "privacy.seeded": True}
    with pytest.raises(InputError, match="data.lags"):
        plan_job(ROW_PRIVACY | settings, {})
