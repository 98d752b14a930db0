"""Uploads a baked model in one commit that only adds files, to a repo that holds no weights."""

from pathlib import Path

from huggingface_hub import CommitOperationAdd

from .. import output
from ..errors import Failure
from ..hub import SIGN_IN, Hub, repo_name
from ..hub.retry import Refused
from ..hub.snapshot import Snapshot
from ..push.protected import ADAPTER, WEIGHTS, protection
from ..workspace import Handler


class Target:
    def __init__(self, handler: Handler, repo: str) -> None:
        self.handler, self.hub = handler, Hub()
        name = repo_name(handler, repo)
        if self.hub.account.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise Failure(f"The Hub token may only read. {SIGN_IN}")
        self.repo = self.hub.full_name(name)
        self._without_weights(self.hub.snapshot(self.repo))

    def upload(self, folder: Path) -> str:
        """Returns the model as `id@commit`."""
        found = {path.relative_to(folder): path for path in sorted(folder.rglob("*")) if path.is_file()}
        files = {
            name.as_posix(): path for name, path in found.items() if not any(p.startswith(".") for p in name.parts)
        }
        output.note(f"Uploading {sum(path.stat().st_size for path in files.values()) / 1e6:,.0f} MB to {self.repo}")
        try:
            return f"{self.repo}@{self._commit(files)}"
        except Failure as error:
            raise Failure(f"{error} The model is safe in {folder}: --upload-only sends it without baking.") from error

    def _commit(self, files: dict[str, Path]) -> str:
        before = self.hub.snapshot(self.repo) or self.hub.create_private(self.repo)
        self._without_weights(before)
        if taken := sorted(files.keys() & before.files.keys()):
            raise Failure(f"{self.repo} has a {taken[0]} already, which bake will not overwrite. Use a new repo.")
        try:
            advice = self.hub.upload_advice(self.repo, dict.fromkeys(files, b""), pull_request=False)
        except Refused as error:
            raise Failure(f"The token may not write to {self.repo} ({error}). {SIGN_IN}") from error
        if ignored := [each["path"] for each in advice if each.get("shouldIgnore")]:
            raise Failure(f"The .gitignore of {self.repo} would leave out {ignored[0]}. Remove that rule.")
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

    def _without_weights(self, snapshot: Snapshot | None) -> None:
        paths = snapshot.files if snapshot else ()
        if weights := [path for path in paths if protection(path) in (WEIGHTS, ADAPTER)]:
            raise Failure(
                f"{self.repo} holds weights ({weights[0]}), and bake never uploads over them. Use a new repo."
            )
