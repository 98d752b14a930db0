"""Turning a plan into exactly one commit, or one pull request, and verifying it."""

from itertools import count

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete

from .. import output
from ..errors import Failure
from ..hub import SIGN_IN
from ..hub.retry import PAUSES, Refused, Transient, once, pause, retry
from ..hub.snapshot import Snapshot, differing
from .job import Job
from .message import commit_message, title_prefix
from .plan import Plan
from .report import show_conflicts
from .upload import addition, require_unchanged, upload_ahead

STALE_PARENT = (409, 412)


def commit(job: Job, *, pull_request: bool = False) -> str:
    """The URL of the commit or pull request. After a failure the repo is read again before anything is resent."""
    if pull_request:
        url = _open_pull_request(job)
        if url:
            output.note(f"{job.repo} has an open pull request with these changes already.")
            return url
    uploaded = upload_ahead(job, pull_request=pull_request)
    for tries in count(1):
        try:
            made = _send(job, uploaded, pull_request)
            break
        except Transient as error:
            url = _find_lost_commit(job, pull_request, error)
            if url:
                return url
            _pause_or_give_up(job, error, tries)
        except Refused as error:
            _require_stale_parent(job, error)
            url = _catch_up(job, pull_request)
            if url:
                return url
            if tries > len(PAUSES):
                raise Failure(
                    f"Others committed to {job.repo} during each of {tries} tries, so nothing was written.",
                    "Push again when the repo is quiet.",
                ) from error
            output.note(f"Someone else committed to {job.repo}; trying again on top of their commit")
    _verify(job, made)
    return made.pr_url or made.commit_url


def _pause_or_give_up(job: Job, error: Transient, tries: int) -> None:
    try:
        pause(error, tries)
    except Transient as final:
        raise Failure(f"{final.problem} {job.repo} shows no commit from this push.", final.fix) from error


def _require_stale_parent(job: Job, error: Refused) -> None:
    """That is the one refusal that another try can cure."""
    if error.status in STALE_PARENT:
        return
    fix = "Remove the cause and push again."
    if error.status in (401, 403):
        fix = SIGN_IN
    raise Failure(f"The Hub refused the commit to {job.repo}, which is unchanged ({error}).", fix) from error


def _send(job: Job, uploaded: dict[str, CommitOperationAdd], pull_request: bool) -> CommitInfo:
    require_unchanged(job)
    plan = job.plan
    title, description = commit_message(job.bundle)
    operations: list[CommitOperationAdd | CommitOperationDelete] = [
        *(CommitOperationDelete(path, is_folder=False) for path in plan.deletes),
        *(uploaded.get(path) or addition(path, content) for path, content in plan.writes.items()),
    ]
    return once(
        lambda: job.hub.api.create_commit(
            job.repo,
            operations,
            commit_message=title,
            commit_description=description,
            parent_commit=plan.snapshot.commit,
            create_pr=pull_request,
        )
    )


def _verify(job: Job, made: CommitInfo) -> None:
    """The whole tree is compared, so this also shows that the weights are those of the plan."""
    try:
        found = _snapshot(job, made.oid)
    except Failure as error:
        problem = f"{made.commit_url} was committed, but could not be verified. {error.problem}"
        raise Failure(problem, error.fix) from error
    wrong = differing(found.files, job.plan.outcome)
    if wrong:
        raise Failure(
            f"{made.commit_url} differs from the plan in {', '.join(wrong)}.",
            f"Do not deploy it before you have compared it with {job.plan.snapshot.commit}, "
            "which holds the repo as it was.",
        )


def _find_lost_commit(job: Job, pull_request: bool, cause: Transient) -> str | None:
    """The answer was lost, which does not mean that the request was."""
    try:
        if pull_request:
            return _open_pull_request(job)
        return _catch_up(job, pull_request)
    except Transient as error:
        raise Failure(
            f"{cause}, and {job.repo} cannot be read to see whether the commit was made. It holds all of the push or "
            "none of it.",
            "Push again: that makes no second commit.",
        ) from error


def _catch_up(job: Job, pull_request: bool) -> str | None:
    """Plan again on the repo's newest commit. Returns that commit's URL if it holds the bundle already."""
    before = job.plan
    now = _snapshot(job)
    if now.commit == before.snapshot.commit:
        return None
    job.look_at(now)
    if job.plan.idle:
        return f"{job.hub.api.endpoint}/{job.repo}/commit/{now.commit}"
    if job.plan.touched:
        job.ask_how_files_are_stored(pull_request=pull_request)
    show_conflicts(job)
    contested = _contested(before, job.plan)
    if contested:
        raise Failure(
            f"Someone else's commit to {job.repo} changed {', '.join(contested)} during this push, and was not "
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


def _open_pull_request(job: Job) -> str | None:
    api, prefix = job.hub.api, title_prefix(job.handler.name)
    try:
        requests = retry(
            lambda: list(api.get_repo_discussions(job.repo, discussion_type="pull_request", discussion_status="open"))
        )
    except Refused:
        return None  # Reading discussions is a permission of its own. Without it, the worst is a second request.
    for request in requests:
        if not request.title.startswith(prefix):
            continue
        if not differing(_snapshot(job, request.git_reference).files, job.plan.outcome):
            return request.url
    return None


def _snapshot(job: Job, revision: str | None = None) -> Snapshot:
    found = job.hub.snapshot(job.repo, revision)
    if not found:
        raise Failure(f"{job.repo} was deleted or hidden during this push.", "Look at it on the Hub.")
    return found
