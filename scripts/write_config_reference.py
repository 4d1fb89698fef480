"""Rewrite the table of keys in docs/config.md from the schema."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from rlcli.config.keys import FIELDS, types_in

PAGE = Path(__file__).parents[1] / "docs/config.md"
MARKER = "<!-- scripts/write_config_reference.py writes the rest of this page from the schema. -->\n"


def row(key, field):
    default = (
        "required" if field.is_required() else "" if field.default in (None, [], {}) else f"`{shown(field.default)}`"
    )
    choices = [c for part in types_in(field.annotation) if get_origin(part) is Literal for c in get_args(part)]
    options = f" One of {', '.join(f'`{shown(choice)}`' for choice in choices)}." if len(choices) > 1 else ""
    return f"| `{key}` | {default} | {field.description}{options} |\n"


def shown(value):
    return value if isinstance(value, str) else json.dumps(value)


def current_page():
    # Sections have no description of their own. The other lists of datasets and of rewards have the same keys.
    repeated = "test_datasets.", "warm_start.datasets.", "datasets.reward_funcs."
    repeated += "datasets.environment.", "rollout.agent."
    rows = [row(key, field) for key, field in FIELDS.items() if field.description and not key.startswith(repeated)]
    return (
        PAGE.read_text().partition(MARKER)[0]
        + MARKER
        + "\n| Key | Default | Meaning |\n|---|---|---|\n"
        + "".join(rows)
    )


if __name__ == "__main__":
    PAGE.write_text(current_page())
