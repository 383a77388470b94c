"""Generator of the result tables in README.md and results.md, from the reference metrics files.

A table is identified by its header row in the page. A test fails when a page is out of date.
"""

import json
import re
from functools import cache
from pathlib import Path
from statistics import mean

ROOT = Path(__file__).parent.parent
METRICS_DIRECTORY = ROOT / "results/reference/metrics"
TABLE_PATTERN = re.compile(r"^\|.*\n(?:\|.*\n)+", re.M)
COUNT_UNITS = {"steps": 1, "images": 1000, "bytes_sent": 1e6}
"""The measures that are printed as integers, with their divisors."""
RETENTION = ["final", "lowest_after_init", "worst_class"]
ALPHAS = ["0.5", "0.1", "0.05"]
LOGIT_ADJUSTED = "Logit-adjusted replay"
REPLAY_ARMS = {"fedavg": "FedAvg", "replay": "Replay", "recommended": LOGIT_ADJUSTED}
COMPETING_METHODS = {
    "frozen": "*Frozen after Init*",
    "fedavg": "FedAvg",
    "fedprox": "FedProx",
    "scaffold": "SCAFFOLD",
    "packnet": "PackNet",
    "ewc": "Online EWC",
    "lwf": "LwF",
    "target": "TARGET",
    "analytic": "Analytic head",
    "icarl": "iCaRL",
    "replay": "Replay",
    "der++": "DER++",
    "er-ace": "ER-ACE",
    "balanced-replay": f"{LOGIT_ADJUSTED}, tuned",
    "recommended": f"{LOGIT_ADJUSTED}, preset",
}
SITES = {
    "real_sites_walmart": "Walmart sales",
    "real_sites_texas": "Texas housing",
    "real_sites_flu": "Flu admissions",
    "real_sites_air": "Beijing PM2.5",
    "real_sites_flights": "Late flights",
    "real_sites_covid": "COVID tests",
    "real_sites_tweets": "Airline tweets",
    "real_sites_outdoor": "Outdoor objects",
    "real_sites_sensors": "Gas sensors",
}
METRIC_LABELS = {"mae": "MAE ↓", "auc": "AUC ↑", "accuracy": "accuracy ↑"}
POOLED_BASELINES = ["linear", "boosting"]
NAIVE_BASELINES = ["persistence", "seasonal-naive", "mean", "majority"]
CONCEPT_BENCHMARKS = ["sine2", "circle2", "sea2", "mnist2", "sea4", "mnist4"]
PUBLISHED_FEDDRIFT = {
    "forward_steady": [
        ["*FedDrift, published*", "97.43", "97.82", "87.29", "95.48", "88.13", "93.80"],
        ["*Oracle, published*", "98.45", "97.84", "87.76", "95.54", "88.79", "94.30"],
    ],
    "forward": [
        ["*FedDrift, published*", "87.84", "95.50", "86.85", "93.60", "86.95", "85.44"],
        ["*Oracle, published*", "88.76", "95.51", "87.23", "93.65", "86.99", "85.81"],
    ],
}
"""The accuracies in Jothimurugesan et al. (2023), in the order of CONCEPT_BENCHMARKS."""


@cache
def read_metrics(experiment):
    return json.loads((METRICS_DIRECTORY / f"{experiment}.json").read_bytes())


def get_estimate(experiment, arm, measure):
    return read_metrics(experiment)["arms"][arm]["summary"][measure]


def format_cell(experiment, arm, measure="final", digits=1):
    """Format the mean of `measure`, with its standard deviation if `arm` has several seeds."""
    estimate = get_estimate(experiment, arm, measure)
    if estimate is None:
        return "–"
    if measure in COUNT_UNITS:
        return f"{estimate['mean'] / COUNT_UNITS[measure]:,.0f}"
    deviation = f" ± {estimate['sd']:.{digits}f}" if len(estimate["values"]) > 1 else ""
    return f"{estimate['mean']:.{digits}f}{deviation}"


def list_by_measure(experiment, labels, measures):
    """Return a row for each arm in `labels`, with a column for each of `measures`."""
    return [
        [label, *(format_cell(experiment, arm, measure) for measure in measures)]
        for arm, label in labels.items()
    ]


