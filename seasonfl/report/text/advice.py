"""Deployment advice from forward scores: the best arm, its expected score and the baselines."""

from pathlib import Path
from typing import Literal

from seasonfl.report.expectation import (
    RECENT_PERIOD_COUNT,
    estimate_next_score,
    summarize_new_clients,
)
from seasonfl.report.figures.style import truncate_text
from seasonfl.report.ranking import Ranking
from seasonfl.report.studies import Series
from seasonfl.report.text.findings import Finding, describe_difference
from seasonfl.report.text.formatting import format_count, format_list
from seasonfl.report.text.labels import quote_label
from seasonfl.results.forward import ForwardScores
from seasonfl.results.store import get_model_path

_MAX_STEP_RATIO = 1.1
_MAX_BUFFER_RATIO = 1.5


def create_advice(ranking: Ranking, experiment: str) -> list[Finding]:
    findings = [
        _recommend_model(ranking, experiment),
        _describe_expected_score(ranking),
        _describe_coverage(ranking),
        _compare_with_baselines(ranking),
        _compare_with_local_training(ranking),
        _describe_unequal_steps(ranking),
        _describe_unequal_buffers(ranking),
        _describe_unranked_arms(ranking),
        _describe_sample_size(ranking),
    ]
    return [finding for finding in findings if finding]


def summarize_advice(ranking: Ranking) -> Finding:
    """Summarize the advice for `ranking` in one paragraph."""
    best = ranking.best
    scale = ranking.scale
    subject = (
        f"The best method, {quote_label(best.label)},"
        if ranking.order[1:]
        else quote_label(best.label)
    )
    answer = f"{subject} has a prequential {scale.name} of {scale.format_value(best.mean)}"
    for baseline in ranking.simple_baselines[:1]:
        answer += f", against {scale.format_value(baseline.mean)} for the best baseline"
        answer += " (not significant)" if _get_outcome(ranking, baseline) == "inconclusive" else ""
    others = [ranking.paired_arms[name] for name in ranking.order[1:]]
    sentences = []
    if others:
        parts = [_compare_with_best(ranking, other) for other in [others[0], *others[1:][-1:]]]
        sentences.append(f"It is {format_list(parts)}.")
    if ranking.simple_baselines:
        sentences.append(f"The best baseline is {quote_label(ranking.simple_baselines[0].label)}.")
    if local_finding := _compare_with_local_training(ranking):
        sentences += local_finding
    return Finding(f"{answer}.", " ".join(sentences))


def compare_across_datasets(series: Series) -> list[Finding]:
    """List where the best arm of each experiment beats its best baseline, and local training."""
    results = {title: series.results[name] for name, title in series.short_titles.items()}
    rankings = {
        title: Ranking(result)
        for title, result in results.items()
        if result.get_arm_forward_scores()
    }
    competitors = {
        "the best naive or pooled baseline": lambda ranking: next(
            iter(ranking.simple_baselines), None
        ),
        "local training": lambda ranking: ranking.local_baseline,
    }
    verbs = {
        "wins": "is significantly better on",
        "loses": "is significantly worse on",
        "inconclusive": "does not differ significantly on",
    }
    findings = []
    for name, get_competitor in competitors.items():
        outcomes = {
            title: _get_outcome(ranking, competitor)
            for title, ranking in rankings.items()
            if (competitor := get_competitor(ranking))
        }
        parts = [
            f"{verb} {format_list(titles) if len(titles) < 4 else f'{len(titles)} data sets'}"
            for outcome, verb in verbs.items()
            if (titles := [title for title in outcomes if outcomes[title] == outcome])
        ]
        if parts:
            findings.append(
                Finding(f"Compared with {name},", f"the best method {'. It '.join(parts)}.")
            )
    return findings


def _recommend_model(ranking: Ranking, experiment: str) -> Finding:
    """Recommend the best arm, or the best baseline if its mean score is at least as good."""
    best = ranking.best
    arms = ranking.paired_arms
    winner = max(
        [*ranking.reference_baselines, best],
        key=lambda scores: ranking.orient_score(scores.mean.mean),
    )
    if winner is best:
        answer = f"Deploy {quote_label(best.label)}."
    else:
        is_clear = _get_outcome(ranking, winner) == "loses"
        reason = "it beats every method" if is_clear else "no method has a better mean score"
        answer = f"Use the baseline {quote_label(winner.label)}: {reason}."
    subject = "It" if winner is best else f"The best method, {quote_label(best.label)},"
    controls = [scores for name, scores in arms.items() if name not in ranking.order]
    sentences = [
        f"{subject} is {_compare_with_best(ranking, other)}."
        for other in [*(arms[name] for name in ranking.order[1:2]), *controls[:2]]
        if other is not ranking.local_baseline
    ]
    score = ranking.scale.format_value(winner.mean)
    sentences.insert(0, f"Its prequential {ranking.scale.name} is {score}.")
    if winner in ranking.pooled_baselines:
        sentences.insert(0, "It needs pooled data; without that, deploy the best method.")
    seed = ranking.result.arms[ranking.best_name].first_run.seed
    file = get_model_path(Path(), experiment, ranking.best_name, seed).as_posix()
    sentences.append(f"The saved model of {quote_label(best.label)} is {file}.")
    return Finding(answer, " ".join(sentences))


