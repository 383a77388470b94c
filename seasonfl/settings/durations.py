"""Parsing of durations such as "30min", "6h", "2w", "3mo" or a number of steps."""

import re
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator

_SECONDS_PER_UNIT = {"w|weeks?": 604_800, "d|days?": 86_400, "h|hrs?|hours?": 3600}
_SECONDS_PER_UNIT |= {"mins?|minutes?": 60, "s|secs?|seconds?": 1}
_MONTHS_PER_UNIT = {"y|years?": 12, "q|quarters?": 3, "mo|months?": 1}
_MEAN_SECONDS = {"month": 2_629_746, "business_day": 86_400}


class Duration(NamedTuple):
    magnitude: float
    unit: Literal["second", "month", "business_day", "count"]
    """`count` is a number of steps for dates, and a difference for numeric times."""

    @property
    def mean_length(self) -> float:
        """The mean length in seconds, or the magnitude of a count. A business day is one day."""
        return self.magnitude * _MEAN_SECONDS.get(self.unit, 1)

    def multiply(self, factor: int) -> "Duration":
        return Duration(self.magnitude * factor, self.unit)

    def __str__(self) -> str:
        if self.unit == "business_day":
            return f"{self.magnitude:.15g} business day{'' if self.magnitude == 1 else 's'}"
        if self.unit != "second":
            return f"{self.magnitude:.15g}{'mo' if self.unit == 'month' else ''}"
        exact_units = (unit for unit in _SECONDS_PER_UNIT.items() if self.magnitude % unit[1] == 0)
        unit_pattern, unit_size = next(exact_units, ("s", 1))
        return f"{self.magnitude / unit_size:.15g}{unit_pattern.split('|')[0].removesuffix('s?')}"


def parse_duration(value: Any) -> Duration:
    """Parse `value`, a string or a number. Raise ValueError unless it is a positive duration."""
    match = re.fullmatch(r"(\d{0,12}\.?\d{1,12})\s*([a-z]*)", str(value).strip().lower())
    if match and (magnitude := float(match[1])):
        if not match[2]:
            return Duration(magnitude, "count")
        for unit_pattern, unit_size in _SECONDS_PER_UNIT.items():
            if re.fullmatch(unit_pattern, match[2]):
                return Duration(magnitude * unit_size, "second")
        for unit_pattern, unit_size in _MONTHS_PER_UNIT.items():
            if re.fullmatch(unit_pattern, match[2]) and magnitude * unit_size in range(12_000):
                return Duration(magnitude * unit_size, "month")
    raise ValueError(
        f'{value!r} is not a duration; write it as "30s", "10min", "6h", "1d", "2w", "3mo" '
        'or "1y", or as a number of steps above 0'
    )


def parse_horizon(value: Any) -> tuple[Duration, Duration]:
    """Parse a range such as "1w..39w" to its ends, or a single duration to itself twice."""
    first, separator, last = str(value).partition("..")
    if not separator:
        return parse_duration(value), parse_duration(value)
    start = parse_duration(first)
    end = parse_duration(last)
    if (start.unit == "count") != (end.unit == "count") or start.mean_length >= end.mean_length:
        raise ValueError(
            f"{value!r} is not a range; give the shorter horizon first, and a unit for both or "
            'for neither, as in "1w..39w" or "1..12"'
        )
    return start, end


def _validate_horizon(value: Any) -> Any:
    parse_horizon(value)
    return value


HorizonValue = Annotated[str | int | float, BeforeValidator(_validate_horizon)]
