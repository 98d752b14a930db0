"""Uploads a baked model in one commit that only adds files, to a repo that holds no weights."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd

from .. import output
from ..errors import Failure
from ..hub import SIGN_IN, Hub, repo_name
from ..hub.retry import Refused
from ..hub.snapshot import Snapshot
from ..workspace import Handler
from ..workspace.protected import ADAPTER, WEIGHTS, protection


class Target:
    def __init__(self, handler: Handler, repo: str) -> None:
        self.handler, self.hub = handler, Hub()
        name = repo_name(handler, repo)
        if self.hub.account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise Failure("The Hub token may only read.", SIGN_IN, kind="read-only-token")
        self.repo = self.hub.full_name(name)
        self._without_weights(self.hub.snapshot(self.repo))

    def upload(self, folder: Path) -> str:
        """Returns the model as `id@commit`."""
        files = _visible_files(folder)
        megabytes = sum(path.stat().st_size for path in files.values()) / 1e6
        output.note(f"Uploading {megabytes:,.0f} MB to {self.repo}")
        try:
            return f"{self.repo}@{self._commit(files)}"
        except Failure as error:
            fix = f"{error.fix} The model is safe in {folder}: --upload-only sends it without baking."
            raise Failure(error.problem, fix.strip(), kind=error.kind) from error

    def _commit(self, files: dict[str, Path]) -> str:
        before = self.hub.snapshot(self.repo) or self.hub.create_private(self.repo)
        self._without_weights(before)
        taken = sorted(files.keys() & before.files.keys())
        if taken:
            problem = f"{self.repo} has a {taken[0]} already, which bake will not overwrite."
            raise Failure(problem, "Use a new repo.", kind="file-taken")
        self._require_accepted(list(files))
        try:
            return self.hub.api.create_commit(
                self.repo,
                [CommitOperationAdd(name, path) for name, path in files.items()],
                commit_message=f"Add the baked model of {self.handler.name}",
                parent_commit=before.commit,  # Fails if weights have arrived since the look above.
            ).oid
        except Exception as error:  # The client raises its own, its HTTP library's and RuntimeError.
            cause = " ".join(str(error).split())[:300]
            raise Failure(f"The upload to {self.repo} failed ({cause}).") from error

    def _require_accepted(self, names: list[str]) -> None:
        try:
            advice = self.hub.upload_advice(self.repo, dict.fromkeys(names, b""), pull_request=False)
        except Refused as error:
            raise Failure(f"The token may not write to {self.repo} ({error}).", SIGN_IN) from error
        ignored = [each["path"] for each in advice if each.get("shouldIgnore")]
        if ignored:
            problem = f"The .gitignore of {self.repo} would leave out {ignored[0]}."
            raise Failure(problem, "Remove that rule.", kind="ignored-file")

    def _without_weights(self, snapshot: Snapshot | None) -> None:
        if snapshot is None:
            return
        for path in snapshot.files:
            if protection(path) in (WEIGHTS, ADAPTER):
                problem = f"{self.repo} holds weights ({path}), and bake never uploads over them."
                raise Failure(problem, "Use a new repo.", kind="holds-weights")


def _visible_files(folder: Path) -> dict[str, Path]:
    """By their names in the repo."""
    files = {}
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder)
        hidden = any(part.startswith(".") for part in name.parts)
        if path.is_file() and not hidden:
            files[name.as_posix()] = path
    return files
