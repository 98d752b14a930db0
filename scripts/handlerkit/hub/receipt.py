"""The receipt: a file in the Hub repo that lists what the last push put there."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from ..common.errors import require_format
from ..common.files import decode_text
from ..errors import Failure
from .client import Hub
from .snapshot import Snapshot

FILENAME = "handlerkit-receipt.json"
FORMAT = 1
MAX_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Receipt:
    """It names no commit, time or version, so that it changes only when a file does."""

    handler: str
    files: Mapping[str, str]  # Each path, and the git hash of the bytes that were pushed.

    def to_bytes(self) -> bytes:
        document = {"format": FORMAT, "handler": self.handler, "files": dict(sorted(self.files.items()))}
        return json.dumps(document, indent=2).encode() + b"\n"


def read_receipt(hub: Hub, snapshot: Snapshot) -> Receipt | None:
    """None if the repo has none, or a damaged one."""
    listed = snapshot.files.get(FILENAME)
    if not listed or listed.size > MAX_BYTES:
        return None
    return parse_receipt(hub.read(snapshot, FILENAME), snapshot.repo)


def parse_receipt(data: bytes, repo: str) -> Receipt | None:
    """None for a damaged one. The paths are as written: anyone who can edit the repo can edit them."""
    try:
        document = json.loads(decode_text(data, FILENAME))
    except (ValueError, RecursionError):
        return None
    if isinstance(document, dict):
        require_format(f"{FILENAME} in {repo}", document.get("format"), FORMAT, "Upgrade handlerkit.", error=Failure)
    match document:
        case {"format": 1, "handler": str(handler), "files": dict(files)}:
            if all(isinstance(oid, str) for oid in files.values()):
                return Receipt(handler, files)
    return None
