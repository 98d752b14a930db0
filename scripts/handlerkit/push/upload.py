"""Sending a plan's LFS files ahead of its commit. The repo shows none of them until that commit is made."""

from functools import partial

from huggingface_hub import CommitOperationAdd
from huggingface_hub.errors import HfHubHTTPError

from .. import output
from ..errors import Failure
from ..hub.content import Content, LargeFile, megabytes
from ..hub.retry import Transient, retry
from .job import Job


def upload_ahead(job: Job, *, pull_request: bool) -> dict[str, CommitOperationAdd]:
    """The operations that commit those files, without sending them again.

    One file at a time, since the client's own threads would escape the time-outs and the retries.
    """
    plan = job.plan
    paths = sorted(filter(plan.goes_to_lfs, plan.writes))
    uploaded = {}
    for number, path in enumerate(paths, 1):
        operation = addition(path, plan.writes[path])
        output.note(f"Uploading {path} ({megabytes(plan.writes[path])}), {number} of {len(paths)}")
        try:
            retry(partial(_upload, job, operation, pull_request))
        except (Failure, RuntimeError, ValueError, OSError) as error:  # The last three are the client's and Xet's.
            require_unchanged(job)
            raise Failure(
                f"The upload of {path} failed, and {job.repo} is unchanged ({getattr(error, 'problem', error)}).",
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


def require_unchanged(job: Job) -> None:
    for content in job.plan.writes.values():
        if isinstance(content, LargeFile):
            _require_unchanged(content)


def _require_unchanged(file: LargeFile) -> None:
    if file.changed:
        problem = f"{file.path} changed during this push, so it was not committed."
        raise Failure(problem, "Push again when nothing is writing to it.", kind="file-changed")


def _upload(job: Job, operation: CommitOperationAdd, pull_request: bool) -> None:
    try:
        job.hub.api.preupload_lfs_files(job.repo, [operation], create_pr=pull_request, free_memory=False)
    except RuntimeError as error:  # The client wraps whatever a transfer raises.
        if isinstance(error.__cause__, Transient | HfHubHTTPError):
            raise error.__cause__ from None
        raise