def _describe_expected_score(ranking: Ranking) -> Finding:
    best = ranking.best
    scale = ranking.scale
    unit = ranking.period_unit

    def format_period(period: int) -> str:
        name = truncate_text(best.periods[period])
        period_label = f"{unit} {name}" if name.isdigit() else name
        return f"{scale.format_value(best.estimate_period_score(period))} in {period_label}"

    expectation = estimate_next_score(best, unit)
    answer = (
        f"Next {unit}, expect the best method's {scale.name} to be about "
        f"{scale.format_value(expectation.score)}"
    )
    if not scale.score.unit and not scale.score.higher_is_better:
        target = truncate_text(ranking.get_data_setting("label")) or "target"
        answer += f", in units of “{target}”"
    errors = expectation.backtest_errors
    if not len(errors):
        return Finding(f"{answer}.", f"That is one {unit}'s score, so the range is unknown.")
    basis = {
        "seasonal": f"score in the same {unit} of an earlier {'week' if unit == 'day' else 'year'}",
        "mean": "mean so far",
        "recent": f"mean over the last {RECENT_PERIOD_COUNT} {unit}s",
    }[expectation.rule]
    sentences = [
        f"That is its {basis}. In a backtest on {format_count(len(errors), unit)}, this "
        f"estimate was off by {scale.format_difference(errors.mean())} on average and by "
        f"{scale.format_difference(errors.max())} at most.",
        f"The best score was {format_period(best.periods_worst_first[-1])}, "
        f"the worst {format_period(best.periods_worst_first[0])}.",
    ]
    if new_clients := summarize_new_clients(best):
        sentences.append(
            f"{format_count(new_clients.client_count, 'client')} joined late, and scored "
            f"{scale.format_value(new_clients.first_score)} in the first {unit} and "
            f"{scale.format_value(new_clients.later_score)} afterwards."
        )
    elif best.runs[0].clients:
        sentences.append("A new client may score worse at first.")
    return Finding(f"{answer}.", " ".join(sentences))


def _describe_coverage(ranking: Ranking) -> Finding | None:
    coverage = ranking.best.coverage
    worst = ranking.best.worst_period_coverage
    if not coverage or not worst:
        return None
    return Finding(
        f"Its 90% prediction intervals covered {coverage.mean:.1f}% of the observed values.",
        f"In the worst {ranking.period_unit} they covered {worst.mean:.1f}%.",
    )


def _compare_with_baselines(ranking: Ranking) -> Finding:
    if not ranking.simple_baselines:
        return Finding("No baseline was evaluated on these samples.", "")
    verdicts = {_get_outcome(ranking, baseline) for baseline in ranking.simple_baselines}
    if "loses" in verdicts:
        answer = "The best method is significantly worse than a baseline."
    elif verdicts == {"wins"}:
        answer = "The best method significantly beats every naive and pooled baseline."
    elif ranking.orient_score(ranking.simple_baselines[0].mean.mean - ranking.best.mean.mean) > 0:
        answer = "A baseline is better than the best method, but not significantly."
    else:
        answer = "The best method does not significantly beat every baseline."
    parts = [_compare_with_best(ranking, baseline) for baseline in ranking.simple_baselines]
    return Finding(answer, f"It is {format_list(parts)}.")


def _compare_with_local_training(ranking: Ranking) -> Finding | None:
    pair = ranking.result.get_sample_comparisons().get("local")
    if ranking.local_baseline:
        pair = ranking.best, ranking.local_baseline
    if pair is None:
        return None
    answers = {
        "wins": "Federated training beats local training.",
        "loses": "Local training beats federated training.",
        "inconclusive": "Federated and local training do not differ significantly.",
    }
    arm, local = pair
    comparison = describe_difference(
        arm.estimate_difference(local), ranking.scale, "local training"
    )
    subject = "The best method"
    if arm is not ranking.best:
        subject = f"On a random sample of the clients, {quote_label(arm.label)}"
    return Finding(answers[_get_outcome(ranking, local, arm)], f"{subject} is {comparison}.")


