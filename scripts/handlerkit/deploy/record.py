"""What a deploy remembers. It is kept in a variable of the endpoint, so that any machine can roll back.

It is sent in the same request as the settings that it describes, so the two always agree. It cannot say whether those
settings then passed, since writing it again would restart the replicas. The next change tests them instead.
"""

import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from ..common.errors import require_format
from ..errors import Failure
from .settings import Container, Settings, mismatches

VARIABLE = "HANDLERKIT_DEPLOYMENT"
FORMAT = 2
_MAX_PASSED = 2  # The way back, and its own way back for when an update is undone.
_MAX_UNTESTED = 3


@dataclass(frozen=True)
class Record:
    revision: str | None = None  # The one that was deployed.
    variables: Collection[str] = ()  # Those that a deploy set. The others come from the dashboard, and are kept.
    history: Sequence[Settings] = ()  # Newest first. Each `env` holds only the variables that a rollback must set.
    first_only: bool = False  # As in `Settings`, of the one that was deployed.

    def to_text(self) -> str:
        document = {
            "format": FORMAT,
            "revision": self.revision,
            "variables": sorted(self.variables),
            "first_only": self.first_only,
            "history": [_entry(release) for release in self.history],
        }
        return json.dumps(document, separators=(",", ":"), sort_keys=True)


def read_record(settings: Settings) -> Record:
    """An empty one for an endpoint that was made in the dashboard."""
    if VARIABLE not in settings.env:
        return Record(first_only=True)
    try:
        return _parse(json.loads(settings.env[VARIABLE]), settings.container)
    except (ValueError, TypeError, LookupError):
        raise Failure(
            f"The endpoint's variable {VARIABLE} is damaged.",
            "Delete it in the dashboard, then deploy again.",
            kind="damaged-record",
        ) from None


def deployed_release(current: Settings) -> Settings:
    """`current` with only the variables that a deploy set, and marked as passed if the record knows that."""
    record = read_record(current)
    ours = {name: value for name, value in current.env.items() if name in record.variables}
    release = replace(current, env=ours, first_only=record.first_only)
    passed = any(past.passed and _same(past, release) for past in record.history)
    return replace(release, passed=passed)


def ways_back(current: Settings) -> list[Settings]:
    """The releases to try in turn: any that could not be tested, then the last one that passed."""
    running = deployed_release(current)
    found = []
    for past in _history(current):
        if _same(past, running):
            continue
        found.append(replace(past, secrets=current.secrets))
        if past.passed:
            break
    return found


def transition(current: Settings | None, release: Settings, *, working: bool = True) -> Settings:
    """The whole settings that take an endpoint from `current` to `release`, with the way back recorded.

    Settings that were not `working` are nothing to come back to, so they are left out of the history.
    """
    if current is None:
        return _recorded(release, {}, [])
    # A variable that has become a secret must leave both the plain ones and the record.
    record = read_record(current)
    plain = _without(replace(current, first_only=record.first_only), {VARIABLE, *release.secrets})
    kept = _without(plain, {*record.variables, *release.env})

    same_arguments = replace(release, env={**kept.env, **release.env}).arguments == plain.arguments
    same_settings = same_arguments and release.container in (None, current.container)
    exposes_secret = bool(current.env.keys() & release.secrets)
    if same_settings and not exposes_secret and not current.passed:
        return replace(current, secrets=release.secrets)

    history = _history(current)
    if working:
        history.insert(0, _without(plain, kept.env))
    history = [_without(past, release.secrets) for past in history]
    # An untested release gets its test now, and is not to be tried again if it fails.
    history = [past for past in history if past.passed or not _same(past, release)]
    return _recorded(release, dict(kept.env), _shortened(history))


def _entry(release: Settings) -> dict[str, Any]:
    container = asdict(release.container) if release.container else None
    return release.arguments | {"container": container, "passed": release.passed, "first_only": release.first_only}


def _release(entry: dict[str, Any]) -> Settings:
    container = entry.pop("container")
    return Settings(**entry, container=Container(**container) if container else None)


def _parse(document: Any, container: Container | None) -> Record:
    """`container` is the endpoint's now."""
    require_format(f"The endpoint's {VARIABLE}", document["format"], FORMAT, "Upgrade handlerkit.", error=Failure)
    match document:
        case {"format": 1, "previous": None}:
            history, first_only = [], True
        case {"format": 1, "previous": previous}:
            # The tool that wrote this never changed the container, sent one example, and did not test the way back.
            history, first_only = [Settings(**previous, container=container, first_only=True)], True
        case {"format": 2, "history": list(entries), "first_only": bool(first_only)}:
            history = [_release(dict(entry)) for entry in entries]
        case _:
            raise ValueError("no history")
    revision, variables = document["revision"], document["variables"]
    if not isinstance(revision, str) or not isinstance(variables, list):
        raise TypeError("no revision or variables")
    if not all(isinstance(release.env, dict) for release in history):
        raise TypeError("no variables in the history")
    return Record(revision, variables, history, first_only)


def _recorded(release: Settings, kept: dict[str, str], history: list[Settings]) -> Settings:
    record = Record(release.revision, release.env, history, release.first_only)
    return replace(release, env={**kept, **release.env, VARIABLE: record.to_text()}, passed=False)


def _history(current: Settings) -> list[Settings]:
    record = read_record(current)
    if record.revision is None or record.revision == current.revision:
        return list(record.history)
    # The revision has been changed in the dashboard since, so the one before it is the one that was deployed.
    deployed = deployed_release(replace(current, revision=record.revision))
    return [deployed, *record.history]


def _shortened(history: list[Settings]) -> list[Settings]:
    """Each release once, and few enough for a variable. Untested ones never push out one that passed."""
    passed = [past for past in history if past.passed]
    kept: list[Settings] = []
    for past in history:
        if any(_same(past, newer) for newer in kept):
            continue
        has_passed = any(_same(past, other) for other in passed)
        passed_count = sum(newer.passed for newer in kept)
        if passed_count == _MAX_PASSED:
            break
        if has_passed or len(kept) - passed_count < _MAX_UNTESTED:
            kept.append(replace(past, passed=has_passed))
    return kept


def _same(past: Settings, other: Settings) -> bool:
    """Secrets do not count, since no rollback restores them."""
    return not any(mismatches(replace(past, secrets=frozenset()), other))


def _without(settings: Settings, names: Iterable[str]) -> Settings:
    dropped = set(names)
    return replace(settings, env={name: value for name, value in settings.env.items() if name not in dropped})
