"""`bake.json`, which lists the adapters that are already merged into a baked model's weights."""

import os
from typing import Any

from ..errors import require_format
from ..source import BAD_FILE, Source

BAKE_RECORD = "bake.json"
BAKE_FORMAT = 1
CHANGED_SINCE_BAKE = "changed-since-bake"


def read_bake_record(base: Source) -> dict[str, Any] | None:
    if BAKE_RECORD not in base.files:
        return None
    record = base.read_json(BAKE_RECORD)
    require_format(f"has a {BAKE_RECORD} that", record.get("format"), BAKE_FORMAT, error=base.error)
    entries = record.get("adapters")
    if not isinstance(entries, list) or not all(map(_is_entry, entries)):
        raise base.error(f"has a {BAKE_RECORD} that does not list its adapters.", "Bake it again.", kind=BAD_FILE)
    return record


def require_unchanged(adapter: Source, entry: dict[str, Any], base: Source) -> None:
    if _has_changed(adapter, entry, base):
        problem = f"is not the one that was baked into {base}, which came from {entry['source']}."
        fix = f"Bake the stack again, or set {adapter.fix} to what was baked."
        raise adapter.error(problem, fix, kind=CHANGED_SINCE_BAKE)


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and {"name", "source", "sha256"} <= entry.keys()


def _has_changed(adapter: Source, entry: dict[str, Any], base: Source) -> bool:
    """Judged without asking the Hub, which a baked model should not need."""
    if adapter.local:
        hashes = entry["sha256"] if os.path.isdir(adapter.location) else {}
        return any(hashes[name] != adapter.sha256(name) for name in hashes if name in adapter.files)
    if not entry.get("commit") or adapter.location == base.location:
        return False
    if adapter.pins.get(adapter.pin_name, entry["commit"]) != entry["commit"]:
        return True
    repo = entry["source"].partition("@")[0]
    return str(adapter) not in (entry["source"], f"{repo}@{entry['commit']}")
