"""`models.lock`: the commit that each Hub source of a stack stood at when `handlerkit lock` saw it."""

import json
import re
from collections.abc import Mapping
from pathlib import Path

from ..errors import Fault, require_format
from ..files import read_text

MODELS_LOCK = "models.lock"
FORMAT = 1
COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
PIN_VANISHED = "pin-vanished"

Pins = Mapping[str, str]  # A commit for each name, such as `owner/model`, `owner/model@v2` or `datasets/owner/data`.

# Every name that this process has looked up. From it `lock` learns what a stack reads, even one that fails halfway.
looked_up: set[str] = set()


def look_up(pins: Pins, name: str) -> str | None:
    looked_up.add(name)
    return pins.get(name)


def read_pins(folder: Path) -> dict[str, str]:
    """There are none without the file."""
    path = folder / MODELS_LOCK
    if not path.is_file():
        return {}
    return parse_pins(read_text(path))


def parse_pins(text: str) -> dict[str, str]:
    try:
        table = json.loads(text)
    except json.JSONDecodeError as error:
        raise _damaged(f"is not valid JSON: {error}") from None
    if not isinstance(table, dict) or not isinstance(table.get("format"), int):
        raise _damaged("has no format number")
    require_format(MODELS_LOCK, table["format"], FORMAT)
    commits = table.get("commits")
    if not isinstance(commits, dict):
        raise _damaged("has no table of commits")
    for name, commit in commits.items():
        if not isinstance(commit, str) or not COMMIT.fullmatch(commit):
            raise _damaged(f"pins {name} to {commit!r}, which is not a commit's whole hash")
    return commits


def render_pins(pins: Pins) -> str:
    return json.dumps({"format": FORMAT, "commits": dict(sorted(pins.items()))}, indent=2) + "\n"


def _damaged(problem: str) -> Fault:
    fix = "Restore it from git, or delete it and run `handlerkit lock` to pin today's commits."
    return Fault(f"{MODELS_LOCK} {problem}.", fix, kind="bad-models-lock")