def list_by_suffix(experiment, labels, suffixes, measure="final"):
    """Return a row for each prefix in `labels`, with a column for each arm `prefix-suffix`."""
    return [
        [label, *(format_cell(experiment, f"{prefix}-{suffix}", measure) for suffix in suffixes)]
        for prefix, label in labels.items()
    ]


def list_seasons(measures):
    labels = REPLAY_ARMS | {
        "replay": "Replay, as in the paper",
        "recommended": f"{LOGIT_ADJUSTED} (ours)",
        "matched": "*The same without drift*",
    }
    ridge_label = {"closed-form": "Streaming ridge on random filters (ours; no buffer)"}
    rows = list_by_measure("methods", labels, measures)
    return rows + list_by_measure("closed_form", ridge_label, measures)


def list_paper_cases():
    cases = [
        ("Centralized", "case1_centralized_baseline", "centralized", "88", "87.4"),
        ("FedAvg, no drift", "case6_fedavg_iid", "no-drift", "78", "84.7"),
        ("FedAvg", "methods", "fedavg", "28", "35.9"),
        ("Replay, 10 per class", "case5_replay_ablation", "replay-10", "65", "60.9"),
        ("Replay, 25 per class", "case5_replay_ablation", "replay-25", "74", "68.7"),
        ("Replay, 50 per class", "methods", "replay", "78", "78.2 and 77.6"),
        ("Replay, 100 per class", "case5_replay_ablation", "replay-100", "80", "83.3"),
    ]
    return [
        [label, format_cell(experiment, arm), *published]
        for label, experiment, arm, *published in cases
    ]


def list_competing_methods():
    """Return a row for each arm of `rivals`, and of `rivals_further` if its metrics exist."""
    names = [path.stem for path in METRICS_DIRECTORY.glob("rivals_further.json")] + ["rivals"]
    experiments = {arm: name for name in names for arm in read_metrics(name)["arms"]}
    rows = []
    for arm in sorted(experiments, key=list(COMPETING_METHODS).index):
        experiment = experiments[arm]
        cells = [format_cell(experiment, arm, measure) for measure in [*RETENTION, "images"]]
        trials = read_metrics(experiment)["arms"][arm].get("sweep") or []
        chosen = [trial["values"] for trial in trials if trial["chosen"]]
        settings = ", ".join(map(format_setting, chosen[0].items())) if chosen else "–"
        rows.append([COMPETING_METHODS[arm], *cells, settings])
    return rows


def format_setting(setting):
    key, value = setting
    return f"{key.split('.')[-1]}={value:g}"


def list_competing_methods_on_cnn():
    arms = ["replay", "der++", "er-ace", "balanced-replay"]
    return list_by_measure("rivals_cnn", {arm: COMPETING_METHODS[arm] for arm in arms}, RETENTION)


def list_ablation():
    labels = {
        "logits": "+ logit adjustment, `tau = 1.5`",
        "reservoir": "+ balanced reservoir",
        "rate": "+ learning rate 0.03 and clipping",
        "momentum": "+ server momentum",
    }
    return [
        *list_by_measure("methods", {"replay": "Replay, as in the paper"}, RETENTION[:2]),
        *list_by_measure("recipe", labels, RETENTION[:2]),
        *list_by_measure("methods", {"recommended": "+ replay ratio 2: the preset"}, RETENTION[:2]),
        *list_by_measure("recipe", {"plain": "The preset without logit adjustment"}, RETENTION[:2]),
    ]


def list_schedules():
    labels = {"recipe_other_seasons": "Other classes per season", "recipe_no_init": "No Init"}
    return [
        [label, *(format_cell(experiment, arm) for arm in [*REPLAY_ARMS, "matched"])]
        for experiment, label in labels.items()
    ]


def list_class_incremental(experiment, measure):
    labels = REPLAY_ARMS | {
        "recommended": f"{LOGIT_ADJUSTED} (ours)",
        "closed-form": "Streaming ridge (ours; no buffer)",
    }
    return list_by_suffix(experiment, labels, ALPHAS, measure)


