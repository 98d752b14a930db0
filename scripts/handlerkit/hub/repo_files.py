"""The files of a Hub repo that will still stand beside the bundle after the next push."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from ..container import CONTAINER
from ..errors import Failure
from . import receipt
from .client import Hub
from .snapshot import Snapshot


def lasting_files(hub: Hub, repo: str) -> tuple[Snapshot, list[str]]:
    """Not the last push's code, which the next one replaces or deletes, nor what the server skips.

    The receipt's `included` files count as lasting, since a push from a checkout that lacks them keeps them.
    """
    snapshot = hub.snapshot(hub.full_name(repo))
    if snapshot is None:
        raise Failure(f"The Hub has no {repo} that this token can see.", "Check the name, and HF_TOKEN's access.")
    gone = CONTAINER.not_downloaded(snapshot.files)
    pushed = receipt.read_receipt(hub, snapshot)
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
