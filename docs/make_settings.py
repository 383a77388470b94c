"""Generator of settings.md from the schema. A test fails when the page is out of date."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from seasonfl.settings.fields import Section
from seasonfl.settings.schema import Group, Phase, Settings

INTRODUCTION = """# Settings

Generated from `seasonfl/settings/schema.py` by `python docs/make_settings.py`. Each key works in an
experiment file, in an arm, in `--set` and in the Python API.
[Experiments](experiments.md#your-own-experiment) explains the file's other keys.
"""


def format_table(title, section):
    lines = [f"## {title}", "", "| Key | Default | Meaning |", "| --- | --- | --- |"]
    for key, field in section.model_fields.items():
        if field.description:
            has_no_default = field.is_required() or field.default in (None, [], {})
            default = "" if has_no_default else f"`{json.dumps(field.default)}`"
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            choices_text = (
                f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
            )
            description = " ".join(field.description.split())
            lines.append(f"| `{key}` | {default} | {description}{choices_text} |")
    return "\n".join(lines) + "\n"


def format_page():
    tables = [format_table("Top level", Settings)]
    for key, field in Settings.model_fields.items():
        if key == "phases":
            tables.append(format_table("`[[phases]]`", Phase))
            tables.append(format_table("`[[phases.groups]]`", Group))
        elif isinstance(field.default, Section):
            tables.append(format_table(f"`[{key}]`", type(field.default)))
    return "\n".join([INTRODUCTION, *tables])


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(format_page(), encoding="utf-8")