def get_site_scores(experiment):
    """Return the mean prequential score of each arm and baseline of `experiment`, by name."""
    metrics = read_metrics(experiment)
    scores = {name: baseline["forward"] for name, baseline in metrics["baselines"].items()}
    return scores | {
        arm: get_estimate(experiment, arm, "forward")["mean"] for arm in metrics["arms"]
    }


def list_sites(columns):
    """Return a row for each data set, with the best score among the names of each column."""
    rows = []
    for experiment, label in SITES.items():
        metric = read_metrics(experiment)["score"]
        scores = get_site_scores(experiment)
        select_best = min if metric == "mae" else max
        digits = 0 if scores["ensemble"] > 1000 else 1
        row = [f"{label}, {METRIC_LABELS[metric]}"]
        for names in columns:
            values = [scores[name] for name in names if name in scores]
            row.append(f"{select_best(values):,.{digits}f}" if values else "–")
        rows.append(row)
    return rows


def list_coverage():
    rows = []
    for experiment, label in SITES.items():
        metrics = read_metrics(experiment)
        if metrics["score"] == "mae":
            summary = metrics["arms"]["ensemble"]["summary"]
            baseline_score = metrics["baselines"]["persistence"]["interval_score"]
            coverages = [summary[key]["mean"] for key in ("coverage", "worst_period_coverage")]
            ratio = summary["interval_score"]["mean"] / baseline_score
            rows.append([label, *(f"{coverage:.1f}" for coverage in coverages), f"{ratio:.2f}"])
    return rows


def list_departments():
    scores = json.loads((ROOT / "results/reference/departments.json").read_bytes())
    errors = [scores["wape"][name] for name in ("ensemble", "seasonal-naive", "persistence")]
    return [[*(f"{error:.4f}" for error in errors), f"{scores['coverage']:.1f}"]]


def list_concept_benchmarks(measure):
    labels = {
        "small": "FedDrift, published setup",
        "fedavg": "FedAvg",
        "feddrift": "FedDrift",
        "oracle": "Oracle",
        "concepts": "Concept clustering (ours)",
    }
    rows = []
    for arm, label in labels.items():
        row = [label]
        for experiment in (f"concepts_{name}" for name in CONCEPT_BENCHMARKS):
            has_arm = arm in read_metrics(experiment)["arms"]
            row.append(format_cell(experiment, arm, measure, digits=2) if has_arm else "–")
        rows.append(row)
    return PUBLISHED_FEDDRIFT[measure] + rows


def format_alarms(experiment, arm):
    missed = get_estimate(experiment, arm, "missed_changes")
    false_alarms = get_estimate(experiment, arm, "false_alarms")
    return f"{sum(missed['values']):.0f} / {sum(false_alarms['values']):.0f}"


def list_detection():
    rules = ["tests", "drop4", "drop10"]
    labels = {
        "abrupt": "Abrupt, 4 changes",
        "gradual": "Gradual, 4 changes",
        "staggered": "Staggered, 4 changes",
        "swap": "One label swap",
        "input": "One rotation",
    }
    rows = [
        [label, *(format_alarms("detection", f"{kind}-{rule}") for rule in rules)]
        for kind, label in labels.items()
    ]
    stationary = [format_alarms("detection_quiet", rule) for rule in rules]
    return [*rows, ["None, 500 rounds", *stationary]]


def list_private_methods():
    labels = {
        "fedavg-3": "DP-SGD, FedAvg",
        "no-buffer-3": "DP-SGD, `recommended` without a buffer",
        "sparing-3": "DP-SGD, `recommended` at replay ratio 0.25",
        "replay-3": "DP-SGD, plain replay",
        "dp-sgd-3": "DP-SGD, `recommended`",
        "closed-form-3": "Streaming ridge",
    }
    rows = list_by_measure("row_privacy", labels, RETENTION[:2])
    for row, arm in zip(rows, labels, strict=True):
        runs = read_metrics("row_privacy")["arms"][arm]["runs"]
        row.append(f"{mean(run['noise_multiplier'] for run in runs):.2f}")
    return rows


def create_readme_tables():
    """Return the rows of each table of README.md, by the table's first header cell."""
    site_columns = [["ensemble"], ["fedavg"], ["local"], NAIVE_BASELINES, POOLED_BASELINES]
    return {
        "Test accuracy (%)": list_seasons(RETENTION[:2]),
        "Data set, metric": list_sites(site_columns),
        "Final accuracy (%)": list_class_incremental("class_incremental_vit_b", "final"),
    }


