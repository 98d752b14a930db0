"""The Hub commit's message, which names the workspace's commit that the files came from."""

import subprocess
from pathlib import Path

from .. import __version__
from ..workspace.bundle import Bundle


def title_prefix(handler: str) -> str:
    return f"Update the {handler} handler"


def commit_message(bundle: Bundle) -> tuple[str, str]:
    """The title and the description. Neither names the git remote, whose URL can hold a password."""
    title, signature = title_prefix(bundle.handler.name), f"Pushed by handlerkit {__version__}"
    found = _git(bundle.handler.folder, "rev-parse", "--show-toplevel", "HEAD")
    if found is None:
        return title, f"{signature}, from a folder that has no git commit."
    top, commit = found.splitlines()
    sources = [str(source) for source in bundle.files.values() if source.is_relative_to(Path(top).resolve())]
    # The folder shows deleted and new files; the sources add `common/`, and any file that git ignores.
    changed = _git(bundle.handler.folder, "status", "--porcelain", "--untracked-files=no", "--", ".") or _git(
        bundle.handler.folder, "status", "--porcelain", "--untracked-files=all", "--ignored", "--", *sources
    )
    edits = " with uncommitted changes" if changed else ""
    return f"{title} from {commit[:12]}{edits}", f"{signature}, from commit {commit}{edits}."


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "--literal-pathspecs", "-C", str(folder), *arguments]
    try:
        return subprocess.run(command, capture_output=True, check=True, encoding="utf-8", errors="replace").stdout
    except (OSError, subprocess.CalledProcessError):
        return None
