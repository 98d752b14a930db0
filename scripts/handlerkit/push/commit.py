"""Turning a plan into exactly one commit, or one pull request, and verifying it."""

from functools import partial
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete
from huggingface_hub.errors import HfHubHTTPError

from .. import __version__, output
from ..errors import Failure
from ..hub import SIGN_IN
from ..hub.retry import Refused, Transient, retry
from ..hub.snapshot import Content, LargeFile, Snapshot, differing, megabytes
from ..workspace.bundle import Bundle
from ..workspace.git import git
from .report import show_conflicts
from .state import Push

TITLE = "Update the {} handler"
STALE_PARENT = (409, 412)
MOST_PARENTS = 5  # The commits to try on top of, while others commit too.


def commit(push: Push) -> str:
    """The URL of the commit or pull request. After a failure the repo is read again before anything is resent."""
    url = push.options.pull_request and _find_pull_request(push)
    if url:
        output.note(f"{push.repo} has an open pull request with these changes already.")
        return url
    uploaded = _upload_lfs_files(push)
    for tries in range(MOST_PARENTS):
        if tries:
            output.note(f"Someone else committed to {push.repo}; trying again on top of their commit")
        try:
            return retry(partial(_commit_once, push, uploaded))
        except Transient as error:
            raise Failure(f"{error.problem} {push.repo} shows no commit from this push.", error.fix) from error
        except Refused as error:
            if error.status not in STALE_PARENT:  # That is the one refusal that another try can cure.
                fix = SIGN_IN if error.status in (401, 403) else "Remove the cause and push again."
                problem = f"The Hub refused the commit to {push.repo}, which is unchanged ({error})."
                raise Failure(problem, fix) from error
        url = _catch_up(push)
        if url:
            return url
    raise Failure(
        f"Others committed to {push.repo} during each of {MOST_PARENTS} tries, so nothing was written.",
        "Push again when the repo is quiet.",
    )


def _upload_lfs_files(push: Push) -> dict[str, CommitOperationAdd]:
    """The operations that commit those files without sending them again. Until then, the repo shows none of them.

    One file at a time, since the client's own threads would escape the time-outs and the retries.
    """
    writes = push.plan.writes
    paths = sorted(filter(push.plan.goes_to_lfs, writes))
    uploaded = {}
    for number, path in enumerate(paths, 1):
        uploaded[path] = _addition(path, writes[path])
        output.note(f"Uploading {path} ({megabytes(writes[path])}), {number} of {len(paths)}")
        try:
            retry(partial(_upload, push, uploaded[path]))
        except (Failure, RuntimeError, ValueError, OSError) as error:  # The last three are the client's and Xet's.
            _require_unchanged(*writes.values())
            raise Failure(
                f"The upload of {path} failed, and {push.repo} is unchanged ({getattr(error, 'problem', error)}).",
                "Push again: the files that have arrived are not sent twice.",
                kind="upload",
            ) from error
    return uploaded


def _upload(push: Push, operation: CommitOperationAdd) -> None:
    try:
        push.hub.api.preupload_lfs_files(push.repo, [operation], create_pr=push.options.pull_request, free_memory=False)
    except RuntimeError as error:  # The client wraps whatever a transfer raises.
        if isinstance(error.__cause__, Transient | HfHubHTTPError):
            raise error.__cause__ from None
        raise


def _addition(path: str, content: Content) -> CommitOperationAdd:
    if not isinstance(content, LargeFile):
        return CommitOperationAdd(path, content)
    _require_unchanged(content)
    operation = CommitOperationAdd(path, content.path)
    operation.upload_info.sha256 = bytes.fromhex(content.sha256)  # Or the client would hash it again.
    return operation


def _require_unchanged(*contents: Content) -> None:
    for content in contents:
        if isinstance(content, LargeFile) and content.changed:
            problem = f"{content.path} changed during this push, so it was not committed."
            raise Failure(problem, "Push again when nothing is writing to it.", kind="file-changed")


def _commit_once(push: Push, uploaded: dict[str, CommitOperationAdd]) -> str:
    """Safe to repeat: it raises Transient only after the repo was seen not to hold the commit."""
    plan = push.plan
    _require_unchanged(*plan.writes.values())
    title, description = _message(push.bundle)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(path, is_folder=False) for path in plan.deletes),
        *(uploaded.get(path) or _addition(path, content) for path, content in plan.writes.items()),
    ]
    try:
        made = push.hub.api.create_commit(
            push.repo,
            operations,
            commit_message=title,
            commit_description=description,
            parent_commit=plan.snapshot.commit,
            create_pr=push.options.pull_request,
        )
    except Transient as error:
        url = _find_lost_commit(push, error)
        if url:
            return url
        raise
    _verify(push, made)
    return made.pr_url or made.commit_url


