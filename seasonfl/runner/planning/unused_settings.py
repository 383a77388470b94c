"""Detection of the settings that an experiment specifies and that no run reads."""

from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from seasonfl.federation.job import Job
from seasonfl.settings.arms import Arm
from seasonfl.settings.schema import Settings

_SECTIONS = ("federation", "model", "training", "buffer", "server", "detection")
_UNWEIGHTED = ("median", "trimmed-mean")


def describe_unused_settings(runs: Iterable[tuple[Arm, Settings, Job]]) -> list[str]:
    """Describe each explicit key that has no effect in any of the `runs` to which it applies."""
    reasons: dict[str, list[str | None]] = defaultdict(list)
    for arm, requested, job in runs:
        for key, qualified_key in arm.explicit_keys.items():
            section, _, name = key.partition(".")
            if section in _SECTIONS and name in getattr(requested, section).model_fields_set:
                reasons[qualified_key].append(_explain_unused_key(section, name, requested, job))
    keys_by_reason = defaultdict(list)
    for key, key_reasons in reasons.items():
        if all(key_reasons):
            keys_by_reason[key_reasons[0]].append(key)
    return [f"{', '.join(keys)}: no effect {reason}" for reason, keys in keys_by_reason.items()]


def _explain_unused_key(section: str, name: str, requested: Settings, job: Job) -> str | None:
    """Return the condition under which `job` ignores `section.name`, or None if it reads it."""
    settings = job.spec.settings
    resolved = getattr(settings, section)
    key = f"{section}.{name}"
    is_overwritten = name not in resolved.model_fields_set or (
        getattr(resolved, name) != getattr(getattr(requested, section), name)
    )
    if is_overwritten or (key == "buffer.ratio" and not job.algorithm.traits.has_network):
        # A control is a copy of an arm, so it keeps the keys that it overrides.
        return f"with method {settings.method.name}" if settings.control == "none" else None
    if section == "detection" and name != "enabled" and not resolved.enabled:
        return "without detection.enabled = true"
    conditions = {
        "training.momentum": ("training.optimizer", settings.training.optimizer != "sgd"),
        "server.weighting": ("server.aggregation", settings.server.aggregation in _UNWEIGHTED),
        "detection.drop": ("detection.rule", settings.detection.rule != "accuracy-drop"),
        "detection.false_alarm_rate": ("detection.rule", settings.detection.rule != "tests"),
    }
    selector, is_unused = conditions.get(key, ("", False))
    return f'with {selector} = "{attrgetter(selector)(settings)}"' if is_unused else None
