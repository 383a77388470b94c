"""The agreement between sites that hold their own files, against the simulator on pooled rows."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.jobs import plan_job, run_job
from support.sales import FORECAST, create_sales

from seasonfl import InputError, RunFailed
from seasonfl.data.moments import mask_values

pytest.importorskip("flwr")
from support.flower_federation import read_run, run_in_process
from support.sites import (
    SETTINGS,
    SITES,
    DirectNodes,
    assert_same_job,
    list_scaling_values,
    prepare_sites,
    write_site_files,
)

from seasonfl.flower.agreement.jobs import SiteData
from seasonfl.flower.bundles.manifest import ClientManifest

CLASSIFICATION = {"data.label": "kind", "data.task": "classification", "data.test_share": 0.2}


def agree_on_frame(directory, frame, settings=SETTINGS, sites=SITES):
    nodes = DirectNodes(
        prepare_sites(directory, settings, sites), write_site_files(directory, frame)
    )
    return nodes, nodes.run_agreement()


def write_files_in_site_formats(directory, frame):
    """Write three files that differ in format, separator, date order, column order and case."""
    first, second, third = (frame[frame.store == store] for store in SITES)
    paths = {"a": directory / "a.csv", "b": directory / "b.csv", "c": directory / "c.tsv"}
    first.to_csv(paths["a"], index=False)
    second = second.drop(columns="store").rename(columns=str.upper)
    second.to_csv(paths["b"], index=False, sep=";", decimal=",", date_format="%d.%m.%Y")
    third = third.iloc[:, ::-1].assign(kind=third.kind.str.upper())
    third.to_csv(paths["c"], index=False, sep="\t", date_format="%m/%d/%Y")
    return paths


def test_sites_in_site_formats_get_the_simulated_forward_scores(tmp_path):
    frame = create_sales(day_count=75).round({"pressure": 2})
    frame.loc[(frame.store == "b") & (frame.date > "2023-02-10"), "kind"] = "w"
    frame.loc[50, "kind"] = "unique"
    settings = SETTINGS | FORECAST | {"preset": "recommended"}
    paths = write_files_in_site_formats(tmp_path, frame)
    run_in_process(prepare_sites(tmp_path, settings | {"baselines": []}), data_paths=paths)
    expected = run_job(plan_job({"data.source": frame, "preset": settings.pop("preset")}, settings))
    scores = read_run(tmp_path)["forward"]["scores"]["mae"]
    assert scores[1:] == pytest.approx(expected.record["forward"]["scores"]["mae"][1:], rel=1e-4)
    assert len(scores) == 3


def drop_weekends_and_holidays(frame):
    is_outage = (frame.date == "2023-02-07") & (frame.store == "b")
    return frame[(frame.date.dt.day_of_week < 5) & (frame.date != "2023-01-16") & ~is_outage]


@pytest.mark.parametrize(
    ("transform", "changes"),
    [
        (lambda frame: frame[(frame.store != "a") | (frame.date >= "2023-02")], CLASSIFICATION),
        (lambda frame: frame[frame.date <= "2023-03-02"], {"data.horizon": "1d..3d"}),
        (drop_weekends_and_holidays, {"data.horizon": "1d", "data.test_share": 0.2}),
        (
            lambda frame: frame.drop(columns="date"),
            {"data.time": None, "data.period": "value", "data.rounds_per_period": 5}
            | CLASSIFICATION,
        ),
    ],
    ids=["late site", "stub period", "business days", "no time"],
)
def test_hosts_get_the_simulated_job(tmp_path, transform, changes):
    frame = transform(create_sales(day_count=75).drop(columns="pressure"))
    nodes, agreement = agree_on_frame(tmp_path, frame, SETTINGS | changes)
    assert_same_job(nodes, agreement, plan_job({"data.source": frame}, SETTINGS | changes))


@pytest.mark.slow
def test_image_sites_get_the_simulated_job(tmp_path):
    rng = np.random.default_rng(0)
    for site, classes in {"a": ["cat", "dog"], "b": ["Dog", "owl"], "c": ["owl"]}.items():
        for name in classes:
            (directory := tmp_path / "images" / site / name).mkdir(parents=True)
            for index in range(8):
                pixels = rng.integers(256, size=(8, 8, 3) if site == "a" else (8, 8), dtype="u1")
                Image.fromarray(pixels).save(directory / f"{index}.png")
    settings = {"data.client": "folder1", "data.label": "folder2", "model.name": "mlp"}
    paths = {site: tmp_path / "images" / site for site in SITES}
    nodes = DirectNodes(prepare_sites(tmp_path, settings), paths)
    expected = plan_job({"data.source": str(tmp_path / "images")}, settings)
    assert_same_job(nodes, nodes.run_agreement(), expected)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda frame: frame.rename(columns={"rate": "rte"}), "no column 'rate'.*no column 'rte'"),
        (
            lambda frame: frame.assign(rate=frame.kind),
            "'rate' holds categories, and theirs numbers",
        ),
        (lambda frame: frame.iloc[::7], "most often 1w apart, and the other sites' 1d"),
    ],
)
def test_mismatch_is_named_at_the_site(tmp_path, transform, message):
    frame = create_sales(day_count=45)
    paths = write_site_files(tmp_path, frame)
    transform(frame[frame.store == "a"]).to_csv(paths["a"], index=False)
    nodes = DirectNodes(prepare_sites(tmp_path, SETTINGS | {"data.horizon": "7d"}), paths)
    with pytest.raises(RunFailed, match=message):
        nodes.run_agreement()


def test_site_overrides_date_format(tmp_path):
    frame = create_sales(day_count=43)
    frame = frame[frame.date.dt.day <= 12]
    paths = write_site_files(tmp_path, frame)
    frame[frame.store == "b"].to_csv(paths["b"], index=False, date_format="%d/%m/%Y")
    bundle_root = prepare_sites(tmp_path, SETTINGS | {"federation.clients": 2})
    manifest = ClientManifest.from_bundle(bundle_root / "b")
    for overrides, message in [({}, "date_format"), ({"data.label": "rate"}, "cannot set")]:
        with pytest.raises(InputError, match=message):
            SiteData(bundle_root / "b", manifest, paths["b"], overrides)
    nodes = DirectNodes(bundle_root, {site: paths[site] for site in "ac"})
    overrides = {"data.date_format": "%d/%m/%Y"}
    nodes.sites["b"] = SiteData(bundle_root / "b", manifest, paths["b"], overrides)
    assert_same_job(nodes, nodes.run_agreement(), plan_job({"data.source": frame}, SETTINGS))


def test_bad_file_stops_the_site_before_it_connects(tmp_path):
    bundle_root = prepare_sites(tmp_path, SETTINGS)
    frame = create_sales(day_count=5)
    for table, message in [(frame, "names a, b, c"), (frame[::3].drop(columns="sold"), "'sold'")]:
        table.to_csv(tmp_path / "a.csv", index=False)
        with pytest.raises(InputError, match=message):
            DirectNodes(bundle_root, {"a": tmp_path / "a.csv"})
    with pytest.raises(InputError, match="needs --data"):
        DirectNodes(bundle_root, {"a": None})


def list_leaves(value):
    """List the strings and numbers in the nested `value`."""
    if hasattr(value, "tolist"):
        return np.ravel(value.tolist()).tolist()
    if hasattr(value, "__dict__"):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in list_leaves(item)]
    return [] if value is None else [value]


@pytest.mark.parametrize("changes", [FORECAST, CLASSIFICATION], ids=["forecast", "classes"])
def test_planted_values_do_not_reach_the_server(tmp_path, changes):
    frame = create_sales(day_count=75).assign(fee=5.0)
    planted = {"sold": 87654321.0, "rate": -7654321.0, "fee": 654321.0, "kind": "zebra"}
    for row, (column, value) in enumerate(planted.items()):
        frame.loc[30 + 7 * row, column] = value
    times = pd.to_datetime(["2021-07-19 03:04:05", "2025-11-23 06:07:08"])
    frame.loc[[0, len(frame) - 1], "date"] = times
    nodes, agreement = agree_on_frame(tmp_path, frame, SETTINGS | changes)
    server = nodes.bundle_root / "server"
    stored = pickle.loads((server / "state" / "agreement.pickle").read_bytes())
    job = agreement.job
    results = [agreement.description, list_scaling_values(job.spec), job.data]
    plan = json.loads((server / "plan.json").read_bytes())
    leaves = list_leaves([nodes.replies, stored, results, plan["settings"]])
    text = " ".join(leaf for leaf in leaves if isinstance(leaf, str))
    assert "2023-02" in text and not re.search("zebra|2021-|2025-", text)
    numbers = np.abs([leaf for leaf in leaves if isinstance(leaf, int | float)])
    seconds = times.to_numpy("M8[s]").astype(float)
    assert not np.isin([*seconds, *seconds // 86400], numbers).any()
    # A sum of squares that one value dominates would give that value.
    for value in list(planted.values())[:3]:
        assert not np.isclose(np.r_[numbers, np.sqrt(numbers)], abs(value), rtol=1e-4).any()


@given(st.integers(0, 1000), st.integers(1, 40))
def test_masked_values_keep_the_moments_and_depend_only_on_groups(seed, row_count):
    values = np.arange(row_count) + np.random.default_rng(seed).uniform(0, 0.5, row_count)
    masked = mask_values(values[:, None], 3)[:, 0]
    if row_count < 3:
        assert np.isnan(masked).all()
        return
    assert (masked.mean(), masked.std()) == pytest.approx((values.mean(), values.std()))
    # Reflecting the last group about its mean keeps its mean and variance.
    group = slice(row_count - 3 - row_count % 3, None)
    values[group] = 2 * values[group].mean() - values[group][::-1]
    np.testing.assert_allclose(mask_values(values[:, None], 3)[:, 0], masked)


def test_next_month_keeps_past_periods_as_sites_leave_join_and_return(tmp_path):
    frame = create_sales(day_count=120)
    is_later = frame.date >= "2023-03"
    frame.loc[is_later, "rate"] *= 100
    _, first = agree_on_frame(tmp_path, frame[~is_later])
    joined = frame[is_later & (frame.store == "a")].assign(store="d")
    _, second = agree_on_frame(
        tmp_path, pd.concat([frame[frame.store != "b"], joined]), sites=[*SITES, "d"]
    )
    assert second.job.data.clients == [*SITES, "d"] and second.first_periods == [0, 0, 0, 2]
    assert len(second.job.data.periods) == 4
    assert list_scaling_values(second.job.spec, 2) == list_scaling_values(first.job.spec)

    # The site returns with the rows that it missed, and another corrects its first month.
    frame.loc[(frame.store == "c") & (frame.date < "2023-02"), "sold"] += 9
    frame = pd.concat([frame, joined])
    nodes, third = agree_on_frame(tmp_path, frame, sites=[*SITES, "d"])
    assert_same_job(nodes, third, plan_job({"data.source": frame}, SETTINGS))
    with pytest.raises(InputError, match="omits d.*--without d"):
        prepare_sites(tmp_path, SETTINGS)


def test_private_sites_report_nothing_that_depends_on_their_rows(tmp_path):
    frame = create_sales(day_count=59)
    settings = SETTINGS | CLASSIFICATION | {"privacy.unit": "row", "privacy.noise_multiplier": 2}
    with pytest.raises(InputError, match="public data.test"):
        prepare_sites(tmp_path, settings)
    create_sales(1, 59).to_csv(tmp_path / "test.csv", index=False)
    settings["data.test"] = str(tmp_path / "test.csv")
    nodes, agreement = agree_on_frame(tmp_path, frame, settings)
    assert_same_job(nodes, agreement, plan_job({"data.source": frame}, settings))
    other_nodes, _ = agree_on_frame(tmp_path, create_sales(2, 20), settings)
    assert list_leaves(other_nodes.replies) == list_leaves(nodes.replies)
    with pytest.raises(InputError, match="spends ε again"):
        prepare_sites(tmp_path, settings | {"privacy.noise_multiplier": 1})


@pytest.mark.parametrize(
    ("sites", "changes", "message"),
    [
        (["a", "A"], {}, "different names"),
        (["a", "server"], {}, "different names"),
        (SITES, {"federation.partition": "dirichlet"}, "remove federation.partition"),
        (SITES, {"sweep.training.lr": [0.1, 0.2]}, "sweep"),
    ],
)
def test_prepare_rejects_settings_that_sites_cannot_run(tmp_path, sites, changes, message):
    with pytest.raises(InputError, match=message):
        prepare_sites(tmp_path, SETTINGS | changes, sites)
