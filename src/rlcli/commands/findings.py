"""All that `rlcli validate` finds, from the file's own mistakes on. The heavy checks are imported only if wanted."""

import json
import re
from collections.abc import Callable
from typing import Any

from rich.console import Console

from rlcli.config.loading import Reading
from rlcli.config.notes import log_notes
from rlcli.config.schedule import fewest_processes, make_layout
from rlcli.reporting.terminal import receiving_notes
from rlcli.system.errors import Problems, UserError
from rlcli.system.secrets import hide_in_data

Findings = tuple[list[str], dict[str, Any]]  # The problems, and the facts for the preview.


def check(
    read: Callable[[], Reading], processes: int | None, gpus: str | None, schema_only: bool, audit: bool
) -> Findings:
    try:
        reading = read()
    except UserError as error:
        return list(error.args), {}
    if (config := reading.config) is None:
        return reading.problems, {}
    problems = Problems(config._origin.locate, reading.problems)
    if not schema_only:
        from rlcli.commands.validate import validate
        from rlcli.reporting.display import without_library_bars

        with without_library_bars(Console()):
            facts = validate(config, processes, gpus, problems, audit)
        return problems.found, facts
    fewest = fewest_processes(config)
    if gpus is not None:
        problems.add("--gpus needs the model's config.json, which --schema-only does not read. Keep one.")
    problems.attempt(make_layout, config, processes or fewest)
    log_notes(config, processes or max(2, fewest))  # No key is idle just because one process was assumed.
    return problems.found, {}


def as_report(find: Callable[[], Findings]) -> dict[str, Any]:
    """What `--json` prints."""
    said: dict[str, list[str]] = {"warning": [], "note": []}
    with receiving_notes(lambda kind, text: said[kind].append(text)):
        problems, facts = find()
    report = {"valid": not problems, "problems": list(map(_with_place, problems))}
    return as_json(report | {"warnings": said["warning"], "notes": said["note"], **facts})


def as_json(facts: dict[str, Any]) -> dict[str, Any]:
    """Without secrets, and without what JSON lacks, such as the NaN that a dataset's column may hold."""
    text = json.dumps(hide_in_data(facts), skipkeys=True, default=repr)
    plain: dict[str, Any] = json.loads(text, parse_constant=lambda _: None)
    return plain


def _with_place(message: str) -> dict[str, Any]:
    place = re.match(r"([^`\n]+?):(\d+)[: ]", message)
    if place is None:
        return {"file": None, "line": None, "message": message}
    return {"file": place[1], "line": int(place[2]), "message": message}
