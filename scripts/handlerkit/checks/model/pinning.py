"""Writes a handler's `models.lock`."""

from collections.abc import Iterator

from huggingface_hub import RepoFile

from ... import output
from ...common.errors import Explained, Fault
from ...common.source import MODELS_LOCK, PIN_VANISHED, Pins, Source, read_pins, render_pins
from ...errors import Failure
from ...hub import Hub
from ...hub.retry import once
from ...workspace import Handler, shipped
from ...workspace.bundle import Bundle, build_bundle, listed
from ...workspace.lock import write_if_changed
from ..subject import Subject
from .own_repo import find_repo, own_repo, quiet_hub


def pin_models(handler: Handler, *, update: bool = False) -> list[str]:
    """Pin each Hub source that has no pin, and with `update` move the others. Returns lines that say what was done.

    What cannot be reached gets a warning on stderr, and stays as it was.
    """
    if not handler.manifest.stacks:
        return []
    bundle = build_bundle(handler)
    if not shipped.loads_through_common(bundle.files):
        return []

    old = read_pins(handler.folder)
    repo = find_repo(handler)
    names, obstacles = _find_sources(bundle, repo, ignore_pins=update)
    for obstacle in obstacles:
        if obstacle.kind == PIN_VANISHED:
            raise Failure(obstacle.problem, obstacle.fix, kind=obstacle.kind)
        _warn(handler, f"Part of the stack was not seen, and may be unpinned. {obstacle}")
    wanted = [name for name in names if update or name not in old]
    newest = _newest_commits(handler, wanted, old)
    pins = old | newest
    repo_is_unread = handler.manifest.repo and not repo  # An adapter there would name a base.
    if update and not obstacles and not repo_is_unread and len(newest) == len(wanted):
        pins = newest
    if not pins and not old:
        return []
    verb = write_if_changed(handler.folder / MODELS_LOCK, render_pins(pins).encode())
    return [f"{verb} {MODELS_LOCK}, with {len(pins)} source(s)", *_changes(old, pins)]


def _find_sources(bundle: Bundle, repo: str | None, *, ignore_pins: bool) -> tuple[list[str], list[Explained]]:
    manifest = bundle.handler.manifest
    environ = shipped.endpoint_environ(manifest.deploy.variables, manifest.deploy.secrets)
    try:
        with quiet_hub(), own_repo(Subject(bundle, manifest, repo=repo), environ) as own:
            if ignore_pins:  # A newer adapter may name another base.
                (own.folder / MODELS_LOCK).unlink(missing_ok=True)
            survey = shipped.survey(bundle, own.folder, environ)
    except Fault as error:
        return [], [error]
    return survey.names, [own.reworded(each) for each in survey.obstacles]


def _newest_commits(handler: Handler, names: list[str], old: Pins) -> dict[str, str]:
    commits = {}
    for name in names:
        try:
            commits[name] = _newest_commit(_source(name))
        except (Explained, OSError, ValueError) as error:
            state = "keeps its pin" if name in old else "stays unpinned"
            cause = getattr(error, "problem", str(error)).rstrip(".")
            fix = "Run `handlerkit lock` again with the network, and a token that may read it."
            _warn(handler, f"{name} {state}, since the Hub did not give its commit: {cause}. {fix}")
    return commits


def _newest_commit(source: Source) -> str:
    """Asked of the Hub itself. `Source.commit` would settle for the cache, which may be old."""
    api = Hub().api
    info = once(lambda: api.repo_info(source.location, revision=source.revision, repo_type=source.repo_type))
    if not info.sha:
        raise Failure("Its answer names none.")
    return source.served_commit() or info.sha


def _changes(old: Pins, new: Pins) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        if name not in old:
            yield f"pinned {name} at {new[name][:12]}"
        elif name not in new:
            yield f"dropped {name} at {old[name][:12]}, which the stack does not use"
        elif old[name] != new[name]:
            files = _changed_files(_source(name), old[name], new[name])
            yield f"moved {name} from {old[name][:12]} to {new[name][:12]}: {files}"


def _changed_files(source: Source, old_commit: str, new_commit: str) -> str:
    try:
        old, new = _hashes(source, old_commit), _hashes(source, new_commit)
    except (Failure, OSError) as error:
        return f"their files could not be compared ({error})"
    groups = {
        "changed": [path for path in new if path in old and old[path] != new[path]],
        "added": [path for path in new if path not in old],
        "removed": [path for path in old if path not in new],
    }
    parts = [f"{verb} {listed(sorted(paths))}" for verb, paths in groups.items() if paths]
    return "; ".join(parts) or "no file differs"


def _hashes(source: Source, commit: str) -> dict[str, str]:
    tree = Hub().api.list_repo_tree(source.location, revision=commit, repo_type=source.repo_type, recursive=True)
    return {entry.path: entry.blob_id for entry in once(lambda: list(tree)) if isinstance(entry, RepoFile)}


def _source(name: str) -> Source:
    return Source.on_hub(name, role="The source", fix=MODELS_LOCK)


def _warn(handler: Handler, text: str) -> None:
    output.note(f"warning: {handler.name}: {text}")
