"""The Hub commit's message, which names the workspace's commit that the files came from."""

from pathlib import Path

from .. import __version__
from ..workspace.bundle import Bundle
from ..workspace.git import git


def title_prefix(handler: str) -> str:
    return f"Update the {handler} handler"


def commit_message(bundle: Bundle) -> tuple[str, str]:
    """The title and the description. Neither names the git remote, whose URL can hold a password."""
    title = title_prefix(bundle.handler.name)
    signature = f"Pushed by handlerkit {__version__}"
    found = git(bundle.handler.folder, "rev-parse", "--show-toplevel", "HEAD")
    if found is None:
        return title, f"{signature}, from a folder that has no git commit."
    top, commit = found.splitlines()
    edits = " with uncommitted changes" if _has_changes(bundle, Path(top).resolve()) else ""
    return f"{title} from {commit[:12]}{edits}", f"{signature}, from commit {commit}{edits}."


def _has_changes(bundle: Bundle, top: Path) -> bool:
    """The folder shows deleted files. The sources add new ones, `common/`, and those shipped though ignored."""
    folder = bundle.handler.folder
    status = ["--literal-pathspecs", "status", "--porcelain"]
    if git(folder, *status, "--untracked-files=no", "--", "."):
        return True
    sources = [str(source) for source in bundle.published().files.values() if source.is_relative_to(top)]
    return bool(git(folder, *status, "--untracked-files=all", "--ignored", "--", *sources))