def create_results_tables():
    """Return the rows of each table of results.md, by the table's first header cell."""
    remedies = {
        "frozen": "*Frozen after Init*",
        "er-ace": "ER-ACE",
        "balanced-replay": f"{LOGIT_ADJUSTED}, `tau = 1`",
        "analytic": "Analytic head",
        "recommended-10": "The preset with 10 per class, replay ratio 3",
        "centralized": "*Centralized, all images*",
    }
    ridge_arms = {
        "fedavg": "FedAvg, 48 filters",
        "recommended": f"{LOGIT_ADJUSTED}, 48 filters",
        "small": "Streaming ridge, 48 filters",
        "closed-form": "Streaming ridge, 192 filters",
    }
    site_columns = ["ensemble", "recommended", "fedavg", "local", *POOLED_BASELINES]
    private_arms = {"dp-sgd": "DP-SGD, `recommended`", "closed-form": "Streaming ridge"}
    swap_arms = {"recommended-swaps": LOGIT_ADJUSTED, "concepts-swaps": "Concept clustering"}
    detection_arms = {"replay": "No detection", "detected": "Two-sample tests", "oracle": "Oracle"}
    policies = {
        "reservoir": "Reservoir",
        "balanced": "Balanced reservoir",
        "herding": "Herding",
        "repeat": "No buffer, equal steps",
    }
    return {
        "Case": list_paper_cases(),
        "Method": list_seasons([*RETENTION, "images"])[:-1],
        "Tuned on the MLP": list_competing_methods(),
        "Transferred to the CNN": list_competing_methods_on_cnn(),
        "Component": list_ablation(),
        "Schedule": list_schedules(),
        "Variant": list_by_measure("remedies", remedies, [*RETENTION, "images"]),
        "Images per class": list_by_suffix(
            "memory", {"recommended": LOGIT_ADJUSTED}, [2, 10, 25, 100]
        ),
        "Plain replay's policy": list_by_measure("memory_policies", policies, ["final"]),
        "Clients": list_by_suffix("population", REPLAY_ARMS, [10, 30, 100, 300, 1000]),
        "On random filters": list_by_measure("closed_form", ridge_arms, [*RETENTION, "bytes_sent"]),
        "ViT-B/16, average incremental": list_class_incremental(
            "class_incremental_vit_b", "average_incremental"
        ),
        "ViT-S/16, final": list_class_incremental("class_incremental", "final"),
        "Data set, metric": list_sites([[name] for name in site_columns]),
        "The ensemble's 90% intervals": list_coverage(),
        "Ensemble WAPE": list_departments(),
        "Excluding drift periods": list_concept_benchmarks("forward_steady"),
        "All periods": list_concept_benchmarks("forward"),
        "Seasons with swaps": list_by_measure("concepts_seasons", swap_arms, ["final"]),
        "Drift": list_detection(),
        "Replay after a label swap": list_by_measure("detection_swap", detection_arms, ["final"]),
        "Example-level": list_by_suffix("row_privacy", private_arms, [1, 3, 8]),
        "At ε = 3": list_private_methods(),
        "Client-level": list_by_suffix("privacy", REPLAY_ARMS, [1, 2, 4, 8, "none"]),
    }


PAGES = {"README.md": create_readme_tables, "docs/results.md": create_results_tables}


def split_header(table):
    return table.splitlines()[0].strip("| ").split(" | ")


def format_page(name):
    """Return the text of the page `name` with the body of each generated table replaced."""
    tables = PAGES[name]()

    def format_table(match):
        header = split_header(match[0])
        if header[0] not in tables:
            return match[0]
        rows = [header, ["---"] * len(header), *tables.pop(header[0])]
        assert all(len(row) == len(header) for row in rows), header
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)

    page = TABLE_PATTERN.sub(format_table, (ROOT / name).read_text(encoding="utf-8"))
    assert not tables, f"{name} has no table with the first header cell {list(tables)}"
    return page


if __name__ == "__main__":
    for page_name in PAGES:
        (ROOT / page_name).write_text(format_page(page_name), encoding="utf-8")
