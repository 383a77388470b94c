"""Detection of trends: groups of arms that differ in a single numeric setting."""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from seasonfl.report.arms import Arms
from seasonfl.report.used_settings import get_swept_keys
from seasonfl.results.experiment_result import ArmResult

_MIN_POINTS = 3
MAJORITY_SHARE = 0.51
"""The share of arms that a trend must cover to be the experiment's main result."""


@dataclass(frozen=True)
class TrendAxis:
    title: str
    phrase: str
    get_position: Callable[[ArmResult], float]
    """Returns an arm's position on the axis. Infinity means no privacy."""
    keys: tuple[str, ...]
    """Prefixes of the settings that may vary along the axis, including dependent defaults."""

    def format_position(self, position: float) -> str:
        return "no privacy" if position == math.inf else self.phrase.format(f"{position:,g}")


@dataclass(frozen=True)
class TrendLine:
    name: str
    label: str
    points: dict[str, float]
    """Each arm's position on the axis, in ascending order."""


def _get_epsilon(arm: ArmResult) -> float:
    return round(arm.summary.epsilon.mean, 1) if arm.summary.epsilon else math.inf


def _get_buffer_kilobytes(arm: ArmResult) -> float:
    size = arm.summary.buffer_bytes
    return float(f"{size.mean / 1000:.3g}") if size else 0


def _get_alpha(arm: ArmResult) -> float:
    alpha = getattr(arm.config.federation, "alpha", None)
    return alpha if isinstance(alpha, float) else 0


_AXES = [
    TrendAxis(
        "Privacy budget ε (smaller is more private)",
        "ε = {}",
        _get_epsilon,
        ("privacy.", "federation.sampling", "server.weighting"),
    ),
    TrendAxis(
        "Clients",
        "{} clients",
        lambda arm: arm.config.federation.clients,
        ("federation.clients", "federation.max_samples", "buffer.total"),
    ),
    TrendAxis(
        "Clients sampled per round (%)",
        "{}% sampled",
        lambda arm: 100 * arm.config.federation.participation,
        ("federation.participation",),
    ),
    TrendAxis(
        "Buffer size per client (KB)",
        "{} KB",
        _get_buffer_kilobytes,
        ("buffer.per_class", "buffer.total", "buffer.share"),
    ),
    TrendAxis(
        "Dirichlet α (smaller is more heterogeneous)",
        "α = {}",
        _get_alpha,
        ("federation.alpha",),
    ),
]


def find_trends(arms: Arms) -> dict[TrendAxis, list[TrendLine]]:
    """Find the trend lines among `arms`, by axis. Swept settings may also vary along a line."""
    swept_keys = {key for arm in arms.values() for key in get_swept_keys(arm)}
    settings = {name: arm.config.to_flat_settings() for name, arm in arms.items()}
    lines = defaultdict(list)
    for axis in _AXES:
        groups = defaultdict(list)
        for name, arm_settings in settings.items():
            fixed = {
                key: value
                for key, value in arm_settings.items()
                if key not in swept_keys and not key.startswith(axis.keys)
            }
            groups[json.dumps(fixed, sort_keys=True)].append(name)
        for names in groups.values():
            points = {name: axis.get_position(arms[name]) for name in names}
            if len(set(points.values())) == len(names) >= _MIN_POINTS:
                lines[axis].append(_create_line(arms, points))
    return lines


def find_main_trend(arms: Arms, min_share: float = 1.0) -> tuple[TrendAxis, list[TrendLine]] | None:
    """Return the first axis whose lines cover at least `min_share` of `arms`, with those lines."""
    for axis, lines in find_trends(arms).items():
        if sum(len(line.points) for line in lines) >= min_share * len(arms):
            return axis, lines
    return None


def _create_line(arms: Arms, points: dict[str, float]) -> TrendLine:
    """Create a line named after its arms' common prefix, which also selects its color."""
    first = arms[next(iter(points))]
    label = _find_common_prefix([arms[name].label for name in points]) or first.config.method.name
    sorted_points = {name: points[name] for name in sorted(points, key=lambda name: points[name])}
    return TrendLine(_find_common_prefix(list(points)) or label, label, sorted_points)


def _find_common_prefix(texts: list[str]) -> str:
    """Return the common prefix of `texts`, up to its last comma or else its last whole word."""
    prefix = os.path.commonprefix(texts)
    return prefix.rpartition(", ")[0] or re.sub(r"[\W_]*(\d+\.)?[^\W_]*$", "", prefix)
