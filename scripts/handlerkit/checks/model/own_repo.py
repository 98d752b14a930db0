"""The folder that the endpoint would see: the bundle, over the files that its Hub repo holds already."""

import itertools
import logging
import os
import posixpath
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path

from ...common import env
from ...common.errors import Fault
from ...common.manifest import Model
from ...common.model_variables import variable_names
from ...common.source import MODELS_LOCK, SMALL_FILES, Source, SourceError, Unreachable
from ...errors import Failure
from ...workspace import Handler
from ...workspace.environment import handler_environ
from ...workspace.protected import home
from ..subject import Subject


@dataclass
class OwnRepo:
    folder: Path
    name: str = "."  # What messages call it, since a temporary folder means nothing to the reader.
    # Weights are not downloaded. Each is an empty file here, mapped to where its header can be read.
    placeholders: dict[Path, Source] = field(default_factory=dict)

    def holds(self, source: Source) -> bool:
        return Path(source.location).is_relative_to(self.folder)

    def caused(self, error: Exception) -> bool:
        return isinstance(error, SourceError) and self.holds(error.source)

    def named_in(self, text: str) -> str:
        return text.replace(str(self.folder), self.name)

    def reworded(self, error: Fault) -> Failure:
        return Failure(self.named_in(error.problem), self.named_in(error.fix), kind=error.kind)

    def lay_under(self, remote: Source, models: list[Model], environ: dict[str, str], shipped: Collection[str]) -> None:
        """Add the files of `remote` that the stacks may read, other than those that are `shipped`."""
        import httpx2
        from huggingface_hub import list_repo_files

        remote = replace(remote, revision=remote.commit)
        try:
            listed = list_repo_files(remote.location, revision=remote.revision, token=remote.token)
        except (OSError, httpx2.HTTPError) as error:
            raise Unreachable(remote, f"could not be listed ({error}).", "Retry.") from error

        on_hub = set(listed)
        names = on_hub - {MODELS_LOCK, *shipped}  # The lock goes with the code, and a push replaces it.
        folders = {folder for model in models for folder in _folders_in_use(model, environ)}
        wanted = [name for name in names if (home(name, on_hub) or ".") in folders and ".." not in name.split("/")]
        small = [name for name in wanted if any(fnmatch(name, pattern) for pattern in SMALL_FILES)]
        downloads = remote.fetch(small)
        for name in wanted:
            path = self.folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if name in small:
                path.symlink_to(downloads / name)
            else:
                path.touch()
                self.placeholders[path] = replace(remote, subfolder=posixpath.dirname(name))


def hub_environ(subject: Subject) -> dict[str, str]:
    variables = {"HF_HUB_OFFLINE": "1"} if subject.offline else {}
    return handler_environ(subject.bundle.handler, demo=subject.demo, variables=variables)


def find_repo(handler: Handler) -> str | None:
    """The manifest's repo, if it exists and the token can read it."""
    try:
        repo = handler.manifest.repo
    except ValueError:
        return None  # The checks report it.
    if not repo:
        return None

    import httpx2
    from huggingface_hub import HfApi

    from ... import hub

    token = hub.token()
    if "/" not in repo and not token:
        return None
    api = HfApi(token=token or False)
    try:
        if "/" not in repo:
            repo = f"{api.whoami()['name']}/{repo}"
        return repo if api.repo_exists(repo) else None
    except (OSError, ValueError, httpx2.HTTPError):
        return None


@contextmanager
def quiet_hub() -> Iterator[None]:
    """No progress bars or warnings for the small files that a check reads. A push that follows shows its own."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    log = logging.getLogger("huggingface_hub")
    with ExitStack() as restore:
        restore.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)
        if "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:  # That decides, and the call would warn of it.
            restore.enter_context(disable_progress_bars())
        yield


@contextmanager
def own_repo(subject: Subject, environ: dict[str, str]) -> Iterator[OwnRepo]:
    with tempfile.TemporaryDirectory(prefix="handlerkit-check-") as folder:
        own = OwnRepo(Path(folder).resolve(), subject.repo or ".")
        subject.bundle.write(own.folder, link_large_files=True)
        if subject.repo and not subject.offline:
            remote = Source(location=subject.repo, role="This repo", fix="repo", token=env.hub_token(environ))
            own.lay_under(remote, subject.manifest.stacks, environ, subject.bundle.files)
        yield own


def _folders_in_use(model: Model, environ: dict[str, str]) -> set[str]:
    """Whatever might name a folder of the repo. Its other folders may be many, such as a trainer's checkpoints."""
    variables = [env.read(name, environ) for name in variable_names(model)]
    sources = [".", *model.sources, *filter(None, variables)]
    subfolders = ["", *(adapter.subfolder for adapter in model.adapters)]
    return {posixpath.normpath(posixpath.join(*parts)) for parts in itertools.product(sources, subfolders)}
