"""The tool's calls to the Hub: who the token is, which repo a handler goes to, and what that repo holds."""

import base64
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from huggingface_hub import HfApi, RepoFile, get_session, get_token, hf_hub_url
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id  # type: ignore[attr-defined]

from ..common import env
from ..errors import Failure, UsageError
from ..redact import remember
from ..workspace import Handler
from .retry import Refused, retry
from .snapshot import Content, RemoteFile, Snapshot, sample_of, size_of

SIGN_IN = "Set HF_TOKEN to a token with write access, or run `hf auth login`."
PREUPLOAD_BATCH = 256


class Unreadable(Failure):
    """The repo is listed, but its files are withheld, as a gated repo's are."""


def token() -> str | None:
    found = env.read("HF_TOKEN") or get_token() or env.read("HF_READ_TOKEN")
    remember(found)
    if found and not re.fullmatch(r"[!-~]+", found):  # The HTTP library's own complaint would quote it.
        raise Failure("The Hub token holds a space or a character that no token has.", "Copy it into HF_TOKEN again.")
    return found


def repo_name(handler: Handler, repo: str | None = None, namespace: str | None = None) -> str:
    """`owner/name`, or a bare name that belongs under the token's user."""
    name = repo
    if name is None:
        name = handler.manifest.repo
        if namespace is not None:
            bare_name = (name or handler.name).rpartition("/")[2]
            name = f"{namespace}/{bare_name}"
    if name is None:
        raise UsageError(
            f"{handler.name} names no Hub repo.",
            'Give --repo OWNER/NAME or --namespace OWNER, or set repo = "OWNER/NAME" in its endpoint.toml.',
        )
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise UsageError(
            f"{name!r} is not a repo id.", "Write OWNER/NAME, in letters, digits and single '-', '_' or '.'."
        ) from None
    return name


class Hub:
    """Every call here is safe to repeat, and is retried. A commit is not, and is made in `push/commit.py`."""

    def __init__(self) -> None:
        self.token = token()
        self.api = HfApi(token=self.token or False)

    @cached_property
    def account(self) -> dict[str, Any]:
        self.require_token()
        try:
            return retry(self.api.whoami)
        except Refused as error:
            raise Failure(f"The Hub does not accept the token ({error}).", SIGN_IN) from error

    def require_token(self) -> None:
        if not self.token:
            raise Failure("There is no Hub token.", SIGN_IN)

    def full_name(self, repo: str) -> str:
        return repo if "/" in repo else f"{self.account['name']}/{repo}"

    def snapshot(self, repo: str, revision: str | None = None) -> Snapshot | None:
        """None if the repo is missing or hidden from this token, which the Hub does not tell apart."""
        try:
            info = retry(lambda: self.api.model_info(repo, revision=revision))
            entries = retry(lambda: list(self.api.list_repo_tree(info.id, revision=info.sha, recursive=True)))
        except Refused as error:
            if error.code == "RevisionNotFound":
                problem = f"{repo} has no revision {revision or 'main'}."
                raise Failure(problem, "Look at its history on the Hub.") from None
            if error.status == 401 and self.token:
                _ = self.account  # Raises if the token is the trouble.
            if error.status in (401, 404):
                return None
            raise Failure(f"The Hub will not show {repo} ({error}).", "Use a token that may read it.") from error
        files = {entry.path: _remote_file(entry) for entry in entries if isinstance(entry, RepoFile)}
        return Snapshot(info.id, info.sha, files)

    def read(self, snapshot: Snapshot, path: str) -> bytes:
        url = hf_hub_url(snapshot.repo, path, revision=snapshot.commit, endpoint=self.api.endpoint)
        try:
            return self.request("GET", url)
        except Refused as error:
            fix = "Use a token that may read it."
            raise Unreadable(f"Cannot read {path} in {snapshot.repo} ({error}).", fix) from error

    def upload_advice(self, repo: str, files: Mapping[str, Content], *, pull_request: bool) -> list[dict[str, Any]]:
        """How the Hub would store each file. It writes nothing, but is Refused to a token that could not write.

        The client asks this too, but only in the middle of a commit, and acts on the answer silently.
        """
        url = f"{self.api.endpoint}/api/models/{repo}/preupload/main"
        if pull_request:
            url += "?create_pr=1"
        described = [
            {"path": path, "size": size_of(content), "sample": base64.b64encode(sample_of(content)).decode()}
            for path, content in files.items()
        ]
        advice = []
        for start in range(0, len(described), PREUPLOAD_BATCH):
            batch = described[start : start + PREUPLOAD_BATCH]
            answer = self.request("POST", url, json={"files": batch})
            advice.extend(json.loads(answer)["files"])
        return advice

    def create_private(self, repo: str) -> Snapshot:
        try:
            retry(lambda: self.api.create_repo(repo, private=True, exist_ok=True))
        except Refused as error:
            raise Failure(f"The token may not create {repo} ({error}).", SIGN_IN) from error
        created = self.snapshot(repo)
        if created is None:
            raise Failure(f"{repo} exists, but the token cannot see it.", "Give the token access to that repo.")
        return created

    def request(self, method: str, url: str, **options: Any) -> bytes:
        """For routes that the client has no call for, or none that gives the whole answer."""

        def send() -> bytes:
            response = get_session().request(method, url, headers=build_hf_headers(token=self.api.token), **options)
            hf_raise_for_status(response)
            return response.content

        return retry(send)


def _remote_file(entry: RepoFile) -> RemoteFile:
    lfs_sha256 = entry.lfs.sha256 if entry.lfs else None
    return RemoteFile(entry.blob_id, entry.size, lfs_sha256)