def _describe_unequal_steps(ranking: Ranking) -> Finding | None:
    arms = [ranking.paired_arms[name] for name in ranking.order]
    steps = sorted((arm.steps, quote_label(arm.label)) for arm in arms if arm.steps)
    if not steps:
        return None
    min_steps, min_label = steps[0]
    max_steps, max_label = steps[-1]
    if max_steps <= _MAX_STEP_RATIO * min_steps:
        return None
    return Finding(
        "The methods took different numbers of gradient steps.",
        f"These range from {min_steps:,.0f} for {min_label} to {max_steps:,.0f} for {max_label}, "
        "which may explain part of a difference.",
    )


def _describe_unequal_buffers(ranking: Ranking) -> Finding | None:
    """Report whether the best arm has a larger buffer than another arm that has one."""
    best, *others = (ranking.result.arms[name] for name in ranking.order)
    best_share = best.summary.buffer_share
    shares = [(share.mean, arm.label) for arm in others if (share := arm.summary.buffer_share)]
    min_share, label = min((pair for pair in shares if pair[0]), default=(0, ""))
    if not best_share or not min_share or best_share.mean <= _MAX_BUFFER_RATIO * min_share:
        return None
    return Finding(
        "The best method has a larger buffer.",
        f"It stores {best_share.mean:.3g}% of the samples and {quote_label(label)} "
        f"{min_share:.3g}%, which may explain the difference.",
    )


def _describe_unranked_arms(ranking: Ranking) -> Finding | None:
    arms = ranking.result.arms
    unranked = [arm for name, arm in arms.items() if name not in ranking.paired_arms]
    reasons = {
        "Private runs, and controls that train on future periods, have no prequential score": [
            truncate_text(arm.label) for arm in unranked if not arm.forward
        ],
        "These were evaluated on other samples": [
            truncate_text(arm.label) for arm in unranked if arm.forward
        ],
    }
    sentences = [
        f"{reason}: {format_list(names, 4)}." for reason, names in reasons.items() if names
    ]
    return Finding("Some methods are not ranked.", " ".join(sentences)) if sentences else None


def _describe_sample_size(ranking: Ranking) -> Finding:
    best = ranking.best
    unit = ranking.period_unit
    notes = []
    if best.tuning_periods:
        notes.append(
            f"The first {best.tuning_periods} {unit}s were used for tuning and are excluded."
        )
    if len(best.evaluated_periods) > 1:
        sources = f"{unit}s and seeds" if len(best.runs) > 1 else f"{unit}s, but not seeds"
        notes.append(f"Confidence intervals (CI) reflect the variation between {sources}.")
    if len(ranking.order) > 1:
        notes.append(
            f"The best method was selected on the same {unit}s, so its score is optimistic."
        )
    periods = format_count(len(best.evaluated_periods), unit)
    seeds = format_count(len(best.runs), "seed")
    return Finding(f"The evaluation covers {periods} and {seeds}.", " ".join(notes))


def describe_client_scores(ranking: Ranking) -> str:
    clients = ranking.client_scores
    parts = []
    for baseline in ranking.strongest_baselines:
        win_count = 0
        for client, score in clients.items():
            baseline_score = baseline.estimate_client_score(client)
            if baseline_score and ranking.orient_score(score.mean - baseline_score.mean) > 0:
                win_count += 1
        parts.append(f"{quote_label(baseline.label)} on {win_count:,}")
    worst_client = quote_label(next(iter(clients)))
    text = f"Of the {len(clients):,} clients, {worst_client} has the worst score."
    return f"{text} The best method beats {', and '.join(parts)} of them." if parts else text


def _get_outcome(
    ranking: Ranking, other: ForwardScores, arm: ForwardScores | None = None
) -> Literal["wins", "loses", "inconclusive"]:
    """Compare `arm`, or the best, with `other`. An interval that contains zero is inconclusive."""
    difference = (arm or ranking.best).estimate_difference(other)
    if difference is None or difference.ci95 is None or difference.contains_zero:
        return "inconclusive"
    return "wins" if ranking.orient_score(difference.mean) > 0 else "loses"


def _compare_with_best(ranking: Ranking, other: ForwardScores) -> str:
    return describe_difference(
        ranking.best.estimate_difference(other), ranking.scale, quote_label(other.label)
    )
