"""`bake.json`: the record of the adapters that are in a baked model's weights already."""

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
    """`entry` is what the record of `base` says of an adapter with this one's name."""
    if _has_changed(adapter, entry, base):
        raise adapter.error(
            f"is not the one that was baked into {base}, which came from {entry['source']}.",
            f"Bake the stack again, or set {adapter.fix} to what was baked.",
            kind=CHANGED_SINCE_BAKE,
        )


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and {"name", "source", "sha256"} <= entry.keys()


def _has_changed(adapter: Source, entry: dict[str, Any], base: Source) -> bool:
    if adapter.local:
        return _has_other_bytes(adapter, entry)
    return _is_other_repo(adapter, entry, base)


def _has_other_bytes(adapter: Source, entry: dict[str, Any]) -> bool:
    if not os.path.isdir(adapter.location):
        return False
    present = [name for name in entry["sha256"] if name in adapter.files]
    return any(entry["sha256"][name] != adapter.sha256(name) for name in present)


def _is_other_repo(adapter: Source, entry: dict[str, Any], base: Source) -> bool:
    """Judged without asking the Hub, which a baked model should not need."""
    if not entry.get("commit") or adapter.location == base.location:
        return False
    if adapter.pins.get(adapter.pin_name, entry["commit"]) != entry["commit"]:
        return True
    repo = entry["source"].partition("@")[0]
    return str(adapter) not in (entry["source"], f"{repo}@{entry['commit']}")