def _message(bundle: Bundle) -> tuple[str, str]:
    """The title and the description. Neither names the git remote, whose URL can hold a password."""
    title = TITLE.format(bundle.handler.name)
    signature = f"Pushed by handlerkit {__version__}"
    found = git(bundle.handler.folder, "rev-parse", "--show-toplevel", "HEAD")
    if not found:
        return title, f"{signature}, from a folder that has no git commit."
    top, source = found.splitlines()
    edits = " with uncommitted changes" if _has_changes(bundle, Path(top).resolve()) else ""
    return f"{title} from {source[:12]}{edits}", f"{signature}, from commit {source}{edits}."


def _has_changes(bundle: Bundle, top: Path) -> bool:
    """The folder shows deleted files. The sources add new ones, `common/`, and those shipped though ignored."""
    folder = bundle.handler.folder
    status = ["--literal-pathspecs", "status", "--porcelain"]
    if git(folder, *status, "--untracked-files=no", "--", "."):
        return True
    sources = [str(source) for source in bundle.published().files.values() if source.is_relative_to(top)]
    return bool(git(folder, *status, "--untracked-files=all", "--ignored", "--", *sources))


def _verify(push: Push, made: CommitInfo) -> None:
    """The whole tree is compared, so this also shows that the weights are those of the plan."""
    try:
        found = _snapshot(push, made.oid)
    except Failure as error:
        problem = f"{made.commit_url} was committed, but could not be verified. {error.problem}"
        raise Failure(problem, error.fix) from error
    wrong = differing(found.files, push.plan.outcome)
    if wrong:
        raise Failure(
            f"{made.commit_url} differs from the plan in {', '.join(wrong)}.",
            f"Do not deploy it before you have compared it with {push.plan.snapshot.commit}, "
            "which holds the repo as it was.",
        )


def _find_lost_commit(push: Push, cause: Transient) -> str | None:
    """The answer was lost, which does not mean that the request was."""
    try:
        if push.options.pull_request:
            return _find_pull_request(push)
        return _catch_up(push)
    except Transient as error:
        raise Failure(
            f"{cause}, and {push.repo} cannot be read to see whether the commit was made. It holds all of the push or "
            "none of it.",
            "Push again: that makes no second commit.",
        ) from error


def _catch_up(push: Push) -> str | None:
    """Plan again on the repo's newest commit. Returns that commit's URL if it holds the bundle already."""
    before, now = push.plan.snapshot, _snapshot(push)
    if now.commit == before.commit:
        return None
    push.look_at(now)
    if push.plan.idle:
        return f"{push.hub.api.endpoint}/{push.repo}/commit/{now.commit}"
    if push.plan.touched:
        push.ask_how_files_are_stored()
    show_conflicts(push)
    # Neither a flag nor a newer push's receipt allows overwriting bytes that the first plan never saw.
    contested = differing(before.files, now.files)
    if not push.plan.conflicts:
        contested = [path for path in contested if path in push.plan.touched]
    if contested:
        raise Failure(
            f"Someone else's commit to {push.repo} changed {', '.join(contested)} during this push, and was not "
            "overwritten.",
            "Look at it with --dry-run, then push again.",
        )
    return None


def _find_pull_request(push: Push) -> str | None:
    """The URL of an open one that holds the planned files."""
    api, title = push.hub.api, TITLE.format(push.handler.name)
    try:
        requests = retry(
            lambda: list(api.get_repo_discussions(push.repo, discussion_type="pull_request", discussion_status="open"))
        )
    except Refused:
        return None  # Reading discussions is a permission of its own. Without it, the worst is a second request.
    for request in requests:
        if not request.title.startswith(title):
            continue
        if not differing(_snapshot(push, request.git_reference).files, push.plan.outcome):
            return request.url
    return None


def _snapshot(push: Push, revision: str | None = None) -> Snapshot:
    found = push.hub.snapshot(push.repo, revision)
    if not found:
        raise Failure(f"{push.repo} was deleted or hidden during this push.", "Look at it on the Hub.")
    return found
