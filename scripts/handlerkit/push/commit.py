"""Turning a plan into exactly one commit, or one pull request, and verifying it."""

from functools import partial
from itertools import count
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete
from huggingface_hub.errors import HfHubHTTPError

from .. import __version__, output
from ..errors import Failure
from ..hub import SIGN_IN
from ..hub.retry import PAUSES, Refused, Transient, once, pause, retry
from ..hub.snapshot import Content, LargeFile, Snapshot, differing, megabytes
from ..workspace.bundle import Bundle
from ..workspace.git import git
from .plan import Plan
from .report import show_conflicts
from .state import Push

STALE_PARENT = (409, 412)


def commit(push: Push, *, pull_request: bool = False) -> str:
    """The URL of the commit or pull request. After a failure the repo is read again before anything is resent."""
    if pull_request:
        url = _open_pull_request(push)
        if url:
            output.note(f"{push.repo} has an open pull request with these changes already.")
            return url
    uploaded = upload_ahead(push, pull_request=pull_request)
    for tries in count(1):
        try:
            made = _send(push, uploaded, pull_request)
            break
        except Transient as error:
            url = _find_lost_commit(push, pull_request, error)
            if url:
                return url
            _pause_or_give_up(push, error, tries)
        except Refused as error:
            _require_stale_parent(push, error)
            url = _catch_up(push, pull_request)
            if url:
                return url
            if tries > len(PAUSES):
                raise Failure(
                    f"Others committed to {push.repo} during each of {tries} tries, so nothing was written.",
                    "Push again when the repo is quiet.",
                ) from error
            output.note(f"Someone else committed to {push.repo}; trying again on top of their commit")
    _verify(push, made)
    return made.pr_url or made.commit_url


def _pause_or_give_up(push: Push, error: Transient, tries: int) -> None:
    try:
        pause(error, tries)
    except Transient as final:
        raise Failure(f"{final.problem} {push.repo} shows no commit from this push.", final.fix) from error


def _require_stale_parent(push: Push, error: Refused) -> None:
    """That is the one refusal that another try can cure."""
    if error.status in STALE_PARENT:
        return
    fix = "Remove the cause and push again."
    if error.status in (401, 403):
        fix = SIGN_IN
    raise Failure(f"The Hub refused the commit to {push.repo}, which is unchanged ({error}).", fix) from error


def _send(push: Push, uploaded: dict[str, CommitOperationAdd], pull_request: bool) -> CommitInfo:
    require_unchanged(push)
    plan = push.plan
    title, description = commit_message(push.bundle)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(path, is_folder=False) for path in plan.deletes),
        *(uploaded.get(path) or addition(path, content) for path, content in plan.writes.items()),
    ]
    return once(
        lambda: push.hub.api.create_commit(
            push.repo,
            operations,
            commit_message=title,
            commit_description=description,
            parent_commit=plan.snapshot.commit,
            create_pr=pull_request,
        )
    )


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


def _find_lost_commit(push: Push, pull_request: bool, cause: Transient) -> str | None:
    """The answer was lost, which does not mean that the request was."""
    try:
        if pull_request:
            return _open_pull_request(push)
        return _catch_up(push, pull_request)
    except Transient as error:
        raise Failure(
            f"{cause}, and {push.repo} cannot be read to see whether the commit was made. It holds all of the push or "
            "none of it.",
            "Push again: that makes no second commit.",
        ) from error


def _catch_up(push: Push, pull_request: bool) -> str | None:
    """Plan again on the repo's newest commit. Returns that commit's URL if it holds the bundle already."""
    before = push.plan
    now = _snapshot(push)
    if now.commit == before.snapshot.commit:
        return None
    push.look_at(now)
    if push.plan.idle:
        return f"{push.hub.api.endpoint}/{push.repo}/commit/{now.commit}"
    if push.plan.touched:
        push.ask_how_files_are_stored(pull_request=pull_request)
    show_conflicts(push)
    contested = _contested(before, push.plan)
    if contested:
        raise Failure(
            f"Someone else's commit to {push.repo} changed {', '.join(contested)} during this push, and was not "
            "overwritten.",
            "Look at it with --dry-run, then push again.",
        )
    return None


def _contested(before: Plan, after: Plan) -> list[str]:
    """Neither a flag nor a newer push's receipt gives leave to overwrite bytes that the first plan never saw."""
    changed = differing(before.snapshot.files, after.snapshot.files)
    if after.conflicts:
        return changed
    return [path for path in changed if path in after.touched]


def _open_pull_request(push: Push) -> str | None:
    api, prefix = push.hub.api, title_prefix(push.handler.name)
    try:
        requests = retry(
            lambda: list(api.get_repo_discussions(push.repo, discussion_type="pull_request", discussion_status="open"))
        )
    except Refused:
        return None  # Reading discussions is a permission of its own. Without it, the worst is a second request.
    for request in requests:
        if not request.title.startswith(prefix):
            continue
        if not differing(_snapshot(push, request.git_reference).files, push.plan.outcome):
            return request.url
    return None


def _snapshot(push: Push, revision: str | None = None) -> Snapshot:
    found = push.hub.snapshot(push.repo, revision)
    if not found:
        raise Failure(f"{push.repo} was deleted or hidden during this push.", "Look at it on the Hub.")
    return found


def upload_ahead(push: Push, *, pull_request: bool) -> dict[str, CommitOperationAdd]:
    """The operations that commit those files, without sending them again.

    One file at a time, since the client's own threads would escape the time-outs and the retries.
    """
    plan = push.plan
    paths = sorted(filter(plan.goes_to_lfs, plan.writes))
    uploaded = {}
    for number, path in enumerate(paths, 1):
        operation = addition(path, plan.writes[path])
        output.note(f"Uploading {path} ({megabytes(plan.writes[path])}), {number} of {len(paths)}")
        try:
            retry(partial(_upload, push, operation, pull_request))
        except (Failure, RuntimeError, ValueError, OSError) as error:  # The last three are the client's and Xet's.
            require_unchanged(push)
            raise Failure(
                f"The upload of {path} failed, and {push.repo} is unchanged ({getattr(error, 'problem', error)}).",
                "Push again: the files that have arrived are not sent twice.",
                kind="upload",
            ) from error
        uploaded[path] = operation
    return uploaded


def addition(path: str, content: Content) -> CommitOperationAdd:
    if not isinstance(content, LargeFile):
        return CommitOperationAdd(path, content)
    _require_unchanged(content)
    operation = CommitOperationAdd(path, content.path)
    operation.upload_info.sha256 = bytes.fromhex(content.sha256)  # Or the client would hash it again.
    return operation


def require_unchanged(push: Push) -> None:
    for content in push.plan.writes.values():
        if isinstance(content, LargeFile):
            _require_unchanged(content)


def _require_unchanged(file: LargeFile) -> None:
    if file.changed:
        problem = f"{file.path} changed during this push, so it was not committed."
        raise Failure(problem, "Push again when nothing is writing to it.", kind="file-changed")


def _upload(push: Push, operation: CommitOperationAdd, pull_request: bool) -> None:
    try:
        push.hub.api.preupload_lfs_files(push.repo, [operation], create_pr=pull_request, free_memory=False)
    except RuntimeError as error:  # The client wraps whatever a transfer raises.
        if isinstance(error.__cause__, Transient | HfHubHTTPError):
            raise error.__cause__ from None
        raise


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
