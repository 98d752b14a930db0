"""The receipt: a file in the Hub repo that lists what the last push put there, and so which files outlast the next."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from ..common.errors import require_format
from ..common.files import decode_text
from ..container import CONTAINER
from ..errors import Failure
from .client import Hub
from .snapshot import Snapshot

FILENAME = "handlerkit-receipt.json"
FORMAT = 2
MAX_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Receipt:
    """It names no commit, time or version, so that it changes only when a file does."""

    handler: str
    files: Mapping[str, str]  # Each path, and the git hash of the bytes that were pushed.
    # Those that are ours only through `include`, being protected by name or in LFS. The latter have their SHA-256.
    included: Mapping[str, str] = field(default_factory=dict)

    @property
    def digests(self) -> dict[str, str]:
        return {**self.files, **self.included}

    def to_bytes(self) -> bytes:
        files, included = dict(sorted(self.files.items())), dict(sorted(self.included.items()))
        document = {"format": FORMAT, "handler": self.handler, "files": files, "included": included}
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
            receipt = Receipt(handler, files)
        case {"format": 2, "handler": str(handler), "files": dict(files), "included": dict(included)}:
            receipt = Receipt(handler, files, included)
        case _:
            return None
    if all(isinstance(digest, str) for digest in receipt.digests.values()):
        return receipt
    return None


def lasting_files(hub: Hub, repo: str) -> tuple[Snapshot, list[str]]:
    """The repo's files, less what the server skips and the last push's code, which the next one replaces or deletes.

    The receipt's `included` files count as lasting, since a push from a checkout that lacks them keeps them.
    """
    snapshot = hub.snapshot(hub.full_name(repo))
    if snapshot is None:
        raise Failure(f"The Hub has no {repo} that this token can see.", "Check the name, and HF_TOKEN's access.")
    gone = CONTAINER.not_downloaded(snapshot.files)
    pushed = read_receipt(hub, snapshot)
    if pushed:
        gone.update(pushed.files)
    return snapshot, [name for name in snapshot.files if name not in gone and ".." not in name.split("/")]


def download_repo(hub: Hub, repo: str) -> dict[str, Path]:
    """Each of the lasting files, in the Hub client's cache."""
    snapshot, names = lasting_files(hub, repo)
    try:
        return {
            name: Path(hf_hub_download(snapshot.repo, name, revision=snapshot.commit, token=hub.api.token)).resolve()
            for name in names
        }
    except HfHubHTTPError as error:
        raise Failure(f"Cannot download {repo} ({error}).", "Use a token that may read it.") from error
